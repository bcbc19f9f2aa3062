/** Loads the frame at the playhead: a JPEG draft first, and the lossless image once it rests. */

/** @import { FrameInfo } from "./types.js" */

import { clampValue } from "./dom.js";
import { sendRequest } from "./http.js";
import {
  addSubscriber,
  containsIndex,
  footage,
  getActiveRange,
  lastIndex,
  showError,
  state,
  updateState,
} from "./store.js";

const MAX_CACHE_BYTES = 256 * 2 ** 20;
const MAX_CACHE_ENTRIES = 2000;
const PREFETCH_COUNT = 3;
const LOSSLESS_DELAY_MS = 200;
const LOADING_DELAY_MS = 400;

/** @typedef {{blob: Blob, info: FrameInfo}} EncodedFrame */

/**
 * Drafts by URL, least recently used first.
 * @type {Map<string, {frame: Promise<EncodedFrame>, size: number}>}
 */
const draftCache = new Map();
let isLoopActive = false;
/** @type {string | null} */
let requestedUrl = null;
let losslessTimer = 0;
/** A lossless frame can take a long seek, so one loads at a time and outdated ones are skipped. */
let losslessQueue = Promise.resolve();

/**
 * Return a URL that changes whenever the frame's image may change.
 * @param {number} index
 */
function getFrameUrl(index) {
  const { session, view } = state;
  const query = new URLSearchParams({ view });
  if (view !== "plate") {
    const isInRanges = [session.current_ranges, session.readable_ranges].map((ranges) =>
      Number(containsIndex(ranges, index)),
    );
    query.set("version", [session.revision, ...isInRanges].join("-"));
    if (state.isSolo && state.subject !== null) query.set("solo", state.subject);
  }
  return `/api/frames/${index}?${query}`;
}

/**
 * @param {string} url
 * @returns {Promise<EncodedFrame>}
 */
async function fetchFrame(url) {
  const response = await sendRequest(url);
  const info = JSON.parse(response.headers.get("Frame-Info") ?? "{}");
  return { blob: await response.blob(), info };
}

/** @param {string} url */
function fetchDraft(url) {
  const entry = draftCache.get(url) ?? { frame: fetchFrame(url), size: 0 };
  draftCache.delete(url);
  draftCache.set(url, entry);
  entry.frame.then(
    ({ blob }) => {
      entry.size = blob.size;
      evictDrafts();
    },
    () => draftCache.delete(url),
  );
  return entry.frame;
}

function evictDrafts() {
  let totalBytes = 0;
  for (const { size } of draftCache.values()) totalBytes += size;
  for (const [url, { size }] of draftCache) {
    if (totalBytes <= MAX_CACHE_BYTES && draftCache.size <= MAX_CACHE_ENTRIES) break;
    draftCache.delete(url);
    totalBytes -= size;
  }
}

/**
 * @param {EncodedFrame} frame
 * @param {number} index
 * @param {string} url
 */
async function decodeFrame({ blob, info }, index, url) {
  return { ...info, index, url, bitmap: await createImageBitmap(blob) };
}

/** @param {import("./store.js").DisplayedFrame} displayed */
function displayFrame(displayed) {
  state.displayed?.bitmap.close();
  updateState({ displayed });
}

/**
 * @param {number} index
 * @param {string} url
 */
async function loadLosslessFrame(index, url) {
  if (state.displayed?.url !== url || state.speed) return;
  const frame = await decodeFrame(await fetchFrame(`${url}&lossless=true`), index, url);
  if (state.displayed?.url === url) displayFrame(frame);
  else frame.bitmap.close();
}

/**
 * Return the index that playback shows after `index`. It loops between the in and out points.
 * @param {number} index
 */
function getNextPlaybackIndex(index) {
  const [first, last] = getActiveRange();
  const next = index + state.speed;
  if (first <= next && next <= last) return next;
  return state.speed > 0 ? first : last;
}

/** Load frames, one at a time, until the display matches the playhead and playback has stopped. */
async function runDisplayLoop() {
  let deadline = performance.now();
  while (requestedUrl !== getFrameUrl(state.index) || state.speed) {
    clearTimeout(losslessTimer);
    const { index } = state;
    const url = getFrameUrl(index);
    requestedUrl = url;
    const draft = fetchDraft(url);
    for (let count = 0, next = index; state.speed && count < PREFETCH_COUNT; count += 1) {
      next = getNextPlaybackIndex(next);
      fetchDraft(getFrameUrl(next));
    }
    const loadingTimer = setTimeout(() => updateState({ isLoading: true }), LOADING_DELAY_MS);
    try {
      displayFrame(await decodeFrame(await draft, index, url));
    } finally {
      clearTimeout(loadingTimer);
      updateState({ isLoading: false });
    }
    if (!state.speed) continue;
    // Playback shows every frame: it slows down when frames are late, and drops none.
    deadline = Math.max(deadline + 1000 * (footage.durations[index] ?? 0), performance.now());
    await new Promise((resolve) => setTimeout(resolve, deadline - performance.now()));
    if (state.speed) updateState({ index: getNextPlaybackIndex(state.index) });
  }
  const { index } = state;
  const url = requestedUrl;
  losslessTimer = setTimeout(() => {
    losslessQueue = losslessQueue.then(() => loadLosslessFrame(index, url)).catch(showError);
  }, LOSSLESS_DELAY_MS);
}

/** @param {number} index */
export function seekFrame(index) {
  updateState({ index: clampValue(index, 0, lastIndex), speed: 0 });
}

export function initializeFrames() {
  addSubscriber(async () => {
    if (isLoopActive || (requestedUrl === getFrameUrl(state.index) && !state.speed)) return;
    isLoopActive = true;
    try {
      await runDisplayLoop();
    } catch (error) {
      updateState({ speed: 0 });
      showError(error);
    } finally {
      isLoopActive = false;
    }
  });
}
