/** The Deliver panel: matte controls, background, exports and the equivalent command. */

/** @import { Settings } from "./types.js" */

import {
  createElement,
  getElement,
  getFileName,
  getTypedElement,
  listButtons,
  renderList,
  setText,
} from "./dom.js";
import { toggleExport, updateSettings, uploadFile } from "./session.js";
import { addSubscriber, footage, showError, state, updateState } from "./store.js";

const SLIDERS = /** @type {const} */ ([
  { field: "choke", label: "Choke", min: -20, max: 20, step: 0.1 },
  { field: "feather", label: "Feather", min: 0, max: 20, step: 0.1 },
  { field: "low", label: "Black point", min: 0, max: 1, step: 0.01 },
  { field: "high", label: "White point", min: 0, max: 1, step: 0.01 },
]);

/** @type {Partial<Settings>} */
const DEFAULT_CONTROLS = {
  choke: 0,
  feather: 0,
  low: 0,
  high: 1,
  garbage: null,
  core: null,
  despill: null,
  invert: false,
};

/**
 * Save a change, and switch to the composite if the current view does not show its effect.
 * @param {Partial<Settings>} changes
 */
function previewSettings(changes) {
  const changesColorOnly = Object.keys(changes).every((key) => /^(background|despill)$/.test(key));
  if (changesColorOnly || state.view === "plate" || state.view === "trimap") {
    updateState({ view: "composite" });
  }
  updateSettings(changes);
}

/** @param {(typeof SLIDERS)[number]} slider */
function createSlider({ field, label, min, max, step }) {
  const limits = { min: String(min), max: String(max), step: String(step) };
  const range = createElement("input", { type: "range", ariaLabel: `${label} slider`, ...limits });
  const number = createElement("input", { type: "number", id: field, step: "any" });
  range.oninput = () => {
    number.value = range.value;
    previewSettings({ [field]: range.valueAsNumber });
  };
  range.ondblclick = () => previewSettings({ [field]: DEFAULT_CONTROLS[field] });
  number.onchange = () => {
    if (number.value) previewSettings({ [field]: number.valueAsNumber });
  };
  addSubscriber(() => {
    if (document.activeElement === number || range.matches(":active")) return;
    range.valueAsNumber = number.valueAsNumber = state.session.settings[field];
  });
  const caption = createElement("label", { htmlFor: field }, label);
  return createElement("div", { className: "field" }, caption, range, number);
}

/** @param {string} name An export, as KIND:FORMAT. */
function createExportCheckbox(name) {
  const onchange = () => toggleExport(name);
  const input = createElement("input", {
    type: "checkbox",
    ariaLabel: name,
    title: name,
    onchange,
  });
  addSubscriber(() => {
    input.checked = state.session.settings.exports.includes(name);
  });
  return input;
}

/** Fill a grid with one row for each kind and one column for each format. */
function initializeExportGrid() {
  const grid = getElement("#export-formats");
  const columns = [...new Set(Object.values(footage.export_formats).flat())];
  grid.append(
    ...["", ...columns].map((format) => createElement("span", { className: "format" }, format)),
  );
  for (const [kind, formats] of Object.entries(footage.export_formats)) {
    const cells = columns.map((format) =>
      formats.includes(format) ? createExportCheckbox(`${kind}:${format}`) : createElement("span"),
    );
    grid.append(createElement("span", { className: "kind" }, kind), ...cells);
  }
}

/** @param {{name: string, is_directory: boolean}} file */
function createFileLink({ name, is_directory }) {
  if (is_directory) return createElement("li", {}, `${name}/`);
  const href = `/files/${name.split("/").map(encodeURIComponent).join("/")}`;
  return createElement("li", {}, createElement("a", { href, download: getFileName(name) }, name));
}

/** @param {"garbage" | "core"} field */
function initializeMaskField(field) {
  const clearButton = getTypedElement(`[data-clear=${field}]`, HTMLButtonElement);
  getElement(`[data-upload=${field}]`).onclick = () =>
    uploadFile((path) => previewSettings({ [field]: path }));
  clearButton.onclick = () => previewSettings({ [field]: null });
  addSubscriber(() => {
    const path = state.session.settings[field];
    setText(`[data-upload=${field}]`, path ? getFileName(path) : "Choose…");
    clearButton.disabled = !path;
  });
}

function initializeBackgrounds() {
  const presets = listButtons("[data-background]");
  const fileButton = getElement("[data-upload=background]");
  const colorInput = getTypedElement("#background-color", HTMLInputElement);
  for (const button of presets) {
    const { background = "" } = button.dataset;
    if (background.startsWith("#")) button.style.background = background;
    button.onclick = () => previewSettings({ background });
  }
  colorInput.oninput = () => previewSettings({ background: colorInput.value });
  fileButton.onclick = () => uploadFile((background) => previewSettings({ background }));
  addSubscriber(() => {
    const { background } = state.session.settings;
    for (const button of presets) {
      button.ariaPressed = String(button.dataset.background === background);
    }
    const isFile = !/^(#[\da-f]{6}|blur)$/.test(background);
    fileButton.ariaPressed = String(isFile);
    setText("[data-upload=background]", isFile ? getFileName(background) : "File…");
  });
}

export function initializeDeliverPanel() {
  getElement("#sliders").append(...SLIDERS.map(createSlider));
  initializeMaskField("garbage");
  initializeMaskField("core");
  initializeBackgrounds();
  initializeExportGrid();
  const despillSelect = getTypedElement("#despill", HTMLSelectElement);
  const invertInput = getTypedElement("#invert", HTMLInputElement);
  despillSelect.onchange = () => {
    previewSettings({ despill: despillSelect.value || null });
    despillSelect.blur();
  };
  invertInput.onchange = () => previewSettings({ invert: invertInput.checked });
  getElement("#reset-controls").onclick = () => updateSettings(DEFAULT_CONTROLS);
  getElement("#copy-command").onclick = () =>
    navigator.clipboard.writeText(state.session.command).then(() => {
      setText("#copy-command", "Copied");
      setTimeout(() => setText("#copy-command", "Copy"), 1500);
    }, showError);
  addSubscriber(() => {
    const { settings, command, exported_files } = state.session;
    getElement("#deliver-panel").hidden = state.panel !== "deliver";
    if (document.activeElement !== despillSelect) despillSelect.value = settings.despill ?? "";
    invertInput.checked = settings.invert;
    setText("#command", command);
    renderList("#exported-files", exported_files, createFileLink);
  });
}
