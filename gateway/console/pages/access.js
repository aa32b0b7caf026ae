// Roles, and the rules that give them.

import { send, sendExpecting } from "../bus.js";
import { h } from "../dom.js";
import { clock } from "../format.js";
import { ago, badge, button, facts } from "../parts/basics.js";
import { atOnce, confirmed, form, tell } from "../parts/dialog.js";
import { table } from "../parts/table.js";
import { list, may, scopesFor, view } from "../view.js";

/** @import {Field} from "../parts/dialog.js" */

/** @type {(role?: Bus.RoleView) => void} */
function editRole(role) {
  /** @type {Field[]} */
  const fields = [
    { name: "name", label: "Name", value: role?.name, more: { required: true, readonly: Boolean(role) } },
    { name: "description", label: "Description", value: role?.description },
    {
      name: "sets",
      label: "Permission sets",
      kind: "checks",
      options: view.permits.permissionSets,
      value: role?.permissionSets,
    },
  ];
  form(role ? `Edit ${role.name}` : "New role", fields, role ? "Save" : "Create", ({ text, all }) => {
    const applyRole = { name: text("name"), description: text("description"), permissionSets: all("sets") };
    return sendExpecting([{ applyRole }], [role?.version ?? 0]);
  });
}

/** @type {(role: Bus.RoleView) => void} */
function showPermissions({ name, permissions }) {
  const byNoun = Map.groupBy(permissions, (own) => own.split(":")[0]);
  tell(
    name,
    facts(Object.fromEntries([...byNoun].map(([noun, all]) => [noun, all.map((own) => own.split(":")[1]).join(", ")]))),
  );
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function roles() {
  const sortOf = (/** @type {Bus.RoleView} */ own) =>
    own.disabled ? "disabled" : own.predefined ? "predefined" : "custom";
  const body = table({
    what: "roles",
    rows: (await list("role")).roles ?? [],
    none: "There are no roles.",
    columns: [
      ["Name", (own) => own.name],
      ["Type", sortOf, (own) => badge(sortOf(own))],
      ["Description", (own) => own.description, (own) => h("span.prose", null, own.description)],
    ],
    actions: (own) => [
      !own.predefined &&
        may("roles:update", {}) && [
          button("Edit", () => editRole(own)),
          atOnce(own.disabled ? "Enable" : "Disable", { updateRole: { name: own.name, disabled: !own.disabled } }),
        ],
      !own.predefined &&
        may("roles:delete", {}) &&
        confirmed("Delete", own.name, "No access rule may still give it.", { deleteRole: { name: own.name } }),
      button("Permissions", () => showPermissions(own)),
    ],
  });
  return { body, tools: may("roles:create", {}) && button("New role", () => editRole(), "primary") };
}

async function newRule() {
  const [{ roles: known = [] }, places] = await Promise.all([list("role"), scopesFor("access_rules:create")]);
  /** @type {Field[]} */
  const fields = [
    { name: "type", label: "To a", options: ["user", "service account", "group"] },
    { name: "subject", label: "Named", more: { required: true } },
    { name: "role", label: "Give the role", options: known.map((own) => own.name), value: "ai-practitioner" },
    {
      name: "scope",
      label: "In",
      options: places,
      value: places.at(-1),
      hint: "You can give only what you hold there yourself.",
    },
  ];
  form("New access rule", fields, "Create", ({ text }) => {
    const holder = text("type") === "service account" ? "serviceAccount" : text("type");
    return send({ applyAccessRule: { [holder]: text("subject"), role: text("role"), scope: text("scope") } });
  });
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function accessRules() {
  const body = table({
    what: "access rules",
    rows: (await list("access-rule")).accessRules ?? [],
    none: "There is no rule that you may see.",
    columns: [
      ["Subject", (own) => own.subject],
      ["Type", (own) => own.subjectType],
      ["Role", (own) => own.role, (own) => [own.role, !own.active && badge("disabled")]],
      ["Scope", (own) => own.scope],
      ["Created by", (own) => own.createdBy],
      ["Created", (own) => clock(own.createdAt), (own) => ago(own.createdAt)],
    ],
    actions: ({ id, subject, role, scope, lineage }) =>
      may("access_rules:delete", lineage ?? {}) &&
      confirmed("Delete", "this rule", `${subject} loses ${role} in ${scope} at once.`, {
        deleteAccessRule: { name: String(id) },
      }),
  });
  return { body, tools: may("access_rules:create") && button("New access rule", newRule, "primary") };
}
