// Snapshots: taking, cloning, rolling back to and deleting them.

/** @import {Dataset, Snapshot} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { NAME } from "./fields.js";
import { filtered } from "./filter.js";
import { bytes, moment } from "./format.js";
import { mayEdit } from "./identity.js";
import { read } from "./store.js";
import { button, card, datasetLink, heading, table } from "./widgets.js";

/** @param {string} dataset */
function take(dataset) {
  const now = new Date().toISOString().slice(0, 19).replaceAll(":", "");
  ask({
    title: `Take a snapshot of ${dataset}`,
    text: "It holds what a power cut at this moment would leave, and takes space only as the data changes.",
    fields: [{ ...NAME, value: `${now}Z` }],
    submit: "Take snapshot",
    run: async (answers) => {
      const name = answers.text("name");
      await call("POST", path`/datasets/${dataset}/snapshots`, { name });
      return `Took ${dataset}@${name}.`;
    },
  });
}

/** @param {Snapshot} snapshot */
function actions({ dataset, kind, name, created_unix }) {
  const [of, route] = [`${dataset}@${name}`, path`/datasets/${dataset}/snapshots/${name}`];
  const clone = () =>
    ask({
      title: `Clone ${of}`,
      text: `The clone is a ${kind} of its own, which shares the snapshot's blocks.`,
      fields: [NAME],
      submit: "Clone",
      run: async (answers) => {
        const copy = answers.text("name") ?? "";
        await call("POST", `${route}/clones`, { name: copy });
        location.hash = path`#/${kind}s/${copy}`;
        return `Cloned ${of} as ${copy}.`;
      },
    });
  const rollBack = () =>
    ask({
      title: `Roll ${dataset} back to ${name}?`,
      text: `What was written since ${moment(created_unix)} is lost, unless a later snapshot holds it.`,
      fields: [
        kind !== "bucket" && {
          name: "force",
          label: "Even if clients are attached",
          value: false,
          hint: "They get errors.",
        },
      ],
      retype: dataset,
      submit: "Roll back",
      danger: true,
      run: async (answers) => {
        await call("POST", path`/datasets/${dataset}/rollback`, {
          snapshot: name,
          force: answers.flag("force"),
        });
        return `Rolled ${dataset} back to ${name}.`;
      },
    });
  const remove = () =>
    ask({
      title: `Delete ${of}?`,
      text: "The snapshot is lost for good. Its clones live on.",
      submit: "Delete",
      danger: true,
      run: () => call("DELETE", route).then(() => `Deleted ${of}.`),
    });
  return [
    button("Clone", clone, { of }),
    button("Roll back", rollBack, { of }),
    button("Delete", remove, { of, look: "danger" }),
  ];
}

/**
 * @param {Snapshot[] | undefined} all
 * @param {boolean} ofMany
 */
function listing(all, ofMany) {
  const newestFirst = all?.toReversed().sort((a, b) => b.created_unix - a.created_unix);
  const key = (/** @type {Snapshot} */ { dataset, name }) => `${dataset}@${name}`;
  const { rows, box, rest } = filtered(newestFirst, key);
  const list = table(rows, {
    key,
    columns: {
      Snapshot: (snapshot) => snapshot.name,
      Of: ofMany && (({ kind, dataset }) => datasetLink({ kind, name: dataset })),
      Taken: (snapshot) => moment(snapshot.created_unix),
      Size: ({ kind, size_bytes, count }) => bytes(kind === "volume" ? size_bytes : count.bytes),
    },
    figures: ["Size"],
    actions: mayEdit() && actions,
    none: box ? "Nothing matches the filter." : "There are no snapshots yet.",
  });
  return { box, list: [list, rest] };
}

/** @param {Dataset} dataset */
export function snapshotsCard({ name, kind, snapshots }) {
  const { box, list } = listing(
    snapshots.map((snapshot) => ({ ...snapshot, dataset: name, kind })),
    false,
  );
  return card("Snapshots", [box, mayEdit() && button("Take snapshot", () => take(name))], list);
}

export function snapshotsPage() {
  /** @type {{snapshots: Snapshot[]} | undefined} */
  const answer = read("/snapshots");
  const { box, list } = listing(answer?.snapshots, true);
  return [
    heading("Snapshots", "Each is taken on the page of its volume, share or bucket.", box),
    card(null, null, list),
  ];
}
