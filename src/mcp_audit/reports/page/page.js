// Page initialization, and redrawing after a change of the filter.

const view = new TimelineView();
const callTable = new CallTable(view);

function showNotice(text, ms = 8000) {
  const notice = getElement("notice");
  notice.textContent = text;
  clearTimeout(notice.timer);
  notice.timer = setTimeout(() => notice.replaceChildren(), ms);
}

function applyFilter() {
  filterSections(view.getFilter().terms);
  callTable.drawCalls();
  view.drawTimeline();
}

function clearFilter() {
  getElement("filter").value = "";
  getElement("only-problems").checked = false;
  applyFilter();
}

// Show the links and buttons that have a target. Call after the sections are replaced.
function refreshLinks() {
  for (const button of queryAll(".locate")) button.hidden = !view.store.sessions.size;
  for (const button of queryAll(".copy")) button.hidden = false;
  for (const link of queryAll("nav a")) {
    const section = getElement(link.hash.slice(1));
    link.hidden = section.hidden || !section.children.length;
  }
}

function dropWithdrawnPins(count = Infinity) {
  view.store.retainPins(new Set(queryAll(".finding").map((card) => card.dataset.key)), count);
}

function loadRuns() {
  JSON.parse(getElement("runs").textContent).forEach((rows, run) => {
    view.store.nextRowIndex = 0;
    view.store.loadRows(rows, run);
  });
  getElement("runs").textContent = "";
  getElement("timeline").hidden = !view.store.sessions.size;
}

document.addEventListener("click", handleClick);
getElement("filter").addEventListener("input", () => {
  callTable.page = 0;
  applyFilter();
  for (const group of queryAll(".rules")) group.open = view.getFilter().terms.length > 0 && !!group.querySelector(".item:not([hidden])");
  saveLocation();
});
getElement("only-problems").addEventListener("input", () => {
  view.drawTimeline();
  saveLocation();
});
getElement("to-scale").addEventListener("input", () => view.drawTimeline());
addEventListener("resize", applyFilter);
addEventListener("popstate", restoreLocation);

getElement("legend").append(...drawLegend());
getElement("time-zone").textContent = `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
loadRuns();
dropWithdrawnPins();
restoreLocation();
refreshLinks();
