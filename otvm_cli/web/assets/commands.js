/** One table of commands drives the keyboard, the buttons and the list of shortcuts. */

/** @import { Tool, View } from "./types.js" */

import { clampValue, createElement, getElement, getTypedElement, listButtons } from "./dom.js";
import { seekFrame } from "./frames.js";
import { cancelGesture, pointer } from "./gestures.js";
import { editAnnotation, postAction, traverseHistory, updateSettings } from "./session.js";
import {
  addSubscriber,
  findAnnotation,
  getActiveRange,
  getFrameNumber,
  isTaskRunning,
  lastIndex,
  state,
  updateState,
} from "./store.js";
import { jumpToMarker } from "./timeline.js";
import { fitFrame, getZoom, setZoom } from "./viewport.js";

/**
 * @typedef {object} Command
 * @property {string} label
 * @property {string[]} keys "Ctrl" is also the Command key.
 * @property {() => unknown} execute
 * @property {() => boolean} [isEnabled]
 * @property {() => boolean} [isPressed]
 * @property {boolean} [repeats] Whether a held key executes it again.
 */

const MAX_SPEED = 8;
const MAX_BRUSH_RADIUS = 200;

/** @type {View[]} */
const VIEWS = ["plate", "overlay", "alpha", "trimap", "composite"];

/** @type {Record<string, string>} */
const KEY_NAMES = {
  " ": "Space",
  ArrowLeft: "←",
  ArrowRight: "→",
  ArrowUp: "↑",
  ArrowDown: "↓",
  Escape: "Esc",
};

const POINTER_SHORTCUTS = [
  ["Exclude, with the add tool", "Right-click or Alt+click"],
  ["Pan", "Middle-drag or Shift+drag"],
  ["Zoom the image or the timeline", "Wheel"],
];

/**
 * @param {string} label
 * @param {string[]} keys
 * @param {Command["execute"]} execute
 * @param {Partial<Command>} [options]
 * @returns {Command}
 */
function createCommand(label, keys, execute, options) {
  return { label, keys, execute, ...options };
}

/**
 * @param {string} label
 * @param {string} key
 * @param {Tool} tool
 */
function createToolCommand(label, key, tool) {
  return createCommand(label, [key], () => updateState({ tool }), {
    isPressed: () => state.tool === tool,
  });
}

/**
 * @param {string} label
 * @param {string} key
 * @param {number} offset
 */
function createStepCommand(label, key, offset) {
  return createCommand(label, [key], () => seekFrame(state.index + offset), { repeats: true });
}

/** @param {-1 | 1} direction */
function accelerateShuttle(direction) {
  const speed = clampValue(2 * state.speed * direction, 1, MAX_SPEED);
  updateState({ speed: speed * direction });
}

/** @param {-1 | 1} direction */
function resizeBrush(direction) {
  const radius = state.brushRadius + direction * Math.ceil(state.brushRadius / 6);
  updateState({ brushRadius: clampValue(radius, 1, MAX_BRUSH_RADIUS) });
}

/** @param {-1 | 1} direction */
function stepZoom(direction) {
  const exponent = Math.log2(getZoom());
  const next = direction > 0 ? Math.floor(exponent + 1.001) : Math.ceil(exponent - 1.001);
  setZoom(2 ** next, pointer.position);
}

/**
 * Move the In or Out point to the playhead. The other one is cleared if they would cross.
 * @param {"start" | "end"} limit
 */
function setRangeLimit(limit) {
  const number = getFrameNumber(state.index);
  const [first, last] = getActiveRange();
  const isCrossing = limit === "start" ? state.index > last : state.index < first;
  updateSettings({ ...(isCrossing && { start: null, end: null }), [limit]: number });
}

function selectNextSubject() {
  const names = state.session.subjects.map(({ name }) => name);
  updateState({ subject: names[(names.indexOf(state.subject) + 1) % names.length] });
}

function hasCandidates() {
  const annotation = findAnnotation();
  return Boolean(annotation?.box || annotation?.points.length || annotation?.excludes.length);
}

function canStartTask() {
  return state.session.annotations.length > 0 && !isTaskRunning();
}

