// When pools fill, load reaches its limit, and SSDs wear out.

/** @import {Forecast} from "./types.js" */
import { h } from "./dom.js";
import { duration, percent } from "./format.js";
import { read } from "./store.js";
import { badge, card, heading, loading, meter, prose, table } from "./widgets.js";

const SUBJECTS = {
  pool: { title: "When pools fill", none: "No pool has a forecast yet." },
  load: { title: "When load reaches what the cluster can give", none: "Load has no forecast yet." },
  wear: {
    title: "When SSDs wear out",
    none: "No drive reports its wear. That takes an SSD, and smartctl on its node.",
  },
};

/** @param {number} days */
const span = (days) => duration(days * 86400);

/** @param {Forecast} forecast */
function when({ days, soonest_days, latest_days }) {
  if (days === null) return badge("plain", "No date");
  if (days <= 0) return badge("critical", "Now");
  const soonest = soonest_days ?? days;
  const range =
    latest_days === null ? `${span(soonest)} or more` : `${span(soonest)} to ${span(latest_days)}`;
  const tone = soonest < 7 ? "critical" : soonest < 30 ? "warning" : "good";
  return [badge(tone, `In ${span(days)}`), h("p.muted", {}, range)];
}

export function forecastsPage() {
  /** @type {{forecasts: Forecast[]} | undefined} */
  const answer = read("/forecasts", 30);
  const cards = Object.entries(SUBJECTS).map(([subject, { title, none }]) => {
    const list = table(
      answer?.forecasts.filter((forecast) => forecast.subject === subject),
      {
        key: (forecast) => forecast.name,
        columns: {
          Name: (forecast) => forecast.name,
          Used: ({ name, used }) => h("div.gauge", {}, percent(used), meter(used, name)),
          Expected: when,
          Outlook: (forecast) => prose(forecast.message),
        },
        none,
      },
    );
    return card(title, null, list);
  });
  return [
    heading("Forecasts", "Drawn from past growth, so they get surer with time."),
    answer ? h("div.page.forecasts", {}, cards) : loading(),
  ];
}
