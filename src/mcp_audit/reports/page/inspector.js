// The frames of the selected lane, as a table.

const FRAMES_PER_PAGE = 100;

// Return a one-line description of `frame`.
function describeFrame(frame, lane) {
  if (frame.kind === "close") {
    if (frame.clean && frame.label === "server") return frame.early ? "stream ended by the server before the result" : "end of the response";
    const action = getShape(frame) === "cut" && !frame.clean ? "cut" : "closed";
    return frame.label === "unknown" ? `connection ${action}` : `connection ${action} by the ${frame.label}`;
  }
  if (frame.kind === "fault") return `fault: ${frame.label}`;
  if (frame.role === "resume") {
    const previousClose = lane.findConnection(frame)?.previousClose;
    const retrySuffix = previousClose?.retry === undefined ? "" : ` (retry ${formatDuration(previousClose.retry)})`;
    return previousClose ? `resume after ${formatDuration(frame.t - previousClose.t)}${retrySuffix}` : "resume";
  }
  return [
    frame.label,
    frame.tool,
    frame.id !== undefined && `(id ${frame.id})`,
    frame.batch && `and ${frame.batch - 1} more in a batch`,
    frame.status >= 300 && !frame.label.startsWith("HTTP") && `with HTTP ${frame.status}`,
    frame.retry !== undefined && `(retry ${formatDuration(frame.retry)})`,
    frame.intent && `(probing: ${frame.intent})`,
  ].filter(Boolean).join(" ");
}

function createFrameCells(frame, lane, pins) {
  const sender = getSender(frame);
  const eventId = frame.role === "resume" ? `Last-Event-ID: ${frame.cursor}` : frame.event;
  const createPinButton = (pin) => createHtml("button", { class: `pill ${pin.severity}`, click: () => showFinding(pin) }, `⚑ ${pin.rule}`);
  const showFault = () => {
    const item = findFaultItem(frame, lane.session);
    if (item) showItem(item);
  };
  return [
    createHtml("td", { class: "figure" }, createHtml("button", { class: "bare" }, formatTime(frame.t))),
    createHtml("td", { class: `sender ${sender}` }, sender === "unknown" ? "" : sender),
    createHtml(
      "td",
      {},
      describeFrame(frame, lane),
      frame.replayed && createPill("idle", "replayed"),
      frame.isUndelivered && createPill("doubtful", "not delivered"),
      frame.from === "proxy" && createPill("proxy", "delivered by the fault"),
      frame.kind === "fault" && createHtml("button", { class: "pill proxy", click: showFault }, "Show the outcome"),
      pins.map(createPinButton),
    ),
    createHtml("td", { class: "event-id", title: eventId }, eventId),
    createHtml("td", { class: "figure" }, frame.size ? formatBytes(frame.size) : ""),
  ];
}

// Updates its elements in place, so that new frames leave the scroll position, the selection and the focus alone.
class Inspector {
  rows = new Map(); // by frame
  table = document.querySelector(".frames");

  constructor(view) {
    this.view = view;
    this.drawPager = createPager(getElement("frame-pager"), ["Earlier", "Later", "Latest"], "frames", (page) => {
      view.selectLane(view.lane, view.lane.frames[page * FRAMES_PER_PAGE]);
      saveLocation();
    });
    enableArrowKeys(this.table, ".bare");
  }

  drawFrames() {
    const { lane, frame, extensions } = this.view;
    getElement("inspector").hidden = !lane;
    reconcileChildren(getElement("payload-slot"), [lane && frame && extensions.frame?.(frame)].filter(Boolean));
    if (!lane) return this.table.querySelector("tbody").replaceChildren();
    const page = Math.floor(Math.max(0, lane.frames.indexOf(frame)) / FRAMES_PER_PAGE);
    const lastPage = Math.max(0, Math.ceil(lane.frames.length / FRAMES_PER_PAGE) - 1);
    const frames = lane.frames.slice(page * FRAMES_PER_PAGE, (page + 1) * FRAMES_PER_PAGE);
    const pinsByFrame = new Map(frames.map((candidate) => [candidate, new Map()]));
    const until = page < lastPage ? frames.at(-1).t : Infinity;
    for (const pin of lane.pins.filter(({ t }) => t >= frames[0]?.t && t <= until).slice(0, 500)) {
      pinsByFrame.get(lane.findPinFrame(pin))?.set(pin.key, pin);
    }
    this.rows = new Map(frames.map((candidate) => [candidate, this.renderRow(candidate, lane, pinsByFrame.get(candidate))]));
    updateText(getElement("lane-name"), lane.name);
    updateElement(getElement("lane-links"), [lane.session.id, lane.key, lane.status], () => createLaneLinks(lane));
    reconcileChildren(this.table.querySelector("tbody"), [...this.rows.values()]);
    setTabStop(this.table, ".bare", this.rows.get(frame)?.querySelector(".bare"));
    this.drawPager(page, lastPage, page * FRAMES_PER_PAGE, frames.length, lane.frames.length);
    if (frame !== this.scrolledFrame) this.scrollToRow(this.rows.get(frame));
    this.scrolledFrame = frame;
  }

  renderRow(frame, lane, pins) {
    const selectFrame = ({ target }) => {
      if (target.matches("button.pill")) return;
      this.view.selectLane(lane, frame);
      saveLocation();
    };
    const row = this.rows.get(frame) ?? createHtml("tr", { click: selectFrame });
    row.classList.toggle("selected", frame === this.view.frame);
    updateElement(row, [frame.isUndelivered, ...pins.keys()], () => createFrameCells(frame, lane, [...pins.values()]));
    return row;
  }

  // Scroll the table, never the page.
  scrollToRow(row) {
    const { scrollTop, clientHeight } = this.table;
    if (row && (row.offsetTop < scrollTop + 30 || row.offsetTop + row.offsetHeight > scrollTop + clientHeight)) {
      this.table.scrollTop = row.offsetTop - clientHeight / 2;
    }
  }
}
