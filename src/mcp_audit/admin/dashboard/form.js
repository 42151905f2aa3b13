// The form that arms a fault. Its fields come from the fault models: see form.py.

const isRepeatedClick = (event) => event.detail > 1;

// Quote `text` as one word of a POSIX shell.
const quoteForShell = (text) => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

function createFaultField({ key, help, choices, usual, required, folded }) {
  const attributes = { name: key, required };
  const options = choices && [createHtml("option", { value: "" }, usual), ...choices.filter((candidate) => candidate !== usual).map((candidate) => createHtml("option", {}, candidate))];
  const input = options ? createHtml("select", attributes, options) : createHtml("input", { ...attributes, placeholder: usual, autocomplete: "off" });
  return createHtml("label", { title: help, class: folded ? "folded" : "" }, key, input);
}

function createFaultForm(kinds, sendCommand) {
  const kind = createHtml("select", {}, Object.keys(kinds).map((name) => createHtml("option", { selected: name === "cut" }, name)));
  const fields = createHtml("span", { class: "keys" });
  const option = createHtml("pre", { class: "command" });
  const hint = createHtml("span", { class: "muted" });
  const buildSpec = () => {
    const pairs = [...new FormData(form)].filter(([, value]) => value.trim()).map(([key, value]) => `${key}=${value.trim()}`);
    return [kind.value, pairs.join(",")].filter(Boolean).join(":");
  };
  const updateHint = () => {
    const help = form.querySelector("label:focus-within")?.title;
    updateText(option, `--fault ${quoteForShell(buildSpec())}`);
    updateText(hint, help || kinds[kind.value].summary);
  };
  const renderFields = () => {
    fields.replaceChildren(...kinds[kind.value].fields.map(createFaultField));
    updateHint();
  };
  const toggleAdvancedFields = ({ target }) => (target.textContent = form.classList.toggle("unfolded") ? "Fewer" : "More");
  const submit = (event) => {
    event.preventDefault();
    sendCommand("arm", { spec: buildSpec() });
  };
  const form = createHtml(
    "form",
    { id: "arm", class: "card", submit, input: updateHint, focusin: updateHint },
    createHtml(
      "div",
      { class: "fields" },
      createHtml("label", {}, "fault", kind),
      fields,
      createHtml("button", { type: "button", click: toggleAdvancedFields }, "More"),
      createHtml("button", { type: "submit", "data-command": true, click: (event) => isRepeatedClick(event) && event.preventDefault() }, "Arm"),
      createHtml("button", { type: "button", "data-command": true, click: () => sendCommand("clear") }, "Clear all"),
    ),
    createHtml("div", { class: "copyable" }, option, createHtml("button", { type: "button", class: "copy" }, "Copy"), hint),
    createHtml("p", { class: "state" }, createHtml("span", { id: "armed" }), createHtml("span", { id: "latest" })),
  );
  kind.addEventListener("input", renderFields);
  renderFields();
  return form;
}

function drawArmedFaults(specs) {
  updateElement(getElement("armed"), specs, () => (specs.length ? specs.map((spec) => createPill("proxy", `armed: ${spec}`)) : createPill("idle", "nothing is armed")));
}
