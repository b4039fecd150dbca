// Carries standard input and output over one of the TypeScript SDK's remote transports.
// Usage: ACP_HOST_TOKEN=... node remote.mjs URL
import { Readable, Writable } from "node:stream";
import { ndJsonStream } from "@agentclientprotocol/sdk";
import { createHttpStream } from "@agentclientprotocol/sdk/experimental/http-client";
import { createWebSocketStream } from "@agentclientprotocol/sdk/experimental/ws-client";
import { WebSocket } from "ws";

const url = process.argv[2];
const headers = { Authorization: `Bearer ${process.env.ACP_HOST_TOKEN}` };
const remote = url.startsWith("ws")
  ? createWebSocketStream(url, { headers, WebSocket })
  : createHttpStream(url, { headers });
const local = ndJsonStream(Writable.toWeb(process.stdout), Readable.toWeb(process.stdin));
await Promise.all([local.readable.pipeTo(remote.writable), remote.readable.pipeTo(local.writable)]);
