// node server.mjs RELEASE [MODE]
// A small server whose tools are named as in server-everything. Over HTTP it prints its URL. The modes:
//   sessions  sessions, with an event store (the default)     stateless  no sessions, JSON responses
//   sse       the old HTTP+SSE transport                      modern     2026-07-28 and older; release 2 only
//   stdio

import { randomUUID } from "node:crypto";
import http from "node:http";
import { setTimeout as sleep } from "node:timers/promises";
import { loadSdk } from "./sdk.mjs";

const [release, mode = "sessions"] = process.argv.slice(2);
const sdk = await loadSdk(release, "server", ["sse", "stdio"].includes(mode) ? mode : "streamableHttp");

const text = (text) => ({ content: [{ type: "text", text }] });
const tool = (name, properties) => ({ name, description: name, inputSchema: { type: "object", properties } });
const TOOLS = [
  tool("echo", { message: { type: "string" } }),
  tool("trigger-long-running-operation", { duration: { type: "number" }, steps: { type: "number" } }),
];
const CONFIRM = { message: "Go on?", requestedSchema: { type: "object", properties: { name: { type: "string" } } } };

function createServer({ era } = {}) {
  const capabilities = { tools: {}, prompts: {}, resources: {} };
  const server = new sdk.Server({ name: "typescript-server", version: release }, { capabilities });
  const on = (...handlerArguments) => sdk.handle(server, ...handlerArguments);
  const elicitationTools = era === "modern" ? [tool("trigger-elicitation-request", {})] : [];
  on("tools/list", "ListTools", () => ({ tools: [...TOOLS, ...elicitationTools] }));
  on("tools/call", "CallTool", async ({ params }, context) => {
    if (params.name === "echo") return text(`Echo: ${params.arguments.message}`);
    if (params.name === "trigger-elicitation-request") {
      const content = sdk.acceptedContent(context.mcpReq.inputResponses, "confirm");
      const inputRequests = { confirm: sdk.inputRequired.elicit(CONFIRM) };
      return content ? text(`Hello, ${content.name}`) : sdk.inputRequired({ inputRequests });
    }
    const notify = context.mcpReq?.notify ?? context.sendNotification ?? ((notification) => server.notification(notification));
    const [{ duration, steps }, progressToken] = [params.arguments, params._meta?.progressToken];
    for (let progress = 1; progress <= steps; progress++) {
      await sleep((1000 * duration) / steps);
      if (progressToken === undefined) continue;
      await notify({ method: "notifications/progress", params: { progressToken, progress, total: steps } });
    }
    return text("Long running operation completed ✓");
  });
  on("prompts/list", "ListPrompts", () => ({ prompts: [{ name: "simple-prompt" }] }));
  on("prompts/get", "GetPrompt", () => ({ messages: [{ role: "user", content: { type: "text", text: "Hello" } }] }));
  on("resources/list", "ListResources", () => ({ resources: [{ uri: "note://one", name: "one" }] }));
  on("resources/read", "ReadResource", ({ params }) => ({ contents: [{ uri: params.uri, text: "one" }] }));
  return server;
}

class Store {
  events = [];

  async storeEvent(stream, message) {
    this.events.push({ id: randomUUID(), stream, message });
    return this.events.at(-1).id;
  }

  async replayEventsAfter(last, { send }) {
    const index = this.events.findIndex(({ id }) => id === last);
    const resumed = this.events[index].stream;
    for (const { id, stream, message } of this.events.slice(index + 1)) {
      if (stream === resumed && message.jsonrpc) await send(id, message);
    }
    return resumed;
  }
}

const sessions = new Map();

async function connectServer(transport) {
  const server = createServer();
  server.onclose = () => sessions.delete(transport.sessionId);
  await server.connect(transport);
  return transport;
}

const handlers = {
  sessions: () => async (request, response) => {
    const id = request.headers["mcp-session-id"];
    if (id && !sessions.has(id)) return response.writeHead(404).end();
    const options = { sessionIdGenerator: randomUUID, eventStore: new Store(), retryInterval: 200 };
    options.onsessioninitialized = (issued) => sessions.set(issued, transport);
    const transport = sessions.get(id) ?? (await connectServer(new sdk.StreamableHTTPServerTransport(options)));
    await transport.handleRequest(request, response);
  },
  stateless: () => async (request, response) => {
    if (request.method !== "POST") return response.writeHead(405, { allow: "POST" }).end();
    const transport = await connectServer(new sdk.StreamableHTTPServerTransport({ enableJsonResponse: true }));
    await transport.handleRequest(request, response);
  },
  sse: () => async (request, response) => {
    if (request.method === "GET") {
      const transport = new sdk.SSEServerTransport("/messages", response);
      sessions.set(transport.sessionId, transport);
      return connectServer(transport);
    }
    const transport = sessions.get(new URLSearchParams(request.url.split("?")[1]).get("sessionId"));
    return transport ? transport.handlePostMessage(request, response) : response.writeHead(404).end();
  },
  modern: () => sdk.toNodeHandler(sdk.createMcpHandler(createServer)),
};

if (mode === "stdio") {
  await (sdk.serveStdio ? sdk.serveStdio(createServer) : connectServer(new sdk.StdioServerTransport()));
} else {
  const listener = http.createServer(handlers[mode]()).listen(0, "127.0.0.1", () => {
    console.log(`http://127.0.0.1:${listener.address().port}/${mode === "sse" ? "sse" : "mcp"}`);
  });
}
