// Short news of what was done, which screen readers announce too.

import { byId, h, render } from "./dom.js";
import { icon } from "./icons.js";

let timer = 0;

/**
 * @param {string} message
 * @param {"good" | "critical"} [tone]
 */
export function toast(message, tone = "good") {
  clearTimeout(timer);
  render(byId("toasts"), h("p.toast", { class: tone }, icon(tone), message));
  timer = setTimeout(() => render(byId("toasts"), null), tone === "good" ? 5000 : 20_000);
}
