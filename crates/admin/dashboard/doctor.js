// Checks of the hosts and the cluster, each with the command that mends it.

/** @import {Finding} from "./types.js" */
import { h } from "./dom.js";
import { capital, count } from "./format.js";
import { icon } from "./icons.js";
import { isPending, read, refresh } from "./store.js";
import { card, copyable, empty, heading, note, prose } from "./widgets.js";

/** @type {Record<string, string>} */
const CHECKS = { mtu: "MTU", etcd: "etcd", io_uring: "io_uring", "cpu-governor": "CPU governor" };

/** @param {string} check */
const title = (check) => h("strong", {}, CHECKS[check] ?? capital(check.replace(/[-_]/g, " ")));

/**
 * A fix is a command, or else a sentence of advice.
 * @param {string} fix
 */
const remedy = (fix) => (/^[A-Z`].*\.$/s.test(fix) ? h("p.muted", {}, prose(fix)) : copyable(fix));

/** @param {Finding} finding */
function failure({ node, check, message, fix }) {
  const top = h("p", {}, title(check), node && h("span.muted", {}, ` on ${node}`));
  return h(
    "li.warning",
    {},
    icon("warning"),
    h("div", {}, top, h("p", {}, prose(message)), fix && remedy(fix)),
  );
}

/**
 * One row for each kind of check, which opens to say what it found where.
 * @param {Finding[]} passed
 */
function successes(passed) {
  return [...new Set(passed.map(({ check }) => check))].map((check) => {
    const own = passed.filter((finding) => finding.check === check);
    const lines = own.map(({ node, message }) => h("p.muted", {}, node && `${node}: `, prose(message)));
    const summary = h("summary", {}, title(check), h("span.muted", {}, ` · ${own.length} passed`));
    return h("li.good", { key: check }, icon("good"), h("div", {}, h("details", {}, summary, lines)));
  });
}

export function doctorPage() {
  /** @type {{findings: Finding[]} | undefined} */
  const answer = read("/doctor", Infinity);
  const again = h("button", { onclick: refresh }, isPending("/doctor") ? "Checking…" : "Check again");
  const top = heading("Doctor", "Checks the hosts and the cluster, and changes nothing.", again);
  if (!answer) return [top, h("p.empty.loading", {}, "Checking every node…")];
  const failed = answer.findings.filter((finding) => !finding.passed);
  const passed = answer.findings.filter((finding) => finding.passed);
  const bundle = "`varve doctor --bundle FILE` gathers these findings and more in one file, without secrets.";
  return [
    top,
    failed.length
      ? card(`${count(failed.length, "thing")} to mend`, null, h("ul.findings", {}, failed.map(failure)))
      : card("Nothing to mend", null, empty("Every check has passed.")),
    passed.length > 0 &&
      card(`${count(passed.length, "check")} passed`, null, h("ul.findings", {}, successes(passed))),
    card("Support bundle", null, note(prose(bundle))),
  ];
}
