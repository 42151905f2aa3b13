// Turns the report page into the dashboard: polls for updates and adds the controls.

const POLL_MS = 300;
const config = JSON.parse(getElement("config").textContent);
const token = new URLSearchParams(location.search).get("token");
const OFFLINE_MESSAGE = "mcp-audit has stopped or is not responding. The page shows the last data received.";
const offlineBanner = createHtml("p", { id: "offline", class: "card row", role: "alert", hidden: true }, OFFLINE_MESSAGE);
const pendingCommands = new Set();
let armedFaults = [];

const buildUrl = (path, query = {}) => `${path}?${new URLSearchParams({ token, ...query })}`;

async function sendRequest(path, query, options) {
  const response = await fetch(buildUrl(path, query), options).catch(() => null);
  setOffline(!response || response.status === 403); // after a restart on the same port, the token is invalid
  if (isOffline()) throw new Error(OFFLINE_MESSAGE);
  if (!response.ok) throw new Error(await response.text());
  return response;
}

const isOffline = () => !offlineBanner.hidden;

function setOffline(offline) {
  if (offline === isOffline()) return;
  offlineBanner.hidden = !offline;
  getElement("downloads").hidden = offline;
  for (const button of queryAll("[data-command]")) button.disabled = offline;
  if (config.kinds) getElement("armed").hidden = offline;
}

// Send `command`, unless an equal one is in flight.
async function sendCommand(command, fields = {}, successMessage = "") {
  const body = new URLSearchParams(fields);
  const key = `${command}?${body}`;
  if (pendingCommands.has(key)) return;
  pendingCommands.add(key);
  await sendRequest(`/api/${command}`, {}, { method: "POST", body }).then(() => showNotice(successMessage), (error) => showNotice(error.message));
  pendingCommands.delete(key);
}

function createCommandButton(text, command, attributes = {}) {
  const click = (event) => isRepeatedClick(event) || command();
  return createHtml("button", { "data-command": true, disabled: isOffline(), click, ...attributes }, text);
}

// Indent JSON textually: parsing and serializing would round large numbers and drop duplicate keys.
function indentJson(text) {
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const makeNewline = () => `\n${"  ".repeat(depth)}`;
  return text.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (jsonToken) => {
    depth += ["{", "["].includes(jsonToken) - ["}", "]"].includes(jsonToken);
    if (["{", "[", ","].includes(jsonToken)) return jsonToken + makeNewline();
    if (["}", "]"].includes(jsonToken)) return makeNewline() + jsonToken;
    return jsonToken === ":" ? ": " : jsonToken.trim();
  });
}

function renderPayload(frame) {
  if (["close", "fault", "process"].includes(frame.kind)) return null;
  if (renderPayload.number === frame.number) return renderPayload.element;
  const element = createHtml("div", { class: "payload", tabindex: 0, role: "region", "aria-label": "Payload" });
  const showPayload = ({ head, body = "" }) => {
    const text = frame.kind === "event" ? body.replace(/(?<=^data: ).*/gm, indentJson) : indentJson(body);
    element.replaceChildren(...[head, text.trim()].filter(Boolean).map((part) => createHtml("pre", {}, part)));
  };
  sendRequest(`/api/frames/${frame.number}`).then((response) => response.json()).then(showPayload, (error) => {
    showPayload({ head: error.message });
    if (isOffline()) renderPayload.number = null; // retry on the next redraw
  });
  Object.assign(renderPayload, { number: frame.number, element });
  return element;
}

function createCutButton(lane) {
  const { exchange } = lane.open.request;
  const click = () => {
    sendCommand("cut", { exchange });
    view.selectLane(lane); // keep this lane selected
  };
  return createCommandButton("cut", click, { "aria-label": `Cut ${lane.name}` });
}

const isExpiryArmed = (session) => armedFaults.some(({ expiredSession }) => expiredSession === session?.label);

// Return the specs of the armed faults, without the expiries of sessions that have ended.
function listArmedSpecs() {
  const hasEnded = (label) => view.store.sessions.values().some((session) => session.label === label && session.over);
  return armedFaults
    .filter(({ expiredSession }) => !expiredSession || !hasEnded(expiredSession))
    .map(({ spec, expiredSession }) => (expiredSession ? `expire-session:session=${expiredSession}` : spec));
}

