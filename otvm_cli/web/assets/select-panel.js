/** The Select panel: subjects, the annotation on the current frame, review flags and notes. */

/** @import { Annotation, Flag, SubjectName } from "./types.js" */

import {
  createElement,
  getElement,
  getFileName,
  getTypedElement,
  renderList,
  setText,
} from "./dom.js";
import { editAnnotation, postAction, uploadFile } from "./session.js";
import {
  addSubscriber,
  findAnnotation,
  getBrushLabel,
  getFrameNumber,
  state,
  updateState,
} from "./store.js";
import { showFlag } from "./timeline.js";

const ROLE_DESCRIPTIONS = {
  define: "Defines the subject.",
  replace: "Replaces the subject from this frame on.",
  edit: "Corrects the matte here, and in both directions.",
  absent: "The subject is absent until the next annotation or cut.",
};

/**
 * @param {string} label
 * @param {() => unknown} onclick
 */
function createRemoveButton(label, onclick) {
  const properties = { className: "quiet", title: label, ariaLabel: label, onclick };
  return createElement("button", properties, "×");
}

/**
 * @param {SubjectName} subject
 * @param {HTMLInputElement} input
 */
async function renameSubject(subject, input) {
  const name = input.value.trim();
  if (await postAction("subjects/rename", { subject, name })) updateState({ subject: name });
  else input.value = subject ?? "";
}

/** @param {{name: SubjectName, color: string, isActive: boolean, isSolo: boolean, hasOthers: boolean}} row */
function createSubjectRow({ name, color, isActive, isSolo, hasOthers }) {
  const dot = createElement("span", { className: "dot" });
  dot.style.background = color;
  const item = createElement("li", { className: "row", ariaCurrent: String(isActive) }, dot);
  if (!isActive) {
    const onclick = () => updateState({ subject: name });
    item.append(createElement("button", { className: "label", onclick }, name ?? ""));
    return item;
  }
  const input = createElement("input", {
    type: "text",
    className: "label",
    value: name ?? "",
    placeholder: "Unnamed",
    ariaLabel: "Subject name",
    title: "Type to rename",
    spellcheck: false,
    onchange: () => renameSubject(name, input),
    onkeydown: ({ key }) => {
      if (key === "Escape") input.value = name ?? "";
    },
  });
  item.append(input);
  if (hasOthers) {
    const onclick = () => updateState({ isSolo: !isSolo });
    const properties = { className: "quiet", ariaPressed: String(isSolo), onclick };
    item.append(createElement("button", properties, "Solo"));
  }
  const removeSubject = () => postAction("subjects/remove", { subject: name });
  item.append(createRemoveButton("Remove this subject", removeSubject));
  return item;
}

/** @param {Annotation} annotation */
function listAnnotationItems({ trimap, box, points, excludes, strokes }) {
  /** @type {[field: string, labels: string[]][]} */
  const labelsByField = [
    ["trimap", trimap ? [getFileName(trimap)] : []],
    ["box", box ? [`Box ${box.join(", ")}`] : []],
    ["points", points.map((point) => `Add ${point.join(", ")}`)],
    ["excludes", excludes.map((point) => `Exclude ${point.join(", ")}`)],
    ["strokes", strokes.map((label) => `Stroke, ${label}`)],
  ];
  return labelsByField.flatMap(([field, labels]) =>
    labels.map((label, position) => ({ field, position, label })),
  );
}

/** @param {{field: string, position: number, label: string}} item */
function createAnnotationRow({ field, position, label }) {
  const removeItem = () => editAnnotation({ operation: "remove_item", field, position });
  return createElement(
    "li",
    { className: "row" },
    createElement("span", { className: "label" }, label),
    createRemoveButton(`Remove: ${label}`, removeItem),
  );
}

/** @param {Flag} flag */
function createFlagRow(flag) {
  const button = createElement(
    "button",
    { className: "quiet flag", onclick: () => showFlag(flag) },
    createElement("b", {}, String(getFrameNumber(flag.index))),
    flag.subject === null ? flag.reason : `${flag.subject}: ${flag.reason}`,
  );
  return createElement("li", {}, button);
}

function describeRole() {
  const role = findAnnotation()?.role;
  if (role) return ROLE_DESCRIPTIONS[role];
  return state.session.annotations.some(({ subject }) => subject === state.subject)
    ? "A click or a stroke corrects the matte. A box replaces the subject."
    : "Click the subject, draw a box around it, or paint it.";
}

function renderPanel() {
  const { subjects, flags, notes } = state.session;
  getElement("#select-panel").hidden = state.panel !== "select";
  const subjectRows = subjects.map((subject) => ({
    ...subject,
    isActive: subject.name === state.subject,
    isSolo: state.isSolo,
    hasOthers: subjects.length > 1,
  }));
  renderList("#subjects", subjectRows, createSubjectRow);

  getElement("#brush").hidden = !getBrushLabel();
  getTypedElement("#brush-radius", HTMLInputElement).valueAsNumber = state.brushRadius;
  setText("#brush-radius-value", `${state.brushRadius} px`);

  // During playback the annotation section keeps its content, so the panel does not flicker.
  if (!state.speed) {
    const annotation = findAnnotation();
    const items = annotation ? listAnnotationItems(annotation) : [];
    const { candidate, candidate_count: count } = annotation ?? {};
    setText("#annotation-title", `Frame ${getFrameNumber(state.index)}`);
    setText("#annotation-role", describeRole());
    renderList("#annotation-items", items, createAnnotationRow);
    setText(
      "[data-command=next-candidate]",
      count ? `Next candidate (${candidate} of ${count})` : "Next candidate",
    );
  }

  getElement("#review").hidden = !flags.length;
  renderList("#flags", flags, createFlagRow);
  getElement("#notes-section").hidden = !notes.length;
  renderList("#notes", notes, (note) => createElement("li", {}, note));
}

export function initializeSelectPanel() {
  getElement("#add-subject").onclick = async () => {
    if (!(await postAction("subjects/add"))) return;
    updateState({ subject: state.session.subjects.at(-1)?.name });
  };
  const radiusInput = getTypedElement("#brush-radius", HTMLInputElement);
  radiusInput.oninput = () => updateState({ brushRadius: radiusInput.valueAsNumber });
  getElement("#mark-absent").onclick = () => editAnnotation({ operation: "mark_absent" });
  getElement("[data-upload=trimap]").onclick = () => {
    const { index, subject } = state;
    uploadFile((path) => editAnnotation({ operation: "set_trimap", path, subject }, index));
  };
  addSubscriber(renderPanel);
}
