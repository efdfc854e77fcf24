// Changing and deleting a volume, a share or a bucket.

/** @import {Field} from "./fields.js" */
/** @import {Dataset, Share} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { NAME } from "./fields.js";
import { bytes, count, exactSize } from "./format.js";
import { mayOperate } from "./identity.js";
import { rateFields, rateFrom } from "./limits.js";
import { poolField } from "./pools.js";
import { button } from "./widgets.js";

/** @param {Dataset} volume */
function grow({ name, size_bytes }) {
  ask({
    title: `Grow ${name}`,
    text: `It has ${bytes(size_bytes)} now. A volume cannot shrink again.`,
    fields: [{ name: "size", label: "New size", required: true, value: exactSize(size_bytes) }],
    submit: "Grow",
    run: (answers) =>
      call("POST", path`/volumes/${name}/grow`, { size_bytes: answers.size("size") }).then(
        () => `Grew ${name}.`,
      ),
  });
}

/** @param {Dataset} volume */
function rename({ name }) {
  ask({
    title: `Rename ${name}`,
    text: "Its NBD address changes with its name.",
    fields: [{ ...NAME, value: name }],
    submit: "Rename",
    run: async (answers) => {
      const next = answers.text("name") ?? "";
      await call("POST", path`/volumes/${name}/rename`, { name: next });
      location.replace(path`#/volumes/${next}`);
      return `Renamed ${name} to ${next}.`;
    },
  });
}

/** @param {Share} share */
function resize({ name, limit_bytes }) {
  ask({
    title: `Limit the size of ${name}`,
    fields: [{ name: "limit", label: "Size limit", value: exactSize(limit_bytes), placeholder: "No limit" }],
    submit: "Save",
    run: async (answers) => {
      await call("PUT", path`/shares/${name}/limit`, { limit_bytes: answers.size("limit") ?? null });
      return `Changed the size limit of ${name}.`;
    },
  });
}

/** @param {Dataset} dataset */
function limitRate({ name, rate }) {
  ask({
    title: `Limit the rate of ${name}`,
    text: "Its tenant's limits hold too.",
    fields: rateFields(rate),
    submit: "Save",
    run: (answers) =>
      call("PATCH", path`/datasets/${name}/rate`, rateFrom(answers)).then(
        () => `Changed the limits of ${name}.`,
      ),
  });
}

/**
 * @param {Dataset} dataset
 * @param {Field} pools
 */
function move({ kind, name }, pools) {
  ask({
    title: `Move ${name} to another pool`,
    text: "It gets that pool's protection, and stays in use meanwhile.",
    fields: [pools],
    submit: "Move",
    run: (answers) =>
      call("POST", path`/${kind}s/${name}/move`, { pool: answers.text("pool") }).then(() => `Moved ${name}.`),
  });
}

/** @param {Dataset} dataset */
function remove({ kind, name, snapshots }) {
  const force = {
    volume: "Even if clients are attached",
    share: "Even if it has files or clients",
    bucket: "Even if it has objects, locked ones too",
  };
  ask({
    title: `Delete the ${kind} ${name}?`,
    text: "Its data is lost for good.",
    fields: [
      snapshots.length > 0 && {
        name: "snapshots",
        label: `With its ${count(snapshots.length, "snapshot")}`,
        value: false,
      },
      { name: "force", label: force[kind], value: false },
    ],
    retype: name,
    submit: "Delete",
    danger: true,
    run: async (answers) => {
      const query = `?with_snapshots=${answers.flag("snapshots")}&force=${answers.flag("force")}`;
      await call("DELETE", path`/${kind}s/${name}` + query);
      location.replace(`#/${kind}s`);
      return `Deleted the ${kind} ${name}.`;
    },
  });
}

/** @param {Dataset | Share} dataset */
export function datasetActions(dataset) {
  const pools = poolField(dataset.pool);
  return [
    dataset.kind === "volume" && [
      button("Grow", () => grow(dataset)),
      button("Rename", () => rename(dataset)),
    ],
    "nfs" in dataset && button("Limit size", () => resize(dataset)),
    button("Limit rate", () => limitRate(dataset)),
    mayOperate() && button("Move", () => move(dataset, pools)),
    button("Delete", () => remove(dataset), { look: "danger" }),
  ];
}
