// node oauth_client.mjs RELEASE [--auto] [--steps STEP,...] URL
// Logs in to tests/support/oauth_server.py without a browser, runs the steps and prints "done". RELEASE is 1.32 or 2.
// HTTP_PROXY applies to every request, including the authorization request.
//   --auto   try 2026-07-28 first; release 2 only
//   --steps  default: call,refresh,step-up
//     call      call a tool
//     stream    call a tool that reports progress for 0.3 s
//     parallel  make three such calls concurrently
//     refresh   make the server expire the access token, then call a tool
//     step-up   call the tool that needs a further scope

import assert from "node:assert";
import { randomUUID } from "node:crypto";
import { setGlobalProxyFromEnv } from "node:http";
import { parseArgs } from "node:util";
import { loadSdk } from "./sdk.mjs";

const REDIRECT_URI = "http://127.0.0.1/callback"; // never requested: the code is read from the Location header

const options = { auto: { type: "boolean" }, steps: { type: "string", default: "call,refresh,step-up" } };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const [release, url] = positionals;
const sdk = await loadSdk(release, "client", "streamableHttp");
setGlobalProxyFromEnv();

const stored = {};
const authProvider = {
  redirectUrl: REDIRECT_URI,
  clientMetadata: {
    client_name: "typescript-client",
    redirect_uris: [REDIRECT_URI],
    grant_types: ["authorization_code", "refresh_token"],
    response_types: ["code"],
    token_endpoint_auth_method: "none",
  },
  state: () => randomUUID(),
  clientInformation: () => stored.client,
  saveClientInformation: (client) => void (stored.client = client),
  tokens: () => stored.tokens,
  saveTokens: (tokens) => void (stored.tokens = tokens),
  codeVerifier: () => stored.verifier,
  saveCodeVerifier: (verifier) => void (stored.verifier = verifier),
  discoveryState: () => stored.discovery,
  saveDiscoveryState: (discovery) => void (stored.discovery = discovery),
  invalidateCredentials(kind) {
    for (const key of kind === "all" ? Object.keys(stored) : [kind]) delete stored[key];
  },
  async redirectToAuthorization(authorizationUrl) {
    let location = String(authorizationUrl);
    for (let count = 0; count < 5 && !location.startsWith(REDIRECT_URI); count++) {
      const response = await fetch(location, { redirect: "manual" });
      location = response.headers.get("location");
      assert(location, `the authorization request got HTTP ${response.status}`);
    }
    stored.callback = new URL(location).searchParams;
  },
};

let client, transport, currentStep;

// The SDK throws after it has started an authorization. The application finishes it and repeats the operation.
async function retryAfterLogin(operation) {
  for (let attempt = 1; ; attempt++) {
    try {
      return await operation();
    } catch (error) {
      const { callback } = stored;
      delete stored.callback;
      if (attempt === 3) throw error;
      if (callback) await transport.finishAuth(release === "2" ? callback : callback.get("code"));
      else if (currentStep === "step-up" && /after trying upscoping/.test(error.message)) await prepareStepUp();
      else throw error;
    }
  }
}

// Release 1.32 answers insufficient_scope with a refresh, which cannot add a scope, and then fails. It starts an
// authorization only without a refresh token, and after a successful request has reset its loop guard. Only the
// step "step-up" has this workaround, so that a sweep of the other steps measures the SDK.
async function prepareStepUp() {
  await client.ping();
  delete stored.tokens.refresh_token;
}

async function connect() {
  transport = new sdk.StreamableHTTPClientTransport(new URL(url), { authProvider });
  const negotiation = values.auto ? { versionNegotiation: { mode: "auto" } } : {};
  client = new sdk.Client({ name: "typescript-client", version: release }, negotiation);
  await client.connect(transport);
}

async function callTool(name, toolArguments, expected, callOptions) {
  const rest = release === "2" ? [callOptions] : [undefined, callOptions];
  const result = await retryAfterLogin(() => client.callTool({ name, arguments: toolArguments }, ...rest));
  assert.match(JSON.stringify(result.content), expected);
}

const callEcho = () => callTool("echo", { message: "hello" }, /hello/);
const callLongOperation = () => callTool("trigger-long-running-operation", { duration: 0.3, steps: 3 }, /completed/, { onprogress() {} });
const handlers = {
  call: callEcho,
  stream: callLongOperation,
  parallel: () => Promise.all([1, 2, 3].map(callLongOperation)),
  refresh: () => callTool("expire-token", {}, /expired/).then(callEcho),
  "step-up": () => callTool("write", {}, /written/),
};

await retryAfterLogin(connect);
for (currentStep of values.steps.split(",")) await handlers[currentStep]();
await transport.terminateSession?.();
await client.close();
console.log("done");
