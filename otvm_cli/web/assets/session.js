/** Changes to the server's session, and polling for those of a task or another tab. */

/** @import { Annotation, SessionState, Settings } from "./types.js" */

import { getTypedElement } from "./dom.js";
import { DISCONNECTED_MESSAGE, requestJson, sendRequest } from "./http.js";
import { footage, isTaskRunning, showError, state, updateState } from "./store.js";

const IDLE_POLL_MS = 1000;
const TASK_POLL_MS = 300;

/** @type {Promise<unknown>} */
let requestQueue = Promise.resolve();
let pendingChangeCount = 0;

/**
 * Run state requests one at a time, so that they apply, and return, in order.
 * @param {() => Promise<SessionState>} request
 */
function enqueueRequest(request) {
  const completed = requestQueue.then(async () => {
    const session = await request();
    // Another server on this port can have other footage, and its revisions start again.
    if (session.server_pid !== state.session.server_pid) location.reload();
    const { task } = session;
    const previous = state.session.task;
    if (task?.error && (task.id !== previous?.id || !previous.error)) showError(task.error);
    if (JSON.stringify(session) !== JSON.stringify(state.session)) updateState({ session });
  });
  requestQueue = completed.catch(() => {});
  return completed;
}

/**
 * Return whether the server accepted and saved the change. If not, its error is shown.
 * @param {() => Promise<SessionState>} request
 */
async function submitChange(request) {
  updateState({ error: null });
  pendingChangeCount += 1;
  try {
    await enqueueRequest(request);
    return true;
  } catch (error) {
    showError(error);
    return false;
  } finally {
    pendingChangeCount -= 1;
  }
}

/**
 * @param {string} action The path under /api/.
 * @param {object} [body]
 */
export function postAction(action, body = {}) {
  return submitChange(() => requestJson("POST", `/api/${action}`, body));
}

/**
 * Change the active subject's annotation on a frame.
 * @param {{operation: string} & Record<string, unknown>} edit
 */
export function editAnnotation(edit, index = state.index) {
  return postAction("edits", { subject: state.subject, index, ...edit });
}

/**
 * Serialize what the user entered, without the fields that the server derives.
 * @param {Annotation} annotation
 */
function serializeAnnotation(annotation) {
  return JSON.stringify({ ...annotation, role: null, candidate_count: null });
}

/**
 * Undo or redo, and move to the annotation that changed.
 * @param {"undo" | "redo"} action
 */
export async function traverseHistory(action) {
  const before = state.session.annotations;
  await postAction(action);
  const after = state.session.annotations;
  const [beforeKeys, afterKeys] = [before, after].map(
    (annotations) => new Set(annotations.map(serializeAnnotation)),
  );
  const changed = [...after, ...before].filter((annotation) => {
    const key = serializeAnnotation(annotation);
    return beforeKeys?.has(key) !== afterKeys?.has(key);
  });
  const [first] = changed;
  if (first && changed.every(({ index }) => index === first.index)) {
    updateState({ index: first.index, subject: first.subject, speed: 0 });
  }
}

/** @type {Partial<Settings> | null} */
let unsentSettings = null;

/**
 * Changes that arrive while a request is queued, as from a slider, merge into that request.
 * @param {Partial<Settings>} changes
 */
export function updateSettings(changes) {
  if (unsentSettings) {
    Object.assign(unsentSettings, changes);
    return;
  }
  const merged = { ...changes };
  unsentSettings = merged;
  submitChange(() => {
    unsentSettings = null;
    return requestJson("PATCH", "/api/settings", merged);
  });
}

/**
 * Select or deselect an export. The list is read when the request is sent, after earlier toggles.
 * @param {string} name
 */
export function toggleExport(name) {
  submitChange(() => {
    const { exports } = state.session.settings;
    const others = exports.filter((other) => other !== name);
    const changes = { exports: exports.includes(name) ? others : [...exports, name] };
    return requestJson("PATCH", "/api/settings", changes);
  });
}

/**
 * Ask for a file, copy it to the output directory, and pass its path there to `onUploaded`.
 * @param {(path: string) => void} onUploaded
 */
export function uploadFile(onUploaded) {
  const input = getTypedElement("#file-input", HTMLInputElement);
  input.value = "";
  input.onchange = async () => {
    const [file] = input.files ?? [];
    if (!file) return;
    if (file.size > footage.max_upload_bytes) {
      const limit = `${footage.max_upload_bytes / 2 ** 20} MiB`;
      return showError(`${file.name} exceeds ${limit}. Pass its path as an option of otvm ui.`);
    }
    try {
      const path = `/api/uploads?${new URLSearchParams({ name: file.name })}`;
      const response = await sendRequest(path, { method: "POST", body: file });
      onUploaded((await response.json()).path);
    } catch (error) {
      showError(error);
    }
  };
  input.click();
}

export async function pollSession() {
  addEventListener("beforeunload", (event) => {
    if (pendingChangeCount) event.preventDefault();
  });
  /** @type {string | null} */
  let pollError = null;
  for (;;) {
    const interval = isTaskRunning() ? TASK_POLL_MS : IDLE_POLL_MS;
    await new Promise((resolve) => setTimeout(resolve, interval));
    try {
      await enqueueRequest(() => requestJson("GET", "/api/state"));
      if (state.error && [pollError, DISCONNECTED_MESSAGE].includes(state.error)) {
        updateState({ error: null });
      }
    } catch (error) {
      showError(error);
      pollError = state.error;
    }
  }
}
