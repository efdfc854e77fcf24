// Adding, replacing and draining drives and nodes.

/** @import {Answers, Field} from "./fields.js" */
/** @import {ClusterNode, Drive, Status} from "./types.js" */
import { call, path } from "./api.js";
import { act, ask, tell } from "./dialog.js";
import { bytes, moment } from "./format.js";
import { button } from "./widgets.js";

/** @type {Field[]} */
const DRIVE_FIELDS = [
  {
    name: "path",
    label: "Path",
    required: true,
    placeholder: "/dev/disk/by-id/…",
    hint: "A block device or a file on the node.",
  },
  { name: "size", label: "Size", placeholder: "4 GiB", hint: "Only for a file that does not exist yet." },
  {
    name: "class",
    label: "Class",
    options: [
      ["", "As the kernel reports"],
      ["ssd", "SSD"],
      ["hdd", "HDD"],
      ["protected", "A LUN that its array protects"],
    ],
  },
  {
    name: "sparse",
    label: "Sparse file",
    value: false,
    hint: "It takes space on its file system only as it fills.",
  },
  { name: "wipe", label: "Wipe it", value: false, hint: "Whatever the drive holds now is lost for good." },
];

/**
 * Sends the form, or first asks once more if that would wipe the drive.
 * @param {string} route
 * @param {Answers} answers
 * @param {string} news
 */
async function takeDrive(route, answers, news) {
  const drive = {
    path: answers.text("path"),
    size_bytes: answers.size("size"),
    class: answers.text("class"),
    sparse: answers.flag("sparse"),
    wipe: answers.flag("wipe"),
  };
  const run = () => call("POST", route, drive).then(() => news);
  if (!drive.wipe) return run();
  const text = "Everything on it is lost for good.";
  return () =>
    ask({ title: `Wipe ${drive.path}?`, text, retype: "wipe", submit: "Wipe and use it", danger: true, run });
}

/**
 * A new drive joins the node that is asked, and this page asks only the node that served it.
 * @param {ClusterNode} node
 * @param {string} command
 */
function elsewhere(node, command) {
  const text = `A drive is added by its own node. Open the dashboard of ${node.name}, or run this there.`;
  tell({ title: `Do this on ${node.name}`, text, values: { Command: command } });
}

/**
 * @param {ClusterNode} node
 * @param {Status} status
 */
export function addDrive(node, status) {
  if (node.id !== status.node) return elsewhere(node, "varve drive add PATH");
  ask({
    title: `Add a drive to ${node.name}`,
    text: "Data spreads to it while clients carry on. This also takes back a drive that was missing or had failed.",
    fields: DRIVE_FIELDS,
    submit: "Add drive",
    run: (answers) => takeDrive("/drives", answers, "The drive is in use."),
  });
}

/**
 * @param {string} label
 * @param {string} of
 * @param {string} route
 */
function undoButton(label, of, route) {
  return button(label, () => act(() => call("DELETE", route).then(() => `The ${of} is in service.`)), { of });
}

/**
 * @param {Drive} drive
 * @param {ClusterNode} node
 * @param {Status} status
 */
export function driveActions({ id, state, held_bytes }, node, status) {
  const of = `drive ${id}`;
  const route = path`/drives/${id}/drain`;
  if (state === "draining") return undoButton("Keep", of, route);
  const replace = () => {
    if (node.id !== status.node) return elsewhere(node, `varve drive replace ${id} NEW_PATH`);
    ask({
      title: `Replace ${of}`,
      text: "The new drive is added, and then the old one is emptied and leaves.",
      fields: DRIVE_FIELDS,
      submit: "Replace",
      run: (answers) =>
        takeDrive(path`/drives/${id}/replace`, answers, `The new drive takes over from ${of}.`),
    });
  };
  const verb = state === "up" ? "Drain" : "Remove";
  const fate = state === "up" ? "moves to the other drives" : "is rebuilt from other copies";
  const drain = () =>
    ask({
      title: `${verb} ${of}?`,
      text: `Its data (${bytes(held_bytes)}) ${fate}, and then it leaves. Unplug it once it is gone from this page. If the pool default cannot spare it, that pool keeps one copy fewer.`,
      submit: verb,
      danger: true,
      run: () => call("PUT", route).then(() => `Drive ${id} leaves once it is empty.`),
    });
  return [button("Replace", replace, { of }), button(verb, drain, { of })];
}

/** @param {ClusterNode} node */
export function nodeActions({ id, name, up, maintenance, draining }) {
  const of = `node ${name}`;
  const routes = { pause: path`/nodes/${id}/maintenance`, drain: path`/nodes/${id}/drain` };
  const pause = () =>
    ask({
      title: `Put ${name} in maintenance?`,
      text: "It hands its datasets to other nodes and can then be stopped. Its data is not rebuilt, however long it is away.",
      submit: "Start maintenance",
      run: () => call("PUT", routes.pause).then(() => `${name} can be stopped now.`),
    });
  const verb = up ? "Drain" : "Remove";
  const drain = () =>
    ask({
      title: `${verb} ${name}?`,
      text: "Its datasets and data go to the other nodes. Once it is empty, it leaves the cluster for good.",
      retype: name,
      submit: verb,
      danger: true,
      run: () => call("PUT", routes.drain).then(() => `${name} leaves once it is empty.`),
    });
  return [
    maintenance ? undoButton("End maintenance", of, routes.pause) : button("Maintenance", pause, { of }),
    draining ? undoButton("Keep", of, routes.drain) : button(verb, drain, { of }),
  ];
}

export function joinNode() {
  ask({
    title: "Add a node",
    text: "This makes a token with which any machine can join for an hour. It cannot be withdrawn, so treat it like a root password.",
    submit: "Make a token",
    run: async () => {
      /** @type {{token: string, expires_unix: number}} */
      const { token, expires_unix } = await call("POST", "/join-tokens", {});
      const Command = `VARVE_JOIN=${token} varve up --listen ADDRESS --drive PATH`;
      return {
        title: "Run this on the new machine",
        text: `It works until ${moment(expires_unix)}.`,
        values: { Command },
      };
    },
  });
}

export const startScrub = () => act(() => call("POST", "/scrub").then(() => "The scrub has started."));
