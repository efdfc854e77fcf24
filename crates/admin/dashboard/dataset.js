// The page of one volume, share or bucket.

/** @import {Dataset, Kind, Progress, Share} from "./types.js" */
import { path } from "./api.js";
import { datasetActions } from "./dataset-actions.js";
import { h } from "./dom.js";
import { bytes, capital, moment, number, rate } from "./format.js";
import { mayEdit, seesCluster } from "./identity.js";
import { shareExports } from "./share-exports.js";
import { snapshotsCard } from "./snapshots.js";
import { read } from "./store.js";
import { usageCard } from "./usage.js";
import { volumeExports } from "./volume-exports.js";
import { card, copyable, empty, facts, heading, loading, note, progress } from "./widgets.js";

/** @param {Dataset | Share} dataset */
function details(dataset) {
  const { kind, count } = dataset;
  const isShare = "nfs" in dataset;
  const figures = facts({
    Size: bytes(kind === "volume" ? dataset.size_bytes : count.bytes),
    Files: kind === "share" && number(count.items),
    Objects: kind === "bucket" && number(count.items),
    "Size limit": isShare && (dataset.limit_bytes ? bytes(dataset.limit_bytes) : "None"),
    Clients: isShare && dataset.holders,
    Pool: dataset.pool,
    Tenant: dataset.tenant,
    "Owned by": dataset.node,
    "Cloned from": dataset.origin,
    "Rate limit": rate(dataset.rate),
    Created: moment(dataset.created_unix),
  });
  return card("Details", null, figures);
}

/** @param {Dataset} bucket */
function bucketAccess({ uris }) {
  const hint = note("Clients need one of its tenant's ", h("a", { href: "#/keys" }, "keys"), ".");
  return card(
    "S3 and Swift",
    null,
    facts({ URL: uris.length ? uris.map(copyable) : "This node's port is off." }),
    hint,
  );
}

/** @param {string} name */
function moving(name) {
  /** @type {{moves: (Progress & {volume: string})[]} | undefined} */
  const answer = seesCluster() ? read("/moves") : undefined;
  const move = answer?.moves.find(({ volume }) => volume === name);
  const title = "Moving to another pool";
  return (
    move &&
    h(
      "div.card.work",
      {},
      h("p", {}, h("strong", {}, title)),
      progress(move.done_bytes / move.total_bytes, title),
    )
  );
}

/**
 * @param {Kind} kind
 * @param {string} name
 */
export function datasetPage(kind, name) {
  /** @type {Dataset | Share | undefined} */
  const dataset = read(path`/${kind}s/${name}`);
  const about = [`${capital(kind)} · `, h("a", { href: `#/${kind}s` }, `All ${kind}s`)];
  const top = heading(name, about, dataset?.online && mayEdit() && datasetActions(dataset));
  if (!dataset) return [top, loading()];
  if (!dataset.online)
    return [top, card(null, null, empty(`This ${kind} is offline. The cluster's overview says why.`))];
  return [
    top,
    moving(name),
    h("div.columns", {}, details(dataset), usageCard(path`/datasets/${name}/usage`)),
    kind === "volume" && volumeExports(dataset),
    "nfs" in dataset && shareExports(dataset),
    kind === "bucket" && bucketAccess(dataset),
    snapshotsCard(dataset),
  ];
}
