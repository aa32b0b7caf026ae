// Every page: its path, its place in the menu, and the permission that it takes. The gateway has the same paths.

import { accessRules, roles } from "./pages/access.js";
import { assets, policies } from "./pages/assets.js";
import { history } from "./pages/history.js";
import { map } from "./pages/map.js";
import { node, nodes } from "./pages/nodes.js";
import { overview } from "./pages/overview.js";
import { nodePools } from "./pages/pools.js";
import { quota } from "./pages/quota.js";
import { report } from "./pages/report.js";
import { serviceAccounts, users } from "./pages/subjects.js";
import { submit } from "./pages/submit.js";
import { workload } from "./pages/workload.js";
import { workloads } from "./pages/workloads.js";

/**
 * @typedef {object} Page
 * @property {import("./dom.js").Child} body
 * @property {import("./dom.js").Child} [heading] Instead of the route's title.
 * @property {import("./dom.js").Child} [tools] Beside the heading.
 * @property {import("./parts/slider.js").Mark[]} [marks] Its own events, for the slider.
 * @property {boolean} [isRestless] It changes while the log stands still.
 */

/** @typedef {{path: string, title: string, group?: string, takes?: string, load: (...names: string[]) => Promise<Page>}} Route */

/** Those without a group are in no menu. @type {Route[]} */
export const ROUTES = [
  { path: "/", title: "Overview", group: "Cluster", load: overview },
  { path: "/map", title: "Map", group: "Cluster", takes: "nodes:read", load: map },
  { path: "/quota", title: "Quota", group: "Cluster", takes: "project:read", load: quota },
  { path: "/nodes", title: "Nodes", group: "Cluster", takes: "nodes:read", load: nodes },
  { path: "/nodes/*", title: "Node", takes: "nodes:read", load: node },
  { path: "/pools", title: "Node pools", group: "Cluster", takes: "nodepools:read", load: nodePools },
  { path: "/workloads", title: "Workloads", group: "Work", takes: "workloads:read", load: workloads },
  { path: "/workloads/*/*", title: "Workload", takes: "workloads:read", load: workload },
  { path: "/submit", title: "Submit a workload", takes: "project:read", load: submit },
  { path: "/assets", title: "Assets", group: "Work", takes: "workloads:read", load: assets },
  { path: "/policies", title: "Policies", group: "Work", takes: "policies:read", load: policies },
  { path: "/users", title: "Users", group: "Access", takes: "users:read", load: users },
  {
    path: "/service-accounts",
    title: "Service accounts",
    group: "Access",
    takes: "service-account:read",
    load: serviceAccounts,
  },
  { path: "/roles", title: "Roles", group: "Access", takes: "roles:read", load: roles },
  { path: "/access-rules", title: "Access rules", group: "Access", takes: "access_rules:read", load: accessRules },
  { path: "/history", title: "History", group: "Records", load: history },
  { path: "/report", title: "Consumption", group: "Records", takes: "workloads:read", load: report },
];

/**
 * With the names that stand for its stars.
 * @type {(path: string) => [Route, string[]]}
 */
export function routeOf(path) {
  for (const route of ROUTES) {
    const found = path.match(new RegExp(`^${route.path.replaceAll("*", "([^/]+)")}$`));
    if (found) return [route, found.slice(1).map((own) => new URLSearchParams(`name=${own}`).get("name") ?? "")];
  }
  return [ROUTES[0], []];
}
