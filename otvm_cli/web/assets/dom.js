/** DOM helpers. Text is inserted only as text nodes, never as markup. */

/**
 * @template {HTMLElement} T
 * @param {string} selector
 * @param {new () => T} type
 * @returns {T}
 */
export function getTypedElement(selector, type) {
  const element = document.querySelector(selector);
  if (!(element instanceof type)) throw new Error(`${selector} is not a ${type.name}.`);
  return element;
}

/** @param {string} selector */
export function getElement(selector) {
  return getTypedElement(selector, HTMLElement);
}

/** @param {string} selector */
export function listButtons(selector) {
  return [...document.querySelectorAll(selector)].filter(
    (element) => element instanceof HTMLButtonElement,
  );
}

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Partial<Omit<HTMLElementTagNameMap[K], "innerHTML" | "outerHTML">>} [properties]
 * @param {...(Node | string)} children
 */
export function createElement(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/**
 * Set the text only if it differs, which preserves the user's selection.
 * @param {string} selector
 * @param {string} text
 */
export function setText(selector, text) {
  const element = getElement(selector);
  if (element.textContent !== text) element.textContent = text;
}

/** @type {Map<string, string>} */
const renderedInputs = new Map();

/**
 * Rebuild a list only when `items` change, which preserves focus and a click in progress.
 * @template T
 * @param {string} selector
 * @param {T[]} items
 * @param {(item: T) => Node} createItem
 */
export function renderList(selector, items, createItem) {
  const serialized = JSON.stringify(items);
  if (renderedInputs.get(selector) === serialized) return;
  renderedInputs.set(selector, serialized);
  getElement(selector).replaceChildren(...items.map(createItem));
}

/**
 * Match the canvas to its layout size, clear it, and return a context in CSS pixels.
 * @param {HTMLCanvasElement} canvas
 */
export function resetCanvas(canvas) {
  const width = Math.round(canvas.clientWidth * devicePixelRatio);
  const height = Math.round(canvas.clientHeight * devicePixelRatio);
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  context.reset();
  context.scale(devicePixelRatio, devicePixelRatio);
  return context;
}

/**
 * @param {number} value
 * @param {number} min
 * @param {number} max
 */
export function clampValue(value, min, max) {
  return Math.min(Math.max(value, min), max);
}

/** @param {string} path */
export function getFileName(path) {
  return path.split(/[\\/]/).at(-1) ?? path;
}
