// Places a directed graph in rows, top to bottom. Edges bend through slots of their own, so none crosses a node.

const ROW_HEIGHT = 36;
const GAP = 18;

/** Nodes have an id and a width. Gives each an x and a y, and each edge its points from source to target. */
export function layOut(nodes, edges, lastId) {
  const links = edges.filter((edge) => edge.source !== edge.target);
  const depths = depthsOf(nodes, links, lastId);
  const rows = [];
  const place = (slot, row) => {
    const placed = { ...slot, y: ROW_HEIGHT * (row + 0.6), above: [] };
    (rows[row] ??= []).push(placed);
    return placed;
  };
  const byId = new Map(nodes.map((node) => [node.id, place(node, 2 * depths.get(node.id))]));
  const routes = links.map((edge) => {
    const [top, bottom] = [edge.source, edge.target].sort((one, other) => depths.get(one) - depths.get(other));
    const points = [byId.get(top)];
    for (let row = 2 * depths.get(top) + 1; row < 2 * depths.get(bottom); row++) points.push(place({ width: 6 }, row));
    points.push(byId.get(bottom));
    points.slice(1).forEach((point, index) => point.above.push(points[index]));
    return { ...edge, points: top === edge.source ? points : points.reverse() };
  });
  rows.forEach(spread);
  const slots = rows.flat();
  const left = slots.reduce((least, slot) => Math.min(least, slot.x - slot.width / 2), 0) - 2 * GAP;
  const right = slots.reduce((most, slot) => Math.max(most, slot.x + slot.width / 2), 0) + 2 * GAP;
  return { nodes: [...byId.values()], routes, left, width: right - left, height: ROW_HEIGHT * (rows.length + 0.2) };
}

/** Puts each slot under those that lead to it, as nearly as its neighbours allow. */
function spread(row) {
  const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / (numbers.length || 1);
  for (const slot of row) slot.wanted = mean(slot.above.map((above) => above.x));
  row.sort((one, other) => one.wanted - other.wanted);
  let free = -Infinity;
  for (const slot of row) {
    slot.x = Math.max(slot.wanted, free + slot.width / 2);
    free = slot.x + slot.width / 2 + GAP;
  }
  const drift = mean(row.map((slot) => slot.x - slot.wanted));
  for (const slot of row) slot.x -= drift;
}

/** The longest path to each node, leaving out the edges that close a loop. */
function depthsOf(nodes, links, lastId) {
  const targets = new Map(nodes.map((node) => [node.id, []]));
  for (const { source, target } of links) targets.get(source).push(target);
  const seen = new Set();
  const finished = [];
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    targets.get(id).forEach(visit);
    finished.push(id);
  };
  for (const node of nodes) visit(node.id);
  const depths = new Map(nodes.map((node) => [node.id, 0]));
  const settled = new Set();
  for (const id of finished.reverse()) {
    settled.add(id);
    for (const target of targets.get(id).filter((target) => !settled.has(target))) {
      depths.set(target, Math.max(depths.get(target), depths.get(id) + 1));
    }
  }
  if (depths.delete(lastId)) depths.set(lastId, Math.max(...depths.values(), -1) + 1);
  return depths;
}
