// Started by test_react.py, once for each hook.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Client } from "@langchain/langgraph-sdk";
import { chromium } from "playwright-core";
import { becomes, eventually } from "./support.mjs";

const { SITE, API_URL, TOKEN, HOOK, CHROMIUM } = process.env;
const client = new Client({ apiUrl: API_URL, apiKey: TOKEN });
const browser = await chromium.launch({ executablePath: CHROMIUM, args: ["--disable-gpu", "--disable-quic"] });
after(() => browser.close());

// The demo's model repeats what it is told, at fifty words a second.
const words = (count) => Array.from({ length: count }, (_, number) => `w${number}`).join(" ");
const reply = (text, earlier) =>
  `You said: "${text}". ${earlier ? `Before that you said: "${earlier}".` : "That was your first message here."}`;

async function open(t, graph, token = TOKEN) {
  const page = await browser.newPage();
  const crashes = [];
  page.on("pageerror", (error) => crashes.push(error.message));
  t.after(() => page.close());
  const click = (name, nth = 0) => page.getByRole("button", { name, exact: true }).nth(nth).click();
  await page.goto(`${SITE}/?graph=${graph}&hook=${HOOK}`);
  await page.getByLabel("Token").fill(token);
  await click("Sign in");

  const shown = () => page.locator("li p").allTextContents();
  const busy = () => page.getByLabel("Messages").getAttribute("aria-busy");
  const threadId = () => new URL(page.url()).searchParams.get("thread");
  return {
    page,
    click,
    shown,
    threadId,
    runStatuses: async () => (await client.runs.list(threadId())).map((run) => run.status),
    async say(text, button = "Send") {
      await page.getByLabel("Message", { exact: true }).fill(text);
      await click(button);
    },
    /** Waits for a reply that has got as far as `word`, and is not finished. */
    async midway(word) {
      await eventually(async () => assert.match((await shown()).at(-1), new RegExp(`^You said.* ${word} .*w\\d+ $`)));
      await becomes(busy, "true");
    },
    async settlesOn(messages) {
      await becomes(async () => [await shown(), await busy()], [messages, "false"]);
      assert.deepEqual([...crashes, ...(await page.getByRole("alert").allTextContents())], []);
    },
  };
}

test("chats, and edits a turn", async (t) => {
  const app = await open(t, "chat");
  await app.say("one");
  await app.settlesOn(["one", reply("one")]);
  await app.say("two");
  await app.settlesOn(["one", reply("one"), "two", reply("two", "one")]);

  await app.click("Edit", 1);
  await app.say("<b>deux</b>", "Replace");
  const edited = ["one", reply("one"), "<b>deux</b>", reply("<b>deux</b>", "one")];
  await app.settlesOn(edited);
  await app.page.reload();
  await app.settlesOn(edited);
  await app.say("three");
  await app.settlesOn([...edited, "three", reply("three", "<b>deux</b>")]);

  await app.click("Edit", 0);
  await app.say("un", "Replace");
  await app.settlesOn(["un", reply("un")]);
});

test("goes on streaming after a reload", async (t) => {
  const app = await open(t, "chat");
  await app.say("one");
  await app.settlesOn(["one", reply("one")]);
  await app.say(words(400));
  await app.midway("w5");
  await app.page.reload();
  await app.midway("w10");
  await app.settlesOn(["one", reply("one"), words(400), reply(words(400), "one")]);
  assert.deepEqual(await app.runStatuses(), ["success", "success"]);
});

for (const reloading of [false, true]) {
  test(`stops a run${reloading ? " after a reload" : ""}, and starts again`, async (t) => {
    const app = await open(t, "chat");
    await app.say(words(3000));
    await app.midway("w5");
    if (reloading) {
      await app.page.reload();
      await app.midway("w10");
    }
    await app.click("Stop");
    await becomes(app.runStatuses, ["interrupted"]);
    await app.settlesOn([words(3000)]);
    await app.click("Edit");
    await app.say("shorter", "Replace");
    await app.settlesOn(["shorter", reply("shorter")]);
  });
}

test("approves after a reload, and declines", async (t) => {
  const app = await open(t, "payment");
  const request = app.page.getByLabel("Approval");
  await app.say("pay");
  assert.match(await request.textContent(), /"payee": "Example Ltd"/);
  await app.page.reload();
  await app.click("Approve");
  const paid = ["pay", "Paid 100 to Example Ltd."];
  await app.settlesOn(paid);
  await becomes(() => request.count(), 0);

  await app.say("again");
  await app.click("Decline");
  await app.settlesOn([...paid, "again", "Nothing was paid."]);
  assert.equal((await client.threads.get(app.threadId())).status, "idle");
});

test("shows why a token is refused", async (t) => {
  const app = await open(t, "chat", "not-a-token");
  await app.say("one");
  assert.match(await app.page.getByRole("alert").textContent(), /401/);
});
