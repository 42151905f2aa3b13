// Parses the filter's text into terms, and matches them against lanes, calls and the items of the sections.

const escapeRegExp = (text) => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");

// One word of the filter, or `id X` or `event X`. IDs and numbers match whole; other text matches as a substring.
class FilterTerm {
  isSessionTerm = false; // no lane or call has it, so it is matched against their sessions, servers and callers

  constructor(field, value) {
    const pattern = escapeRegExp(value);
    const isWholeWord = field || /^\d+$/.test(value);
    this.field = field?.toLowerCase();
    this.idPattern = new RegExp(`^${pattern}$`, "i");
    this.textPattern = new RegExp(isWholeWord ? `(?<![\\w.])${field ? "id:? ['\"]?" : ""}${pattern}(?!\\w|\\.\\d)` : pattern, "i");
  }

  matchesId = (id) => id !== undefined && this.idPattern.test(id);
  matchesLabel = (text) => !!text && !this.field && this.textPattern.test(text);

  matchesLane(lane) {
    const isFrameMatch = (frame) =>
      (this.field !== "event" && (lane.id === undefined || frame.kind === "message") && this.matchesId(frame.id)) ||
      (this.field !== "id" && (this.matchesId(frame.event) || (frame.role === "resume" && this.matchesId(frame.cursor)))) ||
      (frame.kind !== "close" && this.matchesLabel(frame.label));
    return (
      (this.field !== "event" && this.matchesId(lane.id)) ||
      this.matchesLabel(lane.name) ||
      this.matchesLabel(lane.status) ||
      lane.pins.some((pin) => this.matchesLabel(`${pin.rule} ${pin.severity}`) || this.matchesId(pin.party)) ||
      lane.frames.some(isFrameMatch)
    );
  }

  matchesSession(session) {
    return !!session && this.matchesLabel([session.label, session.title, session.client, session.server, session.url].join(" "));
  }

  // Match the fields of `call` itself, which outlive its lane.
  matchesCall({ id, labels }) {
    return this.matchesId(id) || this.matchesLabel(labels.method) || this.matchesLabel(labels.tool) || this.matchesLabel(labels.status);
  }
}

const parseFilterTerms = (text) => [...text.matchAll(/(?:(id|event)(?::\s*|\s+))?(\S+)/gi)].map(([, field, value]) => new FilterTerm(field, value));

// The result of the filter for the current contents of `store`.
class FilterResult {
  #lanesBySession = new Map();

  constructor(store, text, isOnlyProblems, now) {
    this.store = store;
    this.terms = parseFilterTerms(text);
    this.isOnlyProblems = isOnlyProblems;
    this.isActive = isOnlyProblems || this.terms.length > 0;
    this.now = now;
    const lanes = this.terms.length ? [...store.sessions.values()].flatMap((session) => [...session.lanes.values()]) : [];
    for (const term of this.terms) {
      term.lanes = new Set(lanes.filter((lane) => term.matchesLane(lane)));
      term.isSessionTerm = !term.lanes.size && !store.calls.rows.some((call) => term.matchesCall(call));
    }
  }

  getLanes(session) {
    return this.#lanesBySession.get(session) ?? this.#lanesBySession.set(session, this.#filterLanes(session)).get(session);
  }

  #filterLanes(session) {
    const lanes = [...session.lanes.values()];
    if (!this.isActive) return lanes;
    const laneTerms = this.terms.filter((term) => !(term.isSessionTerm && term.matchesSession(session)));
    return lanes.filter((lane) => laneTerms.every((term) => term.lanes.has(lane)) && (!this.isOnlyProblems || lane.hasProblem || lane.isStalled(this.now)));
  }

  matchesCall(call) {
    return this.terms.every((term) =>
      term.isSessionTerm
        ? term.matchesLabel(`${call.labels.server} ${call.labels.caller}`) || term.matchesSession(this.store.sessions.get(call.sessionId))
        : term.matchesCall(call) || term.lanes.has(this.store.findLane(call.sessionId, call.laneKey)),
    );
  }
}

// Hide the items of the sections that lack one of `terms`. A matrix cell also has the text of its row and column.
function filterSections(terms) {
  const matchesText = (text) => terms.every((term) => term.textPattern.test(text));
  for (const item of document.querySelectorAll(".item")) item.hidden = terms.length > 0 && !matchesText(item.textContent);
  const [header, ...rows] = document.querySelectorAll(".matrix tr");
  const visibleColumns = new Set([0]);
  for (const row of rows) {
    const getCellText = (cell) => [row.cells[0], header.cells[cell.cellIndex], cell].map((part) => part.textContent).join(" ");
    const cells = [...row.cells].slice(1).filter((cell) => matchesText(getCellText(cell)));
    for (const cell of cells) visibleColumns.add(cell.cellIndex);
    row.hidden = !cells.length;
  }
  for (const cell of document.querySelectorAll(".matrix tr > *")) cell.hidden = !visibleColumns.has(cell.cellIndex);
}
