// How a share is reached: NFS, SMB with its users, and mounts with their keys.

/** @import {Field} from "./fields.js" */
/** @import {Share} from "./types.js" */
import { allowButton } from "./allow-list.js";
import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { NAME } from "./fields.js";
import { hostAndPort, moment } from "./format.js";
import { mayEdit } from "./identity.js";
import { button, card, chips, copyable, empty, facts, table } from "./widgets.js";

/** @typedef {{name: string, password: string | null}} User */

/** @type {Field} */
const PASSWORD = {
  name: "password",
  label: "Password",
  secret: true,
  hint: "Leave it empty to have one made.",
};

/** @param {boolean} value */
const readOnlyField = (value) => ({ name: "read_only", label: "Read-only", value });

/** @param {boolean} readOnly */
const access = (readOnly) => (readOnly ? "Read-only" : "Read and write");

/** @param {User} user */
function welcome({ name, password }) {
  if (!password) return `${name} can log in with that password.`;
  return {
    title: "Copy the password",
    text: "It is shown only this once.",
    values: { User: name, Password: password },
  };
}

/** @param {Share} share */
function nfsCard(share) {
  const { name, nfs, uris } = share;
  const edit = () =>
    ask({
      title: `NFS options of ${name}`,
      fields: [
        readOnlyField(nfs.read_only),
        {
          name: "squash",
          label: "Squash root",
          value: nfs.root_squash,
          hint: "User and group 0 count as 65534.",
        },
      ],
      submit: "Save",
      run: async (answers) => {
        await call("PATCH", path`/shares/${name}/nfs`, {
          read_only: answers.flag("read_only"),
          root_squash: answers.flag("squash"),
        });
        return "Changed the NFS options.";
      },
    });
  const { port } = hostAndPort(nfs.address ?? "");
  const options = port === "2049" ? "vers=4.1" : `vers=4.1,port=${port}`;
  return card(
    "NFS",
    mayEdit() && [allowButton(share), button("Options", edit, { of: "of NFS" })],
    facts({
      "Allow-list": chips(share.allow, "Nobody"),
      Access: access(nfs.read_only),
      Root: nfs.root_squash ? "Squashed" : "Trusted",
      "On Linux": uris[0]
        ? copyable(`mount -t nfs -o ${options} ${uris[0]} /mnt`)
        : "This node's port is off.",
    }),
  );
}

/** @param {Share} share */
function smbCard({ name, smb }) {
  const route = path`/shares/${name}/smb`;
  const edit = () =>
    ask({
      title: `Export ${name} over SMB`,
      text: "If the share has no SMB user yet, one is made.",
      fields: [readOnlyField(smb?.read_only ?? false)],
      submit: smb ? "Save" : "Export",
      run: async (answers) => {
        /** @type {{first_user: User | null}} */
        const { first_user } = await call("PUT", route, { read_only: answers.flag("read_only") });
        return first_user ? welcome(first_user) : `${name} is exported over SMB.`;
      },
    });
  const stop = () =>
    ask({
      title: `Stop exporting ${name} over SMB?`,
      text: "Its SMB clients lose the share. Its files and users stay.",
      submit: "Stop exporting",
      danger: true,
      run: () => call("DELETE", route).then(() => "The export has ended."),
    });
  const actions = [
    button(smb ? "Change" : "Export", edit, { of: "SMB" }),
    smb && button("Stop", stop, { of: "SMB", look: "danger" }),
  ];
  const about =
    smb &&
    facts({
      Address: smb.address
        ? copyable(`smb://${smb.address.replace(/:445$/, "")}/${name}`)
        : "This node's port is off.",
      Access: access(smb.read_only),
      Trouble: smb.trouble,
    });
  return card("SMB", mayEdit() && actions, about ?? empty("Not exported."));
}

/** @param {Share} share */
function usersCard({ name: share, users }) {
  const add = () =>
    ask({
      title: "Add an SMB user",
      fields: [NAME, PASSWORD],
      submit: "Add",
      run: async (answers) => {
        const user = { name: answers.text("name"), password: answers.exact("password") };
        return welcome(await call("POST", path`/shares/${share}/users`, user));
      },
    });
  /** @param {{name: string}} user */
  const actions = ({ name }) => {
    const route = path`/shares/${share}/users/${name}`;
    const reset = () =>
      ask({
        title: `Change the password of ${name}`,
        text: "It changes on every share that has this user.",
        fields: [PASSWORD],
        submit: "Change",
        run: async (answers) =>
          welcome(await call("PUT", `${route}/password`, { password: answers.exact("password") })),
      });
    const remove = () =>
      ask({
        title: `Remove ${name} from ${share}?`,
        text: "The user's files stay.",
        submit: "Remove",
        danger: true,
        run: () => call("DELETE", route).then(() => `Removed ${name}.`),
      });
    return [
      button("Password", reset, { of: `of ${name}` }),
      button("Remove", remove, { of: name, look: "danger" }),
    ];
  };
  const list = table(users, {
    key: (user) => user.name,
    columns: { Name: (user) => user.name, "User and group": ({ uid, gid }) => `${uid}:${gid}` },
    actions: mayEdit() && actions,
    none: "No users.",
  });
  return card("SMB users", mayEdit() && button("Add user", add), list);
}

/** @param {Share} share */
function keysCard({ name: share, keys }) {
  const add = () =>
    ask({
      title: "Create a mount key",
      fields: [NAME, readOnlyField(false)],
      submit: "Create",
      run: async (answers) => {
        const key = { name: answers.text("name"), read_only: answers.flag("read_only") };
        /** @type {{token: string}} */
        const { token } = await call("POST", path`/shares/${share}/keys`, key);
        const text = "It is shown only this once. Put it in a file for `varve mount --key-file`.";
        return { title: "Copy the key", text, values: { Key: token } };
      },
    });
  /** @param {{name: string}} key */
  const revoke = ({ name }) =>
    ask({
      title: `Revoke the key ${name}?`,
      text: "Mounts that use it lose the share.",
      submit: "Revoke",
      danger: true,
      run: () => call("DELETE", path`/shares/${share}/keys/${name}`).then(() => `Revoked ${name}.`),
    });
  const list = table(keys, {
    key: (key) => key.name,
    columns: {
      Name: (key) => key.name,
      Access: (key) => access(key.read_only),
      Created: (key) => moment(key.created_unix),
    },
    actions: mayEdit() && ((key) => button("Revoke", () => revoke(key), { of: key.name, look: "danger" })),
    none: "No keys. Other machines need one for varve mount.",
  });
  return card("Mount keys", mayEdit() && button("Create key", add), list);
}

/** @param {Share} share */
export function shareExports(share) {
  return h("div.columns", {}, nfsCard(share), smbCard(share), keysCard(share), usersCard(share));
}
