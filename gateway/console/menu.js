// The side menu: the pages that the user may open, the cluster, the theme, and signing out.

import { h, withValue } from "./dom.js";
import { navigate, pageUrl, reload } from "./location.js";
import { options } from "./parts/basics.js";
import { mayOpen, ROUTES } from "./routes.js";
import { clusterName, view } from "./view.js";

/** @import {Route} from "./routes.js" */

const MAX_RULES_SHOWN = 3;
const THEME_LABELS = { "": "System theme", light: "Light theme", dark: "Dark theme" };

export function menu() {
  const icon = h("img", { src: "/console/files/icon.svg", alt: "", width: 22, height: 22 });
  return h(
    "aside",
    null,
    h("a.brand", { href: pageUrl("/") }, icon, "Allot"),
    h(".cluster", null, view.clusters.length > 1 && clusterSelect()),
    navigation(),
    footer(),
  );
}

function clusterSelect() {
  const names = view.clusters.map((cluster) => cluster.name);
  const props = { "aria-label": "Cluster", value: clusterName(), onchange: withValue(openCluster) };
  return h("select", props, options(names));
}

/** @param {string} name */
function openCluster(name) {
  navigate(pageUrl("/", { cluster: name === "default" ? null : name }));
}

function navigation() {
  const listedRoutes = ROUTES.filter((route) => route.group && mayOpen(route));
  const routesByGroup = Map.groupBy(listedRoutes, (route) => route.group);
  const sections = [...routesByGroup].map(([group, routes]) => [
    h("h2", null, group),
    routes.map(menuLink),
  ]);
  return h("nav", { "aria-label": "Pages" }, sections);
}

/** @param {Route} route */
function menuLink({ path, title }) {
  const isCurrent = path === currentMenuPath();
  return h("a", { href: pageUrl(path), "aria-current": isCurrent && "page" }, title);
}

/** Returns the path of the menu entry that the current page belongs under. */
function currentMenuPath() {
  const firstSegment = location.pathname.split("/")[1];
  return firstSegment === "submit" ? "/workloads" : `/${firstSegment}`;
}

function footer() {
  const rules = view.rules
    .slice(0, MAX_RULES_SHOWN)
    .map((rule) => h("div", null, `${rule.role} in ${rule.scope}`));
  return h(
    "footer",
    null,
    h("strong", null, view.userName),
    h("small", null, rules),
    themeSelect(),
    h("form", { method: "post", action: "/sign-out" }, h("button", null, "Sign out")),
  );
}

function themeSelect() {
  const props = { "aria-label": "Theme", value: savedTheme(), onchange: withValue(setTheme) };
  return h("select", props, options(Object.keys(THEME_LABELS), THEME_LABELS));
}

function savedTheme() {
  return localStorage.getItem("theme") ?? "";
}

export function applyTheme() {
  document.documentElement.style.colorScheme = savedTheme();
}

/** @param {string} theme */
function setTheme(theme) {
  localStorage.setItem("theme", theme);
  applyTheme();
  reload();
}
