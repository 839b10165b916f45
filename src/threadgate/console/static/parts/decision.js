// The form that approves, edits or rejects. Whether the viewer is entitled to is the gateway's to say.

import { get, path, post } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { isObject, pick, same } from "../lib/json.js";
import { actions, button, field } from "./controls.js";
import { editor } from "./editor.js";
import { toolCallsOf, toolReviewEditor } from "./tool-review.js";

const BLANKS = new Map([
  ["string", ""],
  ["integer", 0],
  ["number", 0],
  ["boolean", true],
  ["array", []],
]);

/** No node waits for an answer at such a gate, so an edit goes to the thread's state. */
export const isBlocking = ({ kind }) => kind === "breakpoint" || kind === "retry";

export function decisionForm(approval, onChange) {
  const isQuestion = approval.kind === "question";
  const comment = h("textarea", { rows: 1, maxlength: 4096 });
  const commentField = field("Comment (optional)", comment);
  const editing = h("div.stack.outcome");
  const buttons = h("div.buttons");
  const outcome = actions();

  const finishing = (work) => outcome.guard(async () => onChange(await work()));
  const decide = (decision, answer) =>
    post(path`approvals/${approval.approval_id}/decision`, { decision, comment: comment.value || null, ...answer });
  const reject = button(
    isQuestion ? "Dismiss" : "Reject",
    finishing(() => decide("reject")),
    "danger",
  );
  const approve = button(
    "Approve",
    // Everyone must approve the same answer, which the card shows.
    finishing(() => decide("approve", approval.approved_by.length > 0 && { value: approval.decision_value })),
    "primary",
  );
  const edit = button(
    "Edit",
    outcome.guard(async () => {
      await (isBlocking(approval) ? editState() : editAnswer());
      editing.querySelector("textarea, select").focus();
    }),
  );
  const back = button("Discard edits", () => {
    offerChoice();
    edit.focus();
  });

  function offerChoice() {
    commentField.hidden = false;
    fill(editing);
    fill(buttons, approve, edit, reject);
  }

  function editAnswer() {
    const isReview = toolCallsOf(approval).length > 0;
    const answer = isReview ? toolReviewEditor(approval) : editor("Answer", firstDraft(approval));
    const submit = finishing(() => decide("approve", { value: answer.read() }));
    const label = isQuestion ? "Answer" : isReview ? "Send decisions" : "Approve with this answer";
    const note = !isQuestion && !isReview && h("p.small", {}, `${approval.node} receives this as its answer.`);
    fill(editing, note, answer);
    fill(buttons, button(label, submit, "primary"), needsAnswer(approval) ? reject : back);
  }

  async function editState() {
    const { thread_id } = approval;
    const url = path`threads/${thread_id}/state`;
    // A list usually has a reducer, which would add what is sent to what is there.
    const before = pick((await get(url)).values, (_name, value) => !Array.isArray(value));
    const state = editor("State", before);
    const submit = finishing(async () => {
      const values = pick(state.read(), (name, value) => !same(value, before[name]));
      if (same(values, {})) throw new Error("Nothing has been changed.");
      const { status } = await get(path`approvals/${approval.approval_id}`);
      if (status !== "pending") throw new Error(`This approval is no longer pending: it is ${status}.`);
      await post(url, { values });
      const [successor] = await get("approvals", { thread_id, limit: 1 });
      return successor;
    });
    commentField.hidden = true;
    fill(editing, h("p.small", {}, "Changed fields are written to the state, and approval is asked anew."), state);
    fill(buttons, button("Save state", submit, "primary"), back);
  }

  if (needsAnswer(approval)) editAnswer();
  else offerChoice();
  return h("div.stack", {}, editing, commentField, outcome, buttons);
}

/** Whether a plain "yes" cannot be the answer. */
function needsAnswer(approval) {
  const calls = toolCallsOf(approval);
  if (calls.length) return calls.some((call) => !call.allowed.includes("approve"));
  return approval.kind === "question" || (approval.response_schema?.type ?? "boolean") !== "boolean";
}

function firstDraft({ kind, value, response_schema }) {
  if (response_schema) return blank(response_schema, value);
  return kind !== "question" && isObject(value) ? value : "";
}

function blank(schema, asked) {
  if (!isObject(schema.properties)) return schema.default ?? schema.enum?.[0] ?? BLANKS.get(schema.type) ?? null;
  const fields = Object.entries(schema.properties);
  return Object.fromEntries(fields.map(([name, property]) => [name, asked?.[name] ?? blank(property)]));
}
