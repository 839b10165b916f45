// The ways in: the identity provider, a pasted token, or the link that `threadgate dev` prints.

import { identify } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { leaveForProvider, provider, returnFromProvider } from "../lib/oidc.js";
import { signIn } from "../lib/session.js";
import { actions, button, field } from "../parts/controls.js";
import { problem } from "../parts/status.js";

const LINK = "#tokens=";
const LOOPBACK = ["127.0.0.1", "localhost", "[::1]"];

export const addressHasTokens = () => location.hash.startsWith(LINK);

/** The accounts that the address brings, if any. It is cleaned first, so that no token stays in it. */
export async function accountsFromAddress() {
  if (!addressHasTokens()) {
    const tokens = await returnFromProvider();
    return tokens && [await identify(tokens)];
  }
  const tokens = location.hash.slice(LINK.length).split(",");
  history.replaceState(null, "", location.pathname);
  // Anywhere else, a stranger's link could have someone type their secrets into the stranger's account.
  if (!LOOPBACK.includes(location.hostname)) throw new Error("A link with tokens works only on localhost.");
  return Promise.all(tokens.map((token) => identify({ token })));
}

export function signInPage(reason) {
  const outcome = fill(actions(), reason && problem(reason));
  const token = h("input", { type: "password", required: true, autocomplete: "off" });
  const paste = async () => {
    const bare = token.value.replace(/^\s*Bearer\s/i, "").replace(/[\s"']/g, "");
    signIn([await identify({ token: bare })]);
  };
  const viaProvider = provider.authorization_url
    ? button("Sign in with your organisation", outcome.guard(leaveForProvider), "primary")
    : problem(new Error("The gateway cannot reach the identity provider."), () => location.reload());
  return h(
    "main.welcome",
    {},
    h(
      "div.card.stack",
      {},
      h("h1.brand", {}, h("img", { src: "console/icon.svg", alt: "" }), "Threadgate"),
      h("p", {}, "Sign in to review approvals and follow your threads."),
      outcome,
      provider.client_id && viaProvider,
      h(
        "form.stack",
        { onsubmit: outcome.guard(paste) },
        field(provider.client_id ? "Or paste an access token" : "Access token", token),
        h(provider.client_id ? "button" : "button.primary", {}, "Use this token"),
      ),
      h("p.small", {}, "The token stays in this tab, and goes only to this gateway."),
    ),
  );
}
