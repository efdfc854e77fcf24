// The parts that pages are made of.

/** @import {Child} from "./dom.js" */
/** @import {Kind, Severity} from "./types.js" */
import { path } from "./api.js";
import { h } from "./dom.js";
import { percent } from "./format.js";
import { icon } from "./icons.js";
import { toast } from "./toast.js";

/** @typedef {Severity | "good" | "plain"} Tone */

/**
 * @param {Child} title
 * @param {Child} about
 * @param {Child[]} actions
 */
export function heading(title, about, ...actions) {
  const words = h("div", {}, h("h1", {}, title), h("p.muted", {}, about));
  return h("header.heading", {}, words, h("div.actions", {}, actions));
}

/**
 * @param {Child} title
 * @param {Child} actions
 * @param {Child[]} content
 */
export function card(title, actions, ...content) {
  const top = h("header", {}, h("h2", {}, title), h("div.actions", {}, actions));
  return h("section.card", { key: typeof title === "string" ? title : null }, title ? top : null, content);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {{look?: "primary" | "danger", of?: string}} [options] `of` names the subject, for screen readers.
 */
export function button(label, onclick, { look, of } = {}) {
  const name = of ? `${label} ${of}` : null;
  return h("button", { type: "button", key: label, class: look, "aria-label": name, onclick }, label);
}

/**
 * @param {Tone} tone
 * @param {string} label
 */
export const badge = (tone, label) => h("span.badge", { class: tone }, label);

/** @param {Child[]} text */
export const empty = (...text) => h("p.empty", {}, text);

export const loading = () => h("p.empty.loading", {}, "Waiting for the node…");

/** @param {Child[]} text */
export const note = (...text) => h("p.note", {}, text);

/**
 * @param {{kind: Kind, name: string}} dataset
 */
export function datasetLink({ kind, name }) {
  return h("a.name", { href: path`#/${kind}s/${name}` }, icon(kind), name);
}

/**
 * The node's sentences put commands in backquotes.
 * @param {string} text
 */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * How far something has come.
 * @param {number} share
 * @param {string} label
 * @param {Tone} [tone]
 */
export function progress(share, label, tone = "plain") {
  const done = Math.min(Math.max(share || 0, 0), 1);
  const aria = {
    "aria-label": label,
    "aria-valuenow": Math.round(done * 100),
    "aria-valuetext": percent(done),
  };
  return h("div.bar", { role: "progressbar", class: tone, "--share": done, ...aria });
}

/**
 * How full something is.
 * @param {number} share
 * @param {string} label
 */
export function meter(share, label) {
  const bar = progress(share, label, share >= 0.9 ? "critical" : share >= 0.75 ? "warning" : "plain");
  return { ...bar, props: { ...bar.props, role: "meter" } };
}

/**
 * @param {string} label
 * @param {Child} value
 * @param {Child[]} more
 */
export function tile(label, value, ...more) {
  return h("div.tile", {}, h("p.label", {}, label), h("p.figure", {}, value), h("div.more", {}, more));
}

/**
 * Labelled values. One that is `null` or `false` is left out.
 * @param {Record<string, Child>} values
 */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value !== null && value !== false);
  return h(
    "dl.facts",
    {},
    known.map(([key, value]) => h("div", { key }, h("dt", {}, key), h("dd", {}, value))),
  );
}

/**
 * Text to be taken elsewhere. Browsers offer the clipboard only over HTTPS and on loopback.
 * @param {string} text
 */
export function copyable(text) {
  const onclick = () =>
    navigator.clipboard.writeText(text).then(
      () => toast("Copied."),
      () => toast("The browser refused to copy. Select the text instead.", "critical"),
    );
  const copy = h(
    "button.bare",
    { type: "button", "aria-label": "Copy", title: "Copy", onclick },
    icon("copy"),
  );
  return h("div.copyable", {}, h("code", {}, text), isSecureContext && copy);
}

/**
 * A list of addresses or names.
 * @param {string[]} items
 * @param {string} none
 */
export function chips(items, none) {
  return items.length
    ? h(
        "span.chips",
        {},
        items.map((item) => h("code", {}, item)),
      )
    : none;
}

/**
 * On a phone, each row becomes a block with its own labels.
 * @template T
 * @param {T[] | undefined} rows
 * @param {object} how
 * @param {(row: T) => string | number} how.key
 * @param {Record<string, ((row: T) => Child) | false>} how.columns
 * @param {string[]} [how.figures] The columns that line up on the right.
 * @param {((row: T) => Child) | false} [how.actions]
 * @param {Child} how.none
 */
export function table(rows, { key, columns, figures = [], actions, none }) {
  if (!rows) return loading();
  if (!rows.length) return empty(none);
  const shown = Object.entries(columns).flatMap(([label, cell]) =>
    cell ? [{ label, cell, look: figures.includes(label) && "figures" }] : [],
  );
  const head = shown.map(({ label, look }) => h("th", { scope: "col", class: look }, label));
  const body = rows.map((row) =>
    h(
      "tr",
      { key: key(row) },
      shown.map(({ label, cell, look }) =>
        h("td", { "data-label": label, class: look }, h("div", {}, cell(row))),
      ),
      actions && h("td.controls", {}, h("div.actions", {}, actions(row))),
    ),
  );
  const last = actions && h("th", { scope: "col" }, h("span.unseen", {}, "Actions"));
  return h("div.table", {}, h("table", {}, h("thead", {}, h("tr", {}, head, last)), h("tbody", {}, body)));
}
