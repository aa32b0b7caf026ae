// The overview: headline figures, charts, and the workloads that are waiting. It covers the whole
// cluster for a user who may read that, and otherwise the user's projects.

import { h } from "../dom.js";
import { formatCount, formatDuration, formatNumber, formatPercent } from "../format.js";
import { pageUrl } from "../location.js";
import { sum } from "../numbers.js";
import { card, emptyCard, emptyState, workloadLink } from "../parts/basics.js";
import { chart, fetchSeries, periodSelect } from "../parts/chart.js";
import { plainTable } from "../parts/table.js";
import { fetchUsage, list, may, view } from "../view.js";
import { gettingStartedCard } from "./getting-started.js";

/** @import {Page} from "../routes.js" */

/** @typedef {"cluster" | "project"} Level */
/** @typedef {Record<string, number>} Metrics */

/** The charts add up at most this many projects, since each one takes a query. */
const MAX_CHARTED_PROJECTS = 10;

const MAX_WAITING_ROWS = 5;

/** A waiting workload is counted in the first of these buckets that it fits. */
const WAIT_BUCKETS = [
  { label: "Under 5m", underSeconds: 300 },
  { label: "5m to 1h", underSeconds: 3600 },
  { label: "1h to 1d", underSeconds: 86400 },
  { label: "Over 1d", underSeconds: Infinity },
];

/** @type {Record<Level, Record<string, string>>} */
const GPU_CHART_LABELS = {
  cluster: { "gpus-allocated": "Allocated", "gpus-ready": "Ready", "gpus-idle": "Idle" },
  project: { "gpus-allocated": "Allocated", "gpu-quota": "Quota", "gpus-idle": "Idle" },
};

/** @returns {Promise<Page>} */
export async function overviewPage() {
  if (!may("cluster:read") && !may("project:read")) {
    return { body: emptyCard("You have no role here yet. An administrator can give you one.") };
  }
  const level = may("cluster:read") ? "cluster" : "project";
  const [usages, pendingAnswer] = await Promise.all([
    fetchUsage({ level }),
    may("workloads:read") ? list("workload", { phase: "Pending" }) : null,
  ]);
  const totals = combineMetrics(usages);
  const chartedIds = usages.slice(0, MAX_CHARTED_PROJECTS).map((usage) => usage.id);
  const gpuLabels = GPU_CHART_LABELS[level];
  const chartedMetrics = [...Object.keys(gpuLabels), "gpu-utilization", "workloads-waiting"];
  const [series, gettingStarted] = await Promise.all([
    fetchSeries(level, chartedIds, chartedMetrics),
    gettingStartedCard(totals.pods),
  ]);

  // A series adds up the charted projects, and a sum of utilizations means nothing.
  const hasUtilization = chartedIds.length === 1;
  // The log holds no GPU measurements, so for a past moment the tiles show the averages from the
  // chart's last time step.
  const pastSamples = view.at && hasUtilization ? series.points.at(-1) : {};

  const isPartial = usages.length > chartedIds.length;
  const gpuTitle = isPartial ? `GPUs of ${chartedIds.length} of your projects` : "GPUs";
  const percentScale = { format: formatPercent, max: 100 };
  const charts = [
    chart(gpuTitle, series, gpuLabels),
    hasUtilization &&
      chart("GPU utilization", series, { "gpu-utilization": "Utilization" }, percentScale),
    chart("Workloads waiting", series, { "workloads-waiting": "Waiting" }),
  ];
  return {
    tools: periodSelect(),
    body: [
      h("div", null, gettingStarted),
      tiles(level, { ...pastSamples, ...totals }),
      h(".charts", null, charts),
      pendingAnswer && waitingCard(pendingAnswer.workloads ?? []),
    ],
  };
}

/**
 * Combines the metrics of several objects. Utilization is averaged, and the rest are added up.
 * @param {Bus.UsageView[]} usages
 */
function combineMetrics(usages) {
  const allReadings = usages.flatMap((usage) => Object.entries(usage.values));
  /** @type {Metrics} */
  const combined = {};
  for (const [metric, readings] of Map.groupBy(allReadings, ([name]) => name)) {
    const total = sum(readings.map(([, value]) => value));
    combined[metric] = metric === "gpu-utilization" ? total / readings.length : total;
  }
  return combined;
}

/**
 * @param {Level} level
 * @param {Metrics} metrics
 */
function tiles(level, metrics) {
  const allocationTiles = level === "cluster" ? clusterTiles(metrics) : projectTiles(metrics);
  return h(".tiles", null, allocationTiles, sampledTiles(metrics));
}

