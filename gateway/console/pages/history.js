// The audit trail, newest first. The projections service does the filtering and the paging.

import { query } from "../bus.js";
import { h, withValue } from "../dom.js";
import { capitalize, formatTime } from "../format.js";
import { currentUrlWith, pageUrl, param } from "../location.js";
import { badge, emptyCard, filterSelect, setFilter, workloadLink } from "../parts/basics.js";
import { plainTable } from "../parts/table.js";
import { view } from "../view.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

const ROWS_PER_PAGE = 100;

/**
 * The service searches only part of the log for each query, so it may return an empty page that has
 * a next page. One load makes at most this many queries to find an entry.
 */
const MAX_QUERIES = 20;

/** An entry with more changed fields than this starts with them folded away. */
const MAX_UNFOLDED_CHANGES = 3;

const ENTITY_TYPES = [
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
const ACTIONS = [
  "create",
  "update",
  "delete",
  "login",
  "logout",
  "password-reset",
  "export",
  "read",
  "connect",
];

/** @type {Column<Bus.HistoryEntry>[]} */
const COLUMNS = [
  // The first column's value is the key of the row, and times are not unique.
  { label: "Time", value: (entry) => String(entry.id), render: timeCell },
  {
    label: "Who",
    value: (entry) => entry.subject,
    render: (entry) => h("span", { title: entry.sourceIp }, entry.subject),
  },
  { label: "Object", value: (entry) => entry.entityName, render: objectCell },
  { label: "What happened", value: (entry) => entry.message, render: messageCell },
];

/** @returns {Promise<Page>} */
export async function historyPage() {
  const { history: entries = [], nextPage } = await fetchEntries();
  const filters = [
    exactFilter("name", "Object's name"),
    exactFilter("subject", "Who"),
    exactFilter("project", "Project"),
    filterSelect("type", "Type", "All types", ENTITY_TYPES),
    filterSelect("action", "Action", "All actions", ACTIONS),
    filterSelect("result", "Result", "All results", ["succeeded", "failed"]),
  ];
  const results =
    entries.length > 0
      ? h("section.card.flush", null, plainTable(entries, COLUMNS))
      : emptyCard("Nothing that you may see matches. Names must be exact.");
  const pager = [
    param("page") && h("a.button", { href: currentUrlWith({ page: null }) }, "Newest"),
    nextPage && h("a.button", { href: currentUrlWith({ page: nextPage }) }, "Older"),
  ];
  return { body: [h(".toolbar", null, filters), results, h(".toolbar.pager", null, pager)] };
}

async function fetchEntries() {
  const history = {
    entityType: param("type"),
    entityName: param("name"),
    project: param("project"),
    subject: param("subject"),
    action: param("action"),
    result: param("result"),
    until: view.at,
    newestFirst: true,
    limit: ROWS_PER_PAGE,
  };
  let answer = await query({ history }, param("page"));
  for (let queryCount = 1; queryCount < MAX_QUERIES; queryCount++) {
    if (answer.history || !answer.nextPage) break;
    answer = await query({ history }, answer.nextPage);
  }
  return answer;
}

/**
 * Shows a field that filters by a name. The name must match exactly, so the filter is applied when
 * the user has finished typing, and not at each keystroke.
 * @param {string} name The URL parameter.
 * @param {string} label
 */
function exactFilter(name, label) {
  return h("input", {
    type: "search",
    name,
    placeholder: label,
    "aria-label": label,
    value: param(name),
    onchange: withValue((text) => setFilter(name, text.trim())),
  });
}

/** @param {Bus.HistoryEntry} entry */
function timeCell({ position, time }) {
  const href = pageUrl("/", { at: position });
  return h("a", { href, title: `Show the cluster at position ${position}` }, formatTime(time));
}

/** @param {Bus.HistoryEntry} entry */
function objectCell({ entityType, entityName, project }) {
  const isWorkload = entityType === "workload" && project && entityName;
  const name = isWorkload ? workloadLink(project, entityName) : entityName;
  return [h("small", null, `${entityType} `), name];
}

/** @param {Bus.HistoryEntry} entry */
function messageCell({ message, result, changes }) {
  return h(
    ".prose",
    null,
    result === "failed" && badge("failed"),
    capitalize(message),
    changes.length > 0 && changeList(changes),
  );
}

/** @param {Bus.FieldDifference[]} changes */
function changeList(changes) {
  const items = changes.map(({ field, before, after }) =>
    h(
      "li",
      null,
      h("code", null, field),
      before !== null && h("del", null, before),
      after !== null && h("ins", null, after),
    ),
  );
  return h(
    "details",
    { open: changes.length <= MAX_UNFOLDED_CHANGES },
    h("summary", null, "Before and after"),
    h("ul.changes", null, items),
  );
}
