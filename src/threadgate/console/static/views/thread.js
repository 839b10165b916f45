// One thread: its chat beside an inspector. It watches the thread's runs and approvals, and reloads when they change.

import { get, path, remove } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { keepFresh, leaveAfterChange } from "../lib/freshness.js";
import { same } from "../lib/json.js";
import { may } from "../lib/session.js";
import { actions, button, confirmed } from "../parts/controls.js";
import { messagesOf, textOf } from "../parts/conversation.js";
import { heading } from "../parts/split.js";
import { badge, empty, loading, problem } from "../parts/status.js";
import { oneLine } from "../parts/values.js";
import { chat } from "./chat.js";
import { inspector } from "./inspector.js";

export const statusBadge = ({ status }) => badge(status, { interrupted: "paused", busy: "running" }[status]);

export function titleOf({ metadata, thread_id }, opening) {
  const named = typeof metadata.title === "string" && metadata.title;
  return oneLine(named || textOf(opening) || `Thread ${thread_id.slice(0, 8)}`);
}

export function threadView(id, signal) {
  const element = h("div.thread", {}, loading());
  const title = h("div.title");
  const trouble = h("div.outcome");
  let parts;
  let seen = {};

  async function load() {
    const url = path`threads/${id}`;
    const pending = { thread_id: id, status: "pending" };
    const last = seen;
    const [runs, approvals] = await Promise.all([get(`${url}/runs`, { limit: 25 }), get("approvals", pending)]);
    if (!same([runs, approvals], last.activity)) {
      const [thread, state, questions] = await Promise.all([
        get(url),
        get(`${url}/state`).catch(withoutState),
        get("approvals", { ...pending, kind: "question" }),
      ]);
      if (signal.aborted) return;
      last.activity = [runs, approvals];
      const assistant = thread.metadata.assistant_id ?? thread.metadata.graph_id;
      show({ url, thread, state, runs, assistant, gates: [...approvals, ...questions].reverse() });
    }
    fill(trouble);
  }

  function show(view) {
    const { thread } = view;
    fill(
      title,
      h("div.spread", {}, heading(titleOf(thread, messagesOf(thread.values)[0]?.content)), statusBadge(thread)),
      h("code.small", {}, thread.thread_id),
    );
    if (!parts) {
      parts = [chat(view, signal, reload), inspector(view)];
      const outcome = actions();
      const erase =
        may("thread:delete") &&
        button(
          "Delete",
          outcome.guard(() => deleteThread(view.url)),
          "danger",
        );
      fill(element, h("header", {}, h("div.spread", {}, title, erase), outcome, trouble), h("div.columns", {}, parts));
    }
    for (const part of parts) part.update(view);
  }

  function failed(error) {
    if (parts && error.isTemporary) return fill(trouble, problem(error, reload));
    parts = null;
    seen = {};
    const unknown = empty("Thread not found", "It does not exist, or it is not shared with you.");
    fill(element, error.status === 404 ? unknown : problem(error, reload));
  }

  function reload() {
    seen = {};
    refresh();
  }

  const refresh = keepFresh(signal, load, failed);
  return element;
}

/** A thread's values are still worth showing when its graph can no longer be opened. */
const withoutState = (error) => (error.isTemporary ? Promise.reject(error) : { error, tasks: [], next: [] });

async function deleteThread(url) {
  const consequence = "Its messages, checkpoints and runs are erased for everyone. This cannot be undone.";
  if (!(await confirmed("Delete this thread?", consequence, "Delete"))) return;
  await remove(url);
  leaveAfterChange("#/threads");
}
