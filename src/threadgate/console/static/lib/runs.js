// Follows a run to its end, through broken connections, deploys and expired tokens.

import { ApiError, get, path, send, unreachable } from "./api.js";
import { parse } from "./json.js";

export const isOpen = (run) => run.status === "pending" || run.status === "running";

export async function followRun({ thread_id, run_id }, signal, onEvent, onConnection) {
  const url = path`threads/${thread_id}/runs/${run_id}`;
  let lastId = "-1";
  for (let pause = 250; !signal.aborted; pause = Math.min(2 * pause, 5000)) {
    try {
      const response = await send("GET", `${url}/stream`, { headers: { "last-event-id": lastId }, signal });
      onConnection(true);
      for await (const { event, data, id } of eventsOf(response)) {
        lastId = id ?? lastId;
        onEvent(event, parse(data));
      }
      if (!isOpen(await get(url))) return;
    } catch (error) {
      if (error.code === "run_not_found") return; // it was rolled back
      if (!(error instanceof ApiError && error.isTemporary)) throw error;
      onConnection(false);
    }
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

// EventSource cannot send an Authorization header.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let line = "";
  let fields = {};
  while (true) {
    const { done, value } = await reader.read().catch(() => Promise.reject(unreachable()));
    if (done) return;
    const [first, ...others] = value.split("\n");
    line += first;
    for (const next of others) {
      const colon = line.indexOf(": ");
      if (colon > 0) fields[line.slice(0, colon)] = line.slice(colon + 2);
      if (line === "") {
        if (fields.data) yield fields;
        fields = {};
      }
      line = next;
    }
  }
}
