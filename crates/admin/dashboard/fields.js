// The fields of forms, and reading what was typed into them.

import { h } from "./dom.js";
import { parseSize } from "./format.js";

/**
 * A checkbox if `value` is a boolean, a list with one item a line if it is an array, a choice if there are
 * `options`, and otherwise a line of text.
 * @typedef {object} Field
 * @property {string} name
 * @property {string} label
 * @property {string | number | boolean | string[] | null} [value]
 * @property {[value: string, label: string][]} [options]
 * @property {string} [hint]
 * @property {string} [placeholder]
 * @property {boolean} [required]
 * @property {boolean} [secret]
 */

/** @type {Field} */
export const NAME = { name: "name", label: "Name", required: true, hint: "Letters, digits, and . _ -" };

/**
 * Options that are named as they are shown.
 * @param {{name: string}[]} items
 * @returns {[string, string][]}
 */
export const named = (items) => items.map(({ name }) => [name, name]);

/** @param {Field} field */
export function drawField({ name, label, value, options, hint, placeholder, required, secret }) {
  // Browsers ignore "off" for a password, and would fill in a saved token.
  const autocomplete = secret && name !== "token" ? "new-password" : "off";
  const id = `field-${name}`;
  const common = { id, name, required, "aria-describedby": hint && `${id}-hint` };
  const typed = { ...common, placeholder, autocomplete, autocapitalize: "off", spellcheck: "false" };
  const caption = h("label", { for: id }, label);
  const help = hint && h("p.hint", { id: `${id}-hint` }, hint);
  if (typeof value === "boolean") {
    return h("div.check", {}, h("input", { ...common, type: "checkbox", checked: value }), caption, help);
  }
  let control = h("input", { ...typed, type: secret ? "password" : "text", value });
  if (Array.isArray(value)) control = h("textarea", { ...typed, rows: 4 }, value.join("\n"));
  if (options) {
    const choices = options.map(([key, text]) => h("option", { value: key, selected: key === value }, text));
    control = h("select", common, choices);
  }
  return h("div.field", {}, caption, control, help);
}

/** A form's values. An empty field reads as `undefined`, which leaves it out of a request. */
export class Answers {
  /** @param {HTMLFormElement} form */
  constructor(form) {
    this.form = form;
    this.data = new FormData(form);
  }

  /**
   * As typed, with any spaces around it.
   * @param {string} name
   */
  exact(name) {
    return String(this.data.get(name) ?? "") || undefined;
  }

  /** @param {string} name */
  text(name) {
    return this.exact(name)?.trim() || undefined;
  }

  /** @param {string} name */
  flag(name) {
    return this.data.has(name);
  }

  /** @param {string} name */
  list(name) {
    return (
      this.text(name)
        ?.split(/[\s,]+/)
        .filter(Boolean) ?? []
    );
  }

  /** @param {string} name */
  size(name) {
    const text = this.text(name);
    if (text === undefined) return undefined;
    return (
      parseSize(text) ?? this.refuse(name, "Write a size with its unit, such as 500 MiB, 20G or 1.5 TiB.")
    );
  }

  /** @param {string} name */
  whole(name) {
    const text = this.text(name);
    if (text === undefined) return undefined;
    return /^\d{1,15}$/.test(text)
      ? Number(text)
      : this.refuse(name, "Write a whole number, in digits only.");
  }

  /**
   * @param {string} name
   * @param {string} message
   * @returns {never}
   */
  refuse(name, message) {
    const control = this.form.elements.namedItem(name);
    if (control instanceof HTMLElement) control.focus();
    throw new Error(message);
  }
}
