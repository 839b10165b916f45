// What lies behind a chat: the graph, the state, the runs and the checkpoints.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { same } from "../lib/json.js";
import { tabs } from "../parts/controls.js";
import { drawing } from "../parts/drawing.js";
import { paged } from "../parts/lists.js";
import { badge, empty, loaded, problem, time } from "../parts/status.js";
import { disclosure, facts, valueView } from "../parts/values.js";
import { sharing } from "./sharing.js";

export function inspector(view) {
  const graphs = new Map();

  async function graph() {
    const { assistant, thread } = view;
    if (!assistant) return empty("No graph yet", "The thread's first run gives it one.");
    // Another user's assistant is private, while its graph is not.
    const name = thread.metadata.graph_id ?? assistant;
    if (!graphs.has(name)) graphs.set(name, await get(path`assistants/${name}/graph`));
    return drawing(graphs.get(name), marksOf(view));
  }

  const element = tabs("Inspect the thread", {
    Graph: () => loaded(graph),
    State: () => loaded(async () => state(view)),
    Runs: () => runs(view),
    Checkpoints: () => checkpoints(view),
    Sharing: () => h("div", {}, sharing(view)),
  });
  element.classList.add("inspector");

  function update(newer) {
    if (newer === view) return;
    view = newer;
    element.panel.firstChild.reload?.();
  }

  return Object.assign(element, { update });
}

function marksOf({ thread, state }) {
  if (thread.status === "busy") return new Map();
  const waiting = state.tasks.filter((task) => task.error || task.interrupts.length || state.next.includes(task.name));
  return new Map(waiting.map((task) => [task.name, task.error ? "failed" : "paused"]));
}

function state({ thread, state }) {
  const section = (title, value) => [
    h("h3", {}, title),
    same(value ?? {}, {}) ? h("p.small", {}, "None.") : valueView(value),
  ];
  return [state.error && problem(state.error), section("Values", thread.values), section("Metadata", thread.metadata)];
}

const timeline = (items, whenEmpty) =>
  items.length
    ? h(
        "ol.timeline",
        {},
        items.map((item) => h("li", {}, item)),
      )
    : whenEmpty;

function runs({ url }) {
  const details = ({ run_id, created_at, updated_at, kwargs, metadata, error }) =>
    h(
      "div.stack",
      {},
      error && problem(error),
      facts([
        ["Run", h("code", {}, run_id)],
        ["Accepted", time(created_at, true)],
        ["Updated", time(updated_at, true)],
        kwargs.input != null && ["Input", valueView(kwargs.input)],
        kwargs.command && ["Command", valueView(kwargs.command)],
        !same(metadata, {}) && ["Metadata", valueView(metadata)],
      ]),
    );
  const item = (run) => disclosure([badge(run.status), h("span.small", {}, time(run.created_at))], () => details(run));
  return paged(
    (page) => get(`${url}/runs`, page),
    (run) => run.run_id,
    (rows) => timeline(rows.map(item), empty("No runs yet", "Each message or decision starts one.")),
  );
}

function checkpoints({ url }) {
  function item({ checkpoint_id, metadata, next, values, created_at }) {
    const what = { input: "input", update: "state edited", fork: "fork" }[metadata?.source];
    const label = what ?? (next.length ? `before ${next.join(", ")}` : "finished");
    return disclosure(
      [h("span", {}, h("b", {}, `Step ${metadata?.step}`), ` ${label}`), h("span.small", {}, time(created_at))],
      () => h("div.stack", {}, h("code.small", {}, checkpoint_id), valueView(values)),
    );
  }
  return paged(
    ({ limit }, last) => get(`${url}/history`, { limit, before: last?.checkpoint_id }),
    (checkpoint) => checkpoint.checkpoint_id,
    (rows) => timeline(rows.map(item), empty("No checkpoints yet", "One is saved after each step of the graph.")),
  );
}
