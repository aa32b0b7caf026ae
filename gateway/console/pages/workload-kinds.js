// The kinds of workloads, and the permissions that each needs.

import { may } from "../view.js";

/**
 * For each kind, the part of its permissions before the colon.
 * @type {Record<string, string>}
 */
const PERMISSION_NOUNS = {
  Training: "trainings",
  Workspace: "workspaces",
  Distributed: "trainings",
  Inference: "inferences",
};

export const WORKLOAD_KINDS = Object.keys(PERMISSION_NOUNS);

/**
 * Returns the permission that it takes to do something to a workload of this kind.
 * @param {string} kind
 * @param {"create" | "update" | "delete"} verb
 */
export function workloadPermission(kind, verb) {
  return `${PERMISSION_NOUNS[kind]}:${verb}`;
}

/** Returns the kinds that the user may submit in at least one project of this cluster. */
export function submittableKinds() {
  return WORKLOAD_KINDS.filter((kind) => may(workloadPermission(kind, "create")));
}
