// node everything.mjs [streamableHttp|sse|stdio]
// The reference server has no option for its address, so it is pinned to a free loopback port here. It prints its URL.

import net from "node:net";

const transport = (process.argv[2] ??= "streamableHttp");
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function () {
  const path = transport === "sse" ? "sse" : "mcp";
  return listen.call(this, 0, "127.0.0.1", () => console.log(`http://127.0.0.1:${this.address().port}/${path}`));
};
await import("@modelcontextprotocol/server-everything/dist/index.js");
