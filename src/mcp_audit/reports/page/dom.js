// Element construction and value formatting. Strings always become text nodes, so traffic cannot inject markup.

const getElement = (id) => document.getElementById(id);

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const createHtml = (tag, attributes = {}, ...children) => populateElement(document.createElement(tag), attributes, children);

const createSvg = (tag, attributes = {}, ...children) =>
  populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const createPill = (kind, text = kind) => createHtml("span", { class: `pill ${kind}` }, text);

// Rebuild `element` only if `state` has changed: a button that is replaced under the pointer loses its click event.
function updateElement(element, state, build) {
  const signature = JSON.stringify(state);
  if (element.signature === signature) return;
  element.signature = signature;
  preserveFocus(element, () => element.replaceChildren(...[build()].flat().filter(Boolean)));
}

// Assigning equal text would still reset the selection, and repeat the announcement of a live region.
function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Set the children of `parent` to `children`, without moving those that are already at the right index.
function reconcileChildren(parent, children) {
  const retained = new Set(children);
  for (const child of [...parent.children]) if (!retained.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

// Return the minimum and maximum of `values`, which may be too many to spread into Math.min.
const getRange = (values) => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];

const toLocalIsoString = (ms) => new Date(ms - new Date(ms).getTimezoneOffset() * 60000).toISOString();
const formatDate = (ms) => toLocalIsoString(ms).slice(0, 10);
const formatClock = (ms) => toLocalIsoString(ms).slice(11, 23);
const formatNumber = (value) => value.toLocaleString("en");
const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
const formatDuration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(ms < 10000 ? 2 : 1)} s`);
const formatTime = (ms) => `${(ms / 1000).toFixed(3)} s`;
const formatBytes = (size) => (size < 10000 ? `${size} B` : `${formatNumber(Math.round(size / 1000))} kB`);
