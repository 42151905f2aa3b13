// The timeline: a list of sessions, and the lanes of one of them, a page at a time.

const LANES_PER_PAGE = 12;
const MAX_SESSION_COUNT = 200;

const getSessionName = (session) => (session.named ? `session ${session.label}` : session.transport === "stdio" ? "stdio" : "no session ID");

// Return the score that decides which lane is selected initially.
const getRelevance = (lane) =>
  4 * lane.pins.some((pin) => pin.severity === "error") + 2 * (lane.hasFault || !!lane.isResumed) + lane.hasProblem;

class TimelineView {
  store = new Store();
  session = null;
  lane = null;
  frame = null;
  page = null; // null follows the newest lanes
  hasUserSelection = false; // the user has selected a lane or a page, so the dashboard stops following traffic
  now = 0;
  extensions = {}; // the dashboard's additions to a lane, a session and a frame
  inspector = new Inspector(this);

  constructor() {
    this.drawPager = createPager(getElement("pager"), ["Earlier", "Later", "Latest"], "streams", (page) => {
      Object.assign(this, { page: page === this.lastPage && this.extensions.isFollowing ? null : page, hasUserSelection: true });
      this.drawTimeline();
    });
    enableArrowKeys(getElement("sessions"), "button");
    enableArrowKeys(getElement("lanes"), ".lane > button");
  }

  getFilter() {
    const [text, isOnlyProblems] = [getElement("filter").value, getElement("only-problems").checked];
    const now = this.extensions.isFollowing ? this.now : Infinity;
    const signature = JSON.stringify([text, isOnlyProblems, this.store.version, isOnlyProblems && now]);
    if (signature !== this.filterSignature) this.filter = new FilterResult(this.store, text, isOnlyProblems, now);
    this.filterSignature = signature;
    return this.filter;
  }

  filterLanes(session) {
    return this.getFilter().getLanes(session);
  }

  findRelevantLane(lanes) {
    let [best, score] = [null, -1];
    for (const lane of lanes) if (getRelevance(lane) > score) [best, score] = [lane, getRelevance(lane)];
    return best;
  }

  selectLane(lane, frame = null) {
    Object.assign(this, { session: lane.session, lane, frame, hasUserSelection: true });
    this.drawTimeline();
  }

  // Navigate to the most relevant lane of `sessions`.
  showSessions(sessions) {
    const filter = this.getFilter();
    const best = this.findRelevantLane(sessions.flatMap((session) => filter.getLanes(session)));
    if (best) this.navigateToLane(best);
    else this.drawTimeline();
  }

  navigateToLane(lane, frame = null) {
    const lanes = this.filterLanes(lane.session);
    const page = Math.floor(lanes.indexOf(lane) / LANES_PER_PAGE);
    this.page = this.extensions.isFollowing && (page + 1) * LANES_PER_PAGE >= lanes.length ? null : page;
    this.selectLane(lane, frame);
    this.scrollToSession();
  }

  // Scroll the session list, not the page, to the selected session.
  scrollToSession() {
    const [list, { button }] = [getElement("sessions"), this.session];
    if (!button) return;
    const [outer, inner] = [list, button].map((element) => element.getBoundingClientRect());
    if (inner.top < outer.top || inner.bottom > outer.bottom) list.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
    if (inner.left < outer.left || inner.right > outer.right) list.scrollLeft += inner.left - outer.left;
  }

  findPin(predicate) {
    for (const session of this.store.sessions.values()) {
      for (const lane of session.lanes.values()) {
        const pin = lane.pins.find(predicate);
        if (pin) return [lane, lane.findPinFrame(pin)];
      }
    }
    return null;
  }

  drawTimeline() {
    const all = [...this.store.sessions.values()];
    const filter = this.getFilter();
    const sessions = filter.isActive ? all.filter((session) => filter.getLanes(session).length) : all;
    if (!sessions.includes(this.session) || !this.hasUserSelection) {
      const session = this.extensions.isFollowing ? sessions.at(-1) : sessions[0];
      if (session !== this.session) Object.assign(this, { session, lane: null, frame: null, page: null });
    }
    const lanes = this.session ? filter.getLanes(this.session) : [];
    if (!lanes.includes(this.lane)) Object.assign(this, { lane: null, frame: null });
    if (this.extensions.isFollowing) getElement("follow").checked = !this.hasUserSelection;
    const { droppedCount } = this.store;
    getElement("dropped").textContent = droppedCount ? `The oldest ${formatNumber(droppedCount)} entries were dropped; findings cover them too.` : "";
    this.drawSessions(sessions);
    this.drawHead();
    this.drawLanes(lanes, all.length);
    this.inspector.drawFrames();
  }

  drawSessions(sessions) {
    const isNotable = (session) => session === this.session || session.hasFault || session.findingKeys.size;
    const retained = new Set([...sessions.filter(isNotable).slice(-MAX_SESSION_COUNT), ...sessions.slice(-MAX_SESSION_COUNT)]);
    const listed = sessions.filter((session) => retained.has(session) || session === this.session);
    if (this.extensions.isFollowing) listed.reverse();
    const buttons = listed.map((session) => {
      const button = (session.button ??= createHtml("button", { click: () => navigateTo("timeline", () => this.showSessions([session])) }));
      button.setAttribute("aria-current", session === this.session);
      const open = this.extensions.isFollowing && session.open.size ? `, ${formatNumber(session.open.size)} open` : "";
      const size = formatCount(session.lanes.size - session.lanes.has(0), "stream") + open;
      const title = session.title || session.client || "unknown client";
      updateElement(button, [title, session.label, size, session.findingKeys.size, session.hasFault], () => [
        createHtml("b", { title }, title),
        createHtml("code", {}, getSessionName(session)),
        createHtml("span", {}, size, session.hasFault && " · fault", session.findingKeys.size > 0 && ` · ⚑ ${session.findingKeys.size}`),
      ]);
      return button;
    });
    const hidden = sessions.length - listed.length;
    const overflowNotice = hidden > 0 ? [createHtml("p", { class: "muted" }, `${formatNumber(hidden)} more: use the filter`)] : [];
    const list = getElement("sessions");
    preserveFocus(list, () => reconcileChildren(list, [...buttons, ...overflowNotice]));
    setTabStop(list, "button", this.session?.button);
    getElement("sessions").hidden = this.store.sessions.size < 2 && !this.extensions.isFollowing;
  }

