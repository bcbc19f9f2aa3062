/** HTTP requests to the server. The session cookie authenticates them. */

export const DISCONNECTED_MESSAGE =
  "The server is not responding. Edits up to now are saved: run otvm ui again and open its address.";

/**
 * Return the response, or throw an Error with the server's message.
 * @param {string} path
 * @param {RequestInit} [options]
 */
export async function sendRequest(path, options) {
  const response = await fetch(path, options).catch(() => {
    throw new Error(DISCONNECTED_MESSAGE);
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/**
 * @param {string} method
 * @param {string} path
 * @param {object} [body]
 */
export async function requestJson(method, path, body) {
  const headers = { "Content-Type": "application/json" };
  return (await sendRequest(path, { method, headers, body: JSON.stringify(body) })).json();
}
