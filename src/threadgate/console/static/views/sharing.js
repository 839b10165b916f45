// Who else may use a thread.

import { get, path, put, remove } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { account } from "../lib/session.js";
import { actions, button, checkbox, field } from "../parts/controls.js";
import { empty, loaded } from "../parts/status.js";

const PERMISSIONS = { run: "Send messages", resume: "Retry and answer", approve: "Approve", delete: "Delete" };

export function sharing({ url }) {
  const grantUrl = (user) => url + path`/grants/${user}`;
  const outcome = actions();
  const changing = (change) =>
    outcome.guard(async () => {
      await change();
      await element.reload();
      element.querySelector("input")?.focus();
    });

  const row = ({ user_id, permissions }) =>
    h(
      "li.spread",
      {},
      h("div", {}, h("b", {}, user_id), h("p.small", {}, permissions.join(", "))),
      Object.assign(
        button(
          "Remove",
          changing(() => remove(grantUrl(user_id))),
        ),
        { ariaLabel: `Remove ${user_id}` },
      ),
    );

  function form() {
    const user = h("input", { required: true, maxlength: 256, autocapitalize: "off", spellcheck: "false" });
    const boxes = Object.entries(PERMISSIONS).map(([value, label]) => checkbox(label, { value }));
    const ticked = () => boxes.filter((box) => box.input.checked).map((box) => box.input.value);
    const onsubmit = changing(() => put(grantUrl(user.value.trim()), { permissions: ["read", ...ticked()] }));
    return h(
      "form.stack",
      { onsubmit },
      field(`User id in ${account().identity.tenant_id}`, user),
      h("fieldset.checks", {}, h("legend", {}, "Besides reading, they may"), boxes),
      outcome,
      h("div.buttons", {}, h("button.primary", {}, "Share")),
    );
  }

  const element = loaded(async () => {
    const grants = await get(`${url}/grants`).catch((error) =>
      error.code === "not_allowed" ? null : Promise.reject(error),
    );
    if (!grants) return empty("Not your thread", "Only its owner can see and change who it is shared with.");
    return [grants.length ? h("ul.stack", {}, grants.map(row)) : h("p.small", {}, "Not shared with anyone."), form()];
  });
  return element;
}
