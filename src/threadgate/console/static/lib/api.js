// Calls the public API with the viewer's token. URLs are relative to the page, so a mount prefix needs no setting.

import { parse } from "./json.js";
import { renew } from "./oidc.js";
import { account, save, signOut } from "./session.js";

export class ApiError extends Error {
  constructor(status, { detail, code, request_id }) {
    super(detail ?? `The gateway answered with the status ${status}.`);
    Object.assign(this, { status, code, request_id });
  }

  get isTemporary() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

export const unreachable = () => new ApiError(0, { detail: "The gateway cannot be reached." });

/** A template tag that keeps each value within one segment of the path. */
export function path(strings, ...values) {
  const dots = values.find((value) => value === "." || value === "..");
  if (dots) throw new Error(`A browser cannot send "${dots}" as an id.`);
  return String.raw(strings, ...values.map(encodeURIComponent));
}

export const get = (url, query) => call("GET", url, { query });
export const post = (url, body) => call("POST", url, { body });
export const put = (url, body) => call("PUT", url, { body });
export const remove = (url) => call("DELETE", url);

/** An account for these tokens. Throws if the gateway does not accept them. */
export async function identify(tokens) {
  if (!/^[\w.~+/=-]+$/.test(tokens.token)) throw new Error("That is not a token. Paste all of it, and nothing else.");
  return { ...tokens, identity: await call("GET", "caller", { as: tokens }) };
}

/** Every page of a list, up to about `most` entries. */
export async function getAll(url, query, most = Infinity) {
  const rows = [];
  while (rows.length < most) {
    const page = await get(url, { ...query, offset: rows.length });
    if (!page.length) break;
    rows.push(...page);
  }
  return rows;
}

async function call(method, url, options) {
  const response = await send(method, url, options);
  const text = await response.text().catch(() => Promise.reject(unreachable()));
  return text.trim() ? parse(text) : null;
}

export async function send(method, url, { as = account(), ...request } = {}) {
  const used = as.token;
  let response = await attempt(method, url, request, used);
  if (response.status === 401 && (as.token !== used || (await renewed(as)))) {
    response = await attempt(method, url, request, as.token);
  }
  if (response.ok) return response;
  const error = new ApiError(response.status, await response.json().catch(() => ({})));
  if (response.status === 401 && as === account()) signOut(error);
  throw error;
}

function attempt(method, url, { query = {}, body, headers, signal }, token) {
  const search = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value != null)));
  return fetch(search ? `${url}?${search}` : url, {
    method,
    signal,
    cache: "no-store",
    body: JSON.stringify(body),
    headers: { ...headers, authorization: `Bearer ${token}`, ...(body && { "content-type": "application/json" }) },
  }).catch(() => Promise.reject(unreachable()));
}

// A refresh token may be good for one use, so requests that fail together share one renewal.
let renewal = null;

function renewed(expired) {
  if (!expired.refreshToken) return false;
  renewal ??= renew(expired.refreshToken)
    .then((tokens) => {
      Object.assign(expired, tokens);
      save();
      return true;
    })
    .catch(() => false)
    .finally(() => (renewal = null));
  return renewal;
}
