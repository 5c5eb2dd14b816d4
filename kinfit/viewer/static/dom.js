// Element builders. Strings become text nodes, so no user's text is ever parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  setChildren(element, ...children);
  return element;
}

/** Replace the children of `element`. Arrays are flattened, and empty values are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

export const createText = (className, ...text) => createElement("p", { className }, ...text);
export const createMuted = (text) => createElement("span", { className: "muted" }, text);
export const createTag = (level, text = level) =>
  createElement("span", { className: `tag ${level}` }, text);
export const createLegendEntry = (label, color) =>
  createElement("span", {}, createElement("i", { className: "swatch", style: `background: ${color}` }), label);
export const createNotice = (level, ...children) =>
  createElement("div", { className: `notice ${level}` }, ...children);
export const createList = (items) =>
  items.length && createElement("ul", {}, items.map((item) => createElement("li", {}, formatSentence(item))));

export function createTable(header, rows) {
  const createRow = (tag, cells) =>
    createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  return createElement(
    "table",
    {},
    createElement("thead", {}, createRow("th", header)),
    createElement("tbody", {}, rows.map((cells) => createRow("td", cells))),
  );
}

/** Set the [value, label] `choices`. Equal choices are kept, so that an open list stays open. */
export function setChoices(select, choices, value = select.value) {
  const current = [...select.options].map((option) => [option.value, option.text]);
  if (JSON.stringify(current) !== JSON.stringify(choices)) {
    select.replaceChildren(...choices.map(([name, label]) => new Option(label, name)));
  }
  if (select.value !== value) select.value = value;
}

export function setPressedButton(group, value, attribute = "aria-pressed") {
  for (const button of group.children) button.setAttribute(attribute, button.value === value);
}

/** Show the suggested `path` in `input`, unless the user has typed another. */
export function suggestPath(input, path) {
  if (input.defaultValue === path) return;
  if (input.value === input.defaultValue) input.value = path;
  input.defaultValue = path;
  input.scrollLeft = input.scrollWidth;
}

export function createSavedNotice({ directory, command }, purpose) {
  const copyButton = createElement("button", { type: "button", className: "quiet" }, "Copy");
  copyButton.onclick = async () => {
    await navigator.clipboard.writeText(command);
    copyButton.textContent = "Copied";
  };
  return [
    createNotice("good", `Saved in ${directory}`),
    createElement("div", { className: "heading" }, createMuted(purpose), copyButton),
    createElement("pre", {}, command),
  ];
}

export function formatNumber(value, digitCount = 4) {
  if (!Number.isFinite(value)) return "–";
  const rounded = Number(value.toPrecision(digitCount));
  const isExtreme = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e6);
  return isExtreme ? rounded.toExponential() : String(rounded);
}

export const formatPercent = (fraction) =>
  Number.isFinite(fraction) ? `${Math.round(100 * fraction)}%` : "–";

export const formatCount = (count, noun) =>
  `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatMapTitle = ({ label, unit }) => (unit ? `${label} (${unit})` : label);

export const createMapLabel = ({ label, unit }) => [label, unit && createMuted(` ${unit}`)];

/** Capitalise `text`, unless it starts with a parameter's symbol. */
export const formatSentence = (text) =>
  /^(ve|vp|kep)\b/.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1);
