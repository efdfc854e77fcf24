// Settings of the whole cluster: alerts, repair, floating addresses and upgrades.

/** @import {Address, Status, Upgrade} from "./types.js" */
import { alertsCard } from "./alerts.js";
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { duration } from "./format.js";
import { mayOperate } from "./identity.js";
import { read } from "./store.js";
import { badge, button, card, facts, heading, loading, note, table } from "./widgets.js";

function repairCard() {
  /** @type {Status | undefined} */
  const status = read("/status");
  if (!status) return card("Repair", null, loading());
  const { grace_seconds, scrub_every_seconds } = status;
  const edit = () =>
    ask({
      title: "Grace time",
      text: "How long a node may be down before its data is rebuilt elsewhere.",
      fields: [{ name: "grace", label: "Seconds", required: true, value: grace_seconds }],
      submit: "Save",
      run: (answers) =>
        call("PUT", "/grace", { grace_seconds: answers.whole("grace") }).then(
          () => "Changed the grace time.",
        ),
    });
  return card(
    "Repair",
    mayOperate() && button("Change", edit, { of: "grace time" }),
    facts({
      "Grace time": `A node that is down is rebuilt after ${duration(grace_seconds)}`,
      Scrub: scrub_every_seconds ? `Every ${duration(scrub_every_seconds)}` : "Not scheduled",
    }),
  );
}

function addAddress() {
  ask({
    title: "Add a floating address",
    fields: [
      { name: "network", label: "Address and prefix", required: true, placeholder: "192.0.2.50/24" },
      { name: "interface", label: "Interface", required: true, placeholder: "eth0" },
    ],
    submit: "Add",
    run: async (answers) => {
      await call("POST", "/addresses", {
        network: answers.text("network"),
        interface: answers.text("interface"),
      });
      return "Added the address.";
    },
  });
}

/** @param {Address} floating */
function removeAddress({ address }) {
  ask({
    title: `Remove ${address}?`,
    text: "Its clients lose their connections.",
    submit: "Remove",
    danger: true,
    run: () => call("DELETE", path`/addresses/${address}`).then(() => `Removed ${address}.`),
  });
}

function addressesCard() {
  /** @type {{addresses: Address[]} | undefined} */
  const answer = read("/addresses");
  const list = table(answer?.addresses, {
    key: (row) => row.address,
    columns: {
      Address: (row) => `${row.address}/${row.prefix_length}`,
      Interface: (row) => row.interface,
      "Held by": (row) => (row.held ? row.node : badge("warning", "No node")),
    },
    actions:
      mayOperate() &&
      ((row) => button("Remove", () => removeAddress(row), { of: row.address, look: "danger" })),
    none: "None. A floating address passes to another node when its own fails.",
  });
  return card("Floating addresses", mayOperate() && button("Add address", addAddress), list);
}

function finishUpgrade() {
  ask({
    title: "Finish the upgrade?",
    text: "This switches on the newest format. Afterwards no node can go back to the older release.",
    submit: "Finish",
    danger: true,
    run: () => call("POST", "/upgrade/finish").then(() => "The upgrade is finished."),
  });
}

function upgradeCard() {
  /** @type {Upgrade | undefined} */
  const upgrade = read("/upgrade", 10);
  const list = table(upgrade?.nodes, {
    key: (node) => node.name,
    columns: {
      Node: (node) => node.name,
      Version: (node) => node.version ?? "Unknown",
      "Newest format": (node) => node.newest_format ?? "Unknown",
    },
    none: "No node answers.",
  });
  const finish =
    mayOperate() && upgrade?.can_finish && button("Finish upgrade", finishUpgrade, { look: "primary" });
  return card("Versions", finish, list, upgrade && note(`The cluster uses format ${upgrade.format}.`));
}

export function settingsPage() {
  return [
    heading("Settings", "For the whole cluster."),
    alertsCard(),
    repairCard(),
    addressesCard(),
    upgradeCard(),
  ];
}
