/** The state of this tab. The server owns `session`; the rest is view state. */

/** @import { Footage, FrameInfo, IndexRange, SessionState, SubjectName, Tool, View } from "./types.js" */

import { requestJson } from "./http.js";

/** @typedef {FrameInfo & {index: number, url: string, bitmap: ImageBitmap}} DisplayedFrame */

const VIEW_STATE_KEY = "otvm-view-state";

/** @type {[Footage, SessionState]} */
const [loadedFootage, session] = await Promise.all([
  requestJson("GET", "/api/footage"),
  requestJson("GET", "/api/state"),
]);

export const footage = loadedFootage;
export const lastIndex = footage.numbers.length - 1;

export const state = {
  session,
  index: session.annotations[0]?.index ?? 0,
  /** Playback speed as a multiple of the frame rate: negative is reverse, and 0 is paused. */
  speed: 0,
  /** @type {View} */
  view: "overlay",
  /** @type {Tool} */
  tool: "point",
  /** @type {SubjectName} */
  subject: null,
  /** Whether the views omit the other subjects. */
  isSolo: false,
  /** @type {"select" | "deliver"} */
  panel: "select",
  brushRadius: Math.ceil(footage.width / 100),
  showsMarkers: true,
  /** @type {DisplayedFrame | null} */
  displayed: null,
  /** Whether a frame request has been pending long enough to tell the user. */
  isLoading: false,
  /** @type {string | null} */
  error: session.task?.error ?? null,
};

/** @type {(() => void)[]} */
const subscribers = [];
let isNotificationQueued = false;

/**
 * Call `subscriber` after each batch of state changes.
 * @param {() => void} subscriber
 */
export function addSubscriber(subscriber) {
  subscribers.push(subscriber);
}

/** @param {Partial<typeof state>} changes */
export function updateState(changes) {
  Object.assign(state, changes);
  const names = state.session.subjects.map(({ name }) => name);
  if (!names.includes(state.subject)) state.subject = names[0] ?? null;
  if (isNotificationQueued) return;
  isNotificationQueued = true;
  queueMicrotask(() => {
    isNotificationQueued = false;
    for (const subscriber of subscribers) subscriber();
  });
}

/** @param {unknown} error */
export function showError(error) {
  updateState({ error: error instanceof Error ? error.message : String(error) });
}

/** Restore the view state from before a reload, and save it for the next one. */
export function persistViewState() {
  const saved = JSON.parse(sessionStorage.getItem(VIEW_STATE_KEY) ?? "{}");
  updateState(saved.name === footage.name && saved.view.index <= lastIndex ? saved.view : {});
  addEventListener("pagehide", () => {
    const { index, view, tool, subject, panel, brushRadius } = state;
    const current = {
      name: footage.name,
      view: { index, view, tool, subject, panel, brushRadius },
    };
    sessionStorage.setItem(VIEW_STATE_KEY, JSON.stringify(current));
  });
}

/** Return the active subject's annotation on a frame. */
export function findAnnotation(index = state.index) {
  return state.session.annotations.find(
    (annotation) => annotation.index === index && annotation.subject === state.subject,
  );
}

/** @param {SubjectName} name */
export function getSubjectColor(name) {
  return state.session.subjects.find((subject) => subject.name === name)?.color ?? "#fff";
}

/** @param {number} index */
export function getFrameNumber(index) {
  return footage.numbers[index] ?? index;
}

/**
 * Return the indices of the in and out points.
 * @returns {[first: number, last: number]}
 */
export function getActiveRange() {
  const { start, end } = state.session.settings;
  return [
    start === null ? 0 : footage.numbers.indexOf(start),
    end === null ? lastIndex : footage.numbers.indexOf(end),
  ];
}

/**
 * @param {IndexRange[]} ranges
 * @param {number} index
 */
export function containsIndex(ranges, index) {
  return ranges.some(([start, stop]) => start <= index && index < stop);
}

export function isTaskRunning() {
  return state.session.task?.status === "running";
}

export function getBrushLabel() {
  const { tool } = state;
  return tool === "foreground" || tool === "background" || tool === "unknown" ? tool : null;
}
