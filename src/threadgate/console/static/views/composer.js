// Sends a message, or any input as JSON.

import { get, path, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { announceChange } from "../lib/freshness.js";
import { actions, checkbox } from "../parts/controls.js";
import { parsed } from "../parts/editor.js";

/** The run outlives the page. The chat joins its stream, in the same way as after a reload. */
export async function startRun({ url, assistant }, input) {
  const streaming = { stream_mode: ["values", "messages-tuple"], stream_subgraphs: true, stream_resumable: true };
  await post(`${url}/runs`, { assistant_id: assistant, input, ...streaming });
  announceChange();
}

export function composer(view) {
  const text = h("textarea", { rows: 1, required: true, "aria-label": "Message", onkeydown });
  const asJson = checkbox("Send as JSON", { onchange: showMode });
  const hint = h("span.small");
  const outcome = actions();
  const row = h("div.entry", {}, text, h("button.primary", {}, "Send"));
  const form = h("form.composer", { onsubmit: outcome.guard(submit) }, outcome, row, h("div.spread", {}, hint, asJson));
  let fields = [];

  function onkeydown(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  function showMode() {
    text.classList.toggle("code", asJson.input.checked);
    text.placeholder = asJson.input.checked
      ? `{${fields.map((name) => `"${name}": …`).join(", ")}}`
      : "Write a message";
  }

  async function submit() {
    const content = text.value;
    await startRun(
      view,
      asJson.input.checked ? parsed(content, "The input") : { messages: [{ type: "human", content }] },
    );
    if (text.value.startsWith(content)) text.value = text.value.slice(content.length);
  }

  async function learnInput() {
    const { input_schema } = await get(path`assistants/${view.assistant}/schemas`);
    fields = Object.keys(input_schema?.properties ?? {});
    if (fields.length && !fields.includes("messages")) asJson.input.checked = true;
    showMode();
  }

  function update(newer) {
    view = newer;
    row.hidden = asJson.hidden = !view.assistant;
    hint.textContent = !view.assistant
      ? "This thread has no graph yet. Its first run, through the API, gives it one."
      : view.gates.length
        ? "A new message replaces what is pending."
        : "Enter sends. Shift+Enter starts a new line.";
  }

  showMode();
  if (view.assistant) learnInput().catch(() => {}); // the schema only chooses the starting mode
  return Object.assign(form, { update });
}
