// The consumption report: the GPU-hours of each project, department, user or pool in a period.

import { query } from "../bus.js";
import { h, onFinishedEdit } from "../dom.js";
import { capitalize, formatDate, formatDuration, formatNumber, formatPercent } from "../format.js";
import { param, setParams } from "../location.js";
import { errorMessage, filterSelect } from "../parts/basics.js";
import { dataTable } from "../parts/table.js";
import { view } from "../view.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

/** @typedef {"project" | "department" | "user" | "pool"} Grouping */

/**
 * The groupings besides the default, which is by project.
 * @type {Grouping[]}
 */
const OTHER_GROUPINGS = ["department", "user", "pool"];

const DAY_MS = 86_400_000;
const DEFAULT_PERIOD_DAYS = 30;

/** Computing a report reads the whole log of its period, so it is not repeated at each commit. */
const CACHE_LIFETIME_MS = 60_000;

const FOOTNOTE =
  "* Idle GPU-hours are those seen in samples, which cover this much of the GPU-hours. " +
  "The rest is exact, from the log.";

/**
 * @typedef {object} CachedReport
 * @property {string} key Identifies the question and the cluster.
 * @property {number} fetchedAtMs
 * @property {Bus.Consumption[]} rows
 */

/** @type {CachedReport | null} */
let cache = null;

/** @returns {Promise<Page>} */
export async function reportPage() {
  const grouping = OTHER_GROUPINGS.find((candidate) => candidate === param("by")) ?? "project";
  const { firstDay, lastDay } = chosenPeriod();
  /** @type {Bus.Consumption[]} */
  let rows = [];
  let problem = null;
  try {
    rows = await fetchRowsCached(grouping);
  } catch (error) {
    // The page still shows its filters, so that the user can correct the one that was refused.
    cache = null;
    problem = errorMessage(error);
  }

  const table = dataTable({
    name: "consumption",
    rows,
    fetchRows: () => fetchRows(grouping),
    emptyMessage: problem
      ? "There is no report."
      : "Nothing was held or waited for in this period.",
    filters: [
      filterSelect("by", "Group by", "By project", OTHER_GROUPINGS),
      paramField({ name: "from", label: "From", type: "date", defaultValue: firstDay }),
      paramField({ name: "to", label: "to", type: "date", defaultValue: lastDay }),
      paramField({ name: "price", label: "Price of a GPU-hour", type: "number" }),
    ],
    columns: columns(grouping, Math.max(...rows.map((row) => row.gpuHours))),
  });
  return { body: [h("div", null, problem), table, h("p.quiet", null, FOOTNOTE)] };
}

/** Returns the days of the report, both of which are included. */
function chosenPeriod() {
  return {
    firstDay: param("from") || formatDate(view.timeMs - (DEFAULT_PERIOD_DAYS - 1) * DAY_MS),
    lastDay: param("to") || formatDate(view.timeMs),
  };
}

/**
 * Builds the question for the period and the price that the URL has at the time of the call.
 * @param {Grouping} grouping
 * @returns {Bus.Question}
 */
function buildQuestion(grouping) {
  const { firstDay, lastDay } = chosenPeriod();
  const start = new Date(`${firstDay}T00:00`);
  const end = new Date(`${lastDay}T24:00`);
  const endsAtShownMoment = view.at && view.timeMs < end.getTime();
  const consumption = {
    since: { time: start.toISOString() },
    until: endsAtShownMoment ? view.at : { time: end.toISOString() },
    price: param("price") ? Number(param("price")) : undefined,
    [`by${capitalize(grouping)}`]: true,
  };
  return { consumption };
}

/** @param {Grouping} grouping */
async function fetchRows(grouping) {
  const answer = await query(buildQuestion(grouping));
  return answer.consumption ?? [];
}

/** @param {Grouping} grouping */
async function fetchRowsCached(grouping) {
  const key = JSON.stringify([buildQuestion(grouping), param("cluster")]);
  const nowMs = Date.now();
  if (cache?.key === key && nowMs - cache.fetchedAtMs <= CACHE_LIFETIME_MS) return cache.rows;
  const rows = await fetchRows(grouping);
  cache = { key, fetchedAtMs: nowMs, rows };
  return rows;
}

/**
 * Shows a labelled field whose value is kept in the URL.
 * @param {{name: string, label: string, type: "date" | "number", defaultValue?: string}} field
 */
function paramField({ name, label, type, defaultValue = "" }) {
  const input = h("input", {
    type,
    name,
    step: type === "number" && "any",
    value: param(name) || defaultValue,
    max: type === "date" && "9999-12-31",
    ...onFinishedEdit((value) => setParams({ [name]: value })),
  });
  return h("label", null, label, input);
}

/**
 * @param {Grouping} grouping
 * @param {number} maxGpuHours
 * @returns {Column<Bus.Consumption>[]}
 */
function columns(grouping, maxGpuHours) {
  return [
    { label: capitalize(grouping), value: (row) => row[grouping] },
    {
      label: "GPU-hours",
      value: (row) => row.gpuHours,
      render: (row) => gpuHoursBar(row, maxGpuHours),
    },
    { label: "Within quota", value: (row) => row.gpuHoursWithinQuota },
    { label: "Over quota", value: (row) => row.gpuHoursOverQuota },
    { label: "Idle*", value: (row) => row.sampledIdleGpuHours },
    {
      label: "Sampled*",
      value: (row) => row.sampledPercent,
      render: (row) => (row.sampledPercent === null ? null : formatPercent(row.sampledPercent)),
    },
    { label: "Starts", value: (row) => row.starts },
    {
      label: "Mean wait",
      value: (row) => row.meanWaitSeconds,
      render: (row) => (row.meanWaitSeconds === null ? null : formatDuration(row.meanWaitSeconds)),
    },
    { label: "Preemptions", value: (row) => row.preemptions },
    { label: "Cost", value: (row) => row.cost },
  ];
}

/**
 * @param {Bus.Consumption} row
 * @param {number} maxGpuHours
 */
function gpuHoursBar(row, maxGpuHours) {
  /** @param {number} gpuHours */
  function cssWidth(gpuHours) {
    // If every row has 0 GPU-hours, the division gives NaN.
    const percent = (100 * gpuHours) / maxGpuHours || 0;
    return `${percent}%`;
  }

  const fill = h(
    ".fill",
    null,
    h("i.within", { style: { width: cssWidth(row.gpuHoursWithinQuota) } }),
    h("i.over", { style: { width: cssWidth(row.gpuHoursOverQuota) } }),
  );
  return h(".figure", null, h(".bar", null, fill), formatNumber(row.gpuHours));
}
