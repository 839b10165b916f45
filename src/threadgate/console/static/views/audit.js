// The tenant's audit. The search is in the address, so it can be bookmarked and undone with Back.

import { get, getAll } from "../lib/api.js";
import { downloadCsv } from "../lib/csv.js";
import { fill, h } from "../lib/dom.js";
import { actions, button, field } from "../parts/controls.js";
import { paged, table } from "../parts/lists.js";
import { heading } from "../parts/split.js";
import { badge, empty, time } from "../parts/status.js";
import { oneLine } from "../parts/values.js";

const IDS = { user_id: "User", session_id: "Session", thread_id: "Thread", run_id: "Run", request_id: "Request" };
const FILTERS = { ...IDS, action: "Action" };
const COLUMNS = ["audit_id", "created_at", "tenant_id", ...Object.keys(FILTERS), "detail"];
const MOST_EXPORTED = 10_000;

const searchFor = (filter) => `#/audit?${new URLSearchParams(filter)}`;

export function audit() {
  const inputs = Object.keys(FILTERS).map((name) => h("input", { name, autocapitalize: "off", spellcheck: "false" }));
  const results = h("div");
  const outcome = actions();
  const title = heading("Audit", "h1");
  let filter = {};

  const typed = () =>
    Object.fromEntries(inputs.map(({ name, value }) => [name, value.trim()]).filter(([, value]) => value));

  function onsubmit(event) {
    event.preventDefault();
    if (location.hash === searchFor(typed())) results.firstChild.reload();
    else location.hash = searchFor(typed());
  }

  async function exportAll() {
    const rows = await getAll("audit", filter, MOST_EXPORTED + 1);
    const distinct = [...new Map(rows.map((row) => [row.audit_id, row])).values()];
    downloadCsv("audit.csv", COLUMNS, distinct.slice(0, MOST_EXPORTED));
    if (rows.length > MOST_EXPORTED) {
      throw new Error("The file holds only the newest entries, 10,000 at most. Narrow the search for the rest.");
    }
  }

  function show({ query }) {
    for (const input of inputs) input.value = query.get(input.name) ?? "";
    filter = typed();
    fill(
      results,
      paged(
        (page) => get("audit", { ...filter, ...page }),
        (entry) => entry.audit_id,
        entries,
      ),
    );
    return form.contains(document.activeElement) ? document.activeElement : title;
  }

  const form = h(
    "form.card.stack",
    { onsubmit, role: "search" },
    h(
      "div.filters",
      {},
      inputs.map((input) => field(FILTERS[input.name], input)),
    ),
    h("div.buttons", {}, h("button.primary", {}, "Search"), h("a.button", { href: "#/audit" }, "Clear")),
  );
  const header = h("div.spread", {}, title, button("Export CSV", outcome.guard(exportAll)));
  return { element: h("div.page.stack", {}, header, form, outcome, results), show };
}

function entries(rows) {
  if (!rows.length) return empty("No entries match", "An id has to be given in full.");
  const idLink = (name, id) => id && h("a.id", { href: searchFor({ [name]: id }), title: id }, id);
  const cells = (entry) => [
    time(entry.created_at, true),
    badge(entry.action),
    ...Object.keys(IDS).map((name) => idLink(name, entry[name])),
    h("span.small.wide", {}, oneLine(entry.detail, Infinity)),
  ];
  return table(["Time", "Action", ...Object.values(IDS), "Detail"], rows.map(cells));
}
