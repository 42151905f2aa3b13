// Links between the timeline and the findings, faults, calls and matrix cells.

const queryAll = (selector) => [...document.querySelectorAll(selector)];
const findFindingCard = (key) => queryAll(".finding").find((card) => card.dataset.key === key);
const findMatrixCell = (session) => queryAll(".matrix [data-run]").find((cell) => cell.dataset.run === session.title);

// Return the sessions of the run that `element` belongs to, or all sessions if it belongs to none.
const getRunSessions = (element) => [...view.store.sessions.values()].filter(({ title }) => !element?.dataset.run || title === element.dataset.run);
const getRunLanes = (element) => getRunSessions(element).flatMap((session) => [...session.lanes.values()]);

function showInitialLane() {
  view.showSessions(getRunSessions(document.querySelector(".matrix [data-run]:has(.bad)")));
}

// Show `frame` of `lane`, and clear the filter if it hides the lane.
function showFrames(lane, frame) {
  navigateTo("timeline", () => {
    if (!view.filterLanes(lane.session).includes(lane)) clearFilter();
    view.navigateToLane(lane, frame);
    getElement("timeline").scrollIntoView();
    moveFocus(document.querySelector(".frames .selected button") ?? lane.row.firstChild);
  });
}

function showItem(item) {
  navigateTo(item.closest("section").id, () => {
    if (item.closest("[hidden]")) clearFilter();
    if (item.matches(".finding")) [item.open, currentFinding] = [true, item.dataset.key];
    item.scrollIntoView({ block: item.matches("a") ? "center" : "start" });
    moveFocus(item.querySelector("summary, .locate") ?? item);
  });
}

function showFinding(pin) {
  const card = findFindingCard(pin.key);
  if (card) showItem(card);
}

function showCallFrames(call) {
  const lane = view.store.findLane(call.sessionId, call.laneKey);
  callTable.selectedCall = call;
  callTable.drawRows();
  if (!lane?.frames.length) return showNotice(`The frames of this call are no longer in the timeline. In a recording: mcp-audit calls FILE --show ${call.id}`, 20000);
  const isResponse = (frame) => !frame.isUndelivered && ["result", "failure"].includes(getShape(frame));
  const isRequest = (frame) => frame.label === call.labels.method;
  showFrames(lane, lane.name.startsWith(call.labels.method) ? (lane.frames.findLast(isResponse) ?? lane.frames.at(-1)) : lane.frames.findLast(isRequest));
}

// Return whether the element `item` lists the fault of `frame`. The frame's label may be truncated.
const matchesFault = (item, frame, session) =>
  item.dataset.run ? item.dataset.run === session.title : item.dataset.spec === frame.label || (frame.label.length > 90 && item.dataset.spec.startsWith(frame.label.slice(0, 80)));

// Return the [lane, frame] of each firing that matches `item`, grouped by fault in the order of arming.
function findFirings(item) {
  const firings = getRunLanes(item).filter((lane) => lane.hasFault).flatMap((lane) =>
    lane.frames.filter((frame) => frame.kind === "fault" && matchesFault(item, frame, lane.session)).map((frame) => [lane, frame]),
  );
  return [...Map.groupBy(firings, ([, frame]) => frame.fault)].sort(([a], [b]) => a - b).map(([, group]) => group);
}

// Faults with equal specs are told apart by their order.
const listEqualFaults = (item) => queryAll(".fault[data-spec]").filter(({ dataset }) => dataset.spec === item.dataset.spec && dataset.run === item.dataset.run);

function findFaultItem(frame, session) {
  const item = queryAll(".fault[data-spec]").find((candidate) => matchesFault(candidate, frame, session));
  if (!item) return findMatrixCell(session);
  return listEqualFaults(item)[findFirings(item).findIndex(([[, first]]) => first.fault === frame.fault)] ?? item;
}

// Return the [lane, frame] that a finding, a fault, a matrix cell or a troubled call refers to.
function findItemFrame(item) {
  const { key, run, spec, session, callId } = item.dataset;
  if (item.matches(".finding")) return view.findPin((pin) => pin.key === key);
  if (run) return findFirings(item)[0]?.[0] ?? [view.findRelevantLane(getRunLanes(item))];
  if (spec) return findFirings(item).at(listEqualFaults(item).indexOf(item))?.[0];
  const lanes = getRunLanes(item).filter((lane) => lane.session.label === session && [`${lane.id}`, `'${lane.id}'`].includes(callId));
  const lane = lanes.find((candidate) => candidate.hasProblem) ?? lanes.at(-1);
  return [lane, lane?.frames.at(-1)];
}

// Return the buttons that lead from `lane` to its call and its matrix cell.
function createLaneLinks(lane) {
  const call = view.store.calls.rows.findLast(({ laneKey, sessionId }) => laneKey === lane.key && sessionId === lane.session.id);
  const cell = findMatrixCell(lane.session);
  return [
    call && createHtml("button", { click: () => navigateTo("history", () => callTable.showCall(call)) }, "Show in the calls"),
    cell && createHtml("button", { click: () => showItem(cell) }, "Show in the matrix"),
    call && createHtml("span", { class: "muted" }, `${formatDate(call.startMs)} ${formatClock(call.startMs)} · ${formatDuration(call.durationMs)} · call `, createHtml("code", {}, call.id)),
  ];
}

function handleClick(event) {
  const link = event.target.closest(".locate, .copy, [data-tool], a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (link.matches(".copy")) return copyText(link.previousElementSibling, link);
  if (link.matches(".locate, a[data-run]")) {
    const [lane, frame] = findItemFrame(link.closest(".item, [data-run]")) ?? [];
    return lane ? showFrames(lane, frame) : showNotice("Its frames are no longer in the timeline.");
  }
  if (link.dataset.finding) return showFinding({ key: link.dataset.finding });
  const section = getElement(link.hash.slice(1));
  navigateTo(section.id, () => {
    if (link.matches("[data-tool]")) {
      callTable.setFields(link.dataset);
      callTable.applyChange();
    }
    section.scrollIntoView();
    moveFocus(section.querySelector("h1, h2"));
  });
}
