// The lists of users and of service accounts. Both are subjects of access rules, and they share
// one page, which a `SubjectKind` adapts to each.

import { generateSecret, send } from "../bus.js";
import { formatTime } from "../format.js";
import { actionButton, confirmButton } from "../parts/action-buttons.js";
import { badge, button, chips, timeAgo } from "../parts/basics.js";
import { showSecrets } from "../parts/dialog.js";
import { showForm } from "../parts/form.js";
import { dataTable } from "../parts/table.js";
import { ACCOUNT_LINEAGE, list, listScopes, may, permittedScopes, view } from "../view.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

/**
 * Gives a subject a new secret, and shows the secret. The `precedingActions` go in the same
 * command, so that a subject is created together with its secret or not at all.
 * @typedef {(name: string, ...precedingActions: Bus.Action[]) => Promise<undefined>} IssueSecret
 */

/**
 * @typedef {object} SubjectKind
 * @property {"user" | "service-account"} type Its type in a query.
 * @property {string} label
 * @property {string} permissionNoun The part of its permissions before the colon.
 * @property {"User" | "ServiceAccount"} actionSuffix The end of its actions' names.
 * @property {Column<Bus.SubjectView>} signInColumn
 * @property {string} newSecretLabel The label of the button that calls `issueSecret`.
 * @property {IssueSecret} issueSecret
 */

/** @type {SubjectKind} */
const USER = {
  type: "user",
  label: "user",
  permissionNoun: "users",
  actionSuffix: "User",
  signInColumn: { label: "Signs in by", value: signInMethod },
  newSecretLabel: "Reset password",
  async issueSecret(name, ...precedingActions) {
    const { secret, hash } = await generateSecret("password");
    await send(...precedingActions, { resetPassword: { name, hash } });
    showSecrets(name, { "Temporary password, to be changed at the first sign-in": secret });
  },
};

/** @type {SubjectKind} */
const SERVICE_ACCOUNT = {
  type: "service-account",
  label: "service account",
  permissionNoun: "service-account",
  actionSuffix: "ServiceAccount",
  signInColumn: { label: "Client id", value: (account) => account.clientId },
  newSecretLabel: "Rotate secret",
  async issueSecret(name, ...precedingActions) {
    const { secret, hash } = await generateSecret("client");
    await send(...precedingActions, { rotateSecret: { name, hash } });
    const { serviceAccounts = [] } = await list("service-account", { name });
    showSecrets(name, { "Client id": serviceAccounts[0].clientId ?? "", "Client secret": secret });
  },
};

export function usersPage() {
  return subjectsPage(USER);
}

export function serviceAccountsPage() {
  return subjectsPage(SERVICE_ACCOUNT);
}

/**
 * @param {SubjectKind} kind
 * @returns {Promise<Page>}
 */
async function subjectsPage(kind) {
  const [answer, scopes] = await Promise.all([list(kind.type), listScopes()]);
  const body = dataTable({
    name: `${kind.label}s`,
    rows: answer.users ?? answer.serviceAccounts ?? [],
    emptyMessage: `There is no ${kind.label} yet.`,
    columns: [
      { label: "Name", value: (subject) => subject.name },
      { label: "Status", value: subjectStatus, render: (subject) => badge(subjectStatus(subject)) },
      kind.signInColumn,
      {
        label: "Roles",
        value: (subject) => describeRoles(subject).join(", "),
        render: (subject) => (subject.rules.length > 0 ? chips(describeRoles(subject)) : null),
      },
      {
        label: "Last sign-in",
        value: (subject) => subject.lastSignInAt && formatTime(subject.lastSignInAt),
        render: (subject) => timeAgo(subject.lastSignInAt),
      },
    ],
    actions: (subject) =>
      subjectActions(kind, subject, scopes.get(subject.scope) ?? ACCOUNT_LINEAGE),
  });
  const mayCreate = may(`${kind.permissionNoun}:create`);
  const tools = mayCreate && button(`New ${kind.label}`, () => showCreateForm(kind), "primary");
  return { body, tools };
}

/** @param {Bus.SubjectView} subject */
function subjectStatus(subject) {
  if (subject.disabled) return "disabled";
  return subject.mustChangePassword ? "invited" : "active";
}

