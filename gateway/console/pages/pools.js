// Node pools.

import { sendExpecting } from "../bus.js";
import { button } from "../parts/basics.js";
import { confirmed, editManifest, form } from "../parts/dialog.js";
import { table } from "../parts/table.js";
import { inCluster, may, pools } from "../view.js";

function create() {
  const fields = [
    { name: "name", label: "Name", more: { required: true } },
    { name: "key", label: "Its nodes have the label", more: { required: true, placeholder: "nvidia.com/gpu.product" } },
    { name: "value", label: "With the value", more: { required: true } },
    { name: "gpu", label: "Placement", options: ["binpack", "spread", "least-waste"] },
  ];
  form("New node pool", fields, "Create", ({ text }) => {
    const label = { key: text("key"), value: text("value") };
    return sendExpecting([{ applyNodePool: { name: text("name"), label, placement: { gpu: text("gpu") } } }], [0]);
  });
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function nodePools() {
  const body = table({
    what: "node pools",
    rows: await pools(),
    none: "There are no node pools.",
    columns: [
      ["Name", (own) => own.name],
      ["Label", (own) => own.settings?.label && `${own.settings.label.key}=${own.settings.label.value}`],
      ["Placement", (own) => own.settings?.placement?.gpu],
      ["Topology", (own) => own.settings?.topology],
      ["Nodes", (own) => own.nodes],
      ["Ready", (own) => own.readyNodes],
      ["GPUs", (own) => own.gpus],
      ["Held", (own) => own.gpusHeld],
    ],
    actions: ({ name, settings, version }) => [
      may("nodepools:update", inCluster()) &&
        button("Edit", () => editManifest(`Edit ${name}`, { kind: "NodePool", ...settings }, version)),
      may("nodepools:delete", inCluster()) &&
        name !== "default" &&
        confirmed("Delete", name, "Its nodes go to other pools, and quotas in it end.", { deleteNodePool: { name } }),
    ],
  });
  return { body, tools: may("nodepools:create", inCluster()) && button("New node pool", create, "primary") };
}
