// The moment that is shown, who is looking, and what they may do. The services check all of it again.

import { ask, askAccount } from "./bus.js";
import { adjust, param } from "./location.js";

export const view = {
  /** The log's last position. */
  head: 0,
  /** Unset for the present. @type {Bus.Moment | undefined} */
  at: undefined,
  position: 0,
  /** Now, or when the commit that is shown was made. */
  time: 0,
  name: "",
  /** @type {Bus.AccessRuleView[]} */
  rules: [],
  /** @type {Bus.Permits} */
  permits: { permits: [], permissionSets: [], builtInTemplates: [] },
  /** @type {Bus.ClusterView[]} */
  clusters: [],
};

export const clusterName = () => param("cluster") || "default";

/** @type {() => Bus.Lineage} */
export const inCluster = () => ({ clusterId: view.clusters.find((own) => own.name === clusterName())?.id });

/** Learns the present, and finds the moment that the address names. */
export async function orient() {
  const [permitted, { identity }] = await Promise.all([askAccount({ permits: {} }), askAccount({ identity: {} })]);
  const [head, wanted] = [permitted.position ?? 0, Math.floor(Number(param("at")))];
  const at = wanted >= 1 ? { position: Math.min(wanted, head) } : undefined;
  Object.assign(view, { head, at, permits: permitted.permits, name: identity?.name, rules: identity?.rules });
  const seesClusters = view.permits.permits.some((own) => own.permissions.includes("clusters-minimal:read"));
  const then = seesClusters ? await askAccount({ list: { type: "cluster", at } }) : permitted;
  view.clusters = then.clusters ?? [];
  const isElsewhere = view.clusters.length > 0 && !view.clusters.some((own) => own.name === "default");
  if (isElsewhere && !param("cluster")) adjust({ cluster: view.clusters[0].name });
  view.position = at?.position ?? head;
  view.time = at ? Date.parse(then.time ?? "") : Date.now();
}

/**
 * Without a place it is whether they may anywhere in this cluster. In the past nothing can be changed.
 * @type {(permission: string, place?: Bus.Lineage | null) => boolean}
 */
export function may(permission, place) {
  if (view.at && !permission.endsWith(":read")) return false;
  const levels = /** @type {const} */ (["clusterId", "departmentId", "projectId"]);
  const [wanted, compared] = place ? [place, levels] : [inCluster(), levels.slice(0, 1)];
  const reaches = (/** @type {Bus.Lineage} */ own) => compared.every((id) => !own[id] || own[id] === wanted[id]);
  return view.permits.permits.some((own) => own.permissions.includes(permission) && reaches(own.lineage ?? {}));
}

/** @type {(type: string, filters?: Bus.List) => Promise<Bus.Answer>} */
export const list = (type, filters) => ask({ list: { type, at: view.at, ...filters } });

/** @type {(question: Bus.GetUsage) => Promise<Bus.UsageView[]>} */
export const usage = async (question) => (await ask({ usage: { at: view.at, ...question } })).usage ?? [];

export const projects = async () => (may("project:read") && (await list("project")).projects) || [];
export const departments = async () => (may("department:read") && (await list("department")).departments) || [];
export const pools = async () => (may("nodepools-minimal:read") && (await list("node-pool")).nodePools) || [];

/** @type {(project: Bus.ProjectView) => Bus.Lineage} */
export const placeOfProject = ({ clusterId, departmentId, id }) => ({ clusterId, departmentId, projectId: id });

/** @type {(department: Bus.DepartmentView) => Bus.Lineage} */
export const placeOfDepartment = ({ clusterId, id }) => ({ clusterId, departmentId: id });

/** @type {(kind: string, name: string) => string} */
export const scopeText = (kind, name) =>
  [kind, ...(clusterName() === "default" ? [] : [clusterName()]), name].join("/");

/**
 * By their names, widest first.
 * @type {() => Promise<Map<string, Bus.Lineage>>}
 */
export async function scopes() {
  const all = new Map([
    ["account", {}],
    [`cluster/${clusterName()}`, inCluster()],
  ]);
  for (const own of await departments()) all.set(scopeText("department", own.name), placeOfDepartment(own));
  for (const own of await projects()) all.set(scopeText("project", own.name), placeOfProject(own));
  return all;
}

/** @type {(permission: string) => Promise<string[]>} */
export const scopesFor = async (permission) =>
  [...(await scopes())].filter(([, place]) => may(permission, place)).map(([name]) => name);
