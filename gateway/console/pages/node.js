// The page of one node: its problems, its GPUs, its details and its usage.

import { ignoreNotFound, query } from "../bus.js";
import { h } from "../dom.js";
import { asSentence, formatBytes, formatNumber, formatPercent } from "../format.js";
import { formatPairs } from "../pairs.js";
import { badge, card, chips, emptyCard, emptyState, facts, workloadLink } from "../parts/basics.js";
import { projectColours } from "../parts/colours.js";
import { gpuSquare, HIDDEN_WORKLOAD, nodeStatus } from "../parts/node-state.js";
import { plainTable } from "../parts/table.js";
import { usageCharts } from "../parts/usage-charts.js";
import { fetchUsage, list, listProjects } from "../view.js";
import { formatTaint, nodeActions } from "./node-actions.js";

/** @import {ColourOf} from "../parts/colours.js" */
/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

const MAX_EVENTS = 200;
const BAD_EVENT_TYPES = /not-ready|withheld/;

/**
 * A column of the table of GPUs that shows a metric.
 * @typedef {object} MetricColumn
 * @property {string} label
 * @property {string} metric
 * @property {(value: number) => string} format
 * @property {boolean} [isOptional] Whether it is left out when no GPU reports the metric.
 */

/** @type {MetricColumn[]} */
const METRIC_COLUMNS = [
  { label: "Utilization", metric: "gpu-utilization", format: formatPercent },
  { label: "Memory used", metric: "gpu-memory-used-bytes", format: formatBytes },
  { label: "Leased", metric: "gpu-lease-share", format: formatPercent, isOptional: true },
  {
    label: "Swapped out",
    metric: "gpu-memory-swapped-bytes",
    format: formatBytes,
    isOptional: true,
  },
  { label: "Limit kills", metric: "gpu-limit-kills", format: formatNumber, isOptional: true },
];

/**
 * @param {string} name
 * @returns {Promise<Page>}
 */
export async function nodePage(name) {
  const history = { entityType: "node", entityName: name, newestFirst: true, limit: MAX_EVENTS };
  const [nodeAnswer, projects, { history: events = [] }] = await Promise.all([
    list("node", { name }).catch(ignoreNotFound),
    listProjects(),
    query({ history }),
  ]);
  const marks = events.map(({ position, message, type }) => ({
    position,
    message,
    isBad: BAD_EVENT_TYPES.test(type),
  }));
  const node = nodeAnswer.nodes?.[0];
  if (!node) return { marks, body: emptyCard("There is no node of this name at this moment.") };

  const [gpuUsages, charts] = await Promise.all([
    fetchUsage({ level: "gpu", id: node.id }),
    usageCharts("node", node.id),
  ]);
  const gpus = gpuTable(node, gpuUsages, projectColours(projects));
  return {
    heading: [name, badge(nodeStatus(node)), node.simulated && badge("simulated")],
    tools: nodeActions(node),
    marks,
    body: [
      h("div", null, node.findings.map(findingCallout)),
      h(".pair", null, card("GPUs", gpus), card("Details", details(node))),
      charts,
    ],
  };
}

/** @param {Bus.Finding} finding */
function findingCallout({ message, remedy }) {
  return h(
    "section.callout",
    null,
    h("p", null, asSentence(message ?? "")),
    h("p.quiet", null, remedy && `To mend it: ${remedy}`),
  );
}

/** @param {Bus.NodeView} node */
function details(node) {
  return facts({
    Pool: node.movingTo ? `${node.pool}, moving to ${node.movingTo}` : node.pool,
    Address: node.address,
    "Cores held": `${formatNumber(node.cpuCoresAllocated)} of ${formatNumber(node.cpuCores)}`,
    "Memory held": `${formatBytes(node.memoryBytesAllocated)} of ${formatBytes(node.memoryBytes)}`,
    "Reserved for": node.reservedFor,
    Labels: chips(formatPairs(node.labels).split("\n")),
    Taints: chips(node.taints.map(formatTaint)),
    Features: node.features.join(", "),
  });
}

/**
 * @param {Bus.NodeView} node
 * @param {Bus.UsageView[]} usages
 * @param {ColourOf} colourOf
 */
function gpuTable(node, usages, colourOf) {
  if (node.gpus.length === 0) return emptyState("It has none.");
  /** @type {Column<Bus.GpuView>[]} */
  const columns = [
    {
      label: "GPU",
      value: (gpu) => String(gpu.number),
      render: (gpu) =>
        h("span.gpus", { title: gpu.uuid }, gpuSquare(node, gpu, colourOf), ` ${gpu.number}`),
    },
    {
      label: "Model",
      value: (gpu) => `${gpu.model} ${gpu.migProfile ?? ""} ${formatBytes(gpu.memoryBytes)}`,
    },
    {
      label: "Held by",
      // A GPU without holders shows this value, which says why it is withheld from workloads.
      value: (gpu) => gpu.withheld?.message ?? "",
      render: (gpu) => (gpu.holders.length > 0 ? gpu.holders.map(holderLine) : null),
    },
  ];
  for (const column of METRIC_COLUMNS) {
    const isMeasured = usages.some((usage) => column.metric in usage.values);
    if (isMeasured || !column.isOptional) columns.push(toTableColumn(column, usages));
  }
  return plainTable(node.gpus, columns);
}

/**
 * @param {MetricColumn} column
 * @param {Bus.UsageView[]} usages
 * @returns {Column<Bus.GpuView>}
 */
function toTableColumn({ label, metric, format }, usages) {
  /** @param {Bus.GpuView} gpu */
  function value(gpu) {
    return usages.find((usage) => usage.gpu === gpu.number)?.values[metric];
  }

  /** @param {Bus.GpuView} gpu */
  function render(gpu) {
    const measured = value(gpu);
    return measured === undefined ? null : format(measured);
  }

  return { label, value, render };
}

/** @param {Bus.GpuHolder} holder */
function holderLine({ project, workload, share }) {
  const name = project && workload ? workloadLink(project, workload) : HIDDEN_WORKLOAD;
  return h("div", null, name, share < 1 && h("small", null, ` ${formatPercent(100 * share)}`));
}
