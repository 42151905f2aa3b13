// Keeps the filters and the selection in the URL's fragment, as `#SECTION?KEY=VALUE&…`.

const focusByEntry = new Map(); // for each history entry, the element that had the focus when the user left it
let currentSection = "";
let currentFinding = "";
let pendingLane = null; // the lane and frame in the URL, until the dashboard has loaded their rows

function buildFragment() {
  const { lane, frame } = view.hasUserSelection ? view : {};
  const fields = {
    q: getElement("filter").value,
    trouble: getElement("only-problems").checked && 1,
    ...callTable.getFields(),
    sort: callTable.sort !== DEFAULT_CALL_SORT && callTable.sort,
    page: callTable.page,
    session: lane?.session.id,
    lane: lane && String(lane.key),
    frame: frame && String(frame.number),
    finding: currentSection === "findings" && currentFinding,
  };
  const query = new URLSearchParams(Object.entries(fields).filter(([, value]) => value)).toString();
  return `#${currentSection}${query && `?${query}`}`;
}

function saveLocation() {
  pendingLane = null;
  history.replaceState(history.state ?? Math.random(), "", buildFragment());
}

// Run `change`, which shows something in `section`, and add a history entry for it.
function navigateTo(section, change) {
  saveLocation();
  focusByEntry.set(history.state, document.activeElement);
  const fragment = buildFragment();
  history.pushState(Math.random(), "", fragment); // before `change` scrolls, so that Back restores the scroll position
  currentSection = section;
  change();
  saveLocation();
}

// Select the lane in the URL. Return whether the URL has one that is in the timeline.
function restoreLane() {
  const { session, lane: key, frame: number } = pendingLane ?? {};
  const lane = view.store.findLane(session, /^\d+$/.test(key) ? Number(key) : key);
  if (!lane) return false;
  pendingLane = null;
  view.navigateToLane(lane, lane.frames.find((frame) => String(frame.number) === number));
  return true;
}

function restoreLocation() {
  const [, section, query] = /^#?([^?]*)\??(.*)/s.exec(location.hash);
  const fields = Object.fromEntries(new URLSearchParams(query));
  [currentSection, currentFinding, pendingLane] = [section, fields.finding ?? "", fields.lane ? fields : null];
  getElement("filter").value = fields.q ?? "";
  getElement("only-problems").checked = !!fields.trouble;
  callTable.setFields(fields);
  callTable.sort = Object.hasOwn(CALL_SORT_KEYS, fields.sort?.replace(/^-/, "")) ? fields.sort : DEFAULT_CALL_SORT;
  callTable.page = Math.max(0, Math.floor(fields.page) || 0);
  Object.assign(view, { hasUserSelection: false, page: null });
  applyFilter();
  if (!restoreLane() && !view.extensions.isFollowing) showInitialLane();
  const previousFocus = focusByEntry.get(history.state);
  if (previousFocus?.isConnected) previousFocus.focus({ preventScroll: true });
  else revealLocation();
}

function revealLocation() {
  const card = currentFinding && findFindingCard(currentFinding);
  if (card) card.open = true;
  (card || getElement(currentSection))?.scrollIntoView();
}
