/** The options that both hooks share. */
export interface Connection {
  apiUrl: string;
  /** The user's own JWT. The hooks send it as X-Api-Key. */
  apiKey: string;
  assistantId: string;
  threadId: string | null;
  onThreadId: (threadId: string) => void;
}
