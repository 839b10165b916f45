// The authorization code flow with PKCE, as a public client.

const KEY = "threadgate.sign-in";
const REDIRECT_URI = location.origin + location.pathname;
export const provider = JSON.parse(document.querySelector("meta[name=sign-in]").content);

const base64url = (bytes) =>
  btoa(String.fromCharCode(...new Uint8Array(bytes)))
    .replaceAll("+", "-")
    .replaceAll("/", "_")
    .replaceAll("=", "");
const random = () => base64url(crypto.getRandomValues(new Uint8Array(32)));

export async function leaveForProvider() {
  if (!isSecureContext) throw new Error("Signing in needs the console to be served over https.");
  const attempt = { state: random(), verifier: random(), hash: location.hash };
  sessionStorage.setItem(KEY, JSON.stringify(attempt));
  const url = new URL(provider.authorization_url);
  const parameters = {
    ...provider.parameters,
    response_type: "code",
    client_id: provider.client_id,
    redirect_uri: REDIRECT_URI,
    scope: provider.scope,
    state: attempt.state,
    code_challenge: base64url(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(attempt.verifier))),
    code_challenge_method: "S256",
  };
  for (const [name, value] of Object.entries(parameters)) url.searchParams.set(name, value);
  location.assign(url);
}

/** The tokens, if the provider has just sent the browser back here. */
export async function returnFromProvider() {
  const answer = new URLSearchParams(location.search);
  if (!answer.has("code") && !answer.has("error")) return null;
  const attempt = JSON.parse(sessionStorage.getItem(KEY));
  sessionStorage.removeItem(KEY);
  history.replaceState(null, "", REDIRECT_URI + (attempt?.hash ?? ""));
  if (!attempt || answer.get("state") !== attempt.state) throw new Error("That sign-in was not started in this tab.");
  if (answer.has("error")) throw refusal(Object.fromEntries(answer));
  return exchange({
    grant_type: "authorization_code",
    code: answer.get("code"),
    redirect_uri: REDIRECT_URI,
    code_verifier: attempt.verifier,
  });
}

export async function renew(refreshToken) {
  const renewed = await exchange({ grant_type: "refresh_token", refresh_token: refreshToken });
  return { ...renewed, refreshToken: renewed.refreshToken ?? refreshToken };
}

async function exchange(grant) {
  if (!provider.token_url) throw new Error("The gateway cannot reach the identity provider.");
  const body = new URLSearchParams({ ...grant, client_id: provider.client_id });
  const response = await fetch(provider.token_url, { method: "POST", body, credentials: "omit" }).catch(() => {
    throw new Error(`The identity provider cannot be reached, or does not allow the origin ${location.origin}.`);
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok || !answer.access_token) throw refusal(answer);
  return { token: answer.access_token, refreshToken: answer.refresh_token };
}

const refusal = ({ error, error_description }) =>
  new Error(`The identity provider refused: ${error_description ?? error ?? "it gave no reason"}`);
