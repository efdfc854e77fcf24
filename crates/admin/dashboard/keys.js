// The keys of S3 and Swift clients.

/** @import {Answers, Field} from "./fields.js" */
/** @import {Key} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { NAME } from "./fields.js";
import { filtered } from "./filter.js";
import { mayEdit, me, seesCluster } from "./identity.js";
import { read } from "./store.js";
import { tenantField } from "./tenants.js";
import { button, card, chips, heading, table } from "./widgets.js";

/**
 * @param {Key} [key]
 * @returns {Field[]}
 */
function reachFields(key) {
  return [
    {
      name: "buckets",
      label: "Buckets",
      value: key?.buckets ?? [],
      hint: "One a line. With none, it reaches all of its tenant's.",
    },
    { name: "read_only", label: "Read-only", value: key?.read_only ?? false },
  ];
}

/** @param {Answers} answers */
const reachFrom = (answers) => ({ buckets: answers.list("buckets"), read_only: answers.flag("read_only") });

/** @param {Key} key */
function handout(key) {
  const values = {
    "Access key": key.access_key,
    "Secret key": key.secret_key,
    "S3 endpoint": key.s3_endpoint,
    Region: key.s3_region,
    "Swift user": key.swift_user,
  };
  return { title: "Copy the secret key", text: "It is shown only this once.", values };
}

/** @param {Field | false} tenants */
function create(tenants) {
  ask({
    title: "Create a key",
    fields: [NAME, tenants, ...reachFields()],
    submit: "Create",
    run: async (answers) => {
      const route = path`/tenants/${me?.tenant ?? answers.text("tenant") ?? "default"}/keys`;
      return handout(await call("POST", route, { name: answers.text("name"), ...reachFrom(answers) }));
    },
  });
}

/** @param {Key} key */
function actions(key) {
  const [of, route] = [`key ${key.name}`, path`/tenants/${key.tenant}/keys/${key.name}`];
  const edit = () =>
    ask({
      title: `Change the ${of}`,
      fields: reachFields(key),
      submit: "Save",
      run: (answers) => call("PATCH", route, reachFrom(answers)).then(() => `Changed the ${of}.`),
    });
  const rotate = () =>
    ask({
      title: `Rotate the ${of}?`,
      text: "It gets a new secret. Its access key stays.",
      fields: [
        {
          name: "grace",
          label: "The old secret works on for",
          options: [
            ["3600", "An hour"],
            ["86400", "A day"],
            ["604800", "A week"],
            ["0", "No time at all"],
          ],
        },
      ],
      submit: "Rotate",
      danger: true,
      run: async (answers) =>
        handout(await call("POST", `${route}/rotate`, { grace_seconds: answers.whole("grace") })),
    });
  const revoke = () =>
    ask({
      title: `Revoke the ${of}?`,
      text: "Clients that use it are refused at once.",
      submit: "Revoke",
      danger: true,
      run: () => call("DELETE", route).then(() => `Revoked the ${of}.`),
    });
  return [
    button("Change", edit, { of }),
    button("Rotate", rotate, { of }),
    button("Revoke", revoke, { of, look: "danger" }),
  ];
}

export function keysPage() {
  /** @type {{keys: Key[]} | undefined} */
  const answer = read("/keys");
  const tenants = tenantField();
  const { rows, box, rest } = filtered(answer?.keys, (key) => `${key.name} ${key.tenant} ${key.access_key}`);
  const list = table(rows, {
    key: (key) => key.access_key,
    columns: {
      Name: (key) => key.name,
      Tenant: seesCluster() && ((key) => key.tenant),
      "Access key": (key) => h("code", {}, key.access_key),
      Buckets: (key) => chips(key.buckets, "All"),
      Access: (key) => (key.read_only ? "Read-only" : "Read and write"),
    },
    actions: mayEdit() && actions,
    none: box ? "Nothing matches the filter." : "There are no keys yet.",
  });
  const add = mayEdit() && button("Create key", () => create(tenants), { look: "primary" });
  return [heading("Keys", "What S3 and Swift clients sign in with.", box, add), card(null, null, list, rest)];
}
