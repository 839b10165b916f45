// Messages, as LangChain or OpenAI shapes them. Their text is never read as Markdown or HTML.

import { h } from "../lib/dom.js";
import { isObject } from "../lib/json.js";
import { button } from "./controls.js";
import { oneLine, revealed, valueView } from "./values.js";

const AT_ONCE = 100;
const SPEAKERS = new Map([
  ["human", "User"],
  ["user", "User"],
  ["ai", "Assistant"],
  ["assistant", "Assistant"],
  ["AIMessageChunk", "Assistant"],
  ["tool", "Tool"],
  ["system", "System"],
]);

export const messagesOf = (values) => (Array.isArray(values?.messages) ? values.messages : []);

/** Images and files are named and not loaded: their addresses are the sender's choice. */
export function textOf(content) {
  if (content == null || typeof content === "string") return content ?? "";
  if (!Array.isArray(content)) return JSON.stringify(content);
  const blockText = (block) => (typeof block?.text === "string" ? block.text : `[${oneLine(block?.type ?? block)}]`);
  return content.map((block) => (typeof block === "string" ? block : blockText(block))).join("");
}

export const toolCallView = ({ name, args }) => h("div.call", {}, h("code", {}, oneLine(name ?? "")), valueView(args));

export function messageView(given) {
  const message = isObject(given) && "content" in given ? given : { content: given };
  const speaker = SPEAKERS.get(message.type ?? message.role) ?? "Message";
  const calls = Array.isArray(message.tool_calls) ? message.tool_calls.filter(isObject) : [];
  return h(
    "div.message",
    { "data-speaker": speaker },
    h("span.small", {}, speaker, typeof message.name === "string" && ` · ${revealed(message.name)}`),
    h("p.text", { dir: "auto" }, revealed(textOf(message.content))),
    calls.map((call) => toolCallView(isObject(call.function) ? openAiCall(call.function) : call)),
  );
}

const openAiCall = (call) => ({ name: call.name, args: call.arguments });

export function conversation(messages) {
  const element = h("div.messages");
  let hidden = messages.length;
  const earlier = button("Show earlier messages", reveal);
  function reveal() {
    const end = hidden;
    hidden = Math.max(0, end - AT_ONCE);
    earlier.after(...messages.slice(hidden, end).map(messageView));
    earlier.hidden = hidden === 0;
  }
  element.append(earlier);
  reveal();
  return element;
}
