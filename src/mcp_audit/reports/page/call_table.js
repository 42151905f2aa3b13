// The sortable table of calls, with its filters and its chart.

const CALLS_PER_PAGE = 15;
const getCallName = ({ labels }) => `${labels.method} ${labels.tool}`.trim();
// By the `data-sort` of each column header.
const CALL_SORT_KEYS = {
  time: (call) => call.startMs,
  call: getCallName,
  status: (call) => `${+!call.isFailed}${call.labels.status}`,
  duration: (call) => call.durationMs,
  request: (call) => call.requestBytes,
  response: (call) => call.responseBytes,
  caller: (call) => call.labels.caller,
  server: (call) => call.labels.server,
};
const DEFAULT_CALL_SORT = "-time";

class CallTable {
  form = getElement("call-filters");
  sort = DEFAULT_CALL_SORT; // a key of CALL_SORT_KEYS, after "-" if descending
  page = 0;
  selectedCall = null;
  matches = [];

  constructor(view) {
    this.view = view;
    this.calls = view.store.calls;
    this.drawPager = createPager(getElement("call-pager"), ["Previous", "Next", "Last"], "calls", (page) => {
      this.page = page;
      this.drawRows();
      saveLocation();
    });
    this.form.addEventListener("input", () => this.applyChange());
    this.form.addEventListener("submit", (event) => event.preventDefault());
    getElement("clear-call-filters").addEventListener("click", () => {
      this.form.reset();
      this.applyChange();
    });
    for (const button of document.querySelectorAll("[data-sort]")) button.addEventListener("click", () => this.sortBy(button));
    enableArrowKeys(getElement("call-rows"), "button");
  }

  getFields() {
    return Object.fromEntries([...new FormData(this.form)].map(([name, value]) => [name, value.trim()]));
  }

  setFields(fields) {
    for (const input of this.form.querySelectorAll("input")) {
      if (input.type === "checkbox") input.checked = !!fields[input.name];
      else input.value = fields[input.name] ?? "";
    }
  }

  applyChange() {
    this.page = 0;
    this.drawCalls();
    saveLocation();
  }

  sortBy(button) {
    const key = button.dataset.sort;
    const initialSort = "descending" in button.dataset ? `-${key}` : key;
    this.sort = this.sort !== initialSort ? initialSort : initialSort === key ? `-${key}` : key;
    this.applyChange();
  }

  // Turn to the page of `call` and focus its row. Clear the table's filters if they hide it.
  showCall(call) {
    this.selectedCall = call;
    this.drawCalls();
    if (!this.matches.includes(call)) {
      this.form.reset();
      clearFilter();
    }
    this.page = Math.floor(this.matches.indexOf(call) / CALLS_PER_PAGE);
    this.drawRows();
    moveFocus(call.row.querySelector("button"));
  }

  drawCalls() {
    const { rows, totalCount, version } = this.calls;
    getElement("history").hidden = !totalCount;
    const [fields, filter, chart] = [this.getFields(), this.view.getFilter(), getElement("call-chart")];
    const signature = JSON.stringify([fields, getElement("filter").value, this.sort, version, chart.clientWidth]);
    if (signature === this.signature || !totalCount) return this.drawRows();
    this.signature = signature;
    let [predicates, errorMessage] = [[() => false], ""];
    try {
      predicates = buildCallPredicates(fields, rows);
    } catch (error) {
      if (!(error instanceof RangeError)) throw error;
      errorMessage = `${error.message}.`;
    }
    if (filter.terms.length) predicates.push((call) => filter.matchesCall(call));
    this.matches = this.sortCalls(rows.filter((call) => predicates.every((predicate) => predicate(call))));
    const hasOmittedCalls = totalCount > rows.length;
    updateText(getElement("call-error"), errorMessage);
    updateText(getElement("call-count"), predicates.length ? `${formatNumber(this.matches.length)} of ${formatCount(rows.length, "call")}` : formatCount(rows.length, "call"));
    updateText(getElement("call-omissions"), !hasOmittedCalls ? "" :
      `The table omits ${formatNumber(totalCount - rows.length)} of ${formatCount(totalCount, "call")}: it keeps the newest, the slowest and the latest failed ones. ` +
      `${predicates.length ? "The chart covers only the listed calls" : "The chart covers all calls"}. "mcp-audit calls" searches a whole recording.`);
    const buckets = hasOmittedCalls && !predicates.length ? this.calls.buckets : this.matches.map(toBucket);
    chart.replaceChildren(buckets.length ? drawCallChart(buckets, chart.clientWidth, (...range) => this.selectRange(range)) : "");
    this.drawRows();
  }

  selectRange(range) {
    const [since, until] = range.map((ms) => `${formatDate(ms)} ${formatClock(ms)}`);
    navigateTo("history", () => {
      this.setFields({ ...this.getFields(), since, until });
      this.page = 0;
      this.drawCalls();
    });
  }

  sortCalls(calls) {
    const [, minus, key] = /(-?)(.*)/.exec(this.sort);
    for (const button of document.querySelectorAll("[data-sort]")) {
      button.parentElement.ariaSort = button.dataset.sort !== key ? null : minus ? "descending" : "ascending";
    }
    const entries = calls.map((call) => [CALL_SORT_KEYS[key](call), call]);
    entries.sort(([a, first], [b, second]) => (a === b ? second.index - first.index : a < b === !minus ? -1 : 1));
    return entries.map(([, call]) => call);
  }

  drawRows() {
    const lastPage = Math.max(0, Math.ceil(this.matches.length / CALLS_PER_PAGE) - 1);
    const page = Math.min(this.page, lastPage);
    const calls = this.matches.slice(page * CALLS_PER_PAGE, (page + 1) * CALLS_PER_PAGE);
    for (const call of this.visibleCalls ?? []) if (!calls.includes(call)) call.row = null;
    this.visibleCalls = calls;
    for (const call of calls) (call.row ??= createCallRow(call)).classList.toggle("selected", call === this.selectedCall);
    const body = getElement("call-rows");
    preserveFocus(body, () => reconcileChildren(body, calls.map((call) => call.row)));
    setTabStop(body, "button", body.querySelector(".selected button"));
    getElement("no-calls").hidden = calls.length > 0;
    this.drawPager(page, lastPage, page * CALLS_PER_PAGE, calls.length, this.matches.length);
  }
}

function createCallRow(call) {
  const { labels } = call;
  const createCell = (kind, ...children) => createHtml("td", { class: kind }, children);
  const tone = labels.status === "result" ? "good" : !call.isFailed ? "idle" : labels.status === "cancelled" ? "doubtful" : "bad";
  const details = [labels.address, labels.credential].filter(Boolean).join(" · ");
  return createHtml(
    "tr",
    { click: () => getSelection().isCollapsed && showCallFrames(call) },
    createCell("figure", createHtml("span", { class: "date" }, `${formatDate(call.startMs)} `), formatClock(call.startMs)),
    createCell("call-name", createHtml("button", { class: "bare link", title: `Show the frames of call ${call.id}` }, getCallName(call))),
    createCell("", createPill(tone, call.httpStatus ? `${labels.status} ${call.httpStatus}` : labels.status)),
    createCell("figure number", formatDuration(call.durationMs)),
    createCell("figure number", formatBytes(call.requestBytes)),
    createCell("figure number", formatBytes(call.responseBytes)),
    createCell("party", createHtml("span", { title: labels.caller }, labels.client, " ", createHtml("small", {}, details))),
    createCell("party", createHtml("span", { title: labels.server }, labels.server)),
  );
}
