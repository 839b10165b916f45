// Keeps what is on screen current: after the viewer's own changes at once, and after anyone else's within seconds.

const POLL_MILLISECONDS = 5000;
const changes = new EventTarget();

export const announceChange = () => changes.dispatchEvent(new Event("change"));

/** Announces only once the open view has closed: it would ask for what is gone, and be audited as refused. */
export function leaveAfterChange(hash) {
  addEventListener("hashchange", announceChange, { once: true });
  location.hash = hash;
}

/** Calls `refresh` now and from then on, one call at a time. A refusal stops it, since each one is audited. */
export function keepFresh(signal, refresh, onError = () => {}) {
  let running = false;
  let wanted = false;
  let refused = false;

  async function run() {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted && !signal.aborted) {
      wanted = refused = false;
      try {
        await refresh();
      } catch (error) {
        refused = !error.isTemporary;
        if (!signal.aborted) onError(error);
      }
    }
    running = false;
  }

  const poll = () => document.hidden || refused || running || run();
  const timer = setInterval(poll, POLL_MILLISECONDS);
  signal.addEventListener("abort", () => clearInterval(timer));
  document.addEventListener("visibilitychange", poll, { signal });
  changes.addEventListener("change", () => refused || run(), { signal });
  run();
  return run;
}
