// The list of nodes.

import { h } from "../dom.js";
import { compareNaturally, formatNumber } from "../format.js";
import { nodeUrl } from "../location.js";
import { badge, button } from "../parts/basics.js";
import { allocatedGpus, nodeStatus } from "../parts/node-state.js";
import { dataTable } from "../parts/table.js";
import { clusterLineage, list, may } from "../view.js";
import { nodeActions, showAddNodesForm } from "./node-actions.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

/** @type {Column<Bus.NodeView>[]} */
const COLUMNS = [
  {
    label: "Name",
    value: (node) => node.name,
    render: (node) => h("a", { href: nodeUrl(node.name) }, node.name),
  },
  { label: "Status", value: nodeStatus, render: (node) => badge(nodeStatus(node)) },
  { label: "Pool", value: (node) => node.pool },
  { label: "Model", value: gpuModel },
  {
    label: "GPUs held",
    value: (node) => allocatedGpus(node.gpus),
    render: (node) => `${formatNumber(allocatedGpus(node.gpus))} of ${node.gpus.length}`,
  },
  { label: "Withheld", value: (node) => node.gpus.filter((gpu) => gpu.withheld).length },
  {
    label: "Cores held",
    value: (node) => node.cpuCoresAllocated,
    render: (node) => `${formatNumber(node.cpuCoresAllocated)} of ${formatNumber(node.cpuCores)}`,
  },
  { label: "Pods", value: (node) => node.pods },
];

/** @returns {Promise<Page>} */
export async function nodesPage() {
  const { nodes = [] } = await list("node");
  const body = dataTable({
    name: "nodes",
    rows: nodes.sort((a, b) => compareNaturally(a.name, b.name)),
    emptyMessage: "No node has joined.",
    columns: COLUMNS,
    actions: nodeActions,
  });
  const mayAdd = may("nodes:join", clusterLineage());
  return { body, tools: mayAdd && button("Add nodes", showAddNodesForm, "primary") };
}

/** @param {Bus.NodeView} node */
function gpuModel(node) {
  const words = [node.gpus[0]?.model, node.simulated && "(simulated)"];
  return words.filter(Boolean).join(" ");
}
