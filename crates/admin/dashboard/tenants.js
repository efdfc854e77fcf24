// Tenants, with their limits and what they store.

/** @import {Child} from "./dom.js" */
/** @import {Answers, Field} from "./fields.js" */
/** @import {FullTenant, Kind, Tenant} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { NAME, named } from "./fields.js";
import { bytes, capital, count, exactSize, percent, rate } from "./format.js";
import { icon } from "./icons.js";
import { mayOperate } from "./identity.js";
import { rateFields, rateFrom } from "./limits.js";
import { read } from "./store.js";
import { usageCard } from "./usage.js";
import { badge, button, card, datasetLink, facts, heading, loading, meter, table, tile } from "./widgets.js";

/** @type {Record<string, string>} */
const COMPRESSION = { off: "Off", lz4: "LZ4", zstd: "Zstandard" };

/**
 * @param {Tenant} [tenant]
 * @returns {Field[]}
 */
function settingsFields(tenant) {
  return [
    { name: "quota", label: "Quota", value: exactSize(tenant?.quota_bytes), placeholder: "No limit" },
    {
      name: "reserved",
      label: "Space kept free for it",
      value: exactSize(tenant?.reserved_bytes),
      placeholder: "None",
    },
    ...rateFields(tenant?.rate),
    {
      name: "compression",
      label: "Compression",
      value: tenant?.compression,
      options: Object.entries(COMPRESSION),
    },
    { name: "dedupe", label: "Deduplicate", value: tenant?.dedupe ?? false },
    { name: "encrypt", label: "Encrypt", value: tenant?.encrypt ?? false },
  ];
}

/** @param {Answers} answers */
function settingsFrom(answers) {
  return {
    quota_bytes: answers.size("quota") ?? 0,
    reserved_bytes: answers.size("reserved") ?? 0,
    rate: rateFrom(answers),
    compression: answers.text("compression"),
    dedupe: answers.flag("dedupe"),
    encrypt: answers.flag("encrypt"),
  };
}

function create() {
  ask({
    title: "Create a tenant",
    fields: [NAME, ...settingsFields()],
    submit: "Create",
    run: async (answers) => {
      const name = answers.text("name");
      await call("POST", "/tenants", { name, ...settingsFrom(answers) });
      return `Created the tenant ${name}.`;
    },
  });
}

/** @param {Tenant} tenant */
function actions(tenant) {
  const { name } = tenant;
  const [of, route] = [`tenant ${name}`, path`/tenants/${name}`];
  const edit = () =>
    ask({
      title: `Change ${name}`,
      fields: settingsFields(tenant),
      submit: "Save",
      run: (answers) => call("PATCH", route, settingsFrom(answers)).then(() => `Changed the ${of}.`),
    });
  const remove = () =>
    ask({
      title: `Delete the ${of}?`,
      text: "It must have no volumes, shares or buckets. Its keys go with it.",
      submit: "Delete",
      danger: true,
      run: async () => {
        await call("DELETE", route);
        location.hash = "#/tenants";
        return `Deleted the ${of}.`;
      },
    });
  return [
    button("Change", edit, { of }),
    name !== "default" && button("Delete", remove, { of, look: "danger" }),
  ];
}

/** @param {Tenant} tenant */
function quota({ name, quota_bytes, used_bytes }) {
  if (!quota_bytes) return "None";
  const used = used_bytes ?? 0;
  return h(
    "div.gauge",
    {},
    `${bytes(used)} of ${bytes(quota_bytes)}`,
    meter(used / quota_bytes, `Quota of ${name}`),
  );
}

/** @param {Tenant} tenant */
function features({ compression, dedupe, encrypt }) {
  const on = [
    compression !== "off" && COMPRESSION[compression],
    dedupe && "Deduplicated",
    encrypt && "Encrypted",
  ];
  return on.some(Boolean)
    ? h(
        "span.chips",
        {},
        on.map((label) => label && badge("plain", label)),
      )
    : "None";
}

export function tenantsPage() {
  /** @type {{tenants: Tenant[]} | undefined} */
  const answer = read("/tenants");
  const list = table(answer?.tenants, {
    key: (tenant) => tenant.name,
    columns: {
      Name: ({ name }) => h("a.name", { href: path`#/tenants/${name}` }, icon("tenants"), name),
      Quota: quota,
      "Rate limit": (tenant) => rate(tenant.rate),
      Features: features,
    },
    actions: mayOperate() && actions,
    none: "There are no tenants.",
  });
  const about = "A tenant owns datasets and keys, and shares no data with another.";
  return [
    heading("Tenants", about, mayOperate() && button("Create tenant", create, { look: "primary" })),
    card(null, null, list),
  ];
}

/**
 * @param {string} name
 * @param {Child} [extraTile]
 */
export function tenantSummary(name, extraTile) {
  /** @type {FullTenant | undefined} */
  const tenant = read(path`/tenants/${name}`);
  if (!tenant) return loading();
  const { volumes, shares, buckets, quota_bytes } = tenant;
  const used = (tenant.used_bytes ?? 0) / (quota_bytes ?? 1);
  const kinds = [
    count(volumes.length, "volume"),
    count(shares.length, "share"),
    count(buckets.length, "bucket"),
  ];
  const settings = facts({
    Compression: COMPRESSION[tenant.compression],
    Deduplication: tenant.dedupe ? "On" : "Off",
    Encryption: tenant.encrypt ? "On" : "Off",
    "Rate limit": rate(tenant.rate),
    "Space kept free": tenant.reserved_bytes ? bytes(tenant.reserved_bytes) : "None",
    Email: tenant.email,
  });
  return [
    h(
      "div.tiles",
      {},
      tile("Stored", bytes(tenant.stored_bytes), "With snapshots"),
      quota_bytes
        ? tile("Quota", bytes(quota_bytes), meter(used, "Quota used"), percent(used))
        : tile("Quota", "None"),
      tile("Datasets", volumes.length + shares.length + buckets.length, kinds.join(", ")),
      extraTile,
    ),
    h("div.columns", {}, card("Settings", null, settings), usageCard(path`/tenants/${name}/usage`)),
  ];
}

/** @param {string} name */
export function tenantPage(name) {
  /** @type {FullTenant | undefined} */
  const tenant = read(path`/tenants/${name}`);
  /** @type {Kind[]} */
  const kinds = ["volume", "share", "bucket"];
  const datasets = tenant && kinds.flatMap((kind) => tenant[`${kind}s`].map((own) => ({ kind, name: own })));
  const list = table(datasets, {
    key: (dataset) => dataset.name,
    columns: { Name: datasetLink, Kind: (dataset) => capital(dataset.kind) },
    none: "It has no datasets.",
  });
  return [
    heading(name, h("a", { href: "#/tenants" }, "All tenants"), tenant && mayOperate() && actions(tenant)),
    tenantSummary(name),
    tenant && card("Datasets", null, list),
  ];
}

/**
 * The choice of a tenant, for those who have one.
 * @returns {Field | false}
 */
export function tenantField() {
  /** @type {{tenants: Tenant[]} | undefined} */
  const answer = mayOperate() ? read("/tenants", 10) : undefined;
  return (
    mayOperate() && {
      name: "tenant",
      label: "Tenant",
      value: "default",
      options: answer && named(answer.tenants),
    }
  );
}
