import { StrictMode, useState } from "react";
import { createRoot } from "react-dom/client";
import type { Connection } from "./connection";
import { RunScopedChat } from "./RunScopedChat";
import { ThreadScopedChat } from "./ThreadScopedChat";
import "./style.css";

const apiUrl = import.meta.env.VITE_THREADGATE_URL ?? "http://127.0.0.1:8000";
// The address holds the choices and the thread, so a reload comes back to the same conversation.
const address = new URLSearchParams(location.search);
const graph = address.get("graph") ?? "chat";
const hook = address.get("hook") ?? "run-scoped";

function App() {
  // A real application gets the token from its identity provider.
  const [token, setToken] = useState(sessionStorage.getItem("token"));
  const [threadId, setThreadId] = useState(address.get("thread"));

  function signIn(form: FormData) {
    sessionStorage.setItem("token", String(form.get("token")).trim());
    setToken(sessionStorage.getItem("token"));
  }

  function signOut() {
    sessionStorage.removeItem("token");
    location.search = "";
  }

  function onThreadId(id: string) {
    address.set("thread", id);
    history.replaceState(null, "", `?${address}`);
    setThreadId(id);
  }

  if (!token) {
    return (
      <form action={signIn}>
        <input name="token" type="password" aria-label="Token" placeholder="The token that threadgate dev printed" required />
        <button>Sign in</button>
      </form>
    );
  }

  const connection: Connection = { apiUrl, apiKey: token, assistantId: graph, threadId, onThreadId };
  return (
    <>
      <form className="choices">
        <select name="graph" aria-label="Graph" defaultValue={graph}>
          <option>chat</option>
          <option>payment</option>
        </select>
        <select name="hook" aria-label="Hook" defaultValue={hook}>
          <option value="run-scoped">@langchain/langgraph-sdk/react</option>
          <option value="thread-scoped">@langchain/react</option>
        </select>
        <button>New thread</button>
        <button type="button" onClick={signOut}>Sign out</button>
      </form>
      {hook === "thread-scoped" ? <ThreadScopedChat {...connection} /> : <RunScopedChat {...connection} />}
    </>
  );
}

createRoot(document.getElementById("root")!).render(
  <StrictMode>
    <App />
  </StrictMode>,
);
