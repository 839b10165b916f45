import { useState } from "react";

interface Message {
  id?: string;
  type: string;
  content: string | { type: string; text?: unknown }[];
}

interface Props {
  messages: Message[];
  busy: boolean;
  error: unknown;
  /** What the graph is waiting to have approved, if anything. */
  request: unknown;
  /** `replacing` is the position of the message that was edited. */
  onSend: (text: string, replacing?: number) => void;
  onStop: () => void;
  onAnswer: (approved: boolean) => void;
}

function textOf({ content }: Message) {
  return typeof content === "string" ? content : content.map((block) => block.text ?? "").join("");
}

export function Conversation({ messages, busy, error, request, onSend, onStop, onAnswer }: Props) {
  const [draft, setDraft] = useState("");
  const [editing, setEditing] = useState<number>();

  function write(text: string, position?: number) {
    setDraft(text);
    setEditing(position);
  }

  return (
    <main>
      <ol aria-label="Messages" aria-busy={busy}>
        {messages.map((message, position) => (
          <li key={message.id ?? position} className={message.type}>
            <p>{textOf(message)}</p>
            {message.type === "human" && (
              <button disabled={busy} onClick={() => write(textOf(message), position)}>Edit</button>
            )}
          </li>
        ))}
      </ol>
      {request !== undefined && !busy && (
        <section aria-label="Approval">
          <pre>{JSON.stringify(request, null, 2)}</pre>
          <button onClick={() => onAnswer(true)}>Approve</button>
          <button onClick={() => onAnswer(false)}>Decline</button>
        </section>
      )}
      {error != null && <p role="alert">{error instanceof Error ? error.message : String(error)}</p>}
      <form
        onSubmit={(event) => {
          event.preventDefault();
          onSend(draft, editing);
          write("");
        }}
      >
        <input aria-label="Message" value={draft} onChange={(event) => setDraft(event.target.value)} required autoFocus />
        <button disabled={busy}>{editing === undefined ? "Send" : "Replace"}</button>
        {editing !== undefined && <button type="button" onClick={() => write("")}>Cancel</button>}
        {busy && <button type="button" onClick={() => onStop()}>Stop</button>}
      </form>
    </main>
  );
}
