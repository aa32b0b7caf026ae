// The list of roles.

import { NEW_OBJECT_VERSION, sendWithVersions } from "../bus.js";
import { h } from "../dom.js";
import { actionButton, confirmButton } from "../parts/action-buttons.js";
import { badge, button, facts } from "../parts/basics.js";
import { showMessage } from "../parts/dialog.js";
import { showForm } from "../parts/form.js";
import { dataTable } from "../parts/table.js";
import { ACCOUNT_LINEAGE, list, may, view } from "../view.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Page} from "../routes.js" */

/** @returns {Promise<Page>} */
export async function rolesPage() {
  const { roles = [] } = await list("role");
  const body = dataTable({
    name: "roles",
    rows: roles,
    emptyMessage: "There are no roles.",
    columns: [
      { label: "Name", value: (role) => role.name },
      { label: "Type", value: roleType, render: (role) => badge(roleType(role)) },
      {
        label: "Description",
        value: (role) => role.description,
        render: (role) => h("span.prose", null, role.description),
      },
    ],
    actions: roleActions,
  });
  const mayCreate = may("roles:create", ACCOUNT_LINEAGE);
  return { body, tools: mayCreate && button("New role", () => showRoleForm(), "primary") };
}

/** @param {Bus.RoleView} role */
function roleType(role) {
  if (role.disabled) return "disabled";
  return role.predefined ? "predefined" : "custom";
}

/** @param {Bus.RoleView} role */
function roleActions(role) {
  const { name, predefined, disabled } = role;
  const buttons = [];
  if (!predefined && may("roles:update", ACCOUNT_LINEAGE)) {
    buttons.push(
      button("Edit", () => showRoleForm(role)),
      actionButton(disabled ? "Enable" : "Disable", { updateRole: { name, disabled: !disabled } }),
    );
  }
  if (!predefined && may("roles:delete", ACCOUNT_LINEAGE)) {
    const consequence = "No access rule may still give it.";
    buttons.push(confirmButton("Delete", name, consequence, { deleteRole: { name } }));
  }
  buttons.push(button("Permissions", () => showPermissions(role)));
  return buttons;
}

/** @param {Bus.RoleView} [role] The role to edit. Without one, the form creates a role. */
function showRoleForm(role) {
  /** @type {Field[]} */
  const fields = [
    {
      name: "name",
      label: "Name",
      value: role?.name,
      attributes: { required: true, readonly: Boolean(role) },
    },
    { name: "description", label: "Description", value: role?.description },
    {
      name: "sets",
      label: "Permission sets",
      kind: "checkboxes",
      options: view.permits.permissionSets,
      value: role?.permissionSets,
    },
  ];
  const title = role ? `Edit ${role.name}` : "New role";
  showForm(title, fields, role ? "Save" : "Create", (values) => {
    const applyRole = {
      name: values.text("name"),
      description: values.text("description"),
      permissionSets: values.checked("sets"),
    };
    return sendWithVersions([{ applyRole }], [role?.version ?? NEW_OBJECT_VERSION]);
  });
}

/**
 * Shows a role's permissions, which have the form `noun:verb`, with one line for each noun.
 * @param {Bus.RoleView} role
 */
function showPermissions(role) {
  const permissionsByNoun = Map.groupBy(role.permissions, (permission) => permission.split(":")[0]);
  /** @type {Record<string, string>} */
  const verbsByNoun = {};
  for (const [noun, permissions] of permissionsByNoun) {
    verbsByNoun[noun] = permissions.map((permission) => permission.split(":")[1]).join(", ");
  }
  showMessage(role.name, facts(verbsByNoun));
}