/** @param {Bus.SubjectView} user */
function signInMethod(user) {
  if (user.sso) return "single sign-on";
  return user.hasSecret ? "password" : "key";
}

/** @param {Bus.SubjectView} subject */
function describeRoles(subject) {
  return subject.rules.map((rule) => `${rule.role} in ${rule.scope}`);
}

/**
 * @param {SubjectKind} kind
 * @param {Bus.SubjectView} subject
 * @param {Bus.Lineage} lineage The scope in which the subject is managed.
 */
function subjectActions(kind, subject, lineage) {
  const { name, disabled } = subject;
  const isSelf = name === view.userName;
  const buttons = [];
  if (may(`${kind.permissionNoun}:update`, lineage)) {
    buttons.push(button("Edit", () => showEditForm(kind, subject)));
    if (!subject.sso) {
      buttons.push(button(kind.newSecretLabel, () => confirmNewSecret(kind, name)));
    }
    if (!isSelf) {
      const toggle = { [`update${kind.actionSuffix}`]: { name, disabled: !disabled } };
      buttons.push(actionButton(disabled ? "Enable" : "Disable", toggle));
    }
  }
  if (may(`${kind.permissionNoun}:delete`, lineage) && !isSelf) {
    const consequence = "Their access rules and sessions end. Their workloads go on.";
    const action = { [`delete${kind.actionSuffix}`]: { name } };
    buttons.push(confirmButton("Delete", name, consequence, action));
  }
  return buttons;
}

/**
 * @param {SubjectKind} kind
 * @param {string} name
 */
function confirmNewSecret({ newSecretLabel, issueSecret }, name) {
  const consequence = "The old one stops working, and their sessions end.";
  showForm(`${newSecretLabel} of ${name}?`, [consequence], newSecretLabel, () => issueSecret(name));
}

/** @param {SubjectKind} kind */
async function showCreateForm(kind) {
  const isUser = kind === USER;
  /** @type {Field[]} */
  const fields = [
    {
      name: "name",
      label: isUser ? "Name or e-mail address" : "Name",
      attributes: { required: true },
    },
    { name: "description", label: "Description" },
    {
      name: "scope",
      label: "Managed in",
      options: await permittedScopes(`${kind.permissionNoun}:create`),
      hint: "It has no role until an access rule gives it one.",
    },
  ];
  if (isUser) {
    fields.push({ name: "method", label: "Signs in by", options: ["password", "single sign-on"] });
  }
  showForm(`New ${kind.label}`, fields, "Create", (values) => {
    const subject = {
      name: values.text("name"),
      description: values.text("description"),
      scope: values.text("scope"),
      sso: values.text("method") === "single sign-on",
      createOnly: true,
    };
    const create = { [`apply${kind.actionSuffix}`]: subject };
    return subject.sso ? send(create) : kind.issueSecret(subject.name, create);
  });
}

/**
 * Opens a form that sends only the fields that the user changed, so it does not undo what someone
 * else changed while it was open.
 * @param {SubjectKind} kind
 * @param {Bus.SubjectView} subject
 */
function showEditForm(kind, { name, description, uid, gid }) {
  // An empty field would leave the UID or GID unchanged rather than clear it, so the field is
  // required once it has a value.
  /** @type {Field[]} */
  const fields = [
    { name: "description", label: "Description", value: description },
    {
      name: "uid",
      label: "UID of their workloads",
      kind: "number",
      value: uid,
      attributes: { required: uid !== null },
    },
    {
      name: "gid",
      label: "GID",
      kind: "number",
      value: gid,
      attributes: { required: gid !== null },
    },
  ];
  showForm(`Edit ${name}`, fields, "Save", (values) => {
    const update = {
      name,
      description: ifChanged(values.text("description"), description.trim()),
      uid: ifChanged(values.number("uid"), uid),
      gid: ifChanged(values.number("gid"), gid),
    };
    return send({ [`update${kind.actionSuffix}`]: update });
  });
}

/**
 * @template Value
 * @param {Value} newValue
 * @param {Value | null} oldValue
 */
function ifChanged(newValue, oldValue) {
  return newValue === oldValue ? undefined : newValue;
}
