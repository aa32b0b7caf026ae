// The audit trail, newest first.

import { ask } from "../bus.js";
import { h, withValue } from "../dom.js";
import { clock, sentence } from "../format.js";
import { adjust, here, linkTo, param, workloadLink } from "../location.js";
import { badge, card, empty, filter } from "../parts/basics.js";
import { grid } from "../parts/table.js";
import { view } from "../view.js";

const PAGE_ROWS = 100;

/** A search gives up after a while, with a page that may be empty. So many are followed. */
const MOST_SEARCHES = 20;

const TYPES = [
  "workload",
  "node",
  "project",
  "department",
  "node-pool",
  "user",
  "service-account",
  "role",
  "access-rule",
  "policy",
  "template",
  "credential",
  "login",
];
const ACTIONS = ["create", "update", "delete", "login", "logout", "password-reset", "export", "read", "connect"];

/** @type {(name: string, label: string) => import("../dom.js").Described} */
const exact = (name, label) =>
  h("input", {
    type: "search",
    name,
    placeholder: label,
    "aria-label": label,
    value: param(name),
    onchange: withValue((own) => adjust({ [name]: own.trim(), page: null })),
  });

/** @type {(entry: Bus.HistoryEntry) => import("../dom.js").Child} */
function what({ message, result, changes }) {
  const change = (/** @type {Bus.FieldDifference} */ own) =>
    h(
      "li",
      null,
      h("code", null, own.field),
      own.before !== null && h("del", null, own.before),
      own.after !== null && h("ins", null, own.after),
    );
  const changed =
    changes.length > 0 &&
    h(
      "details",
      { open: changes.length <= 3 },
      h("summary", null, "Before and after"),
      h("ul.changes", null, changes.map(change)),
    );
  return h(".prose", null, result === "failed" && badge("failed"), sentence(message), changed);
}

/** @type {(entry: Bus.HistoryEntry) => import("../dom.js").Child} */
function object({ entityType, entityName, project }) {
  const isWorkload = entityType === "workload" && project && entityName;
  return [
    h("small", null, `${entityType} `),
    isWorkload ? h("a", { href: workloadLink(project, entityName) }, `${project}/${entityName}`) : entityName,
  ];
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function history() {
  const [entityType, entityName, project, subject, action, result] = [
    "type",
    "name",
    "project",
    "subject",
    "action",
    "result",
  ].map(param);
  const question = {
    history: {
      entityType,
      entityName,
      project,
      subject,
      action,
      result,
      until: view.at,
      newestFirst: true,
      limit: PAGE_ROWS,
    },
  };
  let answer = await ask(question, param("page"));
  for (let searches = 1; !answer.history && answer.nextPage && searches < MOST_SEARCHES; searches++)
    answer = await ask(question, answer.nextPage);
  const entries = answer.history ?? [];
  const rows = grid(entries, [
    [
      "Time",
      (own) => String(own.id),
      (own) =>
        h(
          "a",
          { href: linkTo("/", { at: own.position }), title: `Show the cluster at position ${own.position}` },
          clock(own.time),
        ),
    ],
    ["Who", (own) => own.subject, (own) => h("span", { title: own.sourceIp }, own.subject)],
    ["Object", (own) => own.entityName, object],
    ["What happened", (own) => own.message, what],
  ]);
  const filters = [
    exact("name", "Object's name"),
    exact("subject", "Who"),
    exact("project", "Project"),
    filter("type", "Type", "All types", TYPES),
    filter("action", "Action", "All actions", ACTIONS),
    filter("result", "Result", "All results", ["succeeded", "failed"]),
  ];
  const pager = [
    param("page") && h("a.button", { href: here({ page: null }) }, "Newest"),
    answer.nextPage && h("a.button", { href: here({ page: answer.nextPage }) }, "Older"),
  ];
  return {
    body: [
      h(".toolbar", null, filters),
      entries.length
        ? h("section.card.flush", null, rows)
        : card(null, empty("Nothing that you may see matches. Names must be exact.")),
      h(".toolbar.pager", null, pager),
    ],
  };
}
