// The agent of tests/backends/agents/on_sdk.py, on the official TypeScript SDK.
// Usage: node agent.mjs VERSION
import { randomUUID } from "node:crypto";
import { Readable, Writable } from "node:stream";

const v2 = process.argv[2] === "2";
const acp = await import(`@agentclientprotocol/sdk${v2 ? "/experimental/v2" : ""}`);
const options = [
  { optionId: "yes", name: "Yes", kind: "allow_once" },
  { optionId: "no", name: "No", kind: "reject_once" },
];
const entries = [{ content: "Edit", priority: "high", status: "completed" }];
let model = "small";
let turns = 0;
let cancel;

function config() {
  const choices = ["small", "large"].map((value) => ({ value, name: value }));
  const option = { name: "Model", type: "select", currentValue: model, options: choices };
  return { configOptions: [{ [v2 ? "configId" : "id"]: "model", ...option }] };
}

async function turn(client, { sessionId, prompt }, number) {
  const cancelled = new Promise((resolve) => (cancel = resolve));
  const send = (sessionUpdate, fields) =>
    client.notify("session/update", { sessionId, update: { sessionUpdate, ...fields } });
  const say = (text, kind = "agent_message_chunk") =>
    send(kind, { messageId: `${kind}-${number}`, content: { type: "text", text } });
  const asked = prompt.at(-1).text;
  if (v2) {
    await send("user_message", { messageId: `user-${number}`, content: prompt });
    await send("state_update", { state: "running" });
  }
  if (asked === "wait") {
    await say("waiting");
    await cancelled;
    await say(", stopped");
  } else if (asked !== "work") {
    await say(`${model} heard: ${prompt.map((block) => block.text).join("")}`);
  } else {
    const toolCall = { toolCallId: "call-1" };
    await say("Hmm", "agent_thought_chunk");
    await send(v2 ? "tool_call_update" : "tool_call", { ...toolCall, title: "Edit a.txt", kind: "edit" });
    const about = v2 ? { title: "Edit?", subject: { type: "tool_call", toolCall } } : { toolCall };
    const { outcome } = await client.request("session/request_permission", { sessionId, options, ...about });
    await send("tool_call_update", { ...toolCall, status: "completed" });
    await (v2 ? send("plan_update", { plan: { type: "items", planId: "main", entries } }) : send("plan", { entries }));
    await say("You said ");
    await say(outcome.optionId);
  }
  const stopReason = asked === "wait" ? "cancelled" : "end_turn";
  if (v2) await send("state_update", { state: "idle", stopReason });
  return { stopReason };
}

const info = { name: "typescript", version: "1" };
acp
  .agent({ name: info.name })
  .onRequest("initialize", () =>
    v2 ? { protocolVersion: 2, info, capabilities: { session: {} } } : { protocolVersion: 1, agentInfo: info },
  )
  .onRequest("session/new", () => ({ sessionId: randomUUID(), ...config() }))
  .onRequest("session/set_config_option", ({ params }) => {
    model = params.value;
    return config();
  })
  .onRequest("session/prompt", ({ client, params }) => {
    const ending = turn(client, params, ++turns);
    return v2 ? { messageId: `user-${turns}` } : ending;
  })
  .onNotification("session/cancel", () => cancel())
  .connect(acp.ndJsonStream(Writable.toWeb(process.stdout), Readable.toWeb(process.stdin)));
