// The list of policies, which are edited as manifests.

import { h } from "../dom.js";
import { formatTime } from "../format.js";
import { confirmButton } from "../parts/action-buttons.js";
import { button, timeAgo } from "../parts/basics.js";
import { showError, showMessage } from "../parts/dialog.js";
import { editManifest } from "../parts/manifest-editor.js";
import { dataTable, plainTable } from "../parts/table.js";
import { list, may, permittedScopes } from "../view.js";

/** @import {Page} from "../routes.js" */

const EXAMPLE_POLICY = {
  workloadKind: "Training",
  defaults: { compute: { gpuDevicesRequest: 1 } },
  rules: { compute: { gpuDevicesRequest: { max: 8 } } },
};

/** @returns {Promise<Page>} */
export async function policiesPage() {
  const { policies = [] } = await list("policy");
  const body = dataTable({
    name: "policies",
    rows: policies,
    emptyMessage:
      "There is no policy yet. " +
      "One gives workloads defaults, and sets limits to what they may ask for.",
    columns: [
      { label: "Scope", value: (policy) => policy.scope },
      { label: "Kind", value: (policy) => policy.workloadKind },
      {
        label: "Fields",
        value: fieldNames,
        render: (policy) => h("span.clipped", null, fieldNames(policy)),
      },
      { label: "Created by", value: (policy) => policy.createdBy },
      {
        label: "Changed",
        value: (policy) => policy.updatedAt && formatTime(policy.updatedAt),
        render: (policy) => timeAgo(policy.updatedAt),
      },
    ],
    actions: policyActions,
  });
  return { body, tools: may("policies:create") && button("New policy", createPolicy, "primary") };
}

/** @param {Bus.PolicyView} policy */
function fieldNames(policy) {
  const names = new Set(policy.settings.map((setting) => setting.field));
  return [...names].join(", ");
}

/** @param {Bus.PolicyView} policy */
function policyActions(policy) {
  const { scope, workloadKind, lineage } = policy;
  const buttons = [button("What holds", () => showEffectivePolicy(policy).catch(showError))];
  if (may("policies:update", lineage)) {
    buttons.push(button("Edit", () => editPolicy(policy).catch(showError)));
  }
  if (may("policies:delete", lineage)) {
    const consequence = "Workloads that have been submitted keep what it gave them.";
    const deleteAsset = { type: "policy", name: workloadKind.toLowerCase(), scope };
    buttons.push(confirmButton("Delete", "this policy", consequence, { deleteAsset }));
  }
  return buttons;
}

/**
 * Shows the settings that apply in a policy's scope, including those from wider scopes.
 * @param {Bus.PolicyView} policy
 */
async function showEffectivePolicy({ scope, workloadKind }) {
  const { policies = [] } = await list("policy", { scope, name: workloadKind, effective: true });
  const table = plainTable(policies[0].settings, [
    {
      label: "Field",
      value: (setting) => [setting.section, setting.field].filter(Boolean).join(": "),
    },
    { label: "Rule", value: (setting) => setting.rule },
    { label: "Value", value: (setting) => JSON.stringify(setting.value) },
    { label: "From", value: (setting) => setting.source },
  ]);
  showMessage(`${workloadKind} in ${scope}`, table);
}

async function createPolicy() {
  const scopes = await permittedScopes("policies:create");
  editManifest("New policy", { kind: "Policy", scope: scopes.at(-1), ...EXAMPLE_POLICY });
}

/** @param {Bus.PolicyView} policy */
async function editPolicy({ scope, workloadKind }) {
  const { policies = [] } = await list("policy", { scope, name: workloadKind });
  const { defaults, rules, imposedAssets, version } = policies[0];
  const manifest = { kind: "Policy", scope, workloadKind, defaults, rules, imposedAssets };
  editManifest("Edit policy", manifest, version);
}