  drawHead() {
    const session = this.session;
    const parties = session && `${session.title && `${session.title}: `}${session.client ?? "client"} → ${session.server ?? "server"}`;
    const details = session && [session.url, session.revision, getSessionName(session), session.over && "ended"];
    if (session?.timed === false) details.push("the source has no times for single events");
    updateElement(getElement("session-title"), [parties, details], () =>
      session ? [createHtml("b", {}, parties), createHtml("span", { class: "muted" }, details.filter(Boolean).join(" · "))] : [],
    );
    updateElement(getElement("session-actions"), [details, this.extensions.getSessionState?.(session)], () => session && this.extensions.session?.(session));
  }

  // Return the lanes of the current page. While following traffic, also include older lanes that are still open.
  paginateLanes(lanes) {
    const last = Math.max(0, Math.ceil(lanes.length / LANES_PER_PAGE) - 1);
    const isFollowingLatest = this.page === null && this.extensions.isFollowing;
    const page = isFollowingLatest ? last : Math.min(this.page ?? 0, last);
    const start = isFollowingLatest ? Math.max(0, lanes.length - LANES_PER_PAGE) : page * LANES_PER_PAGE;
    const visibleLanes = lanes.slice(start, start + LANES_PER_PAGE);
    this.lastPage = last;
    this.drawPager(page, last, start, visibleLanes.length, lanes.length);
    const older = isFollowingLatest ? lanes.slice(0, start).filter((lane) => lane.open).slice(0, LANES_PER_PAGE) : [];
    return [...older, ...visibleLanes];
  }

  drawLanes(lanes, sessionCount) {
    const visibleLanes = this.paginateLanes(lanes);
    const emptyMessage = sessionCount ? "Nothing matches the filter." : "Waiting for MCP traffic. Point a client at the proxy.";
    const list = getElement("lanes");
    const rows = visibleLanes.length ? visibleLanes.map((lane) => this.renderLaneRow(lane)) : [createHtml("p", { class: "row muted" }, emptyMessage)];
    preserveFocus(list, () => reconcileChildren(list, rows));
    setTabStop(list, ".lane > button", this.lane?.row?.firstChild);
    for (const lane of this.visibleLanes ?? []) if (!visibleLanes.includes(lane)) lane.row = null;
    this.visibleLanes = visibleLanes;
    if (!visibleLanes.length) return getElement("axis").replaceChildren();
    const now = Math.max(this.now, ...visibleLanes.map((lane) => lane.frames.at(-1)?.t ?? 0));
    this.scale = new Scale(visibleLanes, now, visibleLanes[0].row.children[1].clientWidth, getElement("to-scale").checked);
    for (const lane of visibleLanes) {
      lane.row.children[1].replaceChildren(drawLane(lane, this.scale, lane === this.lane && this.frame));
    }
    getElement("axis").replaceChildren(drawAxis(this.scale));
  }

  renderLaneRow(lane) {
    const selectFrame = (frame) => {
      if (lane !== this.lane) return navigateTo("timeline", () => this.selectLane(lane, frame));
      this.selectLane(lane, frame);
      saveLocation();
    };
    const selectNearestFrame = (event) => {
      const x = event.clientX - event.currentTarget.getBoundingClientRect().left;
      // Of marks at the same position, the last one covers the others. A flag is above the bar, so it needs a direct hit.
      const marks = [...event.currentTarget.querySelectorAll(".mark:not(.pin)")];
      const getDistance = (mark) => Math.abs(mark.centerX - x) + (mark.matches(".fault") ? 1 : 0);
      const mark = event.target.closest(".mark") ?? marks.reduce((best, next) => (getDistance(next) <= getDistance(best) ? next : best), marks[0]);
      selectFrame(mark?.getFrame());
    };
    lane.row ??= createHtml(
      "div",
      { class: "lane" },
      createHtml("button", { class: "bare", click: () => selectFrame(null) }),
      createHtml("div", { class: "chart", pointerdown: selectNearestFrame }),
      createHtml("div", { class: "call-status" }),
    );
    const [name, , status] = lane.row.children;
    lane.row.classList.toggle("selected", lane === this.lane);
    name.title = lane.name;
    updateElement(name, [lane.name], () => [createHtml("span", {}, lane.name), lane.id !== undefined && createHtml("small", {}, `id ${lane.id}`)]);
    const hasErrorFinding = lane.status === "answered" && lane.pins.some((pin) => pin.severity === "error");
    updateElement(status, [lane.status, lane.isFailed, hasErrorFinding, lane.open?.request.exchange], () => [
      hasErrorFinding ? createPill("error", "⚑ answered") : lane.status ? createPill(lane.status) : lane.open && createPill("idle", "open"),
      lane.open && this.extensions.lane?.(lane),
    ]);
    return lane.row;
  }
}
