// Started by test_javascript.py, against the graphs of tests/project.
import assert from "node:assert/strict";
import { createHmac, randomUUID } from "node:crypto";
import { once } from "node:events";
import { rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { test as nodeTest } from "node:test";
import { Client } from "@langchain/langgraph-sdk";
import { becomes } from "./support.mjs";

const { API_URL, TOKEN, STRANGERS_TOKEN, JWT_SECRET, WEBHOOK_URL, EFFECTS } = process.env;
const client = new Client({ apiUrl: API_URL, apiKey: null, defaultHeaders: { Authorization: `Bearer ${TOKEN}` } });
const { assistants, crons, runs, store, threads } = client;

const test = (name, body) => nodeTest(name, { timeout: 30_000 }, body);
const SPOKEN = Array.from({ length: 20 }, (_, number) => `w${number} `).join("");
const said = (content) => ({ messages: [{ type: "human", content }] });
const texts = (values) => values.messages.map((message) => message.content);
const newThread = async (options) => (await threads.create(options)).thread_id;

// Not the item itself: awaiting a message would wait for its end.
const next = (parts) => parts[Symbol.asyncIterator]().next();

async function collect(parts) {
  const all = [];
  for await (const part of parts) all.push(part);
  return all;
}

/** Keeps a graph inside a node until `release` is called. */
function hold() {
  const tag = randomUUID();
  writeFileSync(`${EFFECTS}/${tag}.hold`, "");
  return { tag, release: () => rmSync(`${EFFECTS}/${tag}.hold`, { force: true }) };
}

/** The same user's token, with another lifetime. */
function tokenFor(seconds) {
  const [header, payload] = TOKEN.split(".");
  const claims = { ...JSON.parse(Buffer.from(payload, "base64url")), exp: Math.ceil(Date.now() / 1000) + seconds };
  const signed = `${header}.${Buffer.from(JSON.stringify(claims)).toString("base64url")}`;
  return `${signed}.${createHmac("sha256", JWT_SECRET).update(signed).digest("base64url")}`;
}

function session(t, assistantId) {
  const thread = threads.stream({ assistantId });
  t.after(() => thread.close());
  return thread;
}

test("threads", async () => {
  const metadata = { topic: randomUUID() };
  const id = await newThread({ metadata });
  await assert.rejects(threads.create({ threadId: id }), { status: 409 });
  assert.deepEqual((await threads.update(id, { metadata: { seen: true } })).metadata, { ...metadata, seen: true });
  assert.deepEqual(await threads.search({ metadata, select: ["thread_id"] }), [{ thread_id: id }]);
  assert.equal(await threads.count({ metadata }), 1);
  await assert.rejects(new Client({ apiUrl: API_URL, apiKey: STRANGERS_TOKEN }).threads.get(id), { status: 404 });
  await assert.rejects(new Client({ apiUrl: API_URL, apiKey: null }).threads.get(id), { status: 401 });
  await threads.delete(id);
  await assert.rejects(threads.get(id), { status: 404 });
});

test("state, history and forks", async () => {
  const id = await newThread();
  await runs.wait(id, "chat", { input: said("one") });
  const { checkpoint } = await threads.getState(id);
  await threads.updateState(id, { values: said("edited"), asNode: "reply" });
  assert.deepEqual(texts((await threads.getState(id)).values), ["one", "one", "edited"]);
  assert.deepEqual(texts((await threads.getState(id, checkpoint)).values), ["one", "one"]);
  assert.deepEqual(texts((await threads.getState(id, checkpoint.checkpoint_id)).values), ["one", "one"]);
  const earlier = await threads.getHistory(id, { before: { configurable: checkpoint } });
  assert.deepEqual(earlier.map((state) => state.metadata.step), [0, -1]);
  assert.equal(texts(await runs.wait(id, "chat", { input: said("two"), checkpoint })).at(-1), "one | two");
});

test("streams tokens, and rejoins", async () => {
  const id = await newThread();
  let runId;
  const options = { input: said("hi"), streamMode: ["messages-tuple"], onRunCreated: (run) => (runId = run.run_id) };
  const parts = await collect(runs.stream(id, "tokens", options));
  assert.equal(parts.slice(1).map((part) => part.data[0].content).join(""), SPOKEN);
  assert.deepEqual(await collect(runs.joinStream(id, runId, { lastEventId: parts[9].id })), parts.slice(10));
});

test("stateless runs, and a failure", async () => {
  assert.deepEqual(texts(await runs.wait(null, "chat", { input: said("one") })), ["one", "one"]);
  assert.deepEqual(texts((await collect(runs.stream(null, "chat", { input: said("two") }))).at(-1).data), ["two", "two"]);
  await assert.rejects(runs.wait(null, "odd", { input: { how: "raise" } }), /ValueError: The graph failed/);
});

test("background runs", async () => {
  const [id, { tag, release }] = [await newThread(), hold()];
  const start = async (options) => (await runs.create(id, "steps", { input: { tag }, ...options })).run_id;
  const [first, second, third] = [await start(), await start(), await start()];
  await assert.rejects(start({ multitaskStrategy: "reject" }), { status: 409 });
  await runs.cancelMany({ threadId: id, runIds: [second] });
  await runs.cancel(id, first, true, "rollback");
  release();
  assert.equal((await runs.join(id, third)).log.length, 3);
  assert.equal((await runs.get(id, second)).status, "interrupted");
  assert.deepEqual((await runs.list(id)).map((run) => run.run_id), [third, second]);
});

test("an approval", async () => {
  const id = await newThread();
  const { __interrupt__: [asked] } = await runs.wait(id, "payment", { input: { tag: randomUUID() } });
  const command = { resume: { [asked.id]: true } };
  assert.deepEqual((await runs.wait(id, "payment", { command })).log, ["paid:100"]);
  await assert.rejects(runs.wait(id, "payment", { command }), { status: 409 });
});

test("the thread feed", async (t) => {
  const id = await newThread();
  const { run_id } = await runs.create(id, "chat", { input: said("one") });
  const seen = [];
  const leaving = new AbortController();
  t.after(() => leaving.abort());
  const options = { lastEventId: "-", streamMode: ["lifecycle", "state_update"], signal: leaving.signal };
  for await (const part of threads.joinStream(id, options)) {
    if (part.event === "metadata") seen.push(part.data);
    else assert.equal(part.event, "state_update");
    if (part.data.status === "run_done") break;
  }
  assert.deepEqual(seen, [{ run_id, attempt: 1 }, { status: "run_done", run_id }]);
});

test("threads.stream: tokens and output", async (t) => {
  const thread = session(t, "tokens");
  const { messages } = thread;
  await thread.run.start({ input: said("hi") });
  const [message, ...others] = await collect(messages);
  assert.deepEqual([await message.text, others], [SPOKEN, []]);
  assert.deepEqual(texts(await thread.output), ["hi", SPOKEN]);
});

test("threads.stream: subgraphs", async (t) => {
  const [thread, { tag, release }] = [session(t, "nested_chat"), hold()];
  await thread.run.start({ input: said(tag) });
  const { value: child } = await next(thread.subgraphs);
  const { value: message } = await next(child.messages);
  release(); // only now: the SDK closes a subscription that is still connecting when its run ends
  assert.deepEqual([child.name, await message.text], ["child", SPOKEN]);
});

test("threads.stream: an approved tool call", async (t) => {
  const [thread, { tag, release }] = [session(t, "reviewed_agent"), hold()];
  await thread.run.start({ input: said(`send ${tag}`) });
  await becomes(() => thread.interrupted, true);
  const [{ interruptId, namespace, payload }] = thread.interrupts;
  assert.deepEqual(payload.action_requests[0].args, { tag });
  await thread.input.respond({ interrupt_id: interruptId, namespace, response: { decisions: [{ type: "approve" }] } });
  const { value: call } = await next(thread.toolCalls);
  release();
  assert.deepEqual([call.name, call.input, await call.output], ["send", { tag }, `sent\0${tag}`]);
});

test("threads.stream: goes on with a new token when the first expires", async (t) => {
  const renewing = new Client({
    apiUrl: API_URL,
    apiKey: null,
    onRequest(url, init) {
      const headers = new Headers(init.headers);
      headers.set("Authorization", `Bearer ${tokenFor(2)}`);
      return { ...init, headers };
    },
  });
  const { tag, release } = hold();
  const thread = renewing.threads.stream({ assistantId: "tokens", onReconnect: release });
  t.after(() => thread.close());
  const { messages } = thread;
  await thread.run.start({ input: said(tag) });
  assert.deepEqual(await Promise.all((await collect(messages)).map((message) => message.text)), [SPOKEN]);
});

test("runs.stream: goes on with a new token when the first expires", async () => {
  const { tag, release } = hold();
  let requests = 0;
  const renewing = new Client({
    apiUrl: API_URL,
    apiKey: null,
    onRequest(url, init) {
      const headers = new Headers(init.headers);
      headers.set("Authorization", `Bearer ${tokenFor(requests ? 60 : 1)}`);
      if (requests++) release();
      return { ...init, headers };
    },
  });
  const options = { input: { tag }, streamMode: "updates" };
  const parts = await collect(renewing.runs.stream(await newThread(), "steps", options));
  assert.deepEqual(parts.slice(1).map((part) => Object.keys(part.data)), [["first"], ["second"], ["third"]]);
});

test("supersteps and copies", async () => {
  const supersteps = [{ updates: [{ values: said("imported"), asNode: "reply" }] }];
  const id = await newThread({ graphId: "chat", supersteps });
  const copy = (await threads.copy(id)).thread_id;
  assert.equal(texts(await runs.wait(copy, "chat", { input: said("new") })).at(-1), "imported | new");
  assert.deepEqual(texts((await threads.getState(id)).values), ["imported"]);
});

test("a batch, and deleting a run", async () => {
  const batch = await runs.createBatch(["a", "b"].map((text) => ({ assistantId: "chat", input: said(text) })));
  const outcomes = await Promise.all(batch.map((run) => runs.join(run.thread_id, run.run_id)));
  assert.deepEqual(outcomes.map(texts), [["a", "a"], ["b", "b"]]);

  const id = await newThread();
  await runs.wait(id, "chat", { input: said("one") });
  await runs.delete(id, (await runs.list(id))[0].run_id);
  assert.deepEqual(await runs.list(id), []);
});

test("crons", async () => {
  const threadId = await newThread();
  const yearly = { schedule: "0 9 1 7 *", timezone: "Asia/Tokyo", input: said("hi") };
  const [stateless, onThread] = [await crons.create("chat", yearly), await crons.createForThread(threadId, "chat", yearly)];
  assert.match(new Date(stateless.next_run_date).toISOString(), /-07-01T00:00:00/);
  assert.equal((await crons.update(stateless.cron_id, { enabled: false })).enabled, false);
  assert.deepEqual((await crons.search({ threadId })).map((cron) => cron.cron_id), [onThread.cron_id]);
  assert.equal(await crons.count(), 2);
  await Promise.all([stateless, onThread].map((cron) => crons.delete(cron.cron_id)));
  assert.equal(await crons.count(), 0);
});

test("a webhook", async (t) => {
  const receiver = createServer().listen(new URL(WEBHOOK_URL).port, "127.0.0.1");
  t.after(() => receiver.close());
  const delivered = once(receiver, "request");
  const { run_id } = await runs.create(await newThread(), "chat", { input: said("one"), webhook: WEBHOOK_URL });
  const [request, response] = await delivered;
  const body = await json(request);
  response.end();
  assert.deepEqual([body.run_id, body.status, texts(body.values)], [run_id, "success", ["one", "one"]]);
});

test("assistants", async () => {
  const metadata = { team: randomUUID() };
  const { assistant_id: id } = await assistants.create({ graphId: "nested_chat", name: "first", metadata });
  assert.equal((await assistants.update(id, { name: "second" })).version, 2);
  assert.deepEqual((await assistants.getVersions(id)).map((version) => version.name), ["second", "first"]);
  await assistants.setLatest(id, 1);
  assert.deepEqual((await assistants.search({ metadata })).map((one) => one.name), ["first"]);
  assert.equal(await assistants.count({ metadata }), 1);
  assert.ok((await assistants.getGraph(id, { xray: true })).nodes.some((node) => node.id === "child:speak"));
  assert.ok((await assistants.getSchemas(id)).input_schema.properties.messages);
  assert.deepEqual(Object.keys(await assistants.getSubgraphs(id)), ["child"]);
  assert.equal(texts(await runs.wait(null, id, { input: said("hi") })).at(-1), "I heard hi");
  await assistants.delete(id);
  await assert.rejects(assistants.get(id), { status: 404 });
});

test("the store", async () => {
  const namespace = [randomUUID(), "notes"];
  await store.putItem(namespace, "milk", { litres: 2 });
  assert.deepEqual((await store.getItem(namespace, "milk")).value, { litres: 2 });
  assert.deepEqual((await store.searchItems(namespace, { filter: { litres: 2 } })).items.map((item) => item.key), ["milk"]);
  assert.deepEqual((await store.listNamespaces({ prefix: namespace.slice(0, 1) })).namespaces, [namespace]);
  await store.deleteItem(namespace, "milk");
  assert.equal(await store.getItem(namespace, "milk"), null);
});
