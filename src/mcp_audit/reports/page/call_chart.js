// The chart of latency and failures over clock time.

const CHART = { left: 52, right: 8, latencyTop: 18, latencyBottom: 96, countTop: 122, countBottom: 152, height: 172, columnWidth: 9 };
const COLUMN_STEPS_MS = [1, 2, 5, 10, 20, 50, 100, 200, 500, ...[1, 2, 5, 10, 15, 30].flatMap((step) => [step * 1000, step * 60000]), ...[1, 2, 3, 6, 12, 24].map((hours) => hours * 3600000)].sort((a, b) => a - b);

// Merge `buckets` into at most about `maxCount` columns of equal duration. A column is never narrower than a bucket.
function groupBuckets(buckets, maxCount) {
  const [first, last] = getRange(buckets.map((bucket) => bucket.startMs));
  const [, bucketMs] = getRange(buckets.map((bucket) => bucket.widthMs));
  const minimumMs = Math.max(1, (last - first) / maxCount);
  const unitMs = bucketMs || MS_PER_UNIT.d;
  const stepMs = (!bucketMs && COLUMN_STEPS_MS.find((step) => step >= minimumMs)) || Math.ceil(minimumMs / unitMs) * unitMs;
  const originMs = Math.floor(first / stepMs) * stepMs;
  const columns = Array.from({ length: Math.floor((last - originMs) / stepMs) + 1 }, (_, index) => (
    { startMs: originMs + index * stepMs, count: 0, failedCount: 0, totalMs: 0, maxMs: 0 }
  ));
  for (const bucket of buckets) {
    const column = columns[Math.floor((bucket.startMs - originMs) / stepMs)];
    for (const name of ["count", "failedCount", "totalMs"]) column[name] += bucket[name];
    column.maxMs = Math.max(column.maxMs, bucket.maxMs);
  }
  return { columns, stepMs };
}

// A click on a column calls `selectRange` with its first and last millisecond.
function drawCallChart(buckets, width, selectRange) {
  const { left, right, latencyTop, latencyBottom, countTop, countBottom, height } = CHART;
  const { columns, stepMs } = groupBuckets(buckets, Math.max(10, (width - left - right) / CHART.columnWidth));
  const columnWidth = (width - left - right) / columns.length;
  const barWidth = Math.min(24, Math.max(1, columnWidth - 2));
  const slowest = columns.reduce((best, column) => (column.maxMs > best.maxMs ? column : best));
  const [, maxCount] = getRange(columns.map((column) => column.count));
  const [, failedCount] = getRange(columns.map((column) => column.failedCount));
  const getCenter = (index) => left + (index + 0.5) * columnWidth;
  const createBar = (kind, index, share, top, bottom, minimumHeight = 1) => {
    const barHeight = Math.max(minimumHeight, (share || 0) * (bottom - top));
    return createSvg("rect", { class: kind, x: getCenter(index) - barWidth / 2, y: bottom - barHeight, width: barWidth, height: barHeight });
  };
  const drawColumn = ({ startMs, count, failedCount, totalMs, maxMs }, index) => count > 0 && createSvg(
    "g",
    { class: "column", click: () => selectRange(startMs, startMs + stepMs - 1) },
    createSvg("title", {}, `${formatClock(startMs)}: ${formatCount(count, "call")}, ${formatNumber(failedCount)} failed; mean ${formatDuration(totalMs / count)}, slowest ${formatDuration(maxMs)}`),
    createSvg("rect", { class: "target", x: left + index * columnWidth, y: latencyTop, width: columnWidth, height: countBottom - latencyTop }),
    createBar("slowest", index, maxMs / slowest.maxMs, latencyTop, latencyBottom),
    createBar("mean", index, totalMs / count / slowest.maxMs, latencyTop, latencyBottom),
    createBar("count", index, count / maxCount, countTop, countBottom),
    failedCount > 0 && createBar("failures", index, failedCount / maxCount, countTop, countBottom, 5),
  );
  const createLabel = (x, y, anchor, ...text) => createSvg("text", { x, y, "text-anchor": anchor }, text);
  const createKey = (kind, text) => [createSvg("tspan", { class: kind, dx: 10 }, "■ "), text];
  const hasDate = stepMs * columns.length > MS_PER_UNIT.d;
  const formatTick = (ms) => (hasDate ? `${formatDate(ms).slice(5)} ${formatClock(ms).slice(0, 5)}` : formatClock(ms).slice(0, stepMs < 1000 ? 12 : 8));
  const tickStep = Math.ceil(110 / columnWidth);
  const description = `Latency and failures over time. The slowest call took ${formatDuration(slowest.maxMs)}, at about ${formatClock(slowest.startMs)}. ${failedCount ? "Some calls" : "No call"} failed.`;
  return createSvg(
    "svg",
    { width, height, role: "img", "aria-label": description },
    [latencyTop, latencyBottom, countBottom].map((y) => createLine("grid", left, width - right, y)),
    createLabel(left, latencyTop - 6, "start", "Latency", ...createKey("slowest", "slowest"), ...createKey("mean", "mean")),
    createLabel(left, countTop - 6, "start", "Calls", ...createKey("count", "all"), ...createKey("failures", "failed")),
    createLabel(left - 6, latencyTop + 4, "end", formatDuration(slowest.maxMs)),
    createLabel(left - 6, countTop + 8, "end", formatNumber(maxCount)),
    columns.map(drawColumn),
    columns.map(({ startMs }, index) => index % tickStep === 0 && left + index * columnWidth < width - 85 && createLabel(left + index * columnWidth, height - 4, "start", formatTick(startMs))),
  );
}
