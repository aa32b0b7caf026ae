// Loads the page that the address names, and again whenever the address or the cluster changes.

import { askAccount, Refused } from "./bus.js";
import { draw, h } from "./dom.js";
import { adjust, go, linkTo } from "./location.js";
import { applyTheme, menu } from "./menu.js";
import { card, empty, problem } from "./parts/basics.js";
import { close } from "./parts/dialog.js";
import { happenings, slider, step } from "./parts/slider.js";
import { routeOf } from "./routes.js";
import { may, orient, view } from "./view.js";

/** @import {Page} from "./routes.js" */

const LOOK_EVERY_MS = 1000;

/** Samples and ages change while the log stands still. */
const STALE_AFTER_MS = 5000;

/** A page rests this many times as long as it took to load, so that a large cluster is not asked without pause. */
const REST_FACTOR = 3;

/** @type {{path: string, link?: string, page: Page, entries: Bus.HistoryEntry[], trouble?: unknown}} */
let shown = { path: "", page: { body: null }, entries: [] };
let [isLoading, isWanted, loadedAt, restsUntil] = [false, false, 0, 0];

function paint() {
  const [{ page, entries, trouble, path }, [route, names]] = [shown, routeOf(shown.path)];
  document.title = `${names.at(-1) ?? route.title}${view.at ? " (past)" : ""} · Allot`;
  document.body.classList.toggle("past", Boolean(view.at));
  const heading = h(
    ".heading",
    null,
    h("h1", null, page.heading ?? names.at(-1) ?? route.title),
    h(".tools", null, page.tools),
  );
  const main = h(
    "main",
    { id: "main", tabindex: -1, key: path },
    h("div", null, Boolean(trouble) && problem(trouble)),
    heading,
    page.body,
  );
  draw(
    "app",
    h("a.skip", { href: "#main" }, "Skip to the page"),
    menu(),
    h(".content", null, slider(page.marks ?? [], entries, !trouble), main),
  );
}

async function loadOnce() {
  const [path, [route, names]] = [location.pathname, routeOf(location.pathname)];
  const link = linkTo(path);
  const lacking = {
    body: card(
      null,
      empty(`This page takes the permission ${route.takes}. An administrator can give you a role that has it.`),
    ),
  };
  try {
    await orient();
    const [page, entries] = await Promise.all([
      !route.takes || may(route.takes) ? route.load(...names) : lacking,
      happenings(),
    ]);
    shown = { path, link, page, entries };
  } catch (trouble) {
    // Through an outage, what was last seen is better than nothing.
    const passes = trouble instanceof Refused && ["unavailable", "busy"].includes(trouble.refusal.code ?? "");
    shown = { path, link, page: passes && link === shown.link ? shown.page : { body: null }, entries: [], trouble };
  }
}

/** One load at a time. Whatever is asked for meanwhile comes to one more. */
async function load() {
  isWanted = true;
  if (isLoading) return;
  for (isLoading = true; isWanted; ) {
    isWanted = false;
    const [began, lastPath] = [Date.now(), shown.path];
    await loadOnce();
    if (shown.path === location.pathname) paint();
    if (lastPath && shown.path !== lastPath) {
      document.getElementById("main")?.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    loadedAt = Date.now();
    restsUntil = loadedAt + REST_FACTOR * (loadedAt - began);
  }
  isLoading = false;
}

async function look() {
  if (document.hidden || isLoading || Date.now() < restsUntil) return;
  const head = await askAccount({ permits: {} }).then(
    (answer) => answer.position ?? 0,
    () => 0,
  );
  if (view.at && head && !shown.trouble) {
    view.head = head;
    paint();
  } else if (head !== view.head || shown.page.isRestless || shown.trouble || Date.now() - loadedAt >= STALE_AFTER_MS) {
    await load();
  }
}

/** @param {MouseEvent} event */
function follow(event) {
  const link = /** @type {Element} */ (event.target).closest("a");
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (link && isPlain && link.origin === location.origin && !link.target && !link.hash) {
    event.preventDefault();
    go(link.href);
  }
}

/** @type {Record<string, () => void>} */
const KEYS = {
  "[": () => step(-1),
  "]": () => step(1),
  n: () => adjust({ at: null }),
  "/": () => /** @type {HTMLElement | null} */ (document.querySelector("[type=search]"))?.focus(),
};

/** @param {KeyboardEvent} event */
function press(event) {
  const isTyping = /** @type {Element} */ (event.target).closest("input:not([type=range]), textarea, select, dialog");
  if (Object.hasOwn(KEYS, event.key) && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    KEYS[event.key]();
  }
}

applyTheme();
addEventListener("click", follow);
addEventListener("keydown", press);
addEventListener("popstate", () => {
  // What it would do was meant for the cluster and the moment that have been left.
  close();
  load();
});
addEventListener("reload", load);
await load();
for (;;) {
  await new Promise((wake) => setTimeout(wake, LOOK_EVERY_MS));
  await look();
}
