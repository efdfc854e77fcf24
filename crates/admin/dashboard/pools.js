// Pools: how each protects its data, and how full it is.

/** @import {Field} from "./fields.js" */
/** @import {Pool} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { NAME, named } from "./fields.js";
import { bytes, count, percent } from "./format.js";
import { mayOperate } from "./identity.js";
import { read } from "./store.js";
import { badge, button, facts, heading, loading, meter } from "./widgets.js";

/** @type {[string, string][]} */
const DOMAINS = [
  ["drive", "Drive"],
  ["host", "Host"],
  ["rack", "Rack"],
];

/**
 * @param {Pool} [pool]
 * @returns {Field[]}
 */
function protectionFields(pool) {
  return [
    {
      name: "protect",
      label: "Protection",
      required: true,
      value: pool?.protect ?? "copies:3",
      hint: "copies:N keeps 1 to 5 copies. ec:K+M, such as ec:4+2, takes less space and survives M failures.",
    },
    {
      name: "domain",
      label: "Failure domain",
      value: pool?.failure_domain,
      options: pool ? DOMAINS : [["", "Host if there are enough, or else drive"], ...DOMAINS],
      hint: "What no two copies may share.",
    },
  ];
}

function create() {
  ask({
    title: "Create a pool",
    fields: [
      NAME,
      ...protectionFields(),
      {
        name: "class",
        label: "Drives",
        options: [
          ["", "SSDs and HDDs, with flash in front of disks"],
          ["ssd", "Only SSDs"],
          ["hdd", "Only HDDs"],
          ["protected", "Only protected LUNs"],
        ],
      },
    ],
    submit: "Create",
    run: async (answers) => {
      const name = answers.text("name");
      const protection = { protect: answers.text("protect"), failure_domain: answers.text("domain") };
      await call("POST", "/pools", { name, class: answers.text("class"), ...protection });
      return `Created the pool ${name}.`;
    },
  });
}

/** @param {Pool} pool */
function edit(pool) {
  ask({
    title: `Change ${pool.name}`,
    text: "Its data is converted while it is in use. Fewer copies survive fewer failures.",
    fields: protectionFields(pool),
    submit: "Save",
    run: async (answers) => {
      const [protect, domain] = [answers.text("protect"), answers.text("domain")];
      // Naming a value pins it, where the pool would otherwise follow the cluster's growth.
      await call("PATCH", path`/pools/${pool.name}`, {
        protect: protect === pool.protect ? undefined : protect,
        failure_domain: domain === pool.failure_domain ? undefined : domain,
      });
      return `Changed the pool ${pool.name}.`;
    },
  });
}

/** @param {Pool} pool */
function remove({ name }) {
  ask({
    title: `Delete the pool ${name}?`,
    text: "It must have no volumes, shares or buckets.",
    submit: "Delete",
    danger: true,
    run: () => call("DELETE", path`/pools/${name}`).then(() => `Deleted the pool ${name}.`),
  });
}

/** @param {Pool} pool */
function reliesOnArray({ failures_survived, tiers }) {
  return !failures_survived && tiers.some((tier) => tier.class === "protected");
}

/** @param {Pool} pool */
function state(pool) {
  if (pool.offline.length || pool.unreachable_bytes || pool.outside_trouble)
    return badge("critical", "Partly offline");
  if (pool.lost_blocks) return badge("critical", "Damaged");
  if (pool.full) return badge("critical", "Full");
  if (pool.degraded_bytes) return badge("warning", "Degraded");
  if (pool.domains_up < pool.min && !pool.ceph) return badge("critical", "Too few drives");
  if (reliesOnArray(pool)) return badge("good", "Protected by its array");
  if (!pool.failures_survived && !pool.ceph) return badge("warning", "No redundancy");
  return badge("good", "Protected");
}

/** @param {Pool} pool */
function protection({ ceph, protect }) {
  if (ceph) return `Ceph pool ${ceph.pool}`;
  const [scheme, amount] = protect.split(":");
  return scheme === "ec" ? `${amount} erasure code` : `${amount} ${amount === "1" ? "copy" : "copies"}`;
}

/** @param {Pool} pool */
function poolCard(pool) {
  const { name, stored_bytes, available_bytes } = pool;
  const of = `pool ${name}`;
  const hitRate = pool.cache?.hit_rate ?? null;
  const actions = [
    !pool.ceph && button("Change", () => edit(pool), { of }),
    name !== "default" && button("Delete", () => remove(pool), { of, look: "danger" }),
  ];
  return h(
    "section.card",
    { key: name },
    h(
      "header",
      {},
      h("div.title", {}, h("h2", {}, name), state(pool)),
      h("div.actions", {}, mayOperate() && actions),
    ),
    h(
      "div.work",
      {},
      h(
        "p",
        {},
        h("strong", {}, `${bytes(stored_bytes)} stored`),
        h("span.muted", {}, `${bytes(available_bytes)} free`),
      ),
      meter(stored_bytes / (stored_bytes + available_bytes), `Space used in ${name}`),
    ),
    facts({
      Protection: protection(pool),
      Survives: reliesOnArray(pool)
        ? "What its array does, but not the loss of a node or its path"
        : !pool.ceph && count(pool.failures_survived, `${pool.failure_domain} failure`),
      "Volumes may yet take": bytes(pool.promised_bytes),
      "Short of copies": pool.degraded_bytes > 0 && bytes(pool.degraded_bytes),
      Converting: pool.converting_bytes > 0 && bytes(pool.converting_bytes),
      "Cache hits": hitRate !== null && percent(hitRate),
      "Cold tier": pool.cold?.url ?? null,
      Trouble: pool.outside_trouble,
    }),
  );
}

export function poolsPage() {
  /** @type {{pools: Pool[]} | undefined} */
  const answer = read("/pools");
  return [
    heading(
      "Pools",
      "A pool says how its data is protected. Pools share the drives, and so their free space.",
      mayOperate() && button("Create pool", create, { look: "primary" }),
    ),
    answer ? h("div.columns", {}, answer.pools.map(poolCard)) : loading(),
  ];
}

/**
 * The choice of a pool. A tenant may not list the pools, and so types a name.
 * @param {string} value
 * @returns {Field}
 */
export function poolField(value) {
  /** @type {{pools: Pool[]} | undefined} */
  const answer = mayOperate() ? read("/pools", 10) : undefined;
  return { name: "pool", label: "Pool", value, options: answer && named(answer.pools) };
}