/** @param {Metrics} metrics */
function clusterTiles(metrics) {
  const total = metrics.gpus ?? 0;
  const ready = metrics["gpus-ready"] ?? 0;
  const allocated = metrics["gpus-allocated"] ?? 0;
  const readyNodes = formatCount(metrics["gpu-nodes-ready"] ?? 0, "ready node");
  return [
    tile({
      label: "GPUs ready",
      value: formatNumber(ready),
      note: `of ${formatNumber(total)}, on ${readyNodes}`,
      fraction: ready / total,
    }),
    tile({
      label: "Allocated",
      value: formatNumber(allocated),
      note: `${formatNumber(metrics["gpus-free"] ?? 0)} wholly free`,
      fraction: allocated / ready,
    }),
  ];
}

/** @param {Metrics} metrics */
function projectTiles(metrics) {
  const quota = metrics["gpu-quota"] ?? 0;
  const allocated = metrics["gpus-allocated"] ?? 0;
  return [
    tile({ label: "GPU quota", value: formatNumber(quota), note: "of your projects", fraction: 1 }),
    tile({
      label: "Allocated",
      value: formatNumber(allocated),
      note: "to your projects",
      fraction: allocated / quota,
    }),
  ];
}

/** @param {Metrics} metrics */
function sampledTiles(metrics) {
  const utilization = metrics["gpu-utilization"];
  const idle = metrics["gpus-idle"];
  const allocated = metrics["gpus-allocated"] ?? 0;
  return [
    tile({
      label: "Used",
      value: utilization === undefined ? null : formatPercent(utilization),
      note: "mean utilization",
      fraction: utilization / 100,
    }),
    tile({
      label: "Idle",
      value: idle === undefined ? null : formatNumber(idle),
      note: "allocated, and doing nothing",
      fraction: idle / allocated,
    }),
  ];
}

/**
 * @param {object} figure
 * @param {string} figure.label
 * @param {string | null} figure.value It is null if no GPU was sampled.
 * @param {string} figure.note
 * @param {number} figure.fraction How full the meter is. NaN leaves it empty.
 */
function tile({ label, value, note, fraction }) {
  const widthPercent = Math.min(100, 100 * (fraction || 0));
  return h(
    "section.card.tile",
    null,
    h("h2", null, label),
    h("strong", { class: !value && "quiet" }, value ?? "–"),
    h(".meter", null, h("i", { style: { width: `${widthPercent}%` } })),
    h("small", null, value ? note : "No GPU was sampled"),
  );
}

/** @param {Bus.WorkloadView[]} pending */
function waitingCard(pending) {
  if (pending.length === 0) return card("Waiting", emptyState("Nothing is waiting."));
  const href = pageUrl("/workloads", { phase: "Pending" });
  const title = ["Waiting", h("a", { href }, `All ${formatNumber(pending.length)}`)];
  return card(title, waitHistogram(pending), longestWaitingTable(pending));
}

/** @param {Bus.WorkloadView[]} pending */
function waitHistogram(pending) {
  const workloadsByBucket = Map.groupBy(pending, (workload) =>
    WAIT_BUCKETS.find((bucket) => workload.waitedSeconds < bucket.underSeconds),
  );
  const bars = WAIT_BUCKETS.map((bucket) => {
    const workloads = workloadsByBucket.get(bucket) ?? [];
    const gpus = sum(workloads.map((workload) => workload.gpusRequested));
    const widthPercent = (100 * workloads.length) / pending.length;
    return h(
      "div",
      null,
      h("span", null, bucket.label),
      h(".meter.waiting", null, h("i", { style: { width: `${widthPercent}%` } })),
      h("small", null, `${formatCount(workloads.length, "workload")}, ${formatCount(gpus, "GPU")}`),
    );
  });
  return h(".waits", null, bars);
}

/** @param {Bus.WorkloadView[]} pending */
function longestWaitingTable(pending) {
  const longestFirst = pending.toSorted((a, b) => b.waitedSeconds - a.waitedSeconds);
  return plainTable(longestFirst.slice(0, MAX_WAITING_ROWS), [
    {
      label: "Longest waiting",
      value: (workload) => `${workload.project}/${workload.name}`,
      render: (workload) => workloadLink(workload.project, workload.name),
    },
    { label: "GPUs", value: (workload) => workload.gpusRequested },
    {
      label: "Waited",
      value: (workload) => workload.waitedSeconds,
      render: (workload) => formatDuration(workload.waitedSeconds),
    },
    {
      label: "Why",
      value: (workload) => workload.reason?.message,
      render: (workload) => h("span.prose", null, workload.reason?.message),
    },
  ]);
}
