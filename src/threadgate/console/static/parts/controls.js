// Buttons, forms and tabs.

import { fill, h } from "../lib/dom.js";
import { problem } from "./status.js";

/** A place for errors. Its `guard(work)` is a listener that runs one piece of work at a time, and reports failure. */
export function actions() {
  const element = h("div.outcome");
  let busy = false;
  element.guard = (work) => async (event) => {
    event.preventDefault();
    if (busy) return;
    busy = true;
    // Not `disabled`, which would take the keyboard's focus away.
    const control = event.submitter ?? event.currentTarget;
    control.ariaBusy = "true";
    fill(element);
    try {
      await work(event);
    } catch (error) {
      fill(element, problem(error)).scrollIntoView({ block: "nearest" });
    }
    control.ariaBusy = null;
    busy = false;
  };
  return element;
}

export const button = (label, onclick, style) =>
  h(style ? `button.${style}` : "button", { type: "button", onclick }, label);

let labels = 0;

export function field(label, control) {
  control.id = `field-${++labels}`;
  return h("div.field", {}, h("label", { for: control.id }, label), control);
}

export function checkbox(label, attributes) {
  const input = h("input", { type: "checkbox", ...attributes });
  return Object.assign(h("label.check", {}, input, label), { input });
}

/** `choices` is a list of [value, label]. */
export const select = (choices, chosen, attributes) =>
  h(
    "select",
    attributes,
    choices.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );

/** Moves the focus among the `selector` elements of a container when one of the two keys is pressed. */
export const arrowKeys = (selector, back, forward) => (event) => {
  const step = { [back]: -1, [forward]: 1 }[event.key];
  const items = [...event.currentTarget.querySelectorAll(selector)];
  if (!step || !items.includes(event.target)) return;
  event.preventDefault();
  items.at((items.indexOf(event.target) + step) % items.length).focus();
};

/** Tabs named by the keys of `panels`, each a function that gives the content. */
export function tabs(label, panels) {
  const panel = h("div.panel", { role: "tabpanel" });
  const choose = (chosen) => {
    for (const tab of all) Object.assign(tab, { ariaSelected: tab === chosen, tabIndex: tab === chosen ? 0 : -1 });
    panel.ariaLabel = chosen.textContent;
    fill(panel, panels[chosen.textContent]());
  };
  const onclick = (event) => choose(event.currentTarget);
  const all = Object.keys(panels).map((name) => h("button", { type: "button", role: "tab", onclick }, name));
  const onkeydown = arrowKeys("button", "ArrowLeft", "ArrowRight");
  choose(all[0]);
  const element = h("div.tabs", {}, h("div", { role: "tablist", "aria-label": label, onkeydown }, all), panel);
  return Object.assign(element, { panel });
}

export function confirmed(question, consequence, verb) {
  const dialog = h(
    "dialog",
    { "aria-label": question },
    h(
      "div.stack",
      {},
      h("h2", {}, question),
      h("p", {}, consequence),
      h(
        "div.buttons",
        {},
        button("Cancel", () => dialog.close()),
        button(verb, () => dialog.close("yes"), "danger"),
      ),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
