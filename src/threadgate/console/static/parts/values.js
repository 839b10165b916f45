// Shows any JSON value.

import { h } from "../lib/dom.js";
import { isObject, pretty } from "../lib/json.js";

// Characters that hide or reorder text could make a reviewer approve something other than what they read.
const DECEPTIVE = /[\0-\x08\x0b\x0c\x0e-\x1f\u200b\u202a-\u202e\u2060\u2066-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;

export const revealed = (text) =>
  text.replace(DECEPTIVE, (character) => `<U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}>`);

const plainly = (value) => revealed(typeof value === "string" ? value : (pretty(value) ?? ""));

/** An object as a list of names and values, and anything else as text. */
export function valueView(value) {
  const entries = isObject(value) ? Object.entries(value) : [];
  return entries.length ? facts(entries.map(([name, one]) => [revealed(name), textView(one)])) : textView(value);
}

const textView = (value) => h(typeof value === "string" ? "p.text" : "pre", {}, plainly(value));

export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    pairs.filter(Boolean).map(([name, content]) => [h("dt", {}, name), h("dd", {}, content)]),
  );

export function oneLine(value, most = 200) {
  const brief = (one) => (typeof one === "string" ? one : JSON.stringify(one));
  const parts = isObject(value) ? Object.entries(value).map(([name, one]) => `${name}: ${brief(one)}`) : [brief(value)];
  return revealed(parts.join(", ").slice(0, most));
}

/** A summary whose content is built when it is first opened. */
export function disclosure(summary, render) {
  const details = h("details", {}, h("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(render()), { once: true });
  return details;
}
