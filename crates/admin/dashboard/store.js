// The node's latest answers. A page reads what it needs each time it is drawn; what is stale is asked for
// again, and its arrival draws the page anew. So one slow route never holds up the others.

import { ApiError, call } from "./api.js";

/**
 * @typedef {object} Entry
 * @property {unknown} [value]
 * @property {Date} [answered]
 * @property {ApiError} [error]
 * @property {Date} [ignored] When the request that failed was sent.
 * @property {number} askedMs
 * @property {boolean} pending
 */

const PATIENCE_MS = 10_000;

/** @type {Map<string, Entry>} */
let entries = new Map();
/** @type {Map<string, Entry>} */
let earlier = new Map();
let draw = () => {};
let scheduled = false;

/** @param {() => void} drawAll */
export function onChange(drawAll) {
  draw = drawAll;
}

export function redraw() {
  if (scheduled) return;
  scheduled = true;
  queueMicrotask(() => {
    scheduled = false;
    draw();
  });
}

/**
 * @param {string} route
 * @param {Entry} entry
 * @param {number} patienceMs
 */
async function ask(route, entry, patienceMs) {
  entry.pending = true;
  entry.askedMs = performance.now();
  const sent = new Date();
  try {
    entry.value = await call("GET", route, undefined, AbortSignal.timeout(patienceMs));
    entry.answered = new Date();
    entry.error = undefined;
  } catch (error) {
    entry.error = error instanceof ApiError ? error : new ApiError(502, "The node's answer makes no sense.");
    entry.ignored = sent;
    if (entry.error.status === 404) entry.value = undefined;
  }
  entry.pending = false;
  redraw();
}

/**
 * The latest answer to GET `route`, or `undefined` until there is one.
 * @template T
 * @param {string} route
 * @param {number} [everySeconds] How often to ask. A route that is asked rarely may also take longer.
 * @returns {T | undefined}
 */
export function read(route, everySeconds = 2) {
  const entry = entries.get(route) ?? earlier.get(route) ?? { askedMs: -Infinity, pending: false };
  entries.set(route, entry);
  const waitSeconds = entry.error ? Math.min(everySeconds, 5) : everySeconds;
  if (!entry.pending && performance.now() - entry.askedMs >= waitSeconds * 1000) {
    void ask(route, entry, everySeconds > 10 ? 6 * PATIENCE_MS : PATIENCE_MS);
  }
  return /** @type {T | undefined} */ (entry.value);
}

/** @param {string} route */
export function isPending(route) {
  return entries.get(route)?.pending ?? false;
}

/**
 * Runs `build`, and forgets the answers that it does not read.
 * @template T
 * @param {() => T} build
 * @returns {[T, Entry[]]} What it built, and what it read.
 */
export function track(build) {
  [earlier, entries] = [entries, new Map()];
  const built = build();
  earlier.clear();
  return [built, [...entries.values()]];
}

/** Asks for everything again, as after a change. */
export function refresh() {
  for (const entry of entries.values()) entry.askedMs = -Infinity;
  redraw();
}
