// The table of quotas, for one resource in one node pool. Each queue, which is a department or a
// project, has a bar that shows its quota, its fair share, what it holds and what it waits for.

import { h } from "../dom.js";
import { formatBytes, formatNumber } from "../format.js";
import { pageUrl, param } from "../location.js";
import { button, emptyCard, filterSelect } from "../parts/basics.js";
import { OTHER_COLOUR, projectColours } from "../parts/colours.js";
import { queueType, quotaField, readOnlyQuota } from "../parts/quota-field.js";
import {
  clusterLineage,
  departmentLineage,
  listDepartments,
  listNodePools,
  listProjects,
  may,
  projectLineage,
} from "../view.js";
import { queueActions, showNewDepartmentForm, showNewProjectForm } from "./quota-actions.js";

/** @import {ColourOf} from "../parts/colours.js" */
/** @import {Queue, Resource} from "../parts/quota-field.js" */
/** @import {Page} from "../routes.js" */

/**
 * What all the rows of the table share.
 * @typedef {object} TableContext
 * @property {string} pool
 * @property {Resource} resource
 * @property {(amount: number) => string} format
 * @property {number} barMax The amount at the right end of every bar.
 * @property {ColourOf} colourOf
 */

/** @type {Bus.Standing} */
const EMPTY_STANDING = { quota: 0, limit: null, fairShare: 0, held: 0, waiting: 0 };

/** A bar's full length is the largest amount times this, which leaves space for what is waiting. */
const BAR_HEADROOM_FACTOR = 1.25;

/** The label of each part of a bar, by its CSS class. */
const LEGEND_LABELS = {
  within: "held within quota",
  over: "borrowed",
  wanted: "waiting",
  promise: "quota",
  share: "fair share",
};

/** @returns {Promise<Page>} */
export async function quotaPage() {
  const [departments, projects, pools] = await Promise.all([
    listDepartments(),
    listProjects(),
    listNodePools(),
  ]);
  const otherPools = pools.map((pool) => pool.name).filter((name) => name !== "default");
  const toolbar = h(
    ".toolbar",
    null,
    filterSelect("pool", "Node pool", "default pool", otherPools),
    filterSelect("resource", "Resource", "gpu", ["cpu", "memory"]),
    h(".spacer"),
    legend(),
  );
  const hasQueues = departments.length > 0 || projects.length > 0;
  return {
    tools: [
      may("department:create", clusterLineage()) && button("New department", showNewDepartmentForm),
      may("project:create") && button("New project", showNewProjectForm, "primary"),
    ],
    body: [
      toolbar,
      hasQueues ? quotaTable(departments, projects) : emptyCard("There is no project yet."),
    ],
  };
}

function legend() {
  const items = Object.entries(LEGEND_LABELS).map(([className, label]) =>
    h("span", null, h("i", { class: className }), label),
  );
  return h("span.legend.bars", null, items);
}

/** @returns {Resource} */
function chosenResource() {
  const resource = param("resource");
  return resource === "cpu" || resource === "memory" ? resource : "gpu";
}

/**
 * @param {Queue} queue
 * @param {string} pool
 * @param {Resource} resource
 */
function standingOf(queue, pool, resource) {
  const inPool = queue.queues.find((candidate) => candidate.nodePool === pool);
  return inPool?.[resource] ?? EMPTY_STANDING;
}

/**
 * @param {Bus.DepartmentView[]} departments
 * @param {Bus.ProjectView[]} projects
 */
