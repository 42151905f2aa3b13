// node client.mjs RELEASE [--auto] [--one-call] [--after-delete] (URL | -- COMMAND...)
// Uses each feature that the server lists, and checks the results. A URL that ends in /sse means HTTP+SSE.
//   --auto          try 2026-07-28 first; release 2 only
//   --one-call      make only the call that reports progress
//   --after-delete  delete the session, and ping in it all the same

import assert from "node:assert";
import { parseArgs } from "node:util";
import { loadSdk } from "./sdk.mjs";

const options = { auto: { type: "boolean" }, "one-call": { type: "boolean" }, "after-delete": { type: "boolean" } };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const [release, target, ...args] = positionals;
const kind = !target.startsWith("http://") ? "stdio" : target.endsWith("/sse") ? "sse" : "streamableHttp";
const sdk = await loadSdk(release, "client", kind);

const transport = {
  stdio: () => new sdk.StdioClientTransport({ command: target, args, env: process.env }),
  sse: () => new sdk.SSEClientTransport(new URL(target)),
  streamableHttp: () => new sdk.StreamableHTTPClientTransport(new URL(target)),
}[kind]();
const supportsElicitation = !["1.4", "1.12"].includes(release);
const client = new sdk.Client(
  { name: "typescript-client", version: release },
  {
    capabilities: { sampling: {}, roots: {}, ...(supportsElicitation && { elicitation: {} }) },
    ...(values.auto && { versionNegotiation: { mode: "auto" } }),
  },
);
const sampled = { role: "assistant", model: "none", content: { type: "text", text: "sampled" } };
sdk.handle(client, "sampling/createMessage", "CreateMessage", () => sampled);
sdk.handle(client, "roots/list", "ListRoots", () => ({ roots: [] }));
if (supportsElicitation) sdk.handle(client, "elicitation/create", "Elicit", () => ({ action: "accept", content: { name: "Ada" } }));

async function call(name, toolArguments, expected, callOptions) {
  const result = await client.callTool({ name, arguments: toolArguments }, ...(release === "2" ? [callOptions] : [undefined, callOptions]));
  assert.match(JSON.stringify(result.content), expected);
}

const callLongOperation = () => call("trigger-long-running-operation", { duration: 0.3, steps: 3 }, /completed/, { onprogress() {} });

async function exerciseFeatures() {
  const names = (await client.listTools()).tools.map((tool) => tool.name);
  await Promise.all([callLongOperation(), call("echo", { message: "héllo 世界" }, /héllo 世界/)]);
  const more = [
    ["get-structured-content", { location: "Chicago" }, /temperature/],
    ["get-tiny-image", {}, /image\/png/],
    ["trigger-sampling-request", { prompt: "Hello" }, /sampled/],
    ["trigger-elicitation-request", {}, /Ada/],
  ];
  for (const [name, ...rest] of more) if (names.includes(name)) await call(name, ...rest);
  await client.getPrompt({ name: (await client.listPrompts()).prompts[0].name });
  await client.readResource({ uri: (await client.listResources()).resources[0].uri });
}

await client.connect(transport);
await (values["one-call"] ? callLongOperation() : exerciseFeatures());
const { sessionId } = transport;
await transport.terminateSession?.();
if (values["after-delete"]) {
  const late = new sdk.StreamableHTTPClientTransport(new URL(target), { sessionId });
  late.setProtocolVersion(transport.protocolVersion);
  await assert.rejects(late.send({ jsonrpc: "2.0", id: "late", method: "ping" }));
}
await client.close();
console.log("done");
