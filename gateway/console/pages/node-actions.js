// The buttons and forms that add and change nodes.

import { generateSecret, query, send } from "../bus.js";
import { h } from "../dom.js";
import { formatCount } from "../format.js";
import { formatPairs, nonBlankLines, parseLabels } from "../pairs.js";
import { actionButton, confirmButton } from "../parts/action-buttons.js";
import { button } from "../parts/basics.js";
import { showSecrets } from "../parts/dialog.js";
import { showForm } from "../parts/form.js";
import { clusterLineage, may } from "../view.js";

/** @import {Field, FormValues} from "../parts/form.js" */

/** The dialog that shows the token tells the user that it lasts an hour. */
const JOIN_TOKEN_LIFETIME_SECONDS = 3600;

/** @param {Bus.NodeView} node */
export function nodeActions(node) {
  const { name } = node;
  const cluster = clusterLineage();
  const buttons = [];
  if (may("nodes:cordon", cluster)) {
    buttons.push(
      node.cordoned
        ? actionButton("Uncordon", { uncordonNode: { name } })
        : actionButton("Cordon", { cordonNode: { name } }),
    );
  }
  if (may("nodes:drain", cluster)) {
    const consequence =
      `It is cordoned, and the work of its ${formatCount(node.pods, "pod")} queues again. ` +
      "Inference replicas are replaced first.";
    buttons.push(confirmButton("Drain", name, consequence, { drainNode: { name } }));
  }
  if (may("nodes:label", cluster)) {
    buttons.push(button("Edit", () => showEditForm(node)));
  }
  if (may("nodes:delete", cluster)) {
    const consequence = "Its agent is shut out, and would have to join again.";
    buttons.push(confirmButton("Delete", name, consequence, { deleteNode: { name } }));
  }
  return buttons;
}

export function showAddNodesForm() {
  /** @type {Field[]} */
  const fields = [
    {
      name: "uses",
      label: "How many nodes",
      kind: "number",
      value: 1,
      attributes: { min: 1, step: 1 },
    },
    {
      name: "labels",
      label: "Their labels, as KEY=VALUE lines",
      kind: "multiline",
      attributes: { placeholder: "rack=a" },
    },
  ];
  showForm("Add nodes", fields, "Create a join token", issueJoinToken);
}

/**
 * Creates a join token, and shows the command that uses it.
 * @param {FormValues} values
 * @returns {Promise<undefined>}
 */
async function issueJoinToken(values) {
  const [{ secret, hash }, { status }] = await Promise.all([
    generateSecret("joinToken"),
    query({ status: {} }),
  ]);
  const createJoinToken = {
    hash,
    validForSeconds: JOIN_TOKEN_LIFETIME_SECONDS,
    uses: values.number("uses"),
    labels: parseLabels(values.text("labels")),
  };
  await send({ createJoinToken });

  const command = `allot agent --url ${status?.url ?? location.origin} --join-token ${secret}`;
  showSecrets(
    "Add nodes",
    { "Run this on each machine, within an hour:": command },
    h("p", null, "Add --host-processes for workloads without an image."),
  );
}

/**
 * Opens the form for a node's labels and taints. It sends only what the user changed, so it does
 * not undo what someone else changed while it was open.
 * @param {Bus.NodeView} node
 */
function showEditForm(node) {
  /** @type {Field[]} */
  const fields = [
    {
      name: "labels",
      label: "Labels, as KEY=VALUE lines",
      kind: "multiline",
      value: formatPairs(node.labels),
      attributes: { rows: 8 },
    },
    {
      name: "taints",
      label: "Taints, as KEY=VALUE:EFFECT lines",
      kind: "multiline",
      value: node.taints.map(formatTaint).join("\n"),
      hint: "NoSchedule, PreferNoSchedule or NoExecute",
    },
  ];
  showForm(`Edit ${node.name}`, fields, "Save", (values) => {
    const labels = parseLabels(values.text("labels"));
    const taints = nonBlankLines(values.text("taints")).map(parseTaint);
    return send(relabelAction(node, labels), ...retaintActions(node, taints));
  });
}

/**
 * @param {Bus.NodeView} node
 * @param {Record<string, string>} newLabels
 * @returns {Bus.Action}
 */
function relabelAction(node, newLabels) {
  const changed = Object.entries(newLabels).filter(([key, value]) => node.labels[key] !== value);
  const removedKeys = Object.keys(node.labels).filter((key) => !(key in newLabels));
  return { labelNode: { name: node.name, set: Object.fromEntries(changed), remove: removedKeys } };
}

/**
 * @param {Bus.NodeView} node
 * @param {Bus.Taint[]} newTaints
 * @returns {Bus.Action[]}
 */
function retaintActions(node, newTaints) {
  const oldLines = node.taints.map(formatTaint);
  const newLines = newTaints.map(formatTaint);
  const removedTaints = node.taints.filter((taint) => !newLines.includes(formatTaint(taint)));
  const removedKeys = new Set(removedTaints.map((taint) => taint.key ?? ""));
  // Removing a key removes all its effects, so the effects that remain have to be set again.
  const taintsToSet = newTaints.filter(
    (taint) => !oldLines.includes(formatTaint(taint)) || removedKeys.has(taint.key ?? ""),
  );
  return [
    { taintNode: { name: node.name, remove: [...removedKeys] } },
    { taintNode: { name: node.name, set: taintsToSet } },
  ];
}

/** @param {Bus.Taint} taint */
export function formatTaint({ key, value = "", effect }) {
  return `${key}=${value}:${effect}`;
}

/**
 * Parses `KEY=VALUE:EFFECT` or `KEY:EFFECT`.
 * @param {string} line
 * @returns {Bus.Taint}
 */
function parseTaint(line) {
  const [pair, effect] = line.split(":").map((part) => part.trim());
  if (!effect) {
    throw new Error(`The taint “${line}” has no effect; write it as KEY=VALUE:NoSchedule.`);
  }
  const label = parseLabels(pair.includes("=") ? pair : `${pair}=`);
  const [key, value] = Object.entries(label)[0];
  return { key, value, effect };
}
