// The menu: the pages that the user may see, the cluster, the theme, and signing out.

import { h, withValue } from "./dom.js";
import { go, linkTo, reload } from "./location.js";
import { options } from "./parts/basics.js";
import { ROUTES } from "./routes.js";
import { clusterName, may, view } from "./view.js";

export function applyTheme() {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
}

/** @type {(theme: string) => void} */
function setTheme(theme) {
  localStorage.setItem("theme", theme);
  applyTheme();
  reload();
}

export function menu() {
  const listed = ROUTES.filter((route) => route.group && (!route.takes || may(route.takes)));
  const current = `/${location.pathname.split("/")[1]}`.replace("/submit", "/workloads");
  const groups = [...Map.groupBy(listed, (route) => route.group)].map(([group, routes]) => [
    h("h2", null, group),
    routes.map(({ path, title }) => h("a", { href: linkTo(path), "aria-current": path === current && "page" }, title)),
  ]);
  const choose = withValue((cluster) => go(linkTo("/", { cluster: cluster === "default" ? null : cluster })));
  const clusters = options(view.clusters.map((own) => own.name));
  const themes = options(["", "light", "dark"], { "": "System theme", light: "Light theme", dark: "Dark theme" });
  return h(
    "aside",
    null,
    h(
      "a.brand",
      { href: linkTo("/") },
      h("img", { src: "/console/files/icon.svg", alt: "", width: 22, height: 22 }),
      "Allot",
    ),
    h(
      ".cluster",
      null,
      clusters.length > 1 && h("select", { "aria-label": "Cluster", value: clusterName(), onchange: choose }, clusters),
    ),
    h("nav", { "aria-label": "Pages" }, groups),
    h(
      "footer",
      null,
      h("strong", null, view.name),
      h(
        "small",
        null,
        view.rules.slice(0, 3).map((rule) => h("div", null, `${rule.role} in ${rule.scope}`)),
      ),
      h(
        "select",
        { "aria-label": "Theme", value: localStorage.getItem("theme") ?? "", onchange: withValue(setTheme) },
        themes,
      ),
      h("form", { method: "post", action: "/sign-out" }, h("button", null, "Sign out")),
    ),
  );
}
