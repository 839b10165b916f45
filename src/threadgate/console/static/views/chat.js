// A thread's messages as they stream, with whatever it waits for.

import { post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { announceChange, leaveAfterChange } from "../lib/freshness.js";
import { isObject, same } from "../lib/json.js";
import { followRun, isOpen } from "../lib/runs.js";
import { account, may } from "../lib/session.js";
import { approvalCard } from "../parts/approval.js";
import { actions, button } from "../parts/controls.js";
import { conversation, messagesOf, messageView, textOf } from "../parts/conversation.js";
import { link } from "../parts/split.js";
import { empty, loading, problem } from "../parts/status.js";
import { revealed, valueView } from "../parts/values.js";
import { composer, startRun } from "./composer.js";

export function chat(first, signal, reload) {
  const settled = h("div");
  const arriving = h("div.messages");
  const progress = h("div.stack.outcome");
  const waiting = h("div.stack.outcome");
  const outcome = actions();
  const log = h(
    "div.log.stack",
    { tabindex: 0, role: "region", "aria-label": "Conversation" },
    settled,
    arriving,
    waiting,
    progress,
    outcome,
  );
  const input = may("thread:run") && composer(first);
  const drafts = new Map(); // messages that are still arriving, by id
  let settledIds = new Set();
  let cards = new Map();
  let shownValues;
  let following = null;

  /** Keeps the newest message in view, unless the viewer has scrolled away from it. */
  function atTheEnd(change) {
    const wasAtTheEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    change();
    if (wasAtTheEnd) log.scrollTop = log.scrollHeight;
  }

  function showValues(values) {
    if (same(values, shownValues)) return;
    shownValues = values;
    const messages = messagesOf(values);
    settledIds = new Set(messages.map((message) => message?.id));
    dropDrafts((id) => settledIds.has(id));
    if (messages.length) fill(settled, conversation(messages));
    else if (values == null || same(values, {}))
      fill(settled, empty("Nothing here yet", "This thread has no messages."));
    else fill(settled, valueView(values));
  }

  function dropDrafts(which = () => true) {
    for (const [id, draft] of drafts) if (which(id) && drafts.delete(id)) draft.remove();
  }

  function showDraft(message, isPiece) {
    if (settledIds.has(message.id)) return;
    if (!drafts.has(message.id)) {
      drafts.set(message.id, arriving.appendChild(messageView({ ...message, content: "", tool_calls: [] })));
    }
    // Some providers stream a tool call's arguments as many blocks without text.
    const content = Array.isArray(message.content)
      ? message.content.map((block) => block?.text ?? (isObject(block) ? "" : block))
      : message.content;
    const text = drafts.get(message.id).querySelector("p");
    if (isPiece) text.append(revealed(textOf(content)));
    else fill(text, revealed(textOf(content)));
  }

  function onEvent(name, data) {
    const [mode] = name.split("|");
    if (name === "metadata")
      dropDrafts(); // another replica has taken over, and the node starts again
    else if (name === "values") showValues(data);
    else if (mode === "messages") showDraft(data[0], true);
    else if (mode === "messages/partial") showDraft(data[0], false);
  }

  async function follow(run, url) {
    following = run.run_id;
    const status = loading("Running…");
    const cancel = outcome.guard(() => post(`${url}/runs/${run.run_id}/cancel`));
    fill(progress, h("div.spread", {}, status, may("thread:run") && button("Stop", cancel)));
    const onConnection = (connected) => (status.textContent = connected ? "Running…" : "Reconnecting…");
    try {
      await followRun(run, signal, (name, data) => atTheEnd(() => onEvent(name, data)), onConnection);
      following = null;
      announceChange();
      reload();
    } catch (error) {
      fill(
        progress,
        problem(error, () => reload((following = null))),
      );
    }
  }

  function stopped(view) {
    const { thread, state, gates } = view;
    const goOn = may("thread:resume") && outcome.guard(() => startRun(view, null));
    if (gates.length || !(thread.error || state.next.length)) return thread.error && problem(thread.error);
    if (thread.error) return problem(thread.error, goOn);
    return h(
      "div.spread",
      {},
      h("p.small", {}, `Stopped before ${state.next.join(", ")}.`),
      goOn && button("Continue", goOn),
    );
  }

  function update(view) {
    const open = view.runs.findLast(isOpen);
    // A card that stays is left in place, with whatever has been typed into it.
    const cardOf = (gate) => cards.get(gate.approval_id) ?? approvalCard(gate, decided);
    const wanted = new Map(view.gates.map((gate) => [gate.approval_id, cardOf(gate)]));
    if (!same([...wanted.keys()], [...cards.keys()])) fill(waiting, [...wanted.values()]);
    cards = wanted;
    if (input) input.update(view);
    if (following) return;
    dropDrafts();
    showValues(view.thread.values);
    if (open) follow(open, view.url);
    else fill(progress, stopped(view));
  }

  function decided({ approval_id, requested_by }) {
    // A reviewer's view of the thread ends with the decision.
    if (requested_by !== account().identity.user_id) return leaveAfterChange(link("approvals", approval_id));
    log.focus();
    announceChange();
  }

  return Object.assign(h("div.chat", {}, log, input), { update: (view) => atTheEnd(() => update(view)) });
}
