import { useStream } from "@langchain/langgraph-sdk/react";
import type { Connection } from "./connection";
import { Conversation } from "./Conversation";

export function RunScopedChat(connection: Connection) {
  // reconnectOnMount rejoins a run after a reload. Editing needs the history, which has each message's checkpoint.
  const stream = useStream({ ...connection, reconnectOnMount: true, fetchStateHistory: { limit: 100 } });
  const { interrupt } = stream;

  function send(text: string, replacing?: number) {
    const message = { type: "human", content: text, id: crypto.randomUUID() };
    const edited = replacing === undefined ? undefined : stream.getMessagesMetadata(stream.messages[replacing]);
    stream.submit(
      { messages: [message] },
      {
        checkpoint: edited?.firstSeenState?.parent_checkpoint,
        optimisticValues: { messages: [...stream.messages.slice(0, replacing), message] },
      },
    );
  }

  return (
    <Conversation
      messages={stream.messages}
      busy={stream.isLoading}
      error={stream.error}
      request={interrupt?.value}
      onSend={send}
      onStop={stream.stop}
      // Naming the interrupt makes sure that the answer is for the request on the screen.
      onAnswer={(answer) => stream.submit(null, { command: { resume: { [interrupt!.id!]: answer } } })}
    />
  );
}
