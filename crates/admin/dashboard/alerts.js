// Where word of problems is sent, and whether a failing drive is drained unasked.

import { call } from "./api.js";
import { act, ask } from "./dialog.js";
import { count } from "./format.js";
import { mayOperate } from "./identity.js";
import { read } from "./store.js";
import { button, card, chips, facts, loading } from "./widgets.js";

/** @typedef {{webhooks: string[], auto_drain: boolean}} Alerts */

/** @param {Alerts} alerts */
function edit({ webhooks, auto_drain }) {
  ask({
    title: "Alerts",
    fields: [
      {
        name: "webhooks",
        label: "Webhooks",
        value: webhooks,
        hint: "One URL a line. Each is told of every problem that comes or goes.",
      },
      { name: "drain", label: "Drain failing drives automatically", value: auto_drain },
    ],
    submit: "Save",
    run: async (answers) => {
      // A URL may have commas in it.
      const urls = answers.text("webhooks")?.split(/\s+/) ?? [];
      await call("PATCH", "/alerts", { webhooks: urls, auto_drain: answers.flag("drain") });
      return "Changed the alerts.";
    },
  });
}

async function test() {
  /** @type {{deliveries: {url: string, error: string | null}[]}} */
  const { deliveries } = await call("POST", "/alerts/test");
  const failed = deliveries.filter(({ error }) => error !== null);
  if (!failed.length) return `The test reached ${count(deliveries.length, "webhook")}.`;
  const text = `${failed.length} of ${count(deliveries.length, "webhook")} did not take it.`;
  return {
    title: "The test failed",
    text,
    values: Object.fromEntries(failed.map(({ url, error }) => [url, error])),
  };
}

export function alertsCard() {
  /** @type {Alerts | undefined} */
  const alerts = read("/alerts", 10);
  if (!alerts) return card("Alerts", null, loading());
  const actions = [
    alerts.webhooks.length > 0 && button("Send a test", () => act(test)),
    button("Change", () => edit(alerts), { of: "alerts" }),
  ];
  return card(
    "Alerts",
    mayOperate() && actions,
    facts({
      Webhooks: chips(alerts.webhooks, "None, so nobody is told of problems"),
      "Failing drives": alerts.auto_drain ? "Are drained automatically" : "Only raise an alert",
    }),
  );
}
