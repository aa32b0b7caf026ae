// Users and service accounts.

import { newSecret, send } from "../bus.js";
import { clock } from "../format.js";
import { ago, badge, button, chips } from "../parts/basics.js";
import { atOnce, confirmed, form, reveal } from "../parts/dialog.js";
import { table } from "../parts/table.js";
import { list, may, scopes, scopesFor, view } from "../view.js";

/** @import {Field} from "../parts/dialog.js" */

/**
 * How the two differ.
 * @typedef {object} Sort
 * @property {string} type
 * @property {string} noun Of its permissions.
 * @property {"User" | "ServiceAccount"} suffix Of its actions.
 * @property {string} renewal
 * @property {(name: string, ...before: Bus.Action[]) => Promise<undefined>} issue Gives it a new secret, and shows that.
 */

/** @type {Sort} */
const USER = {
  type: "user",
  noun: "users",
  suffix: "User",
  renewal: "Reset password",
  async issue(name, ...before) {
    const { secret, hash } = await newSecret("password");
    await send(...before, { resetPassword: { name, hash } });
    reveal(name, { "Temporary password, to be changed at the first sign-in": secret });
  },
};

/** @type {Sort} */
const SERVICE_ACCOUNT = {
  type: "service-account",
  noun: "service-account",
  suffix: "ServiceAccount",
  renewal: "Rotate secret",
  async issue(name, ...before) {
    const { secret, hash } = await newSecret("client");
    await send(...before, { rotateSecret: { name, hash } });
    const [own] = (await list("service-account", { name })).serviceAccounts ?? [];
    reveal(name, { "Client id": own.clientId ?? "", "Client secret": secret });
  },
};

/** @type {(sort: Sort) => Promise<void>} */
async function create({ type, noun, suffix, issue }) {
  /** @type {Field[]} */
  const fields = [
    { name: "name", label: type === "user" ? "Name or e-mail address" : "Name", more: { required: true } },
    { name: "description", label: "Description" },
    {
      name: "scope",
      label: "Managed in",
      options: await scopesFor(`${noun}:create`),
      hint: "It has no role until an access rule gives it one.",
    },
  ];
  if (type === "user") fields.push({ name: "method", label: "Signs in by", options: ["password", "single sign-on"] });
  form(`New ${type.replace("-", " ")}`, fields, "Create", ({ text }) => {
    const own = {
      name: text("name"),
      description: text("description"),
      scope: text("scope"),
      sso: text("method") === "single sign-on",
      createOnly: true,
    };
    return own.sso ? send({ applyUser: own }) : issue(own.name, { [`apply${suffix}`]: own });
  });
}

/** @type {(sort: Sort, subject: Bus.SubjectView) => void} */
function edit({ suffix }, { name, description, uid, gid }) {
  /** @type {Field[]} */
  const fields = [
    { name: "description", label: "Description", value: description },
    { name: "uid", label: "UID of their workloads", kind: "number", value: uid, more: { required: uid !== null } },
    { name: "gid", label: "GID", kind: "number", value: gid, more: { required: gid !== null } },
  ];
  form(`Edit ${name}`, fields, "Save", ({ text, number }) => {
    /** @type {<Value>(typed: Value, shown: Value | null) => Value | undefined} */
    const ifChanged = (typed, shown) => (typed === shown ? undefined : typed);
    const change = {
      name,
      description: ifChanged(text("description"), description.trim()),
      uid: ifChanged(number("uid"), uid),
      gid: ifChanged(number("gid"), gid),
    };
    return send({ [`update${suffix}`]: change });
  });
}

/** @type {(sort: Sort) => Promise<import("../routes.js").Page>} */
async function page(sort) {
  const { type, noun, suffix, renewal, issue } = sort;
  const [answer, places] = await Promise.all([list(type), scopes()]);
  const [what, rolesOf] = [
    type.replace("-", " "),
    (/** @type {Bus.SubjectView} */ own) => own.rules.map((rule) => `${rule.role} in ${rule.scope}`),
  ];
  const standing = (/** @type {Bus.SubjectView} */ own) =>
    own.disabled ? "disabled" : own.mustChangePassword ? "invited" : "active";
  const actions = (/** @type {Bus.SubjectView} */ own) => {
    const [{ name, disabled }, place] = [own, places.get(own.scope) ?? {}];
    const renew = () =>
      form(`${renewal} of ${name}?`, ["The old one stops working, and their sessions end."], renewal, () =>
        issue(name),
      );
    return [
      may(`${noun}:update`, place) && [
        button("Edit", () => edit(sort, own)),
        !own.sso && button(renewal, renew),
        name !== view.name &&
          atOnce(disabled ? "Enable" : "Disable", { [`update${suffix}`]: { name, disabled: !disabled } }),
      ],
      may(`${noun}:delete`, place) &&
        name !== view.name &&
        confirmed("Delete", name, "Their access rules and sessions end. Their workloads go on.", {
          [`delete${suffix}`]: { name },
        }),
    ];
  };
  const body = table({
    what: `${what}s`,
    rows: answer.users ?? answer.serviceAccounts ?? [],
    none: `There is no ${what} yet.`,
    actions,
    columns: [
      ["Name", (own) => own.name],
      ["Status", standing, (own) => badge(standing(own))],
      type === "user"
        ? ["Signs in by", (own) => (own.sso ? "single sign-on" : own.hasSecret ? "password" : "key")]
        : ["Client id", (own) => own.clientId],
      ["Roles", (own) => rolesOf(own).join(", "), (own) => (own.rules.length ? chips(rolesOf(own)) : null)],
      ["Last sign-in", (own) => own.lastSignInAt && clock(own.lastSignInAt), (own) => ago(own.lastSignInAt)],
    ],
  });
  return { body, tools: may(`${noun}:create`) && button(`New ${what}`, () => create(sort), "primary") };
}

export const users = () => page(USER);
export const serviceAccounts = () => page(SERVICE_ACCOUNT);
