// Narrows a long list by what is typed, and keeps it short enough to draw.

import { h } from "./dom.js";
import { number } from "./format.js";
import { redraw } from "./store.js";
import { note } from "./widgets.js";

const MOST_ROWS = 200;

let typed = { page: "", text: "" };

/** @param {InputEvent} event */
function oninput({ target }) {
  typed = { page: location.hash, text: /** @type {HTMLInputElement} */ (target).value };
  redraw();
}

/**
 * @template T
 * @param {T[] | undefined} all
 * @param {(row: T) => string} words
 */
export function filtered(all, words) {
  const text = typed.page === location.hash ? typed.text : "";
  const wanted = text.trim().toLowerCase();
  const found = all?.filter((row) => words(row).toLowerCase().includes(wanted));
  const hidden = (found?.length ?? 0) - MOST_ROWS;
  const props = { type: "search", placeholder: "Filter", "aria-label": "Filter", value: text, oninput };
  return {
    rows: found?.slice(0, MOST_ROWS),
    box: Boolean(all?.length) && h("input.filter", props),
    rest: hidden > 0 && note(`${number(hidden)} more are not shown. Use the filter to find them.`),
  };
}
