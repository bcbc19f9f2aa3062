/** The entry point, with the header and the error banner. */

import { initializeCommands } from "./commands.js";
import { initializeDeliverPanel } from "./deliver-panel.js";
import { getElement, getTypedElement, setText } from "./dom.js";
import { initializeFrames } from "./frames.js";
import { initializeGestures } from "./gestures.js";
import { initializeSelectPanel } from "./select-panel.js";
import { pollSession, postAction } from "./session.js";
import {
  addSubscriber,
  footage,
  isTaskRunning,
  persistViewState,
  state,
  updateState,
} from "./store.js";
import { initializeTimeline } from "./timeline.js";
import { initializeViewer } from "./viewer.js";

/** @param {number} count */
function formatFrameCount(count) {
  return `${count} frame${count === 1 ? "" : "s"}`;
}

function describeTask() {
  const { task } = state.session;
  if (!task) return "";
  const { kind, status, done, total, seconds, frames_inferred } = task;
  const name = kind === "run" ? "Run" : "Export";
  if (status === "running") {
    const activity = kind === "run" ? "Computing" : "Exporting";
    return total ? `${activity}: ${done} of ${formatFrameCount(total)}` : `${activity}…`;
  }
  if (task.needs_overwrite) return `${name} needs confirmation`;
  if (status !== "finished") return `${name} ${status}`;
  const duration = `in ${seconds.toFixed(1)} s`;
  if (kind === "export") return `Exported ${duration}`;
  return frames_inferred
    ? `Computed ${formatFrameCount(frames_inferred)} ${duration}`
    : "Up to date";
}

function renderStatus() {
  const { task } = state.session;
  const isRunning = isTaskRunning();
  const progress = getTypedElement("#task-progress", HTMLProgressElement);
  progress.hidden = !isRunning;
  progress.value = task?.total ? task.done / task.total : 0;
  setText("#task-status", describeTask());
  getElement("[data-command=run]").hidden = isRunning;
  getElement("[data-command=cancel]").hidden = !isRunning;
  getElement("#error").hidden = state.error === null;
  getElement("#overwrite").hidden = !(task?.needs_overwrite && task.error === state.error);
  setText("#error-message", state.error ?? "");
}

// The cookie authenticates from here on, so the token leaves the address bar.
history.replaceState(null, "", "/");
document.title = `${footage.name} – otvm`;
setText("#footage-name", footage.name);
setText("#footage-format", `${footage.width}×${footage.height}, ${+footage.rate.toFixed(3)} fps`);
getElement("#dismiss-error").onclick = () => updateState({ error: null });
getElement("#overwrite").onclick = () =>
  postAction(state.session.task?.kind ?? "export", { overwrite: true });

addSubscriber(renderStatus);
initializeFrames();
initializeGestures();
initializeViewer();
initializeTimeline();
initializeCommands();
initializeSelectPanel();
initializeDeliverPanel();
persistViewState();
pollSession();
