// Starts the dashboard, and draws it whenever time passes, an answer arrives or the address changes.

import { token } from "./api.js";
import { closeDialogs } from "./dialog.js";
import { byId, render } from "./dom.js";
import { me } from "./identity.js";
import { logIn, loginPage, logOut } from "./login.js";
import { shell } from "./shell.js";
import { onChange, redraw, track } from "./store.js";

const TICK_MS = 500;

function drawLogin() {
  closeDialogs();
  document.title = "Log in · Varve";
  // Tracking drops the answers that the last token was given.
  render(byId("app"), track(loginPage)[0]);
  if (document.activeElement === document.body) byId("field-token").focus();
}

function draw() {
  if (!me) return drawLogin();
  const { view, title, refused } = shell(me);
  if (refused) return logOut("Your token no longer works. Log in with another.");
  const focused = document.activeElement;
  render(byId("app"), view);
  document.title = `${title} · Varve`;
  // An element loses the focus when its row moves or goes.
  if (focused instanceof HTMLElement && focused !== document.activeElement) {
    (focused.isConnected ? focused : byId("main")).focus({ preventScroll: true });
  }
}

const stored = token.get();
if (stored) await logIn(stored);
onChange(draw);
draw();

setInterval(() => me && !document.hidden && redraw(), TICK_MS);
addEventListener("hashchange", () => {
  draw();
  scrollTo(0, 0);
  if (me) byId("main").focus({ preventScroll: true });
});
