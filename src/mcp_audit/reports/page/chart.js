// Draws lanes: connections as bars, frames as marks, and the delay between a disconnect and its resume request.

const LANE_HEIGHT = 34;
const CENTER_Y = 21;
const MARGIN = 14;
const MAX_KNOT_COUNT = 400;
const WAIT_WIDTH = 195;

// Reduce the largest of `weights`, so that one long gap does not compress the rest of the axis.
function compressLongestGap(weights) {
  const longest = Math.max(...weights);
  const otherWeight = weights.reduce((sum, weight) => sum + weight, 0) - longest;
  if (otherWeight > 0) weights[weights.indexOf(longest)] = Math.min(longest, Math.max(otherWeight / 2, weights.toSorted((a, b) => b - a)[1]));
}

// Increase the `weights` of the delays before the last three resume requests, so that their captions fit.
function widenWaits(lanes, times, weights, width) {
  const resumes = lanes.flatMap((lane) => lane.connections.slice(-3)).filter(({ request, previousClose }) => previousClose && request.role === "resume");
  const share = Math.min(WAIT_WIDTH / width, 0.5 / Math.min(resumes.length, 3));
  const sumWeights = (indexes) => indexes.reduce((sum, index) => sum + weights[index], 0);
  for (const { request, previousClose } of resumes.slice(-3)) {
    const waitIndexes = [...times.keys()].filter((index) => times[index - 1] >= previousClose.t && times[index] <= request.t);
    const waitWeight = sumWeights(waitIndexes);
    const factor = ((sumWeights([...times.keys()]) - waitWeight) * share) / (1 - share) / waitWeight;
    if (factor > 1) for (const index of waitIndexes) weights[index] *= factor;
  }
}

// Maps time to x. Unless `isLinear`, a gap's width grows with its square root, so a 2 ms call is visible beside a 30 s gap.
class Scale {
  constructor(lanes, now, width, isLinear) {
    const timestamps = lanes.flatMap((lane) => [...lane.frames.map(({ t }) => t), ...lane.pins.map(({ t }) => t)]);
    if (lanes.some((lane) => lane.open || lane.status === "pending")) timestamps.push(now);
    const sorted = Float64Array.from(new Set(timestamps)).sort();
    const step = isLinear ? Infinity : Math.ceil(sorted.length / MAX_KNOT_COUNT);
    this.times = [...sorted.filter((_, index) => index % step === 0 || index === sorted.length - 1)];
    const weights = this.times.map((t, index) => (index ? Math.sqrt(t - this.times[index - 1]) : 0));
    if (!isLinear) {
      compressLongestGap(weights);
      widenWaits(lanes, this.times, weights, width);
    }
    let sum = 0;
    const sums = weights.map((weight) => (sum += weight));
    this.xs = sums.map((value) => MARGIN + (value / (sum || 1)) * (width - 2 * MARGIN));
    this.width = width;
    this.now = now;
    this.isLinear = isLinear;
  }

  x(t) {
    const { times, xs } = this;
    let [low, high] = [0, times.length - 1];
    if (!(t < times[high])) return xs[high] ?? MARGIN;
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (times[middle] <= t) low = middle;
      else high = middle;
    }
    return xs[low] + (Math.max(0, t - times[low]) / (times[high] - times[low] || 1)) * (xs[high] - xs[low]);
  }

  getTicks() {
    const [first, last] = [this.times[0], this.times.at(-1)];
    const evenTicks = Array.from({ length: 7 }, (_, index) => first + ((last - first) * index) / 6);
    let previous = -Infinity;
    return (this.isLinear && this.times.length ? evenTicks : this.times).filter((t) => {
      const hasSpace = this.x(t) - previous >= 95;
      if (hasSpace) previous = this.x(t);
      return hasSpace;
    });
  }
}

// Return the name of the shape for `frame`, or null if the end of its bar already represents the frame.
function getShape(frame) {
  if (frame.kind === "close") return (frame.label === "proxy" && (frame.early || !frame.clean)) || (!frame.clean && frame.label !== "client") ? "cut" : null;
  if (frame.kind === "fault") return "fault";
  if (getSender(frame) === "client") return "request";
  if (/^(error|tool-error$)/.test(frame.label) || frame.status >= 400) return "failure";
  if (frame.label === "result") return "result";
  if (frame.kind === "response") return null;
  return ["priming event", "comment", "retry"].includes(frame.label) ? "empty" : "event";
}

const DIAMOND = "M0-6l6 6-6 6-6-6z";
const makeCirclePath = (r) => `M${-r} 0a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0`;
// Where marks overlap, a later shape covers an earlier one.
const SHAPES = {
  empty: makeCirclePath(2.5),
  event: makeCirclePath(4),
  request: "M-4-5.5l9 5.5-9 5.5z",
  result: DIAMOND,
  failure: DIAMOND,
  cut: "M-5-5l10 10M5-5l-10 10",
  fault: "M1.5-19l-5 6.5h3l-1 5 5-6.5h-3z",
  pin: "M0-7v-12h9l-2.5 3.5 2.5 3.5h-9",
};

