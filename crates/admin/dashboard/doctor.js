// Checks of the hosts and the cluster, each with the command that mends it.

/** @import {Finding} from "./types.js" */
import { h } from "./dom.js";
import { capital, count } from "./format.js";
import { icon } from "./icons.js";
import { isPending, read, refresh } from "./store.js";
import { card, copyable, empty, heading, note, prose } from "./widgets.js";

/** @type {Record<string, string>} */
const CHECKS = { mtu: "MTU", etcd: "etcd", io_uring: "io_uring", "cpu-governor": "CPU governor" };

/** @param {Finding} finding */
function row({ node, check, passed, message, fix }) {
  const tone = passed ? "good" : "warning";
  const title = h(
    "p",
    {},
    h("strong", {}, CHECKS[check] ?? capital(check.replaceAll("-", " "))),
    node && h("span.muted", {}, ` on ${node}`),
  );
  return h(
    "li",
    { class: tone },
    icon(tone),
    h("div", {}, title, h("p.muted", {}, prose(message)), !passed && fix && copyable(fix)),
  );
}

export function doctorPage() {
  /** @type {{findings: Finding[]} | undefined} */
  const answer = read("/doctor", Infinity);
  const again = h("button", { onclick: refresh }, isPending("/doctor") ? "Checking…" : "Check again");
  const top = heading("Doctor", "Checks the hosts and the cluster, and changes nothing.", again);
  if (!answer) return [top, h("p.empty.loading", {}, "Checking every node…")];
  const failed = answer.findings.filter(({ passed }) => !passed);
  const passed = answer.findings.filter((finding) => finding.passed);
  return [
    top,
    card(
      failed.length ? `${count(failed.length, "thing")} to mend` : "Nothing to mend",
      null,
      failed.length ? h("ul.findings", {}, failed.map(row)) : empty("Every check has passed."),
    ),
    passed.length > 0 &&
      card(`${count(passed.length, "check")} passed`, null, h("ul.findings", {}, passed.map(row))),
    card(
      "Support bundle",
      null,
      note(
        prose("`varve doctor --bundle FILE` gathers these findings and more in one file, without secrets."),
      ),
    ),
  ];
}
