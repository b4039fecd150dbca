// The baseline: a minimal agent on the official TypeScript SDK, which stores nothing.
// It runs in a folder that has the SDK. Usage: node typescript.mjs WORDS_FILE
import { readFileSync } from "node:fs";
import { Readable, Writable } from "node:stream";
import * as acp from "@agentclientprotocol/sdk";

const words = JSON.parse(readFileSync(process.argv[2], "utf8"));

acp
  .agent({ name: "baseline" })
  .onRequest("initialize", () => ({ protocolVersion: 1 }))
  .onRequest("session/new", () => ({ sessionId: "sess_00000000000000000000" }))
  .onRequest("session/prompt", async ({ params: { sessionId, prompt }, client }) => {
    const { chunks } = JSON.parse(prompt[0].text);
    for (let i = 0; i < chunks; i++) {
      const content = { type: "text", text: words[i % words.length] };
      const update = { sessionUpdate: "agent_message_chunk", content };
      await client.notify("session/update", { sessionId, update });
    }
    return { stopReason: "end_turn" };
  })
  .connect(acp.ndJsonStream(Writable.toWeb(process.stdout), Readable.toWeb(process.stdin)));
