/** The timeline: a ruler, one lane for each kind of marker, and jumps between markers. */

/** @import { Flag, IndexRange } from "./types.js" */

import {
  clampValue,
  createElement,
  getElement,
  getTypedElement,
  resetCanvas,
  setText,
} from "./dom.js";
import { seekFrame } from "./frames.js";
import {
  addSubscriber,
  footage,
  getActiveRange,
  getFrameNumber,
  getSubjectColor,
  lastIndex,
  state,
  updateState,
} from "./store.js";
import { fitBox } from "./viewport.js";

const RULER_HEIGHT = 20;
const LANE_HEIGHT = 16;
const MIN_LABEL_SPACING = 64;
const SNAP_DISTANCE = 6;
const MIN_VISIBLE_FRAMES = 20;
const WHEEL_ZOOM_RATE = 0.003;

const canvas = getTypedElement("#timeline", HTMLCanvasElement);
const frameInput = getTypedElement("#frame-number", HTMLInputElement);

/** The part of the clip that the timeline spans, in fractional frames. */
const visible = { start: 0, length: lastIndex + 1 };

/**
 * @typedef {object} Lane
 * @property {string} name
 * @property {() => number[]} listIndices The frames that a jump stops at.
 * @property {(context: CanvasRenderingContext2D) => void} draw Draws around y = 0.
 */

/** @type {Lane[]} */
const LANES = [
  {
    name: "Annotations",
    listIndices: () => state.session.annotations.map(({ index }) => index),
    draw(context) {
      const { annotations } = state.session;
      const isActive = (/** @type {{subject: unknown}} */ { subject }) => subject === state.subject;
      for (const annotation of annotations.toSorted((a, b) => +isActive(a) - +isActive(b))) {
        const x = getX(annotation.index + 0.5);
        const diamond = new Path2D(`M${x} -5l5 5l-5 5l-5-5z`);
        context.fillStyle = context.strokeStyle = getSubjectColor(annotation.subject);
        if (annotation.role === "edit" || annotation.role === "absent") context.stroke(diamond);
        else context.fill(diamond);
      }
    },
  },
  {
    name: "Computed",
    listIndices: () =>
      [...state.session.current_ranges, ...state.session.readable_ranges].flatMap(
        ([start, stop]) => [start, stop - 1],
      ),
    draw(context) {
      drawRanges(context, state.session.readable_ranges, "#555");
      drawRanges(context, state.session.current_ranges, "#4f9d73");
    },
  },
  {
    name: "Cuts",
    listIndices: () => state.session.cuts,
    draw(context) {
      context.fillStyle = "#dcdcdc";
      for (const index of state.session.cuts) context.fillRect(getX(index) - 1, -6, 2, 12);
    },
  },
  {
    name: "Flags",
    listIndices: () => state.session.flags.map(({ index }) => index),
    draw(context) {
      context.fillStyle = "#f0b44c";
      for (const { index } of state.session.flags) {
        context.fill(new Path2D(`M${getX(index + 0.5)} -5l5 9h-10z`));
      }
    },
  },
];

/** @param {number} position In fractional frames. */
function getX(position) {
  return ((position - visible.start) / visible.length) * canvas.clientWidth;
}

/** @param {number} x */
function getPosition(x) {
  return visible.start + (x / canvas.clientWidth) * visible.length;
}

/**
 * @param {number} start
 * @param {number} length
 */
