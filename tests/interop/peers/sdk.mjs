// One way to load each release of the TypeScript SDK: 1.4, 1.12, 1.17, 1.32 or 2.

const PACKAGES = { "1.4": "sdk-1.4", "1.12": "sdk-1.12", "1.17": "sdk-1.17", "1.32": "@modelcontextprotocol/sdk" };

async function importAll(...names) {
  return Object.assign({}, ...(await Promise.all(names.map((name) => import(name)))));
}

// `side` is "client" or "server". `transport` is "streamableHttp", "sse" or "stdio".
export async function loadSdk(release, side, transport) {
  if (release === "2") {
    const more = transport === "stdio" ? [`${side}/stdio`] : side === "server" ? ["node"] : [];
    const sdk = await importAll(...[side, ...more].map((name) => `@modelcontextprotocol/${name}`));
    const handle = (peer, method, _, handler) => peer.setRequestHandler(method, handler);
    return { ...sdk, StreamableHTTPServerTransport: sdk.NodeStreamableHTTPServerTransport, handle };
  }
  const files = [`${side}/index`, `${side}/${transport}`, "types"];
  const sdk = await importAll(...files.map((file) => `${PACKAGES[release]}/${file}.js`));
  return { ...sdk, handle: (peer, _, name, handler) => peer.setRequestHandler(sdk[`${name}RequestSchema`], handler) };
}
