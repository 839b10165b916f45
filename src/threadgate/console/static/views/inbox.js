// The approvals that the viewer asked for, may decide or has decided.

import { get, path } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { announceChange, keepFresh, leaveAfterChange } from "../lib/freshness.js";
import { pick, same } from "../lib/json.js";
import { account, may } from "../lib/session.js";
import { approvalCard, summaryOf } from "../parts/approval.js";
import { tabs } from "../parts/controls.js";
import { conversation, messagesOf } from "../parts/conversation.js";
import { liveList } from "../parts/lists.js";
import { heading, link, split } from "../parts/split.js";
import { badge, empty, loaded, loading, problem, time } from "../parts/status.js";
import { valueView } from "../parts/values.js";

export function inbox(signal) {
  let tab = new AbortController();
  signal.addEventListener("abort", () => tab.abort());
  const listOf =
    (filter, ...whenEmpty) =>
    () => {
      tab.abort();
      tab = new AbortController();
      return liveList(tab.signal, (page) => get("approvals", { ...filter, ...page }), describe, empty(...whenEmpty));
    };
  const list = tabs("Which approvals", {
    Pending: listOf({ status: "pending" }, "Nothing is waiting", "A graph that pauses for approval shows up here."),
    Questions: listOf({ status: "pending", kind: "question" }, "No questions", "No graph is waiting for an answer."),
    All: listOf({}, "No approvals yet", "Those that you ask for or decide are kept here."),
  });
  const placeholder = empty("No approval is open", "Choose one to see what is asked, and why.");
  return split({ name: "approvals", title: "Approvals", list, placeholder, open });
}

const describe = (approval) => ({
  href: link("approvals", approval.approval_id),
  title: summaryOf(approval),
  badge: badge(approval.status),
  detail: [`${approval.requested_by} · ${approval.graph_id} · `, time(approval.created_at)],
});

function open(id, signal) {
  const page = h("div.reading.stack", {}, loading());
  let shown;

  function show(approval) {
    shown = approval;
    const { status, graph_id, thread_id, requested_by } = approval;
    // A reviewer's view of a thread ends with the decision.
    const readable = may("thread:read") && (status === "pending" || requested_by === account().identity.user_id);
    const toThread = readable && h("a", { href: link("threads", thread_id) }, "Open the thread");
    fill(
      page,
      h("div.spread", {}, heading(graph_id), toThread),
      approvalCard(approval, changed),
      may("thread:read") && loaded(() => context(approval)),
    );
  }

  function changed(standing) {
    if (standing.approval_id !== id) return leaveAfterChange(link("approvals", standing.approval_id));
    show(standing);
    page.querySelector("h2").focus();
    announceChange();
  }

  const isClosed = () => shown && shown.status !== "pending";

  async function load() {
    if (isClosed()) return;
    const approval = await get(path`approvals/${id}`);
    if (!isClosed() && approval.status !== shown?.status) show(approval);
  }

  function failed(error) {
    if (shown && error.isTemporary) return; // the list reports it, and what has been typed stays
    shown = null;
    const unknown = empty("Approval not found", "Someone else may have decided it, or it is not for you to see.");
    fill(page, error.status === 404 ? unknown : problem(error, () => refresh()));
  }

  const refresh = keepFresh(signal, load, failed);
  return page;
}

/** The thread as it is, or as the run that carried the decision out has left it. */
async function context({ thread_id, run_id }) {
  const values = run_id
    ? await get(path`threads/${thread_id}/runs/${run_id}/join`)
    : (await get(path`threads/${thread_id}`)).values;
  if (values?.__error__) return [h("h3", {}, "The run after this decision failed"), problem(values.__error__)];
  const messages = messagesOf(values);
  const others = pick(
    values,
    (name, value) => name !== "__interrupt__" && !(name === "messages" && Array.isArray(value)),
  );
  const when = run_id ? " after this decision" : "";
  return [
    h("h3", {}, `Conversation${when}`),
    messages.length ? conversation(messages) : h("p.small", {}, "This thread has no messages."),
    !same(others, {}) && [h("h3", {}, `State${when}`), valueView(others)],
  ];
}
