// Problems as they came and went.

/** @import {ClusterEvent} from "./types.js" */
import { h } from "./dom.js";
import { filtered } from "./filter.js";
import { capital, moment } from "./format.js";
import { read } from "./store.js";
import { badge, card, heading, prose, table } from "./widgets.js";

export function eventsPage() {
  /** @type {{events: ClusterEvent[]} | undefined} */
  const answer = read("/events?limit=1000", 4);
  const { rows, box, rest } = filtered(
    answer?.events,
    (event) => `${event.severity} ${event.state} ${event.code} ${event.message}`,
  );
  const list = table(rows, {
    key: (event) => `${event.unix} ${event.state} ${event.message}`,
    columns: {
      When: (event) => h("time", {}, moment(event.unix)),
      State: ({ state, severity }) =>
        state === "cleared" ? badge("good", "Cleared") : badge(severity, capital(severity)),
      What: ({ state, message, advice }) =>
        state === "cleared"
          ? h("p.muted", {}, `No longer so: ${message}`)
          : [h("p", {}, message), h("p.muted", {}, prose(advice))],
    },
    none: box ? "Nothing matches the filter." : "Nothing has gone wrong so far.",
  });
  return [
    heading("Events", "Problems as they came and went, newest first.", box),
    card(null, null, list, rest),
  ];
}