function setVisibleRange(start, length) {
  visible.length = length;
  visible.start = clampValue(start, 0, lastIndex + 1 - length);
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {IndexRange[]} ranges
 * @param {string} color
 */
function drawRanges(context, ranges, color) {
  context.fillStyle = color;
  for (const [start, stop] of ranges) {
    context.fillRect(getX(start), -3, Math.max(1, getX(stop) - getX(start)), 6);
  }
}

/** @param {CanvasRenderingContext2D} context */
function drawRuler(context) {
  const minStep = Math.max(1, (MIN_LABEL_SPACING * visible.length) / canvas.clientWidth);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * ([1, 2, 5].find((factor) => factor * magnitude >= minStep) ?? 10);
  context.font = `10px ${getComputedStyle(canvas).fontFamily}`;
  const stop = visible.start + visible.length;
  for (let index = Math.floor(visible.start / step) * step; index < stop; index += step) {
    context.fillStyle = "#555";
    context.fillRect(Math.round(getX(index)), 5, 1, RULER_HEIGHT - 5);
    context.fillStyle = "#949494";
    context.fillText(String(getFrameNumber(index)), getX(index) + 4, 14);
  }
}

function drawTimeline() {
  const context = resetCanvas(canvas);
  const { clientWidth: width, clientHeight: height } = canvas;
  drawRuler(context);
  if (state.session.proxy_frame_count <= lastIndex) {
    context.fillRect(0, RULER_HEIGHT - 2, getX(state.session.proxy_frame_count), 1);
  }
  for (const [row, lane] of LANES.entries()) {
    context.save();
    context.translate(0, RULER_HEIGHT + (row + 0.5) * LANE_HEIGHT);
    context.fillStyle = "#242424";
    context.fillRect(0, -LANE_HEIGHT / 2, width, LANE_HEIGHT - 1);
    lane.draw(context);
    context.restore();
  }
  const [first, last] = getActiveRange();
  context.fillStyle = "#101010c0";
  context.fillRect(0, 0, getX(first), height);
  context.fillRect(getX(last + 1), 0, width, height);
  const [left, right] = [getX(state.index), getX(state.index + 1)];
  context.fillStyle = "#ffffff14";
  context.fillRect(left, 0, right - left, height);
  context.fillStyle = "#fff";
  context.fillRect(Math.round((left + right) / 2), 0, 1, height);
  context.fill(new Path2D(`M${Math.round((left + right) / 2) - 4.5} 0h10l-5 6z`));
}

/**
 * Go to a flag's frame and subject, and zoom to its box.
 * @param {Flag} flag
 */
export function showFlag({ index, box, subject }) {
  seekFrame(index);
  updateState({ subject: subject ?? state.subject });
  if (box) fitBox(box);
}

/**
 * Go to the nearest marker before (-1) or after (1) the playhead.
 * @param {-1 | 1} direction
 * @param {string} [laneName] By default, markers of every lane.
 */
export function jumpToMarker(direction, laneName) {
  const indices = LANES.filter(({ name }) => name === (laneName ?? name))
    .flatMap((lane) => lane.listIndices())
    .filter((index) => (index - state.index) * direction > 0);
  const [target] = indices.sort((a, b) => (a - b) * direction);
  if (target === undefined) return;
  const flag = state.session.flags.find(({ index }) => index === target);
  if (flag && laneName === "Flags") showFlag(flag);
  else seekFrame(target);
}

/**
 * Return the frame under the pointer, or that of a marker beside it.
 * @param {PointerEvent} event
 */
function findClickedIndex({ offsetX, offsetY }) {
  const getDistance = (/** @type {number} */ index) => Math.abs(getX(index + 0.5) - offsetX);
  const indices = LANES[Math.floor((offsetY - RULER_HEIGHT) / LANE_HEIGHT)]?.listIndices() ?? [];
  const [nearest] = indices
    .filter((index) => getDistance(index) <= SNAP_DISTANCE)
    .sort((a, b) => getDistance(a) - getDistance(b));
  return nearest ?? Math.floor(getPosition(offsetX));
}

/** @param {Lane} lane */
function createLaneLabel({ name }) {
  const buttons = /** @type {const} */ ([
    [-1, "‹", "Previous"],
    [1, "›", "Next"],
  ]).map(([direction, symbol, word]) => {
    const title = `${word}: ${name.toLowerCase()}`;
    const onclick = () => jumpToMarker(direction, name);
    return createElement(
      "button",
      { className: "quiet", title, ariaLabel: title, onclick },
      symbol,
    );
  });
  return createElement("div", {}, createElement("span", {}, name), ...buttons);
}

export function initializeTimeline() {
  getElement("#lane-labels").append(...LANES.map(createLaneLabel));
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    seekFrame(findClickedIndex(event));
  };
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) {
      seekFrame(Math.floor(getPosition(event.offsetX)));
    }
  };
  canvas.onwheel = (event) => {
    event.preventDefault();
    const zoomed = visible.length * Math.exp(event.deltaY * WHEEL_ZOOM_RATE);
    const length = clampValue(zoomed, MIN_VISIBLE_FRAMES, lastIndex + 1);
    const pivot = getPosition(event.offsetX + event.deltaX);
    setVisibleRange(pivot - (event.offsetX / canvas.clientWidth) * length, length);
    drawTimeline();
  };
  frameInput.onchange = () => {
    const index = footage.numbers.findIndex((number) => number >= frameInput.valueAsNumber);
    if (frameInput.value) seekFrame(index < 0 ? lastIndex : index);
  };
  new ResizeObserver(drawTimeline).observe(canvas);
  let previousIndex = -1;
  addSubscriber(() => {
    const { index } = state;
    if (index !== previousIndex) {
      const start = clampValue(visible.start, index + 1 - visible.length, index);
      setVisibleRange(start, visible.length);
    }
    if (index !== previousIndex || document.activeElement !== frameInput) {
      frameInput.valueAsNumber = getFrameNumber(index);
    }
    previousIndex = index;
    setText("#frame-range", `${getActiveRange().map(getFrameNumber).join(" – ")} `);
    drawTimeline();
  });
}