function quotaTable(departments, projects) {
  const pool = param("pool") || "default";
  const resource = chosenResource();
  // What is waiting does not count, and may run off the end of its bar. Otherwise one long queue
  // would shrink all the other bars to nothing.
  const barEnds = [...departments, ...projects].map((queue) => {
    const { quota, fairShare, held } = standingOf(queue, pool, resource);
    return Math.max(quota ?? 0, fairShare, held);
  });
  /** @type {TableContext} */
  const context = {
    pool,
    resource,
    format: resource === "memory" ? formatBytes : formatNumber,
    barMax: Math.max(1, ...barEnds) * BAR_HEADROOM_FACTOR,
    colourOf: projectColours(projects),
  };

  /** @param {Bus.ProjectView} project */
  function projectRow(project) {
    return queueRow(project, projectLineage(project), context);
  }

  const departmentRows = departments.map((department) => [
    queueRow(department, departmentLineage(department), context),
    projects.filter((project) => project.departmentId === department.id).map(projectRow),
  ]);
  // A user may be allowed to see a project but not its department.
  const visibleIds = new Set(departments.map((department) => department.id));
  const otherProjects = projects.filter((project) => !visibleIds.has(project.departmentId));

  const table = h(
    "table.quota",
    null,
    h("thead", null, headRow()),
    h("tbody", null, departmentRows, otherProjects.map(projectRow)),
  );
  return h("section.card.flush", null, h(".scroll", null, table));
}

function headRow() {
  const amountLabels = ["Quota", "Limit", "Fair share", "Held", "Waiting"];
  return h(
    "tr",
    null,
    h("th", null, "Name"),
    h("th", null, "Standing"),
    amountLabels.map((label) => h("th.number", null, label)),
    h("th", { "aria-label": "Actions" }),
  );
}

/**
 * @param {Queue} queue
 * @param {Bus.Lineage} lineage
 * @param {TableContext} context
 */
function queueRow(queue, lineage, context) {
  const { pool, resource, format, colourOf } = context;
  const type = queueType(queue);
  const standing = standingOf(queue, pool, resource);

  /**
   * @param {"deserved" | "limit"} field
   * @param {number | null} amount
   */
  function setting(field, amount) {
    if (!may(`${type}:update`, lineage)) return readOnlyQuota(resource, amount);
    return quotaField({ queue, pool, resource, field }, amount);
  }

  const linksToWorkloads = type === "project" && may("workloads:read", lineage);
  const name = linksToWorkloads
    ? h("a", { href: pageUrl("/workloads", { project: queue.name }) }, queue.name)
    : queue.name;
  const colour = type === "project" ? colourOf(queue.name) : OTHER_COLOUR;
  const amounts = [
    setting("deserved", standing.quota),
    setting("limit", standing.limit),
    format(standing.fairShare),
    format(standing.held),
    format(standing.waiting),
  ];
  return h(
    "tr",
    { class: type, key: queue.id },
    h("th", { scope: "row" }, name),
    h("td.wide", null, standingBar(standing, colour, context)),
    amounts.map((amount) => h("td.number", null, amount)),
    h("td.actions", null, queueActions(queue, lineage)),
  );
}

/**
 * @param {Bus.Standing} standing
 * @param {string} colour
 * @param {TableContext} context
 */
function standingBar({ quota, fairShare, held, waiting }, colour, { format, barMax }) {
  /** @param {number} amount */
  function cssLength(amount) {
    return `${Math.min(100, (100 * amount) / barMax)}%`;
  }

  const heldWithinQuota = Math.min(held, quota ?? held);
  const label = [
    `Quota ${quota === null ? "unlimited" : format(quota)}`,
    `fair share ${format(fairShare)}`,
    `held ${format(held)}`,
    `waiting ${format(waiting)}`,
  ].join(", ");
  return h(
    ".bar",
    { role: "img", "aria-label": label, title: label, style: { "--bar-colour": colour } },
    h(
      ".fill",
      null,
      h("i.within", { style: { width: cssLength(heldWithinQuota) } }),
      h("i.over", { style: { width: cssLength(held - heldWithinQuota) } }),
      h("i.wanted", { style: { width: cssLength(waiting) } }),
    ),
    h("i.share", { style: { left: cssLength(fairShare) } }),
    quota !== null && h("i.promise", { style: { left: cssLength(quota) } }),
  );
}
