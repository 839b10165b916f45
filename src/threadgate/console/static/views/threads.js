// The threads that the viewer owns or has been granted.

import { get, path, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { announceChange } from "../lib/freshness.js";
import { may } from "../lib/session.js";
import { actions, button, field } from "../parts/controls.js";
import { liveList, paged } from "../parts/lists.js";
import { heading, link, split } from "../parts/split.js";
import { empty, time } from "../parts/status.js";
import { statusBadge, threadView, titleOf } from "./thread.js";

const SUMMARY = {
  sort_by: "updated_at",
  select: ["thread_id", "updated_at", "metadata", "status"],
  extract: { opening: "values.messages[0].content" },
};

export function threads(signal) {
  const start = may("thread:run") && h("a.button.primary", { href: link("threads", "new") }, "New thread");
  const none = empty("No threads yet", "You see your own threads here, and those that are shared with you.");
  return split({
    name: "threads",
    title: "Threads",
    tools: start,
    list: liveList(signal, (page) => post("threads/search", { ...SUMMARY, ...page }), describe, none),
    placeholder: empty("No thread is open", start ? "Choose one, or start a new one." : "Choose one to read it."),
    open: (id, opened) => (id === "new" ? newThread() : threadView(id, opened)),
  });
}

const describe = (thread) => ({
  href: link("threads", thread.thread_id),
  title: titleOf(thread, thread.extracted.opening),
  badge: thread.status !== "idle" && statusBadge(thread),
  detail: [typeof thread.metadata.graph_id === "string" && `${thread.metadata.graph_id} · `, time(thread.updated_at)],
});

function newThread() {
  const outcome = actions();
  const create = async (graph_id, assistant_id) => {
    const { thread_id } = await post("threads", { metadata: { graph_id, assistant_id } });
    announceChange();
    location.replace(link("threads", thread_id));
  };
  const choice = ({ assistant_id, graph_id, name, description }) => {
    const label = [h("b", {}, name), h("span.small", {}, description)];
    return button(label, outcome.guard(() => create(graph_id, assistant_id)), "choice");
  };
  // A project's auth handler may hide the default assistants from a search, though their graphs can be run.
  const byName = () => {
    const name = h("input", { autocomplete: "off" });
    const start = outcome.guard(async () => {
      const graph = name.value.trim();
      if (!graph) return name.focus();
      await get(path`assistants/${graph}/schemas`);
      await create(graph, graph);
    });
    const none = empty("No graphs", "Policy lets you use none, or the project's auth handlers list none.");
    return h("div.stack", {}, none, field("Name of a graph", name), button("Start", start));
  };
  const assistants = paged(
    (page) => post("assistants/search", { ...page, sort_by: "name", sort_order: "asc" }),
    (assistant) => assistant.assistant_id,
    (rows) => (rows.length ? h("div.choices", {}, rows.map(choice)) : byName()),
  );
  return h(
    "div.reading.stack",
    {},
    heading("New thread"),
    h("p", {}, "Choose a graph to talk to."),
    outcome,
    assistants,
  );
}
