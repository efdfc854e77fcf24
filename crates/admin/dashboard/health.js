// What is wrong, what to do about it, and how far repair has come.

/** @import {Problem, Repair, Status} from "./types.js" */
import { h } from "./dom.js";
import { bytes, count, duration, speed } from "./format.js";
import { icon } from "./icons.js";
import { progress, prose } from "./widgets.js";

/** @type {[codes: RegExp, page: string][]} */
const PLACES = [
  [/^(drive|node|stray|voters|quorum|repair|scrub)_|^pool_(short|below)/, "hardware"],
  [/^pool_/, "pools"],
  [/^tenant_/, "tenants"],
  [/^address_/, "settings"],
];

// The node says only what is left, so the bar starts from the most that this tab has seen.
let mostRemainingBytes = 0;

/** @param {Status} status */
export function healthTone({ health }) {
  const worst = health.problems[0]?.severity;
  return worst === "critical" || worst === "warning" ? worst : "good";
}

/** @param {Problem} problem */
function problemRow({ code, severity, message, advice }) {
  const page = PLACES.find(([codes]) => codes.test(code))?.[1];
  const isHere = location.hash === `#/${page}`;
  return h(
    "li",
    { class: severity },
    icon(severity),
    h("div", {}, h("p", {}, message), h("p.muted", {}, h("strong", {}, "Next step: "), prose(advice))),
    page && !isHere && h("a.button", { href: `#/${page}` }, `Open ${page}`),
  );
}

/** @param {Status} status */
export function repairProgress(status) {
  /** @type {Repair | null} */
  const repair = status.repair;
  mostRemainingBytes = repair ? Math.max(mostRemainingBytes, repair.remaining_bytes) : 0;
  if (!repair) return null;
  const title = status.protected ? "Moving data" : "Repairing";
  const parts = [
    `${bytes(repair.remaining_bytes)} to go`,
    repair.bytes_per_second !== null && speed(repair.bytes_per_second),
    repair.seconds_left !== null && `about ${duration(repair.seconds_left)} left`,
  ];
  return h(
    "div.work",
    {},
    h("p", {}, h("strong", {}, title), h("span.muted", {}, parts.filter(Boolean).join(" · "))),
    progress(1 - repair.remaining_bytes / mostRemainingBytes, title),
  );
}

/** @param {Status} status */
export function healthCard(status) {
  const { summary, problems } = status.health;
  const tone = healthTone(status);
  const about = problems.length
    ? `${count(problems.length, "thing")} to know about.`
    : "There is nothing to do.";
  return h(
    "section.card.health",
    { class: tone },
    h(
      "div.verdict",
      {},
      icon(tone),
      h("div", {}, h("h2", { "aria-live": "polite" }, summary), h("p.muted", {}, about)),
    ),
    repairProgress(status),
    problems.length > 0 && h("ul.findings", {}, problems.map(problemRow)),
  );
}
