// The map of racks, nodes and drives.

/** @import {ClusterNode, Drive, Progress, Status} from "./types.js" */
/** @import {Tone} from "./widgets.js" */
import { h } from "./dom.js";
import { bytes, capital, count, moment } from "./format.js";
import { addDrive, driveActions, joinNode, nodeActions, startScrub } from "./hardware-actions.js";
import { repairProgress } from "./health.js";
import { mayOperate } from "./identity.js";
import { read } from "./store.js";
import { badge, button, card, empty, heading, loading, meter, note, progress } from "./widgets.js";

/**
 * @param {Drive} drive
 * @returns {[Tone, string]}
 */
function driveState({ state, slow, bad_reads }) {
  if (state === "draining") return ["notice", "Draining"];
  if (state !== "up") return ["critical", capital(state)];
  if (slow) return ["warning", "Slow"];
  return bad_reads ? ["warning", "Bad reads"] : ["good", "Up"];
}

/**
 * @param {Drive} drive
 * @param {ClusterNode} node
 * @param {Status} status
 */
function driveBay(drive, node, status) {
  const [tone, state] = driveState(drive);
  const left = drive.held_bytes ? `${bytes(drive.held_bytes)} still counts on it.` : "No data depends on it.";
  const space =
    drive.state === "up"
      ? [
          meter(drive.used_bytes / drive.size_bytes, `Space used on drive ${drive.id}`),
          h("p.muted", {}, `${bytes(drive.used_bytes)} of ${bytes(drive.size_bytes)}`),
        ]
      : h("p.muted", {}, drive.trouble && `${capital(drive.trouble)}. `, left);
  return h(
    "li.drive",
    { key: drive.id, class: tone },
    h(
      "header",
      {},
      h("h4", {}, `Drive ${drive.id}`),
      h("span.muted", {}, drive.class.toUpperCase()),
      badge(tone, state),
    ),
    h("p.path", {}, drive.path),
    space,
    mayOperate() && h("div.actions", {}, driveActions(drive, node, status)),
  );
}

/**
 * @param {ClusterNode} node
 * @param {Status} status
 */
function nodeCard(node, status) {
  const drives = status.drives.filter((drive) => drive.node === node.id);
  const about = [
    node.client_address,
    node.cores > 0 && count(node.cores, "core"),
    `holds ${bytes(node.held_bytes)}`,
    status.quorum && node.controller && "controller",
    status.quorum && node.id === status.node && "serves this page",
  ];
  const title = h(
    "div.title",
    {},
    h("h3", {}, node.name),
    node.up ? badge("good", "Up") : badge("critical", "Down"),
    node.maintenance && badge("notice", "Maintenance"),
    node.draining && badge("notice", "Draining"),
  );
  return h(
    "article.card.node",
    { key: node.id },
    h(
      "header",
      {},
      h("div", {}, title, h("p.muted", {}, about.filter(Boolean).join(" · "))),
      mayOperate() &&
        h(
          "div.actions",
          {},
          button("Add drive", () => addDrive(node, status), { of: `to ${node.name}` }),
          status.quorum && nodeActions(node),
        ),
    ),
    drives.length
      ? h(
          "ul.drives",
          {},
          drives.map((drive) => driveBay(drive, node, status)),
        )
      : empty("It has no drives."),
  );
}

/** @param {Status} status */
function racks(status) {
  const names = [...new Set(status.nodes.map(({ rack }) => rack))].sort();
  return names.map((name) => {
    const nodes = status.nodes.filter(({ rack }) => rack === name).map((node) => nodeCard(node, status));
    const isOnly = name === null && names.length === 1;
    const title = name === null ? "In no rack" : `Rack ${name}`;
    return h(
      "section.rack",
      { key: title, class: isOnly && "only" },
      h("h2", { class: isOnly && "unseen" }, title),
      nodes,
    );
  });
}

/** @param {Status} status */
function scrubCard({ scrub, scrub_every_seconds }) {
  const found =
    scrub.damaged > 0 &&
    ` Damaged copies found: ${scrub.damaged}, of which not repaired: ${scrub.unrepaired}.`;
  const next =
    scrub.last_finished_unix && scrub_every_seconds
      ? `The next is due ${moment(scrub.last_finished_unix + scrub_every_seconds)}.`
      : null;
  const running = h(
    "div.work",
    {},
    h("p", {}, h("strong", {}, "Scrubbing"), `${bytes(scrub.checked_bytes)} of ${bytes(scrub.total_bytes)}`),
    progress(scrub.checked_bytes / scrub.total_bytes, "Scrub"),
  );
  return card(
    "Scrub",
    mayOperate() && !scrub.running && button("Scrub now", startScrub),
    scrub.running ? running : note("A scrub reads every copy of all data, and repairs damage. ", next, found),
  );
}

/** @param {Progress & {path: string}} drive */
function preparing({ path, done_bytes, total_bytes }) {
  const title = `Preparing ${path}`;
  return h(
    "div.card.work",
    {},
    h("p", {}, h("strong", {}, title)),
    progress(done_bytes / total_bytes, title),
  );
}

export function hardwarePage() {
  /** @type {Status | undefined} */
  const status = read("/status");
  /** @type {{preparing: (Progress & {path: string})[]} | undefined} */
  const drives = read("/drives");
  if (!status) return [heading("Hardware", null), loading()];
  const { quorum, nodes } = status;
  const voters =
    quorum &&
    ` ${quorum.voters.filter(({ up }) => up).length} of ${count(quorum.voters.length, "voter")} up.`;
  const repair = repairProgress(status);
  return [
    heading(
      "Hardware",
      [`${count(nodes.length, "node")} with ${count(status.drives.length, "drive")}.`, voters],
      mayOperate() && quorum && button("Add node", joinNode, { look: "primary" }),
    ),
    repair && h("div.card", {}, repair),
    drives?.preparing.map(preparing),
    racks(status),
    scrubCard(status),
  ];
}
