// Shows the sign-in page or the console, and starts afresh whenever the viewer changes.

import { fill } from "./lib/dom.js";
import { account, onSessionChange, signIn, signOut } from "./lib/session.js";
import { shell } from "./views/shell.js";
import { accountsFromAddress, addressHasTokens, signInPage } from "./views/sign-in.js";

let viewer = new AbortController();

function render(reason) {
  viewer.abort();
  viewer = new AbortController();
  fill(document.body, account() ? shell(viewer.signal) : signInPage(reason));
}

async function start() {
  viewer.abort();
  let arrived;
  try {
    arrived = await accountsFromAddress();
  } catch (error) {
    return signOut(error);
  }
  if (arrived) signIn(arrived);
  else render();
}

onSessionChange(render);
addEventListener("hashchange", () => addressHasTokens() && start());
start();