/** @type {Record<string, Record<string, Command>>} */
const COMMAND_GROUPS = {
  Select: {
    "tool-point": createToolCommand("Click to add", "A", "point"),
    "tool-exclude": createToolCommand("Click to exclude", "X", "exclude"),
    "tool-box": createToolCommand("Draw a box", "B", "box"),
    "tool-foreground": createToolCommand("Paint foreground", "P", "foreground"),
    "tool-background": createToolCommand("Paint background", "E", "background"),
    "tool-unknown": createToolCommand("Paint unknown", "U", "unknown"),
    "shrink-brush": createCommand("Smaller brush", ["["], () => resizeBrush(-1), { repeats: true }),
    "grow-brush": createCommand("Larger brush", ["]"], () => resizeBrush(1), { repeats: true }),
    "next-candidate": createCommand(
      "Next candidate",
      ["C"],
      () => editAnnotation({ operation: "cycle_candidate" }),
      { isEnabled: hasCandidates },
    ),
    "next-subject": createCommand("Next subject", ["N"], selectNextSubject),
    "clear-frame": createCommand(
      "Clear this frame",
      ["Delete", "Backspace"],
      () => editAnnotation({ operation: "clear_frame" }),
      { isEnabled: () => findAnnotation() !== undefined },
    ),
    undo: createCommand("Undo", ["Ctrl+Z"], () => traverseHistory("undo"), {
      isEnabled: () => state.session.can_undo,
    }),
    redo: createCommand("Redo", ["Ctrl+Shift+Z", "Ctrl+Y"], () => traverseHistory("redo"), {
      isEnabled: () => state.session.can_redo,
    }),
  },
  Run: {
    run: createCommand("Compute the matte", ["Enter"], () => postAction("run"), {
      isEnabled: canStartTask,
    }),
    cancel: createCommand(
      "Cancel",
      ["Esc"],
      () => cancelGesture() || (isTaskRunning() && postAction("cancel")),
    ),
    export: createCommand("Export", ["Ctrl+Enter"], () => postAction("export"), {
      isEnabled: canStartTask,
    }),
    "panel-select": createCommand("Select panel", ["S"], () => updateState({ panel: "select" }), {
      isPressed: () => state.panel === "select",
    }),
    "panel-deliver": createCommand(
      "Deliver panel",
      ["D"],
      () => updateState({ panel: "deliver" }),
      { isPressed: () => state.panel === "deliver" },
    ),
    "show-shortcuts": createCommand("List the keys", ["?"], () => getShortcutDialog().showModal()),
  },
  Navigate: {
    "toggle-playback": createCommand(
      "Play or pause",
      ["Space"],
      () => updateState({ speed: state.speed ? 0 : 1 }),
      { isPressed: () => state.speed !== 0 },
    ),
    "shuttle-backward": createCommand("Play backward, faster", ["J"], () => accelerateShuttle(-1)),
    pause: createCommand("Pause", ["K"], () => updateState({ speed: 0 })),
    "shuttle-forward": createCommand("Play forward, faster", ["L"], () => accelerateShuttle(1)),
    "previous-frame": createStepCommand("Previous frame", "←", -1),
    "next-frame": createStepCommand("Next frame", "→", 1),
    "skip-backward": createStepCommand("10 frames back", "Shift+←", -10),
    "skip-forward": createStepCommand("10 frames forward", "Shift+→", 10),
    "first-frame": createCommand("First frame", ["Home"], () => seekFrame(0)),
    "last-frame": createCommand("Last frame", ["End"], () => seekFrame(lastIndex)),
    "previous-marker": createCommand("Previous marker", ["↑"], () => jumpToMarker(-1)),
    "next-marker": createCommand("Next marker", ["↓"], () => jumpToMarker(1)),
    "previous-flag": createCommand("Previous flag", ["Shift+↑"], () => jumpToMarker(-1, "Flags")),
    "next-flag": createCommand("Next flag", ["Shift+↓"], () => jumpToMarker(1, "Flags")),
    "set-start": createCommand("Start the range here", ["I"], () => setRangeLimit("start")),
    "set-end": createCommand("End the range here", ["O"], () => setRangeLimit("end")),
    "clear-range": createCommand(
      "Use all frames",
      ["Shift+X"],
      () => updateSettings({ start: null, end: null }),
      { isEnabled: () => (state.session.settings.start ?? state.session.settings.end) !== null },
    ),
  },
  View: {
    ...Object.fromEntries(
      VIEWS.map((view, index) => [
        `view-${view}`,
        createCommand(
          view.charAt(0).toUpperCase() + view.slice(1),
          [String(index + 1)],
          () => updateState({ view }),
          { isPressed: () => state.view === view },
        ),
      ]),
    ),
    "toggle-solo": createCommand("Show only this subject", ["Shift+S"], () =>
      updateState({ isSolo: !state.isSolo }),
    ),
    "toggle-markers": createCommand("Hide or show markers", ["M"], () =>
      updateState({ showsMarkers: !state.showsMarkers }),
    ),
    "tool-pan": createToolCommand("Drag to pan", "H", "pan"),
    "zoom-fit": createCommand("Fit the frame", ["F"], fitFrame),
    "zoom-actual": createCommand("Zoom to 100%", ["Z"], () => setZoom(1, pointer.position)),
    "zoom-in": createCommand("Zoom in", ["+", "="], () => stepZoom(1)),
    "zoom-out": createCommand("Zoom out", ["-"], () => stepZoom(-1)),
  },
};

