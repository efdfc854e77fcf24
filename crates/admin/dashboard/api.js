// Requests to the admin API, and the token that they carry.

const TOKEN_KEY = "varve-token";

export class ApiError extends Error {
  /**
   * @param {number} status Zero if the node did not answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  /** @param {string} value */
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  forget: () => sessionStorage.removeItem(TOKEN_KEY),
};

/**
 * A template tag that keeps each value within its own segment of a path.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/**
 * @template T
 * @param {string} method
 * @param {string} route
 * @param {object} [body]
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export async function call(method, route, body, signal) {
  const headers = { Authorization: `Bearer ${token.get()}`, "Content-Type": "application/json" };
  let response;
  let text;
  try {
    const options = { method, headers, body: JSON.stringify(body), signal };
    response = await fetch(`/api/v1${route}`, { ...options, cache: "no-store" });
    text = await response.text();
  } catch {
    const doubt = method === "GET" ? "" : " The change may or may not have been made.";
    throw new ApiError(0, `The node does not answer.${doubt}`);
  }
  if (response.ok) return JSON.parse(text);
  let message = `The node answered with status ${response.status}.`;
  try {
    message = JSON.parse(text).error.message;
  } catch {
    // A proxy in front of the node words its errors in its own way.
  }
  throw new ApiError(response.status, message);
}

/**
 * What went wrong, as a sentence.
 * @param {unknown} error
 */
export function explain(error) {
  const text = error instanceof Error ? error.message : String(error);
  return text.charAt(0).toUpperCase() + text.slice(1) + (/[.!?]$/.test(text) ? "" : ".");
}
