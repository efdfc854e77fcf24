// The lists of volumes, shares and buckets, and making new ones.

/** @import {Answers, Field} from "./fields.js" */
/** @import {Dataset, Kind} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { NAME } from "./fields.js";
import { filtered } from "./filter.js";
import { bytes, capital, number } from "./format.js";
import { mayEdit, seesCluster } from "./identity.js";
import { poolField } from "./pools.js";
import { read } from "./store.js";
import { tenantField } from "./tenants.js";
import { badge, button, card, datasetLink, heading, table } from "./widgets.js";

/** @type {Record<Kind, {about: string, fields: Field[], body: (answers: Answers) => object}>} */
const KINDS = {
  volume: {
    about: "Block devices, served over NBD, iSCSI and NVMe/TCP.",
    fields: [
      NAME,
      {
        name: "size",
        label: "Size",
        required: true,
        placeholder: "100 GiB",
        hint: "It takes space only as it is written.",
      },
    ],
    body: (answers) => ({ size_bytes: answers.size("size") }),
  },
  share: {
    about: "File systems, served over NFS, SMB and varve mount.",
    fields: [
      NAME,
      { name: "limit", label: "Size limit", placeholder: "No limit" },
      { name: "uid", label: "Owner's user id", placeholder: "0" },
      { name: "gid", label: "Owner's group id", placeholder: "0" },
    ],
    body: (answers) => ({
      limit_bytes: answers.size("limit"),
      uid: answers.whole("uid"),
      gid: answers.whole("gid"),
    }),
  },
  bucket: {
    about: "Objects, served over S3 and Swift.",
    fields: [{ ...NAME, hint: "3 to 63 lower-case letters, digits, dots and hyphens." }],
    body: () => ({}),
  },
};

/**
 * @param {Kind} kind
 * @param {(Field | false)[]} choices
 */
function create(kind, choices) {
  ask({
    title: `Create a ${kind}`,
    fields: [...KINDS[kind].fields, ...choices],
    submit: "Create",
    run: async (answers) => {
      const name = answers.text("name") ?? "";
      const place = { pool: answers.text("pool"), tenant: answers.text("tenant") };
      await call("POST", `/${kind}s`, { name, ...place, ...KINDS[kind].body(answers) });
      location.hash = path`#/${kind}s/${name}`;
      return `Created the ${kind} ${name}.`;
    },
  });
}

/**
 * Of a dataset that is offline, no figure is known.
 * @param {(dataset: Dataset) => string} figure
 */
const ifOnline = (figure) => (/** @type {Dataset} */ dataset) => (dataset.online ? figure(dataset) : "–");

/** @param {Kind} kind */
export function datasetsPage(kind) {
  /** @type {Record<string, Dataset[]> | undefined} */
  const answer = read(`/${kind}s`);
  const choices = [poolField("default"), tenantField()];
  const { rows, box, rest } = filtered(
    answer?.[`${kind}s`],
    ({ name, pool, tenant }) => `${name} ${pool} ${tenant}`,
  );
  const list = table(rows, {
    key: (dataset) => dataset.name,
    columns: {
      Name: datasetLink,
      State: ({ online }) => (online ? badge("good", "Online") : badge("critical", "Offline")),
      Tenant: seesCluster() && ((dataset) => dataset.tenant),
      Pool: (dataset) => dataset.pool,
      [{ volume: "Size", share: "Files", bucket: "Objects" }[kind]]: ifOnline(({ size_bytes, count }) =>
        kind === "volume" ? bytes(size_bytes) : number(count.items),
      ),
      Stored: ifOnline((dataset) => bytes(dataset.stored_bytes)),
      Snapshots: ifOnline((dataset) => number(dataset.snapshots.length)),
    },
    figures: ["Size", "Files", "Objects", "Stored", "Snapshots"],
    none: box ? "Nothing matches the filter." : `There are no ${kind}s yet.`,
  });
  const add = mayEdit() && button(`Create ${kind}`, () => create(kind, choices), { look: "primary" });
  return [heading(`${capital(kind)}s`, KINDS[kind].about, box, add), card(null, null, list, rest)];
}