const createMark = (shape, x, extraClass = "", title = "") =>
  createSvg(
    "path",
    { class: `mark ${shape} ${extraClass}`, d: SHAPES[shape], transform: `translate(${x.toFixed(1)} ${CENTER_Y})` },
    title && createSvg("title", {}, title),
  );

const createLine = (kind, x1, x2, y1 = CENTER_Y, y2 = y1) => createSvg("line", { class: kind, x1, x2, y1, y2 });

function drawWait(previousClose, request, scale) {
  const [from, to, waitMs] = [scale.x(previousClose.t), scale.x(request.t), request.t - previousClose.t];
  const parts = [createLine("wait", from, to)];
  let text = `waited ${formatDuration(waitMs)}`;
  if (previousClose.retry !== undefined) {
    const retryX = scale.x(previousClose.t + previousClose.retry);
    parts.push(createLine("retry", from, retryX, CENTER_Y + 8), createLine("retry", retryX, retryX, CENTER_Y + 4, CENTER_Y + 12));
    text += ` · retry ${formatDuration(previousClose.retry)}`;
  }
  const caption = [text, `waited ${formatDuration(waitMs)}`, formatDuration(waitMs)].find((candidate) => to - from > candidate.length * 5.6 + 16);
  return [...parts, caption && createSvg("text", { x: (from + to) / 2, y: CENTER_Y - 7, "text-anchor": "middle" }, caption)];
}

function drawBars(lane, scale) {
  if (lane.key === 0 || !lane.frames.length) return [];
  if (!lane.connections.length) {
    const until = lane.status === "pending" ? scale.now : lane.frames.at(-1).t;
    return [createLine("bar", scale.x(lane.frames[0].t), scale.x(until))];
  }
  return lane.connections.slice(-200).flatMap(({ request, close, previousClose }) => [
    createLine(close ? "bar" : "bar open", scale.x(request.t), scale.x(close?.t ?? scale.now)),
    ...(previousClose && request.role === "resume" ? drawWait(previousClose, request, scale) : []),
  ]);
}

// Draw only one of each set of overlapping marks, so that the element count depends on the width, not on the traffic.
function drawMarks(lane, scale) {
  const marks = new Map();
  const addMark = (shape, t, extraClass, title, getFrame) => {
    const x = scale.x(t);
    const positionKey = `${shape}${extraClass}${Math.round(x / 3)}`;
    if (!marks.has(positionKey)) marks.set(positionKey, Object.assign(createMark(shape, x, extraClass, title()), { centerX: x, getFrame }));
  };
  for (const frame of lane.frames) {
    const shape = getShape(frame);
    if (shape) addMark(shape, frame.t, frame.isUndelivered ? "undelivered" : "", () => `${formatTime(frame.t)}: ${describeFrame(frame, lane)}`, () => frame);
  }
  for (const pin of lane.pins) addMark("pin", pin.t, pin.severity, () => pin.rule, () => lane.findPinFrame(pin));
  const order = Object.keys(SHAPES);
  return [...marks.values()].sort((a, b) => order.indexOf(a.classList[1]) - order.indexOf(b.classList[1]));
}

function drawLane(lane, scale, selected) {
  return createSvg(
    "svg",
    { width: scale.width, height: LANE_HEIGHT, role: "img", "aria-label": formatCount(lane.frames.length, "frame") },
    scale.getTicks().map((t) => createLine("grid", scale.x(t), scale.x(t), 0, LANE_HEIGHT)),
    drawBars(lane, scale),
    selected && createSvg("circle", { class: "halo", cx: scale.x(selected.t), cy: CENTER_Y, r: 10 }),
    drawMarks(lane, scale),
  );
}

function drawAxis(scale) {
  const getTextAnchor = (x) => (x < 30 ? "start" : x > scale.width - 30 ? "end" : "middle");
  const createTickLabel = (t) => createSvg("text", { x: scale.x(t), y: 15, "text-anchor": getTextAnchor(scale.x(t)) }, formatTime(t));
  return createSvg("svg", { width: scale.width, height: 22, "aria-hidden": "true" }, scale.getTicks().map(createTickLabel));
}

function drawLegend() {
  const entries = [
    ["request", createMark("request", 8)],
    ["event", createMark("event", 8)],
    ["not delivered", createMark("event", 8, "undelivered")],
    ["result", createMark("result", 8)],
    ["error", createMark("failure", 8)],
    ["cut", createMark("cut", 8)],
    ["retry asked for", createLine("retry", 0, 16)],
    ["fault", createMark("fault", 8), 0],
    ["finding", createMark("pin", 4, "error"), 0],
  ];
  return entries.map(([name, shape, top = CENTER_Y - 8]) =>
    createHtml("span", {}, createSvg("svg", { viewBox: `0 ${top} 16 16`, width: 16, height: 16, "aria-hidden": "true" }, shape), name),
  );
}
