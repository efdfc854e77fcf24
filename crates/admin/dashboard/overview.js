// The first page: the cluster's, or that of the token's tenant.

/** @import {Status} from "./types.js" */
import { h } from "./dom.js";
import { bytes, count, percent } from "./format.js";
import { healthCard } from "./health.js";
import { me } from "./identity.js";
import { busiest, charts, loadTile } from "./performance.js";
import { read } from "./store.js";
import { tenantSummary } from "./tenants.js";
import { heading, loading, meter, tile } from "./widgets.js";

/** From the smallest. */
const DOMAINS = ["drive", "host", "rack"];

/** @param {Status} status */
function tiles({ raw_used_bytes, raw_total_bytes, nodes, drives, pools }) {
  const used = raw_used_bytes / (raw_total_bytes || 1);
  const working = drives.filter(({ state }) => state === "up" || state === "draining").length;
  const nodesUp = nodes.filter(({ up }) => up).length;
  const [weakest] = pools
    .filter(({ ceph, tiers }) => !ceph && tiers.every((tier) => tier.class !== "protected"))
    .sort(
      (a, b) =>
        a.failures_survived - b.failures_survived ||
        DOMAINS.indexOf(a.failure_domain) - DOMAINS.indexOf(b.failure_domain),
    );
  const survived = weakest && [
    weakest.failures_survived,
    h("small", {}, ` ${weakest.failure_domain} ${weakest.failures_survived === 1 ? "failure" : "failures"}`),
  ];
  return h(
    "div.tiles",
    {},
    tile(
      "Raw capacity",
      [bytes(raw_used_bytes), h("small", {}, ` of ${bytes(raw_total_bytes)}`)],
      meter(used, "Raw capacity used"),
      percent(used),
    ),
    loadTile(),
    tile(
      "Working drives",
      [working, h("small", {}, ` of ${drives.length}`)],
      `${nodesUp} of ${count(nodes.length, "node")} up`,
    ),
    weakest &&
      tile(
        "Survives",
        survived,
        pools.length > 1 ? `In the weakest pool, ${weakest.name}` : "Without losing data",
      ),
  );
}

export function overviewPage() {
  if (me?.tenant) {
    return [
      heading("Overview", `What the tenant ${me.tenant} stores and does.`),
      tenantSummary(me.tenant, loadTile()),
      busiest(),
    ];
  }
  /** @type {Status | undefined} */
  const status = read("/status");
  return [
    h("h1.unseen", {}, "Overview"),
    status ? [healthCard(status), tiles(status)] : loading(),
    charts(),
    busiest(),
  ];
}
