// The frame around every section, and the way from an address to its section.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { keepFresh } from "../lib/freshness.js";
import { account, accounts, may, signOut, switchTo } from "../lib/session.js";
import { button, select } from "../parts/controls.js";
import { empty } from "../parts/status.js";
import { audit } from "./audit.js";
import { inbox } from "./inbox.js";
import { threads } from "./threads.js";
import { usage } from "./usage.js";

const MOST_COUNTED = 20;
// `open(signal)` gives {element, show}, and `show({id, query, signal})` gives the element that takes the focus.
const SECTIONS = [
  { name: "approvals", title: "Approvals", needs: ["thread:read", "thread:approve"], open: inbox },
  { name: "threads", title: "Threads", needs: ["thread:read"], open: threads },
  { name: "audit", title: "Audit", needs: ["tenant:admin"], open: audit },
  { name: "usage", title: "Usage", needs: ["tenant:admin"], open: usage },
];

export function shell(signal) {
  const sections = SECTIONS.filter(({ needs }) => needs.some(may));
  const links = new Map(sections.map(({ name, title }) => [name, h("a", { href: `#/${name}` }, title)]));
  const main = h("main", { tabindex: -1 });
  let current = {};
  let leaveItem = () => {};

  function route() {
    const [, name, id, search] = location.hash.match(/^#\/([^/?]*)\/?([^?]*)\??(.*)$/) ?? [];
    const section = sections.find((one) => one.name === name);
    if (!section) {
      history.replaceState(null, "", `#/${home(sections)}`);
      return route();
    }
    leaveItem();
    if (current.name !== name) {
      current.leave?.();
      const [whileOpen, leave] = lifetime(signal);
      current = { name, leave, ...section.open(whileOpen) };
      fill(main, current.element);
      document.title = `${section.title} · Threadgate`;
      for (const [linked, link] of links) link.ariaCurrent = linked === name ? "page" : null;
    }
    const [whileShown, leave] = lifetime(signal);
    leaveItem = leave;
    return current.show({ id: decoded(id), query: new URLSearchParams(search), signal: whileShown });
  }

  if (sections.length) {
    route();
    addEventListener("hashchange", () => route().focus(), { signal });
  } else {
    fill(main, empty("Nothing to show", "This token has none of thread:read, thread:approve and tenant:admin."));
  }
  links.get("approvals")?.append(pendingCount(signal));
  return [
    button("Skip to the content", () => main.focus(), "skip"),
    h(
      "header.bar",
      {},
      h("span.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), h("span", {}, "Threadgate")),
      h("nav", { "aria-label": "Sections" }, [...links.values()]),
      h(
        "div.account",
        {},
        whoAmI(),
        button("Sign out", () => signOut()),
      ),
    ),
    main,
  ];
}

const home = (sections) => (may("thread:run") && may("thread:read") ? "threads" : sections[0].name);

function lifetime(parent) {
  const controller = new AbortController();
  return [AbortSignal.any([parent, controller.signal]), () => controller.abort()];
}

function decoded(id) {
  try {
    return decodeURIComponent(id);
  } catch {
    return id;
  }
}

function pendingCount(signal) {
  const count = h("span.count");
  keepFresh(signal, async () => {
    const { length } = await get("approvals", { status: "pending", limit: MOST_COUNTED + 1 });
    count.textContent = length > MOST_COUNTED ? `${MOST_COUNTED}+` : length || "";
  });
  return count;
}

function whoAmI() {
  const nameOf = ({ identity: { user_id, tenant_id } }) => `${user_id} · ${tenant_id}`;
  if (accounts().length === 1) return h("span.small", { title: nameOf(account()) }, nameOf(account()));
  const withRoles = (one) =>
    one.identity.roles.length ? `${nameOf(one)} (${one.identity.roles.join(", ")})` : nameOf(one);
  const onchange = ({ target }) => {
    switchTo(Number(target.value));
    document.querySelector(".account select").focus();
  };
  const choices = accounts().map((one, index) => [index, withRoles(one)]);
  return select(choices, accounts().indexOf(account()), { "aria-label": "Signed in as", onchange });
}
