// The page for whoever has shown no token yet.

import { ApiError, explain, token } from "./api.js";
import { h } from "./dom.js";
import { Answers, drawField } from "./fields.js";
import { forget, identify } from "./identity.js";
import { redraw } from "./store.js";
import { copyable } from "./widgets.js";

const REFUSED = "The node does not know that token. Check that all of it was pasted.";

let message = "";

/** @param {string} [reason] */
export function logOut(reason = "") {
  forget();
  message = reason;
  redraw();
}

/** @param {string} secret */
export async function logIn(secret) {
  // Anything else cannot be put in a header.
  if (!/^[!-~]+$/.test(secret)) return logOut(REFUSED);
  token.set(secret);
  try {
    await identify();
    message = "";
    redraw();
  } catch (error) {
    logOut(error instanceof ApiError && error.status === 401 ? REFUSED : explain(error));
  }
}

/** @param {SubmitEvent} event */
function onsubmit(event) {
  event.preventDefault();
  void logIn(new Answers(/** @type {HTMLFormElement} */ (event.target)).text("token") ?? "");
}

export function loginPage() {
  return h(
    "main.login",
    { id: "main", tabindex: -1 },
    h(
      "form.sheet",
      { onsubmit },
      h("img", { src: "/assets/logo.svg", alt: "", width: 44, height: 44 }),
      h("h1", {}, "Log in to Varve"),
      drawField({
        name: "token",
        label: "Token",
        secret: true,
        required: true,
        hint: "It is kept in this tab only.",
      }),
      message !== "" && h("p.refusal", { role: "alert" }, message),
      h("button.primary", { type: "submit" }, "Log in"),
      h(
        "div.help",
        {},
        h("p", {}, "No token yet? Run this on any node:"),
        copyable("varve token create web --role cluster-admin"),
        h("p", {}, "The file ", h("code", {}, "admin.token"), " in a node's directory works too."),
      ),
    ),
  );
}
