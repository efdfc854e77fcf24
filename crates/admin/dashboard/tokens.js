// The tokens of the admin API, and so of this dashboard.

/** @import {Tenant, Token} from "./types.js" */
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { NAME, named } from "./fields.js";
import { moment } from "./format.js";
import { mayOperate, me, ROLES } from "./identity.js";
import { read } from "./store.js";
import { button, card, heading, table } from "./widgets.js";

/** @param {Tenant[]} tenants */
function create(tenants) {
  ask({
    title: "Create a token",
    fields: [
      NAME,
      {
        name: "role",
        label: "Role",
        options: Object.entries(ROLES),
        hint: "A cluster admin can delete all data and wipe drives.",
      },
      {
        name: "tenant",
        label: "Reach",
        options: [["", "The whole cluster"], ...named(tenants)],
        hint: "A tenant admin needs a tenant.",
      },
    ],
    submit: "Create",
    run: async (answers) => {
      const body = { name: answers.text("name"), role: answers.text("role"), tenant: answers.text("tenant") };
      /** @type {{token: string}} */
      const { token } = await call("POST", "/tokens", body);
      return { title: "Copy the token", text: "It is shown only this once.", values: { Token: token } };
    },
  });
}

/** @param {Token} token */
function revoke({ name }) {
  ask({
    title: `Revoke the token ${name}?`,
    text:
      name === me?.name
        ? "You are logged in with it, and will be logged out."
        : "Whoever uses it is refused from now on.",
    submit: "Revoke",
    danger: true,
    run: () => call("DELETE", path`/tokens/${name}`).then(() => `Revoked the token ${name}.`),
  });
}

export function tokensPage() {
  /** @type {{tokens: Token[]} | undefined} */
  const answer = read("/tokens");
  /** @type {{tenants: Tenant[]} | undefined} */
  const known = read("/tenants", 10);
  const list = table(answer?.tokens, {
    key: (token) => token.name,
    columns: {
      Name: (token) => token.name,
      Role: (token) => ROLES[token.role],
      Reach: (token) => token.tenant ?? "The whole cluster",
      Created: (token) => moment(token.created_unix),
    },
    actions:
      mayOperate() &&
      ((token) => button("Revoke", () => revoke(token), { of: `token ${token.name}`, look: "danger" })),
    none: "There are no tokens besides each node's own.",
  });
  const add =
    mayOperate() && known && button("Create token", () => create(known.tenants), { look: "primary" });
  return [
    heading("Tokens", "Who may use this dashboard, the command line and the admin API.", add),
    card(null, null, list),
  ];
}
