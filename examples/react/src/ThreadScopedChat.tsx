import { useStream } from "@langchain/react";
import { useState } from "react";
import type { Connection } from "./connection";
import { Conversation } from "./Conversation";

export function ThreadScopedChat(connection: Connection) {
  // The hook would show a half-written reply for ever, though the thread does not keep it. So a stop mounts it anew.
  const [stops, setStops] = useState(0);
  return <Chat key={stops} connection={connection} onStopped={() => setStops(stops + 1)} />;
}

function Chat({ connection, onStopped }: { connection: Connection; onStopped: () => void }) {
  const stream = useStream(connection);
  const { client, threadId, interrupt } = stream;

  async function checkpointBefore(messageId?: string) {
    const history = await client.threads.getHistory<{ messages?: { id?: string }[] }>(threadId!, { limit: 100 });
    const first = history.findLast((state) => state.values.messages?.some((message) => message.id === messageId));
    return first?.parent_checkpoint?.checkpoint_id ?? undefined;
  }

  async function send(text: string, replacing?: number) {
    const forkFrom = replacing === undefined ? undefined : await checkpointBefore(stream.messages[replacing].id);
    await stream.submit({ messages: [{ type: "human", content: text }] }, { forkFrom });
  }

  // stream.stop() cancels only a run that was submitted since the page loaded.
  async function stop() {
    await client.runs.cancelMany({ threadId: threadId!, status: "all" });
    const [newest] = await client.runs.list(threadId!, { limit: 1 });
    await client.runs.join(threadId!, newest.run_id);
    onStopped();
  }

  return (
    <Conversation
      messages={stream.messages}
      busy={stream.isLoading}
      error={stream.error}
      request={interrupt?.value}
      onSend={send}
      onStop={stop}
      onAnswer={(answer) => stream.respond(answer, { interruptId: interrupt!.id })}
    />
  );
}
