// Loading, empty and error states, and the small labels that every view uses.

import { fill, h } from "../lib/dom.js";

const TONES = {
  pending: "waiting",
  interrupted: "waiting",
  busy: "active",
  running: "active",
  approved: "good",
  answered: "good",
  success: "good",
  rejected: "bad",
  error: "bad",
  timeout: "bad",
  denied: "bad",
};
const DATE = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
const EXACT_DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const badge = (status, label = status) => h("span.badge", { "data-tone": TONES[status] }, label);

export const time = (iso, exact = false) =>
  h("time", { datetime: iso, title: iso }, (exact ? EXACT_DATE : DATE).format(new Date(iso)));

export const loading = (text = "Loading…") => h("p.loading", { role: "status" }, text);

export const empty = (title, ...hint) => h("div.empty", {}, h("strong", {}, title), h("p", {}, hint));

/** For an ApiError, a run's error or any Error. */
export const problem = (error, retry) =>
  h(
    "div.problem",
    { role: "alert" },
    h(
      "div",
      {},
      h("p", {}, error.message),
      error.request_id && h("p.small", {}, "Request ", h("code", {}, error.request_id)),
    ),
    retry && h("button", { type: "button", onclick: retry }, "Try again"),
  );

/** An element that holds what `render` resolves to. Its `reload()` keeps the old content until the new is there. */
export function loaded(render) {
  const element = h("div.stack", {}, loading());
  let newest = 0;
  element.reload = async () => {
    const turn = ++newest;
    const retry = () => fill(element, loading()).reload();
    const content = await render().catch((error) => problem(error, (error.isTemporary ?? true) && retry));
    if (turn === newest) fill(element, content);
  };
  element.reload();
  return element;
}
