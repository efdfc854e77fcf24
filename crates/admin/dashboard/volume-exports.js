// How a volume is reached: NBD, iSCSI and NVMe/TCP.

/** @import {Dataset, Export} from "./types.js" */
import { allowButton } from "./allow-list.js";
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { hostAndPort } from "./format.js";
import { mayEdit } from "./identity.js";
import { read } from "./store.js";
import { button, card, chips, copyable, empty, facts, loading } from "./widgets.js";

const PROTOCOLS = { iscsi: "iSCSI", nvme: "NVMe/TCP" };

/**
 * @param {string} name
 * @param {Export["protocol"]} protocol
 * @param {Export} [old]
 */
function edit(name, protocol, old) {
  const [isIscsi, listed] = [protocol === "iscsi", old?.initiators ?? []];
  const hint = `One ${isIscsi ? "IQN" : "host NQN"} a line. With none, any on the allow-list is admitted.`;
  ask({
    title: `Export ${name} over ${PROTOCOLS[protocol]}`,
    fields: [
      !old && {
        name: "sector",
        label: "Sector size",
        options: [
          ["", "Default"],
          ["512", "512 bytes"],
          ["4096", "4096 bytes"],
        ],
      },
      { name: "initiators", label: "Initiators", value: listed, hint },
      isIscsi && { name: "user", label: "CHAP user", value: old?.chap_user, placeholder: "No CHAP" },
      isIscsi && {
        name: "secret",
        label: "CHAP secret",
        secret: true,
        hint: old?.chap_user ? "Leave it empty to keep the present one." : "12 characters or more.",
      },
    ],
    submit: old ? "Save" : "Export",
    run: async (answers) => {
      const [initiators, user, secret] = [
        answers.list("initiators"),
        answers.text("user"),
        answers.exact("secret"),
      ];
      if (user && !secret && user !== old?.chap_user)
        answers.refuse("secret", "A new CHAP user needs a secret.");
      if (secret && !user) answers.refuse("user", "A CHAP secret needs a user.");
      const removed = listed.filter((initiator) => !initiators.includes(initiator));
      const added = initiators.filter((initiator) => !listed.includes(initiator));
      await call("PATCH", path`/volumes/${name}/exports/${protocol}`, {
        sector_bytes: answers.whole("sector"),
        add_initiators: added,
        remove_initiators: removed,
        // A list that is left as it was must not open an export that admits nobody.
        any_initiator: added.length || removed.length ? initiators.length === 0 : undefined,
        chap: secret && { user, secret },
        no_chap: !user,
      });
      return `${name} is exported over ${PROTOCOLS[protocol]}.`;
    },
  });
}

/**
 * @param {string} name
 * @param {Export["protocol"]} protocol
 */
function stop(name, protocol) {
  ask({
    title: `Stop exporting ${name} over ${PROTOCOLS[protocol]}?`,
    text: "Initiators that are attached lose the device at once. Its data stays.",
    submit: "Stop exporting",
    danger: true,
    run: () => call("DELETE", path`/volumes/${name}/exports/${protocol}`).then(() => "The export has ended."),
  });
}

/** @param {Export} exported */
function describe({ protocol, target, portals, floating_portals, ...rest }) {
  const all = [...floating_portals, ...portals];
  const [portal] = all;
  const { host, port } = hostAndPort(portal ?? "");
  const command =
    protocol === "nvme"
      ? `nvme connect -t tcp -a ${host} -s ${port} -n ${target}`
      : `iscsiadm -m discovery -t sendtargets -p ${portal}`;
  return facts({
    Target: copyable(target),
    Portals: chips(all, "The port is off."),
    Initiators: rest.any_initiator ? "Any" : chips(rest.initiators, "None"),
    CHAP: protocol === "iscsi" && (rest.chap_user ?? "Off"),
    Sectors: `${rest.sector_bytes} bytes`,
    "On Linux": portal !== undefined && copyable(command),
  });
}

/** @param {Dataset} volume */
export function volumeExports(volume) {
  const { name, uris, allow } = volume;
  /** @type {{exports: Export[]} | undefined} */
  const answer = read(path`/volumes/${name}/exports`);
  const cards = /** @type {const} */ (["iscsi", "nvme"]).map((protocol) => {
    const of = PROTOCOLS[protocol];
    if (!answer) return card(of, null, loading());
    const found = answer.exports.find((exported) => exported.protocol === protocol);
    const actions = [
      button(found ? "Change" : "Export", () => edit(name, protocol, found), { of }),
      found && button("Stop", () => stop(name, protocol), { of, look: "danger" }),
    ];
    return card(of, mayEdit() && actions, found ? describe(found) : empty("Not exported."));
  });
  const access = facts({
    "Allow-list": chips(allow, "Nobody"),
    NBD: uris.length ? uris.map(copyable) : "This node's port is off.",
  });
  return [card("Access", mayEdit() && allowButton(volume), access), cards];
}
