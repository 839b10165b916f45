// One approval: what is asked, by whom, and either the form that decides it or how it was decided.

import { h } from "../lib/dom.js";
import { may } from "../lib/session.js";
import { toolCallView } from "./conversation.js";
import { decisionForm, isBlocking } from "./decision.js";
import { badge, time } from "./status.js";
import { toolCallsOf } from "./tool-review.js";
import { facts, oneLine, revealed, valueView } from "./values.js";

const TITLES = { interrupt: "Request", breakpoint: "Breakpoint", retry: "Retry", question: "Question" };

export function summaryOf(approval) {
  if (isBlocking(approval)) return `${TITLES[approval.kind]} at ${approval.node}`;
  const calls = toolCallsOf(approval);
  return calls.length ? calls.map((call) => `${call.name}(${oneLine(call.args)})`).join(", ") : oneLine(approval.value);
}

/** `onChange` is called with the approval that now stands in this one's place. */
export function approvalCard(approval, onChange) {
  const { kind, status, graph_id, node, requested_by, created_at, expires_at } = approval;
  return h(
    "section.card.stack",
    { "aria-label": TITLES[kind], "data-status": status },
    h(
      "div",
      {},
      h(
        "div.spread",
        {},
        h("h3", {}, `${TITLES[kind]} ${kind === "interrupt" ? "from" : "for"} ${revealed(requested_by)}`),
        badge(status),
      ),
      h(
        "p.small",
        {},
        `${graph_id} › ${node} · `,
        time(created_at),
        status === "pending" && expires_at && [" · expires ", time(expires_at)],
      ),
    ),
    asked(approval),
    quorum(approval),
    votes(approval),
    status === "pending" ? form(approval, onChange) : verdict(approval),
  );
}

function asked(approval) {
  const calls = toolCallsOf(approval);
  if (isBlocking(approval) || !calls.length) return valueView(approval.value);
  // The middleware's default description only repeats the call.
  const tellsMore = ({ description, name }) => description && !String(description).includes(`\nTool: ${name}\nArgs: `);
  return calls.map((call) => [tellsMore(call) && valueView(call.description), toolCallView(call)]);
}

function quorum({ status, approvals_required, approved_by, decision_value }) {
  if (approvals_required < 2 && approved_by.length < 2) return null;
  const edited = status === "pending" && approved_by.length > 0 && decision_value !== true;
  return facts([
    ["Approvals", `${approved_by.length} of ${approvals_required}`],
    approved_by.length > 0 && ["Approved by", approved_by.map(revealed).join(", ")],
    edited && ["With the answer", valueView(decision_value)],
  ]);
}

function votes({ votes }) {
  if (votes.length < 2 && !votes.some((vote) => vote.refused_calls.length)) return null;
  const said = ({ decision, refused_calls }) =>
    refused_calls.length ? `Refused call ${refused_calls.map((position) => position + 1).join(", ")}` : `Voted to ${decision}`;
  return facts(votes.map((vote) => [said(vote), [revealed(vote.user_id), vote.comment && valueView(vote.comment)]]));
}

function form(approval, onChange) {
  const needed = approval.kind === "question" ? "thread:resume" : "thread:approve";
  return may(needed) ? decisionForm(approval, onChange) : h("p.small", {}, `Waiting for someone who has ${needed}.`);
}

function verdict({ status, decided_by, decided_at, decision_value, comment }) {
  if (!decided_by) {
    return h("p.small", {}, status === "expired" ? "Nobody decided it in time." : "The thread has moved on since.");
  }
  return h(
    "div.verdict",
    {},
    facts([
      ["Decided by", [revealed(decided_by), " · ", time(decided_at)]],
      decision_value !== null && decision_value !== true && ["Answer", valueView(decision_value)],
      comment && ["Comment", valueView(comment)],
    ]),
  );
}
