// The networks whose clients may reach a volume, or a share over NFS.

import { call, path } from "./api.js";
import { ask } from "./dialog.js";
import { button } from "./widgets.js";

/** @param {import("./types.js").Dataset} dataset */
export function allowButton({ kind, name, allow }) {
  const hint = "One address or network a line, such as 192.0.2.0/24. An empty list admits nobody.";
  return button("Change allow-list", () =>
    ask({
      title: `Who may connect to ${name}`,
      text: "Clients that are taken off the list lose their access.",
      fields: [{ name: "allow", label: "Networks", value: allow, hint }],
      submit: "Save",
      run: async (answers) => {
        await call("PUT", path`/${kind}s/${name}/allow`, { allow: answers.list("allow") });
        return `Changed who may connect to ${name}.`;
      },
    }),
  );
}
