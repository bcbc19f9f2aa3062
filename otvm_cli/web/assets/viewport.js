/** The transform between frame pixels and the viewer's CSS pixels. */

/** @import { Box, Point } from "./types.js" */

import { clampValue, getTypedElement } from "./dom.js";
import { footage, updateState } from "./store.js";

const MAX_ZOOM = 64;
const MAX_BOX_ZOOM = 4;

export const canvas = getTypedElement("#viewer", HTMLCanvasElement);

/**
 * The scale, and the frame position at the viewer's center. Null fits the frame to the viewer.
 * @type {{scale: number, x: number, y: number} | null}
 */
let camera = null;

function getFitScale() {
  return Math.min(canvas.clientWidth / footage.width, canvas.clientHeight / footage.height);
}

function getCamera() {
  return camera ?? { scale: getFitScale(), x: footage.width / 2, y: footage.height / 2 };
}

/**
 * @param {number} scale
 * @param {number} x
 * @param {number} y
 */
function setCamera(scale, x, y) {
  camera = { scale, x: clampValue(x, 0, footage.width), y: clampValue(y, 0, footage.height) };
  updateState({});
}

/** Return the scale and the frame's origin, which is aligned to device pixels. */
export function getTransform() {
  const { scale, x, y } = getCamera();
  const [left = 0, top = 0] = [
    canvas.clientWidth / 2 - x * scale,
    canvas.clientHeight / 2 - y * scale,
  ].map((offset) => Math.round(offset * devicePixelRatio) / devicePixelRatio);
  return { scale, left, top };
}

/**
 * Return the frame position under the pointer, in fractional pixels.
 * @param {MouseEvent} event
 * @returns {Point}
 */
export function getFramePosition({ clientX, clientY }) {
  const { scale, left, top } = getTransform();
  const bounds = canvas.getBoundingClientRect();
  return [(clientX - bounds.left - left) / scale, (clientY - bounds.top - top) / scale];
}

/** Return the number of device pixels across one frame pixel. */
export function getZoom() {
  return getCamera().scale * devicePixelRatio;
}

/**
 * @param {number} zoom
 * @param {Point | null} pivot The frame position that stays fixed; null is the center.
 */
export function setZoom(zoom, pivot) {
  const { scale, x, y } = getCamera();
  const minScale = Math.min(getFitScale() / 2, 1 / devicePixelRatio);
  const newScale = clampValue(zoom / devicePixelRatio, minScale, MAX_ZOOM / devicePixelRatio);
  const [pivotX, pivotY] = pivot ?? [x, y];
  const ratio = scale / newScale;
  setCamera(newScale, pivotX + (x - pivotX) * ratio, pivotY + (y - pivotY) * ratio);
}

/**
 * @param {number} deltaX In CSS pixels.
 * @param {number} deltaY
 */
export function panViewport(deltaX, deltaY) {
  const { scale, x, y } = getCamera();
  setCamera(scale, x - deltaX / scale, y - deltaY / scale);
}

export function fitFrame() {
  camera = null;
  updateState({});
}

/**
 * Center a box, with as much context around it as its own size.
 * @param {Box} box
 */
export function fitBox([x0, y0, x1, y1]) {
  const scale = Math.min(canvas.clientWidth / (x1 - x0), canvas.clientHeight / (y1 - y0)) / 2;
  if (scale <= getFitScale()) fitFrame();
  else setCamera(Math.min(scale, MAX_BOX_ZOOM), (x0 + x1) / 2, (y0 + y1) / 2);
}
