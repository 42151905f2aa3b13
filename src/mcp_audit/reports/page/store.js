// Groups the timeline's rows (see timeline.py) into sessions, their lanes, and each lane's frames.

const MAX_ROW_COUNT = 600000; // beyond this, the dashboard evicts its oldest lanes, as the proxy does
const MAX_RECENT_FRAME_COUNT = 20000;
const STALL_MS = 5000; // a pending call without a frame for this long counts as trouble
const SUBSCRIPTION_METHOD = "subscriptions/listen";

// Equal to the `data-key` of the finding's card.
const getFindingKey = (rule, { party, severity, server, group }) => [rule, party, severity, server, group].join(" ");

class Lane {
  frames = [];
  pins = []; // findings
  connections = [];
  status = null;
  hasFault = false;
  isFailed = false;

  constructor(key, session) {
    this.key = key;
    this.session = session;
    this.name = key === 0 ? "other messages" : "earlier stream";
  }

  get open() {
    const last = this.connections.at(-1);
    return this.key !== 0 && last && !last.close ? last : null;
  }

  get hasProblem() {
    return this.hasFault || this.pins.length > 0 || !!this.isResumed || this.isFailed || ["broken", "failed"].includes(this.status);
  }

  isStalled(now) {
    return this.status === "pending" && this.name !== SUBSCRIPTION_METHOD && now - this.frames.at(-1)?.t > STALL_MS;
  }

  addFrame(frame) {
    if (!this.frames.length && this.key !== 0) this.initializeFromFrame(frame);
    if (frame.login) [this.name, this.session.client] = [`OAuth ${frame.login}`, "OAuth client"];
    this.frames.push(frame);
    if (frame.kind === "request") {
      this.connections.push({ request: frame, close: null, previousClose: this.connections.at(-1)?.close });
      if (frame.role === "resume") this.isResumed = true;
    } else if (frame.kind === "close") this.closeConnection(frame);
    else if (frame.kind === "fault") this.hasFault = true;
    else if (frame.kind === "event" && this.findConnection(frame)?.close) frame.isUndelivered = true;
  }

  initializeFromFrame(frame) {
    if (frame.role === "listen") this.name = "GET stream";
    else if (frame.role === "resume") this.name = "resume of an unknown event";
    else if (frame.kind === "request" || frame.kind === "message") {
      this.name = frame.tool ? `${frame.label} ${frame.tool}` : frame.label;
      this.id = frame.id;
      if (frame.id !== undefined) this.status ??= "pending";
    }
  }

  findConnection(frame) {
    return this.connections.findLast((connection) => connection.request.exchange === frame.exchange);
  }

  // After a cut, the client has the events up to the cursor. Any later ones reached only the proxy.
  closeConnection(frame) {
    const connection = this.findConnection(frame);
    if (connection) connection.close = frame;
    if (frame.label !== "proxy" || frame.cursor === undefined) return;
    const events = this.frames.slice(-200).filter((candidate) => candidate.exchange === frame.exchange && candidate.event);
    for (const event of events.slice(events.findLastIndex((candidate) => candidate.event === frame.cursor) + 1)) {
      event.isUndelivered = true;
    }
  }

  // Return the frame for `pin`: the event at its offset, else its party's frame at that time, else the exchange's last frame.
  findPinFrame(pin) {
    const isCandidate = (frame) => frame.exchange === pin.exchange && frame.t <= pin.t && frame.kind !== "fault";
    const hasSameOffset = (frame) => isCandidate(frame) && frame.offset === pin.offset;
    if (pin.offset !== undefined) return (pin.frame ??= this.frames.findLast(hasSameOffset));
    const isFromParty = (frame) => isCandidate(frame) && frame.t === pin.t && getSender(frame) === pin.party && getShape(frame);
    return this.frames.findLast(isFromParty) ?? this.frames.findLast(isCandidate);
  }
}

function getSender(frame) {
  if (frame.kind === "close") return frame.label;
  return frame.from ?? { request: "client", fault: "proxy" }[frame.kind] ?? "server";
}

class Store {
  sessions = new Map();
  nextRowIndex = 0; // the index of the next row that the dashboard requests
  droppedCount = 0;
  rowCount = 0;
  calls = new CallStore();
  version = 0;
  #recentFrames = []; // the frames that a `withheld` row may refer to
  #withheldFrames = new Map(); // by row index

  findLane(sessionId, key) {
    return this.sessions.get(sessionId)?.lanes.get(key);
  }

