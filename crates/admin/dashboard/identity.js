// Who is logged in, and so what is shown. The node enforces the roles; this only spares users its refusals.

/** @import {Identity} from "./types.js" */
import { call, token } from "./api.js";

/** @type {Identity | null} */
export let me = null;

export const ROLES = {
  "read-only": "Read-only",
  "tenant-admin": "Tenant admin",
  "cluster-admin": "Cluster admin",
};

export const seesCluster = () => me !== null && me.tenant === null;
export const mayEdit = () => me !== null && me.role !== "read-only";
export const mayOperate = () => me?.role === "cluster-admin";

/** Asks the node whose the stored token is. */
export async function identify() {
  me = await call("GET", "/whoami", undefined, AbortSignal.timeout(20_000));
}

export function forget() {
  token.forget();
  me = null;
}
