/** Pointer input on the viewer: clicks, boxes, brush strokes, pan and zoom. */

/** @import { Box, Point, StrokeLabel } from "./types.js" */

import { clampValue } from "./dom.js";
import { requestJson } from "./http.js";
import { editAnnotation } from "./session.js";
import { addSubscriber, footage, getBrushLabel, state, updateState } from "./store.js";
import { canvas, getFramePosition, getZoom, panViewport, setZoom } from "./viewport.js";

const PREPARE_DELAY_MS = 500;
const WHEEL_ZOOM_RATE = 0.002;
const PINCH_ZOOM_RATE = 0.01;
const MIN_BOX_SIDE = 2;

/**
 * A box or stroke that the displayed image does not include yet.
 * @typedef {object} Draft
 * @property {number} index
 * @property {StrokeLabel | null} label Null for a box.
 * @property {number} radius
 * @property {Point[]} points
 * @property {boolean} isSaved
 */

export const pointer = {
  /** @type {Point | null} */
  position: null,
  /** @type {Set<Draft>} */
  drafts: new Set(),
};

/** @type {{move: (event: PointerEvent) => void, finish: () => void, cancel?: () => void} | null} */
let gesture = null;
let prepareTimer = 0;
let preparedIndex = -1;

/**
 * Return the pixel that contains a position, or null outside the frame.
 * @param {Point} position
 * @returns {Point | null}
 */
export function getPixel([x, y]) {
  const isInside = x >= 0 && y >= 0 && x < footage.width && y < footage.height;
  return isInside ? [Math.floor(x), Math.floor(y)] : null;
}

/**
 * Return the box from the first to the last of `points`, clipped to the frame.
 * @param {Point[]} points
 * @returns {Box}
 */
export function computeBox(points) {
  const corners = [...points.slice(0, 1), ...points.slice(-1)];
  const columns = corners.map(([x]) => clampValue(x, 0, footage.width));
  const rows = corners.map(([, y]) => clampValue(y, 0, footage.height));
  return [Math.min(...columns), Math.min(...rows), Math.max(...columns), Math.max(...rows)];
}

/** @param {Draft} draft */
async function saveDraft(draft) {
  const { index, label, radius, points } = draft;
  const box = computeBox(points);
  if (label) {
    const stroke = { label, radius, points };
    draft.isSaved = await editAnnotation({ operation: "add_stroke", stroke }, index);
  } else if (Math.min(box[2] - box[0], box[3] - box[1]) >= MIN_BOX_SIDE) {
    draft.isSaved = await editAnnotation({ operation: "set_box", box }, index);
  }
  if (!draft.isSaved) pointer.drafts.delete(draft);
  updateState({});
}

/**
 * @param {PointerEvent} startEvent
 * @param {number} index
 */
function startDraft(startEvent, index) {
  /** @type {Draft} */
  const draft = {
    index,
    label: getBrushLabel(),
    radius: state.brushRadius,
    points: [],
    isSaved: false,
  };
  /** @param {PointerEvent} event */
  function addPoint(event) {
    const [x = 0, y = 0] = getFramePosition(event).map(Math.floor);
    if (String(draft.points.at(-1)) !== String([x, y])) draft.points.push([x, y]);
  }
  addPoint(startEvent);
  pointer.drafts.add(draft);
  gesture = {
    move: addPoint,
    finish: () => saveDraft(draft),
    cancel: () => pointer.drafts.delete(draft),
  };
}

/** @param {PointerEvent} startEvent */
function startPan(startEvent) {
  let previous = startEvent;
  gesture = {
    move(event) {
      panViewport(event.clientX - previous.clientX, event.clientY - previous.clientY);
      previous = event;
    },
    finish() {},
  };
}

/** @param {PointerEvent} event */
function handlePointerDown(event) {
  if (gesture || !state.displayed) return;
  canvas.setPointerCapture(event.pointerId);
  if (event.button === 1 || event.shiftKey || state.tool === "pan") return startPan(event);
  // The edit belongs to the frame on screen, which can be behind the playhead.
  const { index } = state.displayed;
  updateState({ index, speed: 0, view: state.view === "plate" ? "overlay" : state.view });
  const isSecondary = event.button === 2 || event.altKey || event.ctrlKey;
  if (state.tool !== "point" && state.tool !== "exclude") {
    if (event.button === 0) startDraft(event, index);
    return;
  }
  const point = getPixel(getFramePosition(event));
  const isExclude = (state.tool === "exclude") !== isSecondary;
  if (point) editAnnotation({ operation: isExclude ? "add_exclude" : "add_point", point }, index);
}

/** Return whether there was a gesture to cancel. */
export function cancelGesture() {
  const wasActive = gesture !== null;
  gesture?.cancel?.();
  gesture = null;
  updateState({});
  return wasActive;
}

/** Have the server encode the frame while the pointer is over it, ahead of the first click. */
function schedulePreparation() {
  const { index } = state;
  const isClickLikely =
    pointer.position && !state.speed && state.tool !== "pan" && !getBrushLabel();
  if (!isClickLikely || index === preparedIndex || prepareTimer) return;
  prepareTimer = setTimeout(async () => {
    if (pointer.position && index === state.index) {
      preparedIndex = index;
      // A failure is reported by the click that needs the features.
      await requestJson("POST", `/api/frames/${index}/features`, {}).catch(() => {});
    }
    prepareTimer = 0;
  }, PREPARE_DELAY_MS);
}

export function initializeGestures() {
  canvas.onpointerdown = handlePointerDown;
  canvas.onpointermove = (event) => {
    gesture?.move(event);
    pointer.position = getFramePosition(event);
    updateState({});
  };
  canvas.onpointerup = () => {
    gesture?.finish();
    gesture = null;
  };
  canvas.onpointercancel = cancelGesture;
  canvas.onpointerleave = () => {
    pointer.position = null;
    updateState({});
  };
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    const isPinch = event.ctrlKey && Math.abs(event.deltaY) < 50;
    const factor = Math.exp(-event.deltaY * (isPinch ? PINCH_ZOOM_RATE : WHEEL_ZOOM_RATE));
    setZoom(getZoom() * factor, getFramePosition(event));
  };
  let { displayed } = state;
  addSubscriber(() => {
    if (displayed !== state.displayed) {
      displayed = state.displayed;
      for (const draft of pointer.drafts) if (draft.isSaved) pointer.drafts.delete(draft);
    }
    schedulePreparation();
  });
}
