// A graph as SVG.

import { h, svg } from "../lib/dom.js";
import { layOut } from "../lib/layout.js";

const HALF_HEIGHT = 16;
const ENDS = new Map([
  ["__start__", "start"],
  ["__end__", "end"],
]);

/** `marks` maps a node's id to a word, such as "paused". */
export function drawing(graph, marks) {
  const sized = graph.nodes.map(({ id }) => {
    const name = ENDS.get(id) ?? String(id);
    const label = name.length > 30 ? `${name.slice(0, 14)}…${name.slice(-15)}` : name;
    return { id, label, width: 7.9 * label.length + 32 };
  });
  const { nodes, routes, left, width, height } = layOut(sized, graph.edges, "__end__");
  const looping = new Set(graph.edges.filter((edge) => edge.source === edge.target).map((edge) => edge.source));
  const marked = [...marks].map(([id, mark]) => `${mark} at ${id}`).join(", ");
  const description = `A graph of ${nodes.length} nodes${marked && `, ${marked}`}`;
  const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" };
  return h(
    "figure.drawing",
    {},
    h(
      "div",
      { tabindex: 0 },
      svg(
        "svg",
        { viewBox: `${left} 0 ${width} ${height}`, width, height, role: "img", "aria-label": description },
        svg("marker", arrow, svg("path", { d: "M0 0L8 4L0 8z" })),
        routes.map(({ points, conditional }) => edge(curve(points), conditional)),
        nodes.filter((node) => looping.has(node.id)).map((node) => edge(loop(node), true)),
        nodes.map((node) => box(node, marks.get(node.id))),
      ),
    ),
    h("figcaption.small", {}, marked && marked[0].toUpperCase() + marked.slice(1)),
  );
}

const edge = (d, conditional) => svg("path.edge", { d, "data-conditional": conditional, "marker-end": "url(#arrow)" });

const box = ({ id, label, x, y, width }, mark) =>
  svg(
    "g.node",
    { "data-mark": mark, "data-end": ENDS.has(id) },
    svg("title", {}, String(id)),
    svg("rect", { x: x - width / 2, y: y - HALF_HEIGHT, width, height: 2 * HALF_HEIGHT, rx: ENDS.has(id) ? 16 : 7 }),
    svg("text", { x, y }, label),
  );

const loop = ({ x, y, width }) => `M${x + width / 2} ${y - 7}c26 -14 26 28 0 14`;

function curve(slots) {
  const port = (node, toward) => ({
    x: node.x + Math.max(12 - node.width / 2, Math.min(node.width / 2 - 12, toward.x - node.x)),
    y: node.y + Math.sign(toward.y - node.y) * HALF_HEIGHT,
  });
  const points = [port(slots[0], slots[1]), ...slots.slice(1, -1), port(slots.at(-1), slots.at(-2))];
  const bends = points.slice(1).map(({ x, y }, index) => {
    const from = points[index];
    const middle = (from.y + y) / 2;
    return `C${from.x} ${middle} ${x} ${middle} ${x} ${y}`;
  });
  return `M${points[0].x} ${points[0].y}${bends.join("")}`;
}
