// Keyboard support: focus that survives redraws, lists with one Tab stop, pagers, menus and copy buttons.

const FOCUSABLE = "a[href], button, summary, [tabindex]";

function moveFocus(element) {
  if (!element) return;
  if (!element.matches(FOCUSABLE)) element.tabIndex = -1;
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest" });
}

// Run `redraw`. If it removes the focused element of `container`, focus the element that replaced it.
function preserveFocus(container, redraw) {
  const focused = document.activeElement;
  if (!container.contains(focused)) return redraw();
  const key = focused.closest("[data-key]")?.dataset.key;
  const listCandidates = () => [...container.querySelectorAll(FOCUSABLE)].filter((element) => element.closest("[data-key]")?.dataset.key === key);
  const index = listCandidates().indexOf(focused);
  redraw();
  if (document.activeElement === focused) return;
  const candidates = listCandidates();
  const fallback = container.closest("section")?.querySelector(FOCUSABLE);
  (focused.isConnected ? focused : (candidates[index] ?? candidates.at(-1) ?? fallback))?.focus({ preventScroll: true });
}

// Make one of the `selector` elements in `container` its only Tab stop: the focused one, else `current`, else the first.
function setTabStop(container, selector, current) {
  const items = [...container.querySelectorAll(selector)];
  const tabStop = items.includes(document.activeElement) ? document.activeElement : items.includes(current) ? current : items[0];
  for (const item of items) item.tabIndex = item === tabStop ? 0 : -1;
}

function enableArrowKeys(container, selector) {
  container.addEventListener("keydown", (event) => {
    const items = [...container.querySelectorAll(selector)];
    const index = items.indexOf(event.target);
    const nextIndex = { ArrowUp: index - 1, ArrowLeft: index - 1, ArrowDown: index + 1, ArrowRight: index + 1, Home: 0, End: items.length - 1 }[event.key];
    if (index < 0 || nextIndex === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    items[nextIndex]?.focus();
    setTabStop(container, selector);
  });
}

// Fill `element` with buttons for the previous, next and last page. Return the function that updates them.
// They use aria-disabled, because a disabled button loses the focus.
function createPager(element, labels, noun, turnToPage) {
  let targetPages = [];
  const range = createHtml("span", { class: "muted" });
  const buttons = labels.map((label, index) =>
    createHtml("button", { "aria-label": `${label} ${noun}`, click: () => targetPages[index] !== null && turnToPage(targetPages[index]) }, label),
  );
  element.append(range, ...buttons);
  return (page, lastPage, start, count, totalCount) => {
    targetPages = [page > 0 ? page - 1 : null, ...(page < lastPage ? [page + 1, lastPage] : [null, null])];
    buttons.forEach((button, index) => (button.ariaDisabled = targetPages[index] === null));
    updateText(range, `${formatNumber(start + 1)}–${formatNumber(start + count)} of ${formatNumber(totalCount)}`);
    element.hidden = !lastPage;
  };
}

// Close the `details` element `menu` on Escape, and when the focus or a click goes elsewhere.
function enableMenuDismissal(menu) {
  document.addEventListener("keydown", ({ key }) => {
    if (key !== "Escape" || !menu.open) return;
    menu.open = false;
    menu.querySelector("summary").focus();
  });
  for (const type of ["click", "focusin"]) document.addEventListener(type, ({ target }) => menu.contains(target) || (menu.open = false));
}

// Copy the text of `source`. Without clipboard access, leave it selected.
async function copyText(source, button) {
  getSelection().selectAllChildren(source);
  const isCopied = await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false);
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = "Copy"), 2000);
}
