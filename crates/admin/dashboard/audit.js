// Who asked for which change.

/** @import {AuditEntry} from "./types.js" */
import { h } from "./dom.js";
import { filtered } from "./filter.js";
import { moment } from "./format.js";
import { read } from "./store.js";
import { badge, card, heading, note, table } from "./widgets.js";

/** @param {AuditEntry} entry */
function outcome({ status }) {
  if (status === null) return badge("plain", "Unknown");
  return status < 400
    ? badge("good", "Done")
    : badge("warning", `${status < 500 ? "Refused" : "Failed"} (${status})`);
}

export function auditPage() {
  /** @type {{entries: AuditEntry[], missing_nodes: string[]} | undefined} */
  const answer = read("/audit?limit=200", 10);
  const { rows, box } = filtered(
    answer?.entries.toReversed(),
    (entry) => `${entry.token} ${entry.method} ${entry.path} ${entry.request}`,
  );
  const list = table(rows, {
    key: (entry) => entry.id,
    columns: {
      When: (entry) => h("time", {}, moment(entry.unix_ms / 1000)),
      Who: (entry) => [entry.token ?? "Node's\u00a0token", h("p.muted", {}, entry.peer)],
      Request: ({ method, path, request }) => [
        h("p.path.strong", {}, `${method} ${path.replace("/api/v1", "")}`),
        h("p.path", {}, request),
      ],
      Outcome: outcome,
    },
    none: box ? "Nothing matches the filter." : "Nothing has been changed yet.",
  });
  const missing = answer?.missing_nodes.join(", ");
  return [
    heading("Audit log", "The latest 200 requests for a change, refused ones too.", box),
    card(null, null, list, missing && note(`The entries of these nodes could not be read: ${missing}.`)),
  ];
}
