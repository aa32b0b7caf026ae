// The table of pages. `PAGES` in the gateway's `src/console/mod.rs` must list the same paths.

import { accessRulesPage } from "./pages/access-rules.js";
import { assetsPage } from "./pages/assets.js";
import { historyPage } from "./pages/history.js";
import { mapPage } from "./pages/map.js";
import { nodePage } from "./pages/node.js";
import { nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { nodePoolsPage } from "./pages/pools.js";
import { quotaPage } from "./pages/quota.js";
import { reportPage } from "./pages/report.js";
import { rolesPage } from "./pages/roles.js";
import { serviceAccountsPage, usersPage } from "./pages/subjects.js";
import { submitPage } from "./pages/submit.js";
import { workloadPage } from "./pages/workload.js";
import { workloadsPage } from "./pages/workloads.js";
import { may } from "./view.js";

/** @import {Child} from "./dom.js" */
/** @import {Mark} from "./parts/slider.js" */

/**
 * A page that has been loaded.
 * @typedef {object} Page
 * @property {Child} body
 * @property {Child} [heading] Replaces the default heading.
 * @property {Child} [tools] The controls beside the heading.
 * @property {Mark[]} [marks] The page's events, which the time slider marks.
 * @property {boolean} [needsPolling] Whether the page keeps changing without new commits.
 */

/**
 * @typedef {object} Route
 * @property {string} path Each `*` matches one segment, which is passed to `load`.
 * @property {string} title
 * @property {string} [group] Its heading in the menu. A route without one is not in the menu.
 * @property {string} [permission] What the user needs in order to open the page.
 * @property {(...pathParams: string[]) => Promise<Page>} load
 */

/** @type {Route[]} */
export const ROUTES = [
  { path: "/", title: "Overview", group: "Cluster", load: overviewPage },
  { path: "/map", title: "Map", group: "Cluster", permission: "nodes:read", load: mapPage },
  { path: "/quota", title: "Quota", group: "Cluster", permission: "project:read", load: quotaPage },
  { path: "/nodes", title: "Nodes", group: "Cluster", permission: "nodes:read", load: nodesPage },
  { path: "/nodes/*", title: "Node", permission: "nodes:read", load: nodePage },
  {
    path: "/pools",
    title: "Node pools",
    group: "Cluster",
    permission: "nodepools:read",
    load: nodePoolsPage,
  },
  {
    path: "/workloads",
    title: "Workloads",
    group: "Work",
    permission: "workloads:read",
    load: workloadsPage,
  },
  { path: "/workloads/*/*", title: "Workload", permission: "workloads:read", load: workloadPage },
  { path: "/submit", title: "Submit a workload", permission: "project:read", load: submitPage },
  {
    path: "/assets",
    title: "Assets",
    group: "Work",
    permission: "workloads:read",
    load: assetsPage,
  },
  {
    path: "/policies",
    title: "Policies",
    group: "Work",
    permission: "policies:read",
    load: policiesPage,
  },
  { path: "/users", title: "Users", group: "Access", permission: "users:read", load: usersPage },
  {
    path: "/service-accounts",
    title: "Service accounts",
    group: "Access",
    permission: "service-account:read",
    load: serviceAccountsPage,
  },
  { path: "/roles", title: "Roles", group: "Access", permission: "roles:read", load: rolesPage },
  {
    path: "/access-rules",
    title: "Access rules",
    group: "Access",
    permission: "access_rules:read",
    load: accessRulesPage,
  },
  { path: "/history", title: "History", group: "Records", load: historyPage },
  {
    path: "/report",
    title: "Consumption",
    group: "Records",
    permission: "workloads:read",
    load: reportPage,
  },
];

/** @param {Route} route */
export function mayOpen(route) {
  return !route.permission || may(route.permission);
}

/**
 * Finds the route of a path, and the segments that its wildcards match. An unknown path gets the
 * overview.
 * @param {string} path
 * @returns {{route: Route, pathParams: string[]}}
 */
export function matchRoute(path) {
  for (const route of ROUTES) {
    const pattern = new RegExp(`^${route.path.replaceAll("*", "([^/]+)")}$`);
    const match = path.match(pattern);
    if (match) return { route, pathParams: match.slice(1).map(decodeSegment) };
  }
  return { route: ROUTES[0], pathParams: [] };
}

/**
 * Decodes a segment of a path. Unlike `decodeURIComponent`, it does not throw on a bad escape.
 * @param {string} segment
 */
function decodeSegment(segment) {
  return new URLSearchParams(`name=${segment}`).get("name") ?? "";
}
