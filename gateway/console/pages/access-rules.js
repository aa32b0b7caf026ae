// The list of access rules. Each rule gives a role to a subject in a scope.

import { send } from "../bus.js";
import { formatTime } from "../format.js";
import { confirmButton } from "../parts/action-buttons.js";
import { badge, button, timeAgo } from "../parts/basics.js";
import { showForm } from "../parts/form.js";
import { dataTable } from "../parts/table.js";
import { ACCOUNT_LINEAGE, list, may, permittedScopes } from "../view.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Page} from "../routes.js" */

/**
 * For each type of subject, the field of `applyAccessRule` that names it.
 * @type {Record<string, string>}
 */
const SUBJECT_FIELDS = { user: "user", "service account": "serviceAccount", group: "group" };

/** @returns {Promise<Page>} */
export async function accessRulesPage() {
  const { accessRules = [] } = await list("access-rule");
  const body = dataTable({
    name: "access rules",
    rows: accessRules,
    emptyMessage: "There is no rule that you may see.",
    columns: [
      { label: "Subject", value: (rule) => rule.subject },
      { label: "Type", value: (rule) => rule.subjectType },
      {
        label: "Role",
        value: (rule) => rule.role,
        render: (rule) => [rule.role, !rule.active && badge("disabled")],
      },
      { label: "Scope", value: (rule) => rule.scope },
      { label: "Created by", value: (rule) => rule.createdBy },
      {
        label: "Created",
        value: (rule) => formatTime(rule.createdAt),
        render: (rule) => timeAgo(rule.createdAt),
      },
    ],
    actions: deleteButton,
  });
  const mayCreate = may("access_rules:create");
  return { body, tools: mayCreate && button("New access rule", showNewRuleForm, "primary") };
}

/** @param {Bus.AccessRuleView} rule */
function deleteButton({ id, subject, role, scope, lineage }) {
  if (!may("access_rules:delete", lineage ?? ACCOUNT_LINEAGE)) return null;
  const consequence = `${subject} loses ${role} in ${scope} at once.`;
  const action = { deleteAccessRule: { name: String(id) } };
  return confirmButton("Delete", "this rule", consequence, action);
}

async function showNewRuleForm() {
  const [{ roles = [] }, scopes] = await Promise.all([
    list("role"),
    permittedScopes("access_rules:create"),
  ]);
  /** @type {Field[]} */
  const fields = [
    { name: "type", label: "To a", options: Object.keys(SUBJECT_FIELDS) },
    { name: "subject", label: "Named", attributes: { required: true } },
    {
      name: "role",
      label: "Give the role",
      options: roles.map((role) => role.name),
      value: "ai-practitioner",
    },
    {
      name: "scope",
      label: "In",
      options: scopes,
      value: scopes.at(-1),
      hint: "You can give only what you hold there yourself.",
    },
  ];
  showForm("New access rule", fields, "Create", (values) => {
    const subjectField = SUBJECT_FIELDS[values.text("type")];
    const applyAccessRule = {
      [subjectField]: values.text("subject"),
      role: values.text("role"),
      scope: values.text("scope"),
    };
    return send({ applyAccessRule });
  });
}
