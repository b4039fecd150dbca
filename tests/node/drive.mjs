// Drives a host with the official TypeScript SDK, and prints what it saw as JSON.
// Usage: node drive.mjs VERSION PROMPTS_JSON COMMAND...
import { spawn } from "node:child_process";
import { once } from "node:events";
import { Readable, Writable } from "node:stream";

const [versionText, promptsText, command, ...args] = process.argv.slice(2);
const version = Number(versionText);
const prompts = JSON.parse(promptsText);
const acp = await import(`@agentclientprotocol/sdk${version === 2 ? "/experimental/v2" : ""}`);
const place = { cwd: process.cwd(), mcpServers: [] };

/** Runs `work` against a new host process, and then kills that process. */
async function withHost(work) {
  const host = spawn(command, args, { stdio: ["pipe", "pipe", "inherit"] });
  const events = new EventTarget();
  const updates = [];
  const stream = acp.ndJsonStream(Writable.toWeb(host.stdin), Readable.toWeb(host.stdout));
  const app = acp
    .client({ name: "typescript-sdk" })
    .onRequest("session/request_permission", ({ params }) => {
      const { optionId } = params.options.find((option) => option.kind === "allow_once");
      return { outcome: { outcome: "selected", optionId } };
    })
    .onNotification("session/update", ({ params: { update } }) => {
      updates.push(update);
      events.dispatchEvent(new CustomEvent(update.state ?? update.sessionUpdate, { detail: update }));
    });
  const next = async (name) => (await once(events, name))[0].detail;
  try {
    return await app.connectWith(stream, async (agent) => {
      const info = version === 2 ? { info: { name: "typescript-sdk", version: "1" } } : {};
      await agent.request("initialize", { protocolVersion: version, ...info });
      const prompt = async (sessionId, blocks) => {
        const idle = version === 2 && next("idle");
        const response = await agent.request("session/prompt", { sessionId, prompt: blocks });
        return ((await idle) || response).stopReason;
      };
      return work({ agent, prompt, next, updates });
    });
  } finally {
    host.kill("SIGKILL");
    await once(host, "exit");
  }
}

const stops = [];
const { sessionId, live } = await withHost(async ({ agent, prompt, next, updates }) => {
  const { sessionId } = await agent.request("session/new", place);
  const typed = version === 2 ? { type: "id" } : {};
  const choice = { sessionId, configId: "model", value: "large", ...typed };
  await agent.request("session/set_config_option", choice);
  stops.push(await prompt(sessionId, prompts.work));
  next("agent_message_chunk").then(() => agent.notify("session/cancel", { sessionId }));
  stops.push(await prompt(sessionId, prompts.endless));
  return { sessionId, live: updates };
});

const seen = await withHost(async ({ agent, prompt, updates }) => {
  const { sessions } = await agent.request("session/list", {});
  await (version === 2
    ? agent.request("session/resume", { sessionId, ...place, replayFrom: { type: "start" } })
    : agent.request("session/load", { sessionId, ...place }));
  stops.push(await prompt(sessionId, prompts.config));
  await agent.request("session/delete", { sessionId });
  const gone = await agent.request("session/resume", { sessionId, ...place }).catch((e) => e.code);
  return { listed: sessions.length, reopened: updates, gone };
});
console.log(JSON.stringify({ live, stops, ...seen }));
