// The people signed in in this tab. sessionStorage survives a reload, and ends with the tab.

const KEY = "threadgate.session";
const state = JSON.parse(sessionStorage.getItem(KEY)) ?? { accounts: [], index: 0 };
let listener = () => {};

export const accounts = () => state.accounts;
export const account = () => state.accounts[state.index];
export const may = (permission) => account().identity.permissions.includes(permission);
export const save = () => sessionStorage.setItem(KEY, JSON.stringify(state));

/** `callback` gets the error that ended a session, if one did. */
export function onSessionChange(callback) {
  listener = callback;
}

export function signIn(signedIn, index = 0, reason = undefined) {
  Object.assign(state, { accounts: signedIn, index });
  save();
  listener(reason);
}

export const switchTo = (index) => signIn(state.accounts, index);
export const signOut = (reason) => signIn([], 0, reason);