const COMMANDS = new Map(Object.values(COMMAND_GROUPS).flatMap(Object.entries));

function getShortcutDialog() {
  return getTypedElement("#shortcuts", HTMLDialogElement);
}

/** @param {KeyboardEvent} event */
function formatKey(event) {
  const name = KEY_NAMES[event.key] ?? event.key;
  // A symbol or digit can need Shift or AltGr on some layouts, so they are not its modifiers.
  const isSymbol = /^[^a-z]$/i.test(event.key) && name === event.key;
  const isAltGraph = isSymbol && event.getModifierState("AltGraph");
  return [
    (event.ctrlKey || event.metaKey) && !isAltGraph ? "Ctrl+" : "",
    event.altKey && !isAltGraph ? "Alt+" : "",
    event.shiftKey && !isSymbol ? "Shift+" : "",
    name.length === 1 ? name.toUpperCase() : name,
  ].join("");
}

/**
 * Return whether the focused control has its own use for the key.
 * @param {EventTarget | null} target
 * @param {string} key
 */
function isKeyConsumed(target, key) {
  if (!(target instanceof HTMLElement && target.checkVisibility())) return false;
  if (target.matches("select, input[type=range]")) return /^([←→↑↓]|Home|End)$/.test(key);
  return target.matches("button, input, a") && (key === "Space" || key === "Enter");
}

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  const { target } = event;
  const key = formatKey(event);
  if (target instanceof HTMLInputElement && target.matches("[type=text], [type=number]")) {
    if (key === "Enter" || key === "Esc") target.blur();
    return;
  }
  if (getShortcutDialog().open || isKeyConsumed(target, key)) return;
  const command = [...COMMANDS.values()].find(({ keys }) => keys.includes(key));
  if (!command) return;
  event.preventDefault();
  if ((command.repeats || !event.repeat) && (command.isEnabled?.() ?? true)) command.execute();
}

/**
 * @param {string} title
 * @param {string[][]} rows Each is a label and its keys.
 */
function createShortcutGroup(title, rows) {
  const lines = rows.map(([label = "", keys = ""]) =>
    createElement("p", {}, label, createElement("kbd", {}, keys)),
  );
  return createElement("section", {}, createElement("h2", {}, title), ...lines);
}

export function initializeCommands() {
  for (const view of VIEWS) {
    const button = createElement("button", { className: "quiet" });
    button.dataset.command = `view-${view}`;
    button.textContent = COMMANDS.get(button.dataset.command).label;
    getElement("#views").append(button);
  }
  for (const button of listButtons("[data-command]")) {
    /** @type {Command} */
    const { label, keys, execute, isEnabled, isPressed } = COMMANDS.get(
      button.dataset.command ?? "",
    );
    button.title = `${label} (${keys[0]})`;
    if (!button.textContent) button.ariaLabel = label;
    button.onclick = () => execute();
    addSubscriber(() => {
      if (isEnabled) button.disabled = !isEnabled();
      if (isPressed) button.ariaPressed = String(isPressed());
    });
  }
  getElement("#shortcut-groups").append(
    ...Object.entries(COMMAND_GROUPS).map(([title, commands]) =>
      createShortcutGroup(
        title,
        Object.values(commands).map(({ label, keys }) => [label, keys.join(" or ")]),
      ),
    ),
    createShortcutGroup("Pointer", POINTER_SHORTCUTS),
  );
  addEventListener("keydown", handleKeyDown);
  // A control that the pointer operated releases the focus, so that Space plays and Enter runs.
  addEventListener("click", ({ detail }) => {
    const focused = document.activeElement;
    const selector = "button, input[type=range], input[type=checkbox], a";
    if (detail && focused instanceof HTMLElement && focused.matches(selector)) focused.blur();
  });
}
