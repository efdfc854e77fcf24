// Every change goes through here. Dialogs lie outside the page, so polling never touches what is typed.

/** @import {Child} from "./dom.js" */
/** @import {Field} from "./fields.js" */
import { explain } from "./api.js";
import { byId, h, render } from "./dom.js";
import { Answers, drawField } from "./fields.js";
import { refresh } from "./store.js";
import { toast } from "./toast.js";
import { button, copyable, prose } from "./widgets.js";

/**
 * @typedef {{title: string, text: string, values: Record<string, string | null | undefined>}} Handout
 * @typedef {string | Handout | (() => void)} Outcome News, values to take along, or a further question.
 */

/** @param {(dialog: HTMLDialogElement) => Child} content */
function open(content) {
  const dialog = document.createElement("dialog");
  dialog.onclose = () => {
    dialog.remove();
    if (document.activeElement === document.body) byId("main").focus({ preventScroll: true });
  };
  render(dialog, content(dialog));
  dialog.setAttribute("aria-label", dialog.querySelector("h2")?.textContent ?? "");
  document.body.append(dialog);
  dialog.showModal();
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.remove();
}

/** @param {Outcome} outcome */
export function tell(outcome) {
  if (typeof outcome === "string") return toast(outcome);
  if (typeof outcome === "function") return outcome();
  const values = Object.entries(outcome.values).map(
    ([label, value]) => value && h("div.field", {}, h("p.caption", {}, label), copyable(value)),
  );
  open((dialog) =>
    h(
      "div.sheet",
      {},
      h("h2", {}, outcome.title),
      h("p.muted", {}, prose(outcome.text)),
      values,
      h(
        "footer",
        {},
        button("Done", () => dialog.close(), { look: "primary" }),
      ),
    ),
  );
}

/**
 * Does something harmless, which needs no question.
 * @param {() => Promise<Outcome | undefined>} run
 */
export async function act(run) {
  try {
    const outcome = await run();
    if (outcome) tell(outcome);
  } catch (error) {
    toast(explain(error), "critical");
  }
  refresh();
}

/**
 * Asks, and then runs. A refusal is shown in the form, which keeps its values.
 * @param {object} question
 * @param {string} question.title
 * @param {string} [question.text]
 * @param {(Field | false)[]} [question.fields]
 * @param {string} question.submit
 * @param {boolean} [question.danger]
 * @param {string} [question.retype] What must be typed first, where data is lost for good.
 * @param {(answers: Answers) => Promise<Outcome>} question.run
 */
export function ask({ title, text, fields = [], submit, danger, retype, run }) {
  const guard = retype !== undefined && {
    name: "retype",
    label: `Type ${retype} to confirm`,
    required: true,
  };
  const shown = [...fields, guard].filter((field) => field !== false);
  let busy = false;
  let refusal = "";

  /**
   * @param {HTMLDialogElement} dialog
   * @param {SubmitEvent} event
   */
  async function send(dialog, event) {
    event.preventDefault();
    if (busy) return;
    const answers = new Answers(/** @type {HTMLFormElement} */ (event.target));
    [busy, refusal] = [true, ""];
    render(dialog, form(dialog));
    try {
      if (guard && answers.text("retype") !== retype) answers.refuse("retype", `That is not ${retype}.`);
      const outcome = await run(answers);
      dialog.close();
      tell(outcome);
    } catch (error) {
      [busy, refusal] = [false, explain(error)];
      if (dialog.open) render(dialog, form(dialog));
      else toast(refusal, "critical");
    }
    refresh();
  }

  /**
   * Cancel comes first, so that it has the focus where there are no fields.
   * @param {HTMLDialogElement} dialog
   * @returns {Child}
   */
  function form(dialog) {
    const look = danger ? "destroy" : "primary";
    return h(
      "form.sheet",
      { onsubmit: (/** @type {SubmitEvent} */ event) => send(dialog, event) },
      h("h2", {}, title),
      text && h("p.muted", {}, prose(text)),
      shown.map(drawField),
      refusal !== "" && h("p.refusal", { role: "alert" }, prose(refusal)),
      h(
        "footer",
        {},
        h("button", { type: "button", onclick: () => dialog.close() }, busy ? "Hide" : "Cancel"),
        h(
          "button",
          { class: look, type: "submit", "aria-disabled": String(busy) },
          busy ? "Working…" : submit,
        ),
      ),
    );
  }

  open(form);
}
