// Lists that come a page at a time, and tables.

import { fill, h } from "../lib/dom.js";
import { keepFresh } from "../lib/freshness.js";
import { same } from "../lib/json.js";
import { actions, arrowKeys, button } from "./controls.js";
import { loaded, loading, problem } from "./status.js";

const PAGE = 25;

export const table = (headings, rows) =>
  h(
    "div.table",
    { tabindex: 0 },
    h(
      "table",
      {},
      h(
        "thead",
        {},
        h(
          "tr",
          {},
          headings.map((heading) => h("th", { scope: "col" }, heading)),
        ),
      ),
      h(
        "tbody",
        {},
        rows.map((cells) =>
          h(
            "tr",
            {},
            cells.map((cell) => h("td", {}, cell)),
          ),
        ),
      ),
    ),
  );

/** `fetchPage({limit, offset}, last)` gives rows that `idOf` tells apart, and `render` shows all of them. */
export function paged(fetchPage, idOf, render) {
  return loaded(async () => {
    const rows = new Map(); // a new row shifts the pages, and an old one then comes twice
    const content = h("div");
    const outcome = actions();
    let offset = 0;
    const more = button("Show more", outcome.guard(extend));
    async function extend() {
      const page = await fetchPage({ limit: PAGE, offset }, [...rows.values()].at(-1));
      offset += page.length;
      for (const row of page) rows.set(idOf(row), row);
      more.hidden = page.length < PAGE;
      fill(content, render([...rows.values()]));
    }
    await extend();
    return [content, outcome, more];
  });
}

/** Links that keep themselves current. `describe(row)` gives {href, title, badge, detail}. */
export function liveList(signal, fetchPage, describe, whenEmpty) {
  const content = h("div", { onkeydown: arrowKeys("a", "ArrowUp", "ArrowDown") }, loading());
  const trouble = h("div.outcome");
  let wanted = PAGE;
  let shown;
  const more = button("Show more", () => refresh((wanted += PAGE)));
  more.hidden = true;

  const item = ({ href, title, badge, detail }) =>
    h("li", {}, h("a", { href }, h("span.title", {}, title), badge, h("span.small", {}, detail)));

  function markCurrent() {
    for (const link of content.querySelectorAll("a")) link.ariaCurrent = link.hash === location.hash ? "page" : null;
  }

  async function load() {
    const rows = [];
    for (let offset = 0; offset < wanted && rows.length === offset; offset += PAGE) {
      rows.push(...(await fetchPage({ limit: PAGE, offset })));
    }
    fill(trouble);
    more.hidden = rows.length < wanted;
    if (same(rows, shown)) return;
    shown = rows;
    const focused = content.querySelector("a:focus")?.hash;
    fill(content, rows.length ? h("ul.links", {}, rows.map(describe).map(item)) : whenEmpty);
    [...content.querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
    markCurrent();
  }

  const refresh = keepFresh(signal, load, (error) => {
    if (!shown) fill(content);
    fill(
      trouble,
      problem(error, () => refresh()),
    );
  });
  addEventListener("hashchange", markCurrent, { signal });
  return h("div.stack", {}, trouble, content, more);
}
