// The list of node pools.

import { NEW_OBJECT_VERSION, sendWithVersions } from "../bus.js";
import { confirmButton } from "../parts/action-buttons.js";
import { button } from "../parts/basics.js";
import { showForm } from "../parts/form.js";
import { editManifest } from "../parts/manifest-editor.js";
import { dataTable } from "../parts/table.js";
import { clusterLineage, listNodePools, may } from "../view.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Page} from "../routes.js" */

/** @returns {Promise<Page>} */
export async function nodePoolsPage() {
  const body = dataTable({
    name: "node pools",
    rows: await listNodePools(),
    emptyMessage: "There are no node pools.",
    columns: [
      { label: "Name", value: (pool) => pool.name },
      { label: "Label", value: selectorLabel },
      { label: "Placement", value: (pool) => pool.settings?.placement?.gpu },
      { label: "Topology", value: (pool) => pool.settings?.topology },
      { label: "Nodes", value: (pool) => pool.nodes },
      { label: "Ready", value: (pool) => pool.readyNodes },
      { label: "GPUs", value: (pool) => pool.gpus },
      { label: "Held", value: (pool) => pool.gpusHeld },
    ],
    actions: poolActions,
  });
  const mayCreate = may("nodepools:create", clusterLineage());
  return { body, tools: mayCreate && button("New node pool", showNewPoolForm, "primary") };
}

/**
 * Returns the label that puts a node in the pool, as `KEY=VALUE`.
 * @param {Bus.NodePoolView} pool
 */
function selectorLabel(pool) {
  const label = pool.settings?.label;
  return label && `${label.key}=${label.value}`;
}

/** @param {Bus.NodePoolView} pool */
function poolActions({ name, settings, version }) {
  const buttons = [];
  if (may("nodepools:update", clusterLineage())) {
    const manifest = { kind: "NodePool", ...settings };
    buttons.push(button("Edit", () => editManifest(`Edit ${name}`, manifest, version)));
  }
  if (may("nodepools:delete", clusterLineage()) && name !== "default") {
    const consequence = "Its nodes go to other pools, and quotas in it end.";
    buttons.push(confirmButton("Delete", name, consequence, { deleteNodePool: { name } }));
  }
  return buttons;
}

function showNewPoolForm() {
  /** @type {Field[]} */
  const fields = [
    { name: "name", label: "Name", attributes: { required: true } },
    {
      name: "key",
      label: "Its nodes have the label",
      attributes: { required: true, placeholder: "nvidia.com/gpu.product" },
    },
    { name: "value", label: "With the value", attributes: { required: true } },
    { name: "gpu", label: "Placement", options: ["binpack", "spread", "least-waste"] },
  ];
  showForm("New node pool", fields, "Create", (values) => {
    const applyNodePool = {
      name: values.text("name"),
      label: { key: values.text("key"), value: values.text("value") },
      placement: { gpu: values.text("gpu") },
    };
    return sendWithVersions([{ applyNodePool }], [NEW_OBJECT_VERSION]);
  });
}