function createExpireButton(session) {
  if (!session.named || session.over) return null;
  if (isExpiryArmed(session)) return createPill("proxy", "expires at its next request");
  return createCommandButton("Expire session", () => sendCommand("expire", { session: session.label }, "Its next request gets 404."));
}

// Show `section.markup`, unless the user has selected text in `section`.
// It comes from the server's templates, which escape all text from traffic.
function replaceSection(section) {
  const selection = getSelection();
  if (section.markup === section.shownMarkup || (!selection.isCollapsed && section.contains(selection.anchorNode))) return false;
  const getCards = () => [...section.querySelectorAll("details")];
  const open = new Map(getCards().map((card) => [card.dataset.key, card.open]));
  preserveFocus(section, () => {
    section.innerHTML = section.shownMarkup = section.markup;
    for (const card of getCards()) card.open = open.get(card.dataset.key) ?? card.open;
    refreshLinks();
  });
  return true;
}

let isLoaded = false;
let version = 0;
let summarizedRowCount = 0; // the number of timeline rows that the sections cover

// Fetch and apply one update. Return whether all timeline rows are loaded.
async function fetchUpdate() {
  const { store } = view;
  const update = await (await sendRequest("/api/update", { row: store.nextRowIndex, call: store.calls.nextIndex, version })).json();
  const hasPendingLane = update.now !== view.now && view.visibleLanes?.some((lane) => lane.open || lane.status === "pending");
  store.loadRows(update.timeline);
  store.evictOldestRows();
  view.now = update.now;
  version = update.version;
  if (update.summary) {
    for (const [id, markup] of Object.entries(update.summary.sections)) getElement(id).markup = markup;
    armedFaults = update.summary.armed ?? [];
    summarizedRowCount = update.summary.rows;
  }
  if (config.kinds) drawArmedFaults(listArmedSpecs());
  const hasNewSection = queryAll("section, #latest").filter(replaceSection).length > 0;
  const findings = getElement("findings");
  if (findings.markup === findings.shownMarkup) dropWithdrawnPins(summarizedRowCount);
  const isUpToDate = store.nextRowIndex >= update.total;
  const hasNewRows = update.timeline.rows.length > 0 || update.timeline.calls.rows.length > 0;
  const mayHaveStalledLane = config.kinds && getElement("only-problems").checked;
  if (update.summary || hasNewSection || hasNewRows || hasPendingLane || mayHaveStalledLane) {
    applyFilter();
    refreshLinks();
  }
  if (isUpToDate && !isLoaded) {
    isLoaded = true;
    if (!restoreLane() && !config.kinds && !view.hasUserSelection) showInitialLane();
    revealLocation();
  }
  return isUpToDate;
}

async function pollUpdates() {
  let delayMs = POLL_MS;
  try {
    if (!document.hidden && !(await fetchUpdate())) delayMs = 0;
  } catch (error) {
    if (!isOffline()) showNotice(error.message, 4000);
    delayMs = 2000;
  }
  setTimeout(pollUpdates, delayMs);
}

view.extensions = { frame: renderPayload };
if (config.kinds) {
  Object.assign(view.extensions, { isFollowing: true, lane: createCutButton, session: createExpireButton, getSessionState: isExpiryArmed });
  getElement("timeline").before(createFaultForm(config.kinds, sendCommand));
  getElement("follow").addEventListener("input", ({ target }) => {
    Object.assign(view, { hasUserSelection: !target.checked, page: null });
    view.drawTimeline();
    saveLocation();
  });
}
const downloads = Object.entries(config.downloads).sort().map(([format, name]) =>
  createHtml("a", { href: buildUrl(`/reports/${format}`), download: name }, name),
);
getElement("filter").before(createHtml("details", { id: "downloads" }, createHtml("summary", {}, "Download"), createHtml("div", { class: "card" }, downloads)));
enableMenuDismissal(getElement("downloads"));
document.querySelector("main").prepend(offlineBanner);
getElement("timeline").hidden = false;
pollUpdates();
