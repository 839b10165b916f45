// CSV that a spreadsheet opens as text.

import { h } from "./dom.js";

// A spreadsheet may split at semicolons or tabs and ignore the quotes, so a cell can also start after one of those.
const BEFORE_A_FORMULA = /(^|[;\t\r\n])(?=[ "\u00a0\u3000]*[=+\-@＝＋－＠])/g;

function cell(value) {
  if (typeof value === "number") return String(value);
  const text = typeof value === "string" ? value : value == null ? "" : JSON.stringify(value);
  return `"${text.replace(BEFORE_A_FORMULA, "$1'").replaceAll('"', '""')}"`;
}

export function downloadCsv(name, columns, rows) {
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
  // Without the byte order mark, Excel does not read UTF-8.
  const file = new Blob(["\ufeff", ...lines.map((line) => `${line.map(cell).join(",")}\r\n`)], { type: "text/csv" });
  const href = URL.createObjectURL(file);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
