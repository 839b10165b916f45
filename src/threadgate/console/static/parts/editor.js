// Edits a JSON value: text as text, an object field by field, and anything as JSON on request.

import { fill, h } from "../lib/dom.js";
import { isObject, parse, pretty } from "../lib/json.js";
import { checkbox, field } from "./controls.js";
import { problem } from "./status.js";

export function parsed(text, name) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`${name} is not valid JSON: ${error.message}`);
  }
}

/** An element whose `read()` gives the value, or throws if it cannot be read. */
export function editor(label, initial) {
  const body = h("div.stack");
  const trouble = h("div.outcome");
  let read;

  function show(value, asJson) {
    const entries = isObject(value) && !asJson ? Object.entries(value) : [];
    const fields = entries.map(([name, one]) => [name, input(name, one, false)]);
    const whole = entries.length ? null : input(label, value, asJson);
    read = whole?.read ?? (() => Object.fromEntries(fields.map(([name, one]) => [name, one.read()])));
    fill(body, whole ?? fields.map(([, one]) => one));
  }

  function onchange({ target }) {
    try {
      show(read(), target.checked);
      fill(trouble);
    } catch (error) {
      target.checked = !target.checked;
      fill(trouble, problem(error));
    }
  }

  show(initial, false);
  const element = h("div.stack", {}, body, checkbox("Edit as JSON", { onchange }), trouble);
  return Object.assign(element, { read: () => read() });
}

function input(name, value, asJson) {
  const isText = typeof value === "string" && !asJson;
  const text = isText ? value : pretty(value);
  const rows = Math.min(text.split("\n").length, 12);
  const area = h(isText ? "textarea" : "textarea.code", { rows, spellcheck: String(isText) }, text);
  const untouched = area.value; // a textarea changes line ends by itself
  const read = () => (area.value === untouched ? value : isText ? area.value : parsed(area.value, name));
  return Object.assign(field(name, area), { read });
}
