// The tenant's runs and model tokens, by UTC day, user and graph.

import { getAll } from "../lib/api.js";
import { downloadCsv } from "../lib/csv.js";
import { fill, h } from "../lib/dom.js";
import { button, select } from "../parts/controls.js";
import { table } from "../parts/lists.js";
import { heading } from "../parts/split.js";
import { empty, loaded } from "../parts/status.js";

const MEASURES = {
  runs: "Runs",
  input_tokens: "Input tokens",
  output_tokens: "Output tokens",
  total_tokens: "All tokens",
};
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });
const MOST_LISTED = 20;

const count = (number) => number.toLocaleString();
const total = (rows, measure) => rows.reduce((sum, row) => sum + row[measure], 0);

export function usage() {
  const periods = [7, 30, 90].map((days) => [days, `Last ${days} days`]);
  const period = select(periods, 30, { "aria-label": "Period", onchange: () => results.reload() });
  const results = loaded(async () => {
    const length = Number(period.value);
    const dayAt = (_, index) => new Date(Date.now() - (length - 1 - index) * 86_400_000).toISOString().slice(0, 10);
    const days = Array.from({ length }, dayAt);
    const rows = await getAll("usage", { since: days[0] });
    return rows.length ? report(days, rows) : empty("No usage in this period", "A run is counted when it ends.");
  });
  const title = heading("Usage", "h1");
  return { element: h("div.page.stack", {}, h("div.spread", {}, title, period), results), show: () => title };
}

function report(days, rows) {
  const plot = h("div");
  const draw = () => fill(plot, chart(days, rows, measure.value));
  const measure = select(Object.entries(MEASURES), "runs", { "aria-label": "Measure", onchange: draw });
  const tile = ([name, label]) =>
    h("div.card", {}, h("p.small", {}, label), h("p.figure", {}, count(total(rows, name))));
  const download = () => downloadCsv("usage.csv", ["day", "user_id", "graph_id", ...Object.keys(MEASURES)], rows);
  return [
    h("div.tiles", {}, Object.entries(MEASURES).map(tile)),
    h("div.card.stack", {}, h("div.spread", {}, h("h2", {}, "By day (UTC)"), measure), draw()),
    h("div.pair", {}, ranking(rows, "user_id", "User"), ranking(rows, "graph_id", "Graph")),
    h("div.buttons", {}, button("Export CSV", download)),
  ];
}

function chart(days, rows, measure) {
  const byDay = Map.groupBy(rows, (row) => row.day);
  const amounts = days.map((day) => total(byDay.get(day) ?? [], measure));
  const highest = Math.max(...amounts, 1);
  const dateOf = (day) => DAY.format(new Date(day));
  const bars = days.map((day, index) => {
    const label = `${dateOf(day)}: ${count(amounts[index])} ${MEASURES[measure].toLowerCase()}`;
    const bar = h("span");
    bar.style.height = `${(100 * amounts[index]) / highest}%`;
    return h("li", { title: label, "aria-label": label }, bar);
  });
  return h(
    "figure.chart",
    {},
    h("p.small", {}, count(highest)),
    h("ol", {}, bars),
    h(
      "figcaption.spread.small",
      {},
      [days[0], days.at(-1)].map((day) => h("span", {}, dateOf(day))),
    ),
  );
}

function ranking(rows, column, label) {
  const sums = [...Map.groupBy(rows, (row) => row[column])]
    .map(([name, own]) => ({ name, runs: total(own, "runs"), tokens: total(own, "total_tokens") }))
    .sort((one, other) => other.tokens - one.tokens || other.runs - one.runs);
  const cells = sums.slice(0, MOST_LISTED).map(({ name, runs, tokens }) => [name, count(runs), count(tokens)]);
  return h(
    "div.stack",
    {},
    table([label, "Runs", "Tokens"], cells),
    sums.length > MOST_LISTED &&
      h("p.small", {}, `The first ${MOST_LISTED} of ${count(sums.length)}. The export has all.`),
  );
}
