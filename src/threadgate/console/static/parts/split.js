// A list beside the item that is open. A phone shows one of the two at a time.

import { fill, h } from "../lib/dom.js";

export const link = (section, id) => `#/${section}/${encodeURIComponent(id)}`;

export const heading = (text, level = "h2") => h(level, { tabindex: -1 }, text);

/** A section for the router. `open(id, signal)` gives the item's content. */
export function split({ name, title, tools, list, placeholder, open }) {
  const detail = h("div.detail");
  const element = h(
    "div.split",
    {},
    h("div.master", {}, h("div.spread", {}, heading(title, "h1"), tools), list),
    detail,
  );
  function show({ id, signal }) {
    element.classList.toggle("open", Boolean(id));
    fill(detail, id ? [h("a.back", { href: `#/${name}` }, `← ${title}`), open(id, signal)] : placeholder);
    return id ? detail : element.querySelector("h1");
  }
  detail.tabIndex = -1;
  return { element, show };
}
