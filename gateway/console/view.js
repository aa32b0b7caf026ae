// What every page depends on: which moment is shown, who is signed in, and what they may do.
//
// The permission checks here only decide which controls to show. The services check every request
// again.

import { query, queryAccount } from "./bus.js";
import { param, setParams } from "./location.js";

/**
 * @typedef {object} View
 * @property {number} head The last position in the log: the number of its newest commit.
 * @property {Bus.Moment | undefined} at The past moment that is shown. It is unset for the present.
 * @property {number} position The position in the log that is shown.
 * @property {number} timeMs The current time, or in the past the time of the commit that is shown.
 * @property {string} userName
 * @property {Bus.AccessRuleView[]} rules The access rules that apply to the user.
 * @property {Bus.Permits} permits
 * @property {Bus.ClusterView[]} clusters
 */

/** @type {View} */
export const view = {
  head: 0,
  at: undefined,
  position: 0,
  timeMs: 0,
  userName: "",
  rules: [],
  permits: { permits: [], permissionSets: [], builtInTemplates: [] },
  clusters: [],
};

/** Updates `view` from the cluster and from the URL. It runs before each load of a page. */
export async function refreshView() {
  const [permitsAnswer, { identity }] = await Promise.all([
    queryAccount({ permits: {} }),
    queryAccount({ identity: {} }),
  ]);
  const head = permitsAnswer.position ?? 0;
  const requestedPosition = Math.floor(Number(param("at")));
  const at = requestedPosition >= 1 ? { position: Math.min(requestedPosition, head) } : undefined;
  Object.assign(view, {
    head,
    at,
    permits: permitsAnswer.permits,
    userName: identity?.name,
    rules: identity?.rules,
  });

  // The list of clusters also carries the time of its commit. For a user who may not list them,
  // `permitsAnswer` is used instead, with no clusters and the time of the last commit.
  const mayListClusters = permitsFor("clusters-minimal:read").length > 0;
  const momentAnswer = mayListClusters
    ? await queryAccount({ list: { type: "cluster", at } })
    : permitsAnswer;
  view.clusters = momentAnswer.clusters ?? [];

  const hasDefaultCluster = view.clusters.some((cluster) => cluster.name === "default");
  if (view.clusters.length > 0 && !hasDefaultCluster && !param("cluster")) {
    setParams({ cluster: view.clusters[0].name });
  }
  view.position = at?.position ?? head;
  view.timeMs = at ? Date.parse(momentAnswer.time ?? "") : Date.now();
}

/** Returns the name of the cluster that is shown. */
export function clusterName() {
  return param("cluster") || "default";
}

// A lineage identifies a scope by the ids of its cluster, department and project. A wider scope
// leaves out the narrower ids.

/** @type {Bus.Lineage} */
export const ACCOUNT_LINEAGE = {};

/** @returns {Bus.Lineage} */
export function clusterLineage() {
  const current = view.clusters.find((cluster) => cluster.name === clusterName());
  return { clusterId: current?.id };
}

/**
 * @param {Bus.DepartmentView} department
 * @returns {Bus.Lineage}
 */
export function departmentLineage({ clusterId, id }) {
  return { clusterId, departmentId: id };
}

/**
 * @param {Bus.ProjectView} project
 * @returns {Bus.Lineage}
 */
export function projectLineage({ clusterId, departmentId, id }) {
  return { clusterId, departmentId, projectId: id };
}

/** @param {string} permission */
function permitsFor(permission) {
  return view.permits.permits.filter((permit) => permit.permissions.includes(permission));
}

/**
 * Returns whether the user has a permission in a scope. Without a scope, it returns whether they
 * have it anywhere in this cluster. While the past is shown, only reading is allowed.
 * @param {string} permission
 * @param {Bus.Lineage | null} [scope]
 */
export function may(permission, scope) {
  if (view.at && !permission.endsWith(":read")) return false;
  const target = scope ?? clusterLineage();
  /** @type {(keyof Bus.Lineage)[]} */
  const comparedIds = scope ? ["clusterId", "departmentId", "projectId"] : ["clusterId"];
  return permitsFor(permission).some((permit) => {
    const granted = permit.lineage ?? ACCOUNT_LINEAGE;
    return comparedIds.every((id) => !granted[id] || granted[id] === target[id]);
  });
}

/**
 * Lists the objects of a type, at the moment that is shown.
 * @param {string} type
 * @param {Bus.List} [filters]
 */
export function list(type, filters) {
  return query({ list: { type, at: view.at, ...filters } });
}

/**
 * Lists like `list`, but returns an empty answer to a user who lacks the permission.
 * @param {string} permission
 * @param {string} type
 * @param {Bus.List} [filters]
 * @returns {Promise<Bus.Answer>}
 */
export async function listIfPermitted(permission, type, filters) {
  if (!may(permission)) return {};
  return list(type, filters);
}

export async function listProjects() {
  const answer = await listIfPermitted("project:read", "project");
  return answer.projects ?? [];
}

export async function listDepartments() {
  const answer = await listIfPermitted("department:read", "department");
  return answer.departments ?? [];
}

export async function listNodePools() {
  const answer = await listIfPermitted("nodepools-minimal:read", "node-pool");
  return answer.nodePools ?? [];
}

/**
 * Fetches usage metrics, at the moment that is shown.
 * @param {Bus.GetUsage} question
 */
export async function fetchUsage(question) {
  const answer = await query({ usage: { at: view.at, ...question } });
  return answer.usage ?? [];
}

/**
 * Returns the name of a scope in this cluster, such as `project/vision`.
 * @param {"department" | "project"} kind
 * @param {string} name
 */
export function scopeName(kind, name) {
  const cluster = clusterName();
  return cluster === "default" ? `${kind}/${name}` : `${kind}/${cluster}/${name}`;
}

/** Returns the lineage of each scope that the user can see, by its name, widest first. */
export async function listScopes() {
  /** @type {Map<string, Bus.Lineage>} */
  const scopes = new Map();
  scopes.set("account", ACCOUNT_LINEAGE);
  scopes.set(`cluster/${clusterName()}`, clusterLineage());
  for (const department of await listDepartments()) {
    scopes.set(scopeName("department", department.name), departmentLineage(department));
  }
  for (const project of await listProjects()) {
    scopes.set(scopeName("project", project.name), projectLineage(project));
  }
  return scopes;
}

/**
 * Returns the names of the scopes in which the user has a permission, widest first.
 * @param {string} permission
 */
export async function permittedScopes(permission) {
  const scopes = await listScopes();
  return [...scopes].filter(([, lineage]) => may(permission, lineage)).map(([name]) => name);
}
