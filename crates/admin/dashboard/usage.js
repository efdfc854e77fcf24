// Where the space of a tenant or a dataset goes.

import { bytes } from "./format.js";
import { read } from "./store.js";
import { card, facts, loading } from "./widgets.js";

/** @param {string} route */
export function usageCard(route) {
  // The node reads the datasets' index to answer, so it is asked seldom.
  /** @type {import("./types.js").Usage | undefined} */
  const usage = read(route, 60);
  if (!usage) return card("Space", null, loading());
  const { saved } = usage;
  const figures = facts({
    "Data and snapshots": bytes(usage.logical_bytes),
    "After reduction": bytes(usage.physical_bytes),
    "With copies or parity": bytes(usage.raw_bytes),
    "Never written": saved.thin_bytes > 0 && bytes(saved.thin_bytes),
    "Saved by clones": saved.clones_bytes > 0 && bytes(saved.clones_bytes),
    "Saved by deduplication": bytes(saved.dedupe_bytes),
    "Saved by compression": bytes(saved.compression_bytes),
  });
  return card("Space", null, figures);
}