  // Load the rows of one run, or the next rows of the dashboard's single run.
  loadRows({ first, title, offset, rows, calls }, run = 0) {
    this.calls.loadCalls(calls, run);
    if (rows.length || calls.rows.length) this.version++;
    this.droppedCount += Math.max(0, first - this.nextRowIndex);
    for (let index = Math.max(0, this.nextRowIndex - first); index < rows.length; index++) {
      rows[index][1] += offset;
      this.addRow(rows[index], first + index, run, title);
    }
    this.nextRowIndex = Math.max(this.nextRowIndex, first + rows.length);
  }

  addRow([kind, t, sessionId, key, exchange, label, attributes], number, run, title) {
    const id = `${run}:${sessionId}`;
    if (!this.sessions.has(id)) this.sessions.set(id, { id, title, label: "", lanes: new Map(), open: new Set(), findingKeys: new Set() });
    const session = this.sessions.get(id);
    if (kind === "session") return Object.assign(session, attributes, { label });
    if (kind === "withdrawal") return this.removePin(session, exchange, label, attributes);
    if (kind === "withheld" || kind === "delivered") return this.setWithheld(attributes.row, kind === "withheld");
    if (!session.lanes.has(key)) session.lanes.set(key, new Lane(key, session));
    const lane = session.lanes.get(key);
    if (kind === "fate") {
      lane.status = label;
      lane.isFailed ||= !!attributes?.failed;
    } else if (kind === "finding") {
      lane.pins.push({ t, exchange, rule: label, number, key: getFindingKey(label, attributes), ...attributes });
      session.findingKeys.add(lane.pins.at(-1).key);
    } else {
      const frame = { kind, t, exchange, label, number, ...attributes };
      lane.addFrame(frame);
      this.#recentFrames[number % MAX_RECENT_FRAME_COUNT] = frame;
    }
    if (kind === "request" || kind === "close") session.open[lane.open ? "add" : "delete"](lane);
    if (kind === "fault") session.hasFault = true;
    if (kind !== "fate") this.rowCount++;
  }

  setWithheld(number, isWithheld) {
    const frame = isWithheld ? this.#recentFrames[number % MAX_RECENT_FRAME_COUNT] : this.#withheldFrames.get(number);
    if (frame?.number !== number) return;
    frame.isUndelivered = isWithheld;
    if (isWithheld) this.#withheldFrames.set(number, frame);
    else this.#withheldFrames.delete(number);
    if (this.#withheldFrames.size > MAX_RECENT_FRAME_COUNT) this.#withheldFrames.delete(this.#withheldFrames.keys().next().value);
  }

  // Removes the pin of one withdrawn violation. Other violations of the rule keep theirs.
  removePin(session, exchange, rule, attributes) {
    const key = getFindingKey(rule, attributes);
    const matches = (pin) => pin.exchange === exchange && pin.key === key;
    const lanes = [...session.lanes.values()];
    const lane = lanes.findLast(({ pins }) => pins.some(matches));
    if (!lane) return;
    lane.pins.splice(lane.pins.findLastIndex(matches), 1);
    this.rowCount--;
    if (!lanes.some(({ pins }) => pins.some((pin) => pin.key === key))) session.findingKeys.delete(key);
  }

  // Remove the pins of withdrawn findings.
  // `keys` are those of the findings when the timeline had `count` rows.
  retainPins(keys, count) {
    for (const session of this.sessions.values()) {
      if (session.findingKeys.isSubsetOf(keys)) continue;
      const lanes = [...session.lanes.values()];
      for (const lane of lanes) lane.pins = lane.pins.filter((pin) => keys.has(pin.key) || pin.number >= count);
      session.findingKeys = new Set(lanes.flatMap((lane) => lane.pins.map((pin) => pin.key)));
      this.version++;
    }
  }

  evictOldestRows() {
    if (this.rowCount <= MAX_ROW_COUNT) return;
    const oldestIndex = this.nextRowIndex - MAX_ROW_COUNT * 0.8;
    this.rowCount = 0;
    for (const [id, session] of this.sessions) {
      for (const [key, lane] of session.lanes) {
        lane.frames = lane.frames.filter((frame) => frame.number >= oldestIndex);
        lane.connections = lane.connections.filter(({ close }) => !close || close.number >= oldestIndex);
        lane.pins = lane.pins.filter((pin) => pin.t >= lane.frames[0]?.t);
        this.rowCount += lane.frames.length + lane.pins.length;
        if (!lane.frames.length && !lane.open) session.lanes.delete(key);
      }
      if (!session.lanes.size) this.sessions.delete(id);
    }
    this.droppedCount = Math.max(this.droppedCount, oldestIndex);
  }
}
