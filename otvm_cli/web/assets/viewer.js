/** Draws the displayed frame, and the annotation markers over it. */

/** @import { Box, Point } from "./types.js" */
/** @import { Draft } from "./gestures.js" */

import { getElement, resetCanvas, setText } from "./dom.js";
import { computeBox, getPixel, pointer } from "./gestures.js";
import {
  addSubscriber,
  findAnnotation,
  footage,
  getActiveRange,
  getBrushLabel,
  getSubjectColor,
  isTaskRunning,
  state,
} from "./store.js";
import { canvas, getTransform, getZoom } from "./viewport.js";

const MIN_GRID_ZOOM = 16;
const MARKER_RADIUS = 7;
const FLAG_COLOR = "#f0b44c";
const STROKE_COLORS = { foreground: "#ffffff99", background: "#00008c99", unknown: "#ffd20099" };

const sampler = /** @type {OffscreenCanvasRenderingContext2D} */ (
  new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true })
);

/**
 * @param {Point} position In frame pixels.
 * @returns {Point} In CSS pixels.
 */
function projectPosition([x, y]) {
  const { scale, left, top } = getTransform();
  return [left + x * scale, top + y * scale];
}

/**
 * @param {Point} pixel
 * @returns {Point}
 */
function projectPixelCenter([x, y]) {
  return projectPosition([x + 0.5, y + 0.5]);
}

/**
 * Stroke the current path with a dark outline, so that it shows on any image.
 * @param {CanvasRenderingContext2D} context
 * @param {string} color
 */
function strokeOutlined(context, color) {
  Object.assign(context, { lineWidth: 3, strokeStyle: "#0009" }).stroke();
  Object.assign(context, { lineWidth: 1.25, strokeStyle: color }).stroke();
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Box} box
 * @param {string} color
 */
function drawBox(context, [x0, y0, x1, y1], color) {
  const [left, top] = projectPosition([x0, y0]);
  const [right, bottom] = projectPosition([x1, y1]);
  context.beginPath();
  context.rect(left, top, right - left, bottom - top);
  strokeOutlined(context, color);
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Point} pixel
 * @param {boolean} isExclude
 */
function drawClick(context, pixel, isExclude) {
  const [x, y] = projectPixelCenter(pixel);
  context.beginPath();
  context.arc(x, y, MARKER_RADIUS, 0, 2 * Math.PI);
  context.fillStyle = isExclude ? "#ef6a62" : getSubjectColor(state.subject);
  context.fill();
  strokeOutlined(context, "#fff");
  context.fillStyle = "#000";
  context.fillRect(x - 4, y - 0.75, 8, 1.5);
  if (!isExclude) context.fillRect(x - 0.75, y - 4, 1.5, 8);
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {Draft} draft
 */
function drawDraft(context, { label, radius, points }) {
  if (!label) return drawBox(context, computeBox(points), getSubjectColor(state.subject));
  context.beginPath();
  // The first point is repeated, so that a stroke of one point is drawn as a disk.
  for (const [x, y] of points.slice(0, 1).map(projectPixelCenter)) context.moveTo(x - 0.01, y);
  for (const point of points) context.lineTo(...projectPixelCenter(point));
  context.lineCap = context.lineJoin = "round";
  context.lineWidth = 2 * radius * getTransform().scale;
  context.strokeStyle = STROKE_COLORS[label];
  context.stroke();
}

/** @param {CanvasRenderingContext2D} context */
function drawPixelGrid(context) {
  const { scale, left, top } = getTransform();
  const [right, bottom] = projectPosition([footage.width, footage.height]);
  const lineWidth = 1 / devicePixelRatio;
  context.fillStyle = "#80808030";
  for (let x = Math.max(left, left % scale); x < Math.min(right, canvas.clientWidth); x += scale) {
    context.fillRect(x, top, lineWidth, bottom - top);
  }
  for (let y = Math.max(top, top % scale); y < Math.min(bottom, canvas.clientHeight); y += scale) {
    context.fillRect(left, y, right - left, lineWidth);
  }
}

/**
 * @param {CanvasRenderingContext2D} context
 * @param {number} index
 */
function drawMarkers(context, index) {
  for (const flag of state.session.flags) {
    if (flag.index === index && flag.box) drawBox(context, flag.box, FLAG_COLOR);
  }
  const annotation = findAnnotation(index);
  if (!annotation) return;
  if (annotation.box) drawBox(context, annotation.box, getSubjectColor(state.subject));
  for (const point of annotation.points) drawClick(context, point, false);
  for (const point of annotation.excludes) drawClick(context, point, true);
}

/** @param {ImageBitmap} bitmap */
function formatPixelValue(bitmap) {
  const pixel = pointer.position && getPixel(pointer.position);
  if (!pixel || state.speed) return "";
  sampler.drawImage(bitmap, ...pixel, 1, 1, 0, 0, 1, 1);
  const rgb = [...sampler.getImageData(0, 0, 1, 1).data.slice(0, 3)];
  const value =
    state.view === "alpha"
      ? `α ${((rgb[0] ?? 0) / 255).toFixed(3)}`
      : rgb.map((channel) => String(channel).padStart(3)).join(" ");
  return `${pixel.join(",")}   ${value}`;
}

function drawViewer() {
  const context = resetCanvas(canvas);
  const { displayed } = state;
  if (!displayed) return;
  const { scale, left, top } = getTransform();
  context.imageSmoothingEnabled = getZoom() < 2;
  context.imageSmoothingQuality = state.speed ? "low" : "medium";
  context.drawImage(displayed.bitmap, left, top, footage.width * scale, footage.height * scale);
  if (getZoom() >= MIN_GRID_ZOOM) drawPixelGrid(context);
  if (state.showsMarkers && !state.speed) drawMarkers(context, displayed.index);
  for (const draft of pointer.drafts) {
    if (draft.index === displayed.index) drawDraft(context, draft);
  }
  if (pointer.position && getBrushLabel()) {
    context.beginPath();
    context.arc(...projectPosition(pointer.position), state.brushRadius * scale, 0, 2 * Math.PI);
    strokeOutlined(context, "#fff");
  }
  canvas.style.cursor = state.tool === "pan" ? "grab" : "crosshair";
  setText("#zoom", `${Math.round(100 * getZoom())}%`);
  setText("#pixel-value", formatPixelValue(displayed.bitmap));
}

function describeMatteStatus() {
  const { displayed, session } = state;
  if (state.isLoading) return "Working…";
  if (session.annotation_error) return session.annotation_error;
  if (!displayed || state.view === "plate") return "";
  if (displayed.error) return displayed.error;
  if (!session.annotations.length) return "Click the subject, or draw a box around it.";
  const [first, last] = getActiveRange();
  if (displayed.index < first || displayed.index > last) return "Outside the In and Out points.";
  const action = isTaskRunning() ? "" : " Press Enter to run.";
  return {
    current: "",
    preview: `Preview of this frame's annotation.${action}`,
    stale: `Matte of the earlier annotations.${action}`,
    missing: `No matte on this frame yet.${action}`,
  }[displayed.matte_status];
}

export function initializeViewer() {
  let animationFrame = 0;
  function scheduleDraw() {
    cancelAnimationFrame(animationFrame);
    animationFrame = requestAnimationFrame(drawViewer);
  }
  new ResizeObserver(scheduleDraw).observe(canvas);
  addSubscriber(() => {
    scheduleDraw();
    const status = describeMatteStatus();
    setText("#matte-status", status);
    getElement("#matte-status").hidden = !status;
  });
}
