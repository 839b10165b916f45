// The interrupts of LangChain's HumanInTheLoopMiddleware: one for a batch of tool calls, or one for each call.

import { fill, h } from "../lib/dom.js";
import { same } from "../lib/json.js";
import { field, select } from "./controls.js";
import { editor } from "./editor.js";
import { oneLine } from "./values.js";

const CHOICES = new Map([
  ["edit", "Run it with these arguments"],
  ["approve", "Run it as asked"],
  ["reject", "Do not run it"],
  ["respond", "Answer in the tool's place"],
]);

const isBatch = (value) => Array.isArray(value?.action_requests) && Array.isArray(value.review_configs);

/** The calls under review, each with the decisions that it allows. Empty for any other interrupt. */
export function toolCallsOf({ value, response_schema: schema }) {
  const orAll = (allowed) => (Array.isArray(allowed) && allowed.length ? allowed : [...CHOICES.keys()]);
  if (isBatch(value)) {
    const allowedAt = (index) => orAll(value.review_configs[index]?.allowed_decisions);
    return value.action_requests.map((call, index) => ({ ...call, allowed: allowedAt(index) }));
  }
  if (value?.type !== "tool_approval") return [];
  const branches = [schema, ...Object.values(schema?.$defs ?? {})];
  const named = branches.map((branch) => branch?.properties?.type?.const).filter((type) => CHOICES.has(type));
  return [{ ...value, allowed: orAll(named) }];
}

/** An element whose `read()` gives the answer that the middleware expects. */
export function toolReviewEditor(approval) {
  const editors = toolCallsOf(approval).map(callEditor);
  const read = () => {
    const decisions = editors.map((one) => one.read());
    return isBatch(approval.value) ? { decisions } : decisions[0];
  };
  return Object.assign(h("div.stack", {}, editors), { read });
}

function callEditor({ name, args, allowed }) {
  const argsEditor = editor("Arguments", args);
  const message = h("textarea", { rows: 2 });
  const detail = h("div");
  const choice = select(
    [...CHOICES].filter(([type]) => allowed.includes(type)),
    null,
    { onchange: showDetail },
  );

  function showDetail() {
    const label = { reject: "Reason for the model", respond: "The tool's result" }[choice.value];
    fill(detail, choice.value === "edit" ? argsEditor : label && field(label, message));
  }

  function read() {
    const type = choice.value;
    if (type === "respond" || (type === "reject" && message.value)) return { type, message: message.value };
    if (type !== "edit") return { type };
    const edited = argsEditor.read();
    if (same(edited, args) && allowed.includes("approve")) return { type: "approve" };
    return { type, edited_action: { name, args: edited } };
  }

  showDetail();
  const element = h("fieldset.stack", {}, h("legend", {}, oneLine(name ?? "")), field("Decision", choice), detail);
  return Object.assign(element, { read });
}
