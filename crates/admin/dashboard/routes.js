// Which pages there are, who may see them, and which one the address names.

/** @import {Child} from "./dom.js" */
/** @import {IconName} from "./icons.js" */
import { auditPage } from "./audit.js";
import { datasetPage } from "./dataset.js";
import { datasetsPage } from "./datasets.js";
import { doctorPage } from "./doctor.js";
import { eventsPage } from "./events.js";
import { forecastsPage } from "./forecasts.js";
import { hardwarePage } from "./hardware.js";
import { seesCluster } from "./identity.js";
import { keysPage } from "./keys.js";
import { overviewPage } from "./overview.js";
import { poolsPage } from "./pools.js";
import { settingsPage } from "./settings.js";
import { snapshotsPage } from "./snapshots.js";
import { tenantPage, tenantsPage } from "./tenants.js";
import { tokensPage } from "./tokens.js";
import { heading } from "./widgets.js";

/**
 * @typedef {object} Route
 * @property {string} id
 * @property {string} title
 * @property {string} group
 * @property {IconName} icon
 * @property {() => Child} page
 * @property {(name: string) => Child} [detail]
 * @property {boolean} [forTenants]
 */

/**
 * @param {import("./types.js").Kind} kind
 * @param {string} title
 * @returns {Route}
 */
function datasets(kind, title) {
  const page = () => datasetsPage(kind);
  const detail = (/** @type {string} */ name) => datasetPage(kind, name);
  return { id: `${kind}s`, title, group: "Storage", icon: kind, page, detail, forTenants: true };
}

/**
 * @param {string} group
 * @param {IconName} id
 * @param {string} title
 * @param {Route["page"]} page
 * @param {Partial<Route>} [more]
 * @returns {Route}
 */
const route = (group, id, title, page, more) => ({ group, id, title, icon: id, page, ...more });

const ROUTES = [
  route("Monitor", "overview", "Overview", overviewPage, { forTenants: true }),
  route("Monitor", "events", "Events", eventsPage),
  route("Monitor", "forecasts", "Forecasts", forecastsPage),
  route("Monitor", "doctor", "Doctor", doctorPage),
  datasets("volume", "Volumes"),
  datasets("share", "Shares"),
  datasets("bucket", "Buckets"),
  route("Storage", "snapshots", "Snapshots", snapshotsPage, { forTenants: true }),
  route("Cluster", "hardware", "Hardware", hardwarePage),
  route("Cluster", "pools", "Pools", poolsPage),
  route("Cluster", "settings", "Settings", settingsPage),
  route("Access", "tenants", "Tenants", tenantsPage, { detail: tenantPage }),
  route("Access", "keys", "Keys", keysPage, { forTenants: true }),
  route("Access", "tokens", "Tokens", tokensPage),
  route("Access", "audit", "Audit log", auditPage, { forTenants: true }),
];

export const allowedRoutes = () => ROUTES.filter(({ forTenants }) => forTenants || seesCluster());

/** @param {string} text */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** @returns {{id: string, title: string, page: () => Child}} */
export function currentRoute() {
  const [, id, name] = location.hash.split("/").map(decoded);
  const found = allowedRoutes().find((known) => known.id === (id || "overview"));
  if (!found) {
    const page = () => heading("No such page", "It does not exist, or your token does not reach it.");
    return { id: "", title: "No such page", page };
  }
  const { detail } = found;
  return name && detail ? { id: found.id, title: name, page: () => detail(name) } : found;
}
