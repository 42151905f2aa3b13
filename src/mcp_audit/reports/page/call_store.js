// The finished calls that the page lists (see timeline_calls.py), and the filters of their table.

const MAX_CALL_COUNT = 40000; // beyond this, the dashboard reloads the calls that the proxy has retained
const MS_PER_UNIT = { ms: 1, s: 1000, m: 60000, h: 3600000, d: 86400000 };

// The duration of a subscription is not a latency.
const getLatencyMs = (call) => (call.labels.method === SUBSCRIPTION_METHOD ? 0 : call.durationMs);

class CallStore {
  rows = [];
  totalCount = 0;
  version = 0;
  #runs = new Map();

  // The `call` index of the dashboard's next request.
  get nextIndex() {
    return this.rows.length > MAX_CALL_COUNT ? 0 : this.totalCount;
  }

  // Totals over time for all calls, including omitted ones.
  get buckets() {
    return [...this.#runs.values()].flatMap((run) => run.buckets ?? this.rows.filter((call) => call.run === run.index).map(toBucket));
  }

  loadCalls({ total, labels, rows, buckets, bucketSeconds }, run) {
    if (!rows.length) return;
    if (this.#runs.has(run) && !this.nextIndex) this.rows = [];
    const labelSets = labels.map(([server, client, address, credential, method, tool, status]) => (
      { server, client, address, credential, method, tool, status, caller: `${client} ${address} ${credential}` }
    ));
    for (const [index, sessionNumber, laneKey, id, labelIndex, startMs, durationMs, isFailed, httpStatus, requestBytes, responseBytes] of rows) {
      const sessionId = `${run}:${sessionNumber}`;
      this.rows.push({ run, index, sessionId, laneKey, id, labels: labelSets[labelIndex], startMs, durationMs, isFailed, httpStatus, requestBytes, responseBytes });
    }
    const convertBucket = ([start, count, failedCount, totalSeconds, maxSeconds]) => (
      { startMs: start * 1000, widthMs: bucketSeconds * 1000, count, failedCount, totalMs: totalSeconds * 1000, maxMs: maxSeconds * 1000 }
    );
    this.#runs.set(run, { index: run, total, buckets: buckets.length ? buckets.map(convertBucket) : null });
    this.totalCount = [...this.#runs.values()].reduce((sum, entry) => sum + entry.total, 0);
    this.version++;
  }
}

const toBucket = (call) => ({ startMs: call.startMs, widthMs: 0, count: 1, failedCount: +call.isFailed, totalMs: getLatencyMs(call), maxMs: getLatencyMs(call) });

function parseDurationMs(text) {
  const match = /^(\d+\.?\d*|\.\d+)\s*(ms|s|m|h|d)$/i.exec(text);
  return match && match[1] * MS_PER_UNIT[match[2].toLowerCase()];
}

// Return the [start, end) in epoch milliseconds of a typed time: `10:42` covers that minute. Throw RangeError if it is invalid.
function parseTimeRange(text, calls) {
  const ageMs = parseDurationMs(text);
  if (ageMs !== null) return [Date.now() - ageMs, Date.now() - ageMs];
  const [match, date, hours, minutes, seconds, zone = ""] = /^(\d{4}-\d\d-\d\d)?[T ]?(?:(\d\d?):(\d\d)(:\d\d(?:\.\d+)?)?\s*(Z|[+-]\d\d:?\d\d)?)?$/i.exec(text) ?? [];
  const lengthMs = !hours ? MS_PER_UNIT.d : !seconds ? MS_PER_UNIT.m : seconds.includes(".") ? 1 : MS_PER_UNIT.s;
  const parseOnDate = (day) => Date.parse(`${day}T${(hours ?? "0").padStart(2, "0")}:${minutes ?? "00"}${seconds ?? ""}${zone}`);
  if (!match || Number.isNaN(parseOnDate(date ?? "2000-01-01"))) throw new RangeError(`"${text}" is not a time such as 10:42, 15m or 2026-01-31T10:42`);
  if (date) return [parseOnDate(date), parseOnDate(date) + lengthMs];
  const [first, last] = getRange(calls.map((call) => call.startMs));
  const days = new Set([first - MS_PER_UNIT.d, first, first + MS_PER_UNIT.d, first + 2 * MS_PER_UNIT.d].map(formatDate));
  const getDistance = (start) => Math.max(0, first - start - lengthMs, start - last);
  const [nearest, next] = [...days].map(parseOnDate).sort((a, b) => getDistance(a) - getDistance(b));
  if (getDistance(next) === 0) throw new RangeError(`"${text}" occurs on several days: add the date, as in ${formatDate(nearest)} ${text}`);
  return [nearest, nearest + lengthMs];
}

// Return a predicate for each non-empty value in `fields`. Throw RangeError if one is invalid.
function buildCallPredicates({ tool, method, server, client, since, until, slower, failed }, calls) {
  // A complete name selects only itself, so that `search` excludes `search_all`.
  const matchLabel = (name, text) => {
    const value = text.toLowerCase();
    const labels = [...new Set(calls.map((call) => call.labels[name]))];
    const matches = new Set(labels.includes(text) ? [text] : labels.filter((label) => label.toLowerCase().includes(value)));
    return (call) => matches.has(call.labels[name]);
  };
  const [sinceMs] = since ? parseTimeRange(since, calls) : [];
  const [, untilMs] = until ? parseTimeRange(until, calls) : [];
  const minimumMs = slower && (parseDurationMs(slower) ?? parseDurationMs(`${slower}s`));
  if (minimumMs === null) throw new RangeError(`"${slower}" is not a duration such as 800ms or 2s`);
  return [
    tool && matchLabel("tool", tool),
    method && matchLabel("method", method),
    server && matchLabel("server", server),
    client && matchLabel("caller", client),
    since && ((call) => call.startMs >= sinceMs),
    until && ((call) => call.startMs < untilMs),
    slower && ((call) => call.durationMs > minimumMs),
    failed && ((call) => call.isFailed),
  ].filter(Boolean);
}
