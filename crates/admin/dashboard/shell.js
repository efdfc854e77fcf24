// What surrounds every page: the navigation, who is logged in, and word of failed requests.

/** @import {Child} from "./dom.js" */
/** @import {Entry} from "./store.js" */
/** @import {Identity, Status} from "./types.js" */
import { explain } from "./api.js";
import { byId, h } from "./dom.js";
import { healthTone } from "./health.js";
import { icon } from "./icons.js";
import { ROLES, seesCluster } from "./identity.js";
import { logOut } from "./login.js";
import { allowedRoutes, currentRoute } from "./routes.js";
import { read, redraw, track } from "./store.js";
import { badge, prose } from "./widgets.js";

let menuIsOpen = false;

/** @param {boolean} open */
function showMenu(open) {
  menuIsOpen = open;
  redraw();
}

/** @param {string} current */
function navigation(current) {
  const routes = allowedRoutes();
  const links = routes.map(({ id, title, group, icon: picture }, index) => [
    group !== routes[index - 1]?.group && h("p.group", {}, group),
    h(
      "a",
      { href: `#/${id}`, "aria-current": id === current && "page", onclick: () => showMenu(false) },
      icon(picture),
      title,
    ),
  ]);
  return h("nav", { "aria-label": "Pages" }, links);
}

/** @param {Identity} me */
function account({ name, role, tenant, version }) {
  const about = [ROLES[role], tenant ?? `v${version}`].join(" · ");
  return h(
    "div.account",
    {},
    h("div", {}, h("strong", {}, name ?? "Node's token"), h("p.muted", {}, about)),
    h("button.bare", { "aria-label": "Log out", title: "Log out", onclick: () => logOut() }, icon("leave")),
  );
}

/**
 * @param {Status | undefined} status
 * @param {boolean} silent
 */
function pulse(status, silent) {
  if (silent) return badge("critical", "No answer");
  if (!status) return null;
  const tone = healthTone(status);
  const word = { good: "Healthy", warning: status.protected ? "Attention" : "Degraded", critical: "Failing" };
  return badge(tone, word[tone]);
}

/**
 * @param {Entry[]} failed
 * @param {boolean} silent
 * @returns {Child}
 */
function trouble(failed, silent) {
  const [first] = failed;
  if (!first) return null;
  const age =
    first.value && first.answered ? ` This page is as of ${first.answered.toLocaleTimeString()}.` : "";
  const text = silent
    ? `The node has stopped answering.${age} It is asked again every few seconds; in a cluster, any other node serves this dashboard too.`
    : (first.error?.status ? explain(first.error) : "Part of this page has had no answer from the node.") +
      age;
  return h("div.trouble.critical", { role: "alert" }, icon("warning"), h("p", {}, prose(text)));
}

/**
 * @param {Identity} me
 * @returns {{view: Child, title: string, refused: boolean}}
 */
export function shell(me) {
  const { id, title, page } = currentRoute();
  const [{ content, status }, entries] = track(() => ({
    content: page(),
    status: /** @type {Status | undefined} */ (seesCluster() ? read("/status") : undefined),
  }));
  const failed = entries.filter(({ error }) => error);
  // Without a quorum some routes hang, while the node still answers others.
  const lastAnswerMs = Math.max(...entries.map(({ error, answered }) => (error ? 0 : Number(answered ?? 0))));
  const silent = failed.some(({ error, ignored }) => error?.status === 0 && Number(ignored) > lastAnswerMs);
  const toggle = {
    "aria-label": "Menu",
    "aria-expanded": String(menuIsOpen),
    onclick: () => showMenu(!menuIsOpen),
  };
  const view = h(
    "div.shell",
    {},
    h("button.skip", { onclick: () => byId("main").focus() }, "Skip to the page"),
    h(
      "aside",
      { class: menuIsOpen && "open" },
      h(
        "div.brand",
        {},
        h("img", { src: "/assets/logo.svg", alt: "", width: 28, height: 28 }),
        h("strong", {}, "Varve"),
        pulse(status, silent),
        h("button.bare.menu", toggle, icon("menu")),
      ),
      navigation(id),
      account(me),
    ),
    h(
      "main",
      { id: "main", tabindex: -1, class: failed.length > 0 && "troubled" },
      trouble(failed, silent),
      h("div.page", { key: location.hash, class: silent && "stale" }, content),
    ),
  );
  return { view, title, refused: failed.some(({ error }) => error?.status === 401) };
}
