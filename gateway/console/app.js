// The console's entry point. It loads the page that the URL names, renders it, and loads it again
// whenever the URL or the cluster changes.
//
// A page is an async function that runs queries and returns a description of its elements (see
// `routes.js`). Nothing is pushed to the browser: a loop polls the log's head (the number of its
// newest commit), and loads the page again when that has moved. Only one load runs at a time, so an
// older answer can never overwrite a newer one.

import { queryAccount, RefusalError } from "./bus.js";
import { h, render } from "./dom.js";
import { navigate, pageUrl, setParams } from "./location.js";
import { applyTheme, menu } from "./menu.js";
import { emptyCard, errorMessage } from "./parts/basics.js";
import { closeDialog } from "./parts/dialog.js";
import { fetchEventsAtMoment, slider, stepBack, stepForward } from "./parts/slider.js";
import { matchRoute, mayOpen } from "./routes.js";
import { refreshView, view } from "./view.js";

/** @import {Page, Route} from "./routes.js" */

const POLL_INTERVAL_MS = 1000;

/** A page this old is loaded again even without a new commit, because metrics and ages change. */
const MAX_PAGE_AGE_MS = 5000;

/**
 * After a load, polling pauses for this many times as long as the load took, so that a large
 * cluster is not queried continuously.
 */
const POLL_BACKOFF_FACTOR = 3;

/** @type {Page} */
const BLANK_PAGE = { body: null };

/**
 * The outcome of a load.
 * @typedef {object} Loaded
 * @property {string} path
 * @property {string} [url] The path with the cluster and the moment.
 * @property {Page} page
 * @property {Bus.HistoryEntry[]} events What happened at the past moment that is shown.
 * @property {unknown} [error]
 */

/** @type {Loaded} */
let loaded = { path: "", page: BLANK_PAGE, events: [] };
let isLoading = false;
let isLoadRequested = false;
let loadedAtMs = 0;
let pollPausedUntilMs = 0;

function renderApp() {
  const { path, page, events, error } = loaded;
  const { route, pathParams } = matchRoute(path);
  const title = pathParams.at(-1) ?? route.title;
  document.title = `${title}${view.at ? " (past)" : ""} · Allot`;
  document.body.classList.toggle("past", Boolean(view.at));

  const main = h(
    "main",
    { id: "main", tabindex: -1, key: path },
    h("div", null, Boolean(error) && errorMessage(error)),
    h(".heading", null, h("h1", null, page.heading ?? title), h(".tools", null, page.tools)),
    page.body,
  );
  render(
    "app",
    h("a.skip", { href: "#main" }, "Skip to the page"),
    menu(),
    h(".content", null, slider({ marks: page.marks ?? [], events, isLive: !error }), main),
  );
}

/**
 * @param {Route} route
 * @returns {Page}
 */
function forbiddenPage(route) {
  const message =
    `This page takes the permission ${route.permission}. ` +
    "An administrator can give you a role that has it.";
  return { body: emptyCard(message) };
}

/** @param {unknown} error */
function isOutage(error) {
  if (!(error instanceof RefusalError)) return false;
  return error.refusal.code === "unavailable" || error.refusal.code === "busy";
}

/** @returns {Promise<Loaded>} */
async function loadCurrentPage() {
  const path = location.pathname;
  const url = pageUrl(path);
  const { route, pathParams } = matchRoute(path);
  try {
    await refreshView();
    const [page, events] = await Promise.all([
      mayOpen(route) ? route.load(...pathParams) : forbiddenPage(route),
      fetchEventsAtMoment(),
    ]);
    return { path, url, page, events };
  } catch (error) {
    // During an outage, the last known state of the page is more useful than a blank page.
    const keepsPage = isOutage(error) && url === loaded.url;
    return { path, url, page: keepsPage ? loaded.page : BLANK_PAGE, events: [], error };
  }
}

/** Loads and renders the page. All the calls made during a load result in one further load. */
async function load() {
  isLoadRequested = true;
  if (isLoading) return;
  isLoading = true;
  while (isLoadRequested) {
    isLoadRequested = false;
    const startedAtMs = Date.now();
    const previousPath = loaded.path;
    loaded = await loadCurrentPage();
    // The user may have gone to another page during the load.
    if (loaded.path === location.pathname) renderApp();
    if (previousPath && loaded.path !== previousPath) {
      document.getElementById("main")?.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    loadedAtMs = Date.now();
    pollPausedUntilMs = loadedAtMs + POLL_BACKOFF_FACTOR * (loadedAtMs - startedAtMs);
  }
  isLoading = false;
}

/** Returns the last position in the log, or 0 if the query fails. */
async function fetchHead() {
  try {
    const answer = await queryAccount({ permits: {} });
    return answer.position ?? 0;
  } catch {
    // A head of 0 makes `poll` load the page, and that load reports the error.
    return 0;
  }
}

async function poll() {
  if (document.hidden || isLoading || Date.now() < pollPausedUntilMs) return;
  const head = await fetchHead();
  if (view.at && head > 0 && !loaded.error) {
    // The past does not change, so only the slider's range needs an update.
    view.head = head;
    renderApp();
    return;
  }
  const isStale = Date.now() - loadedAtMs >= MAX_PAGE_AGE_MS;
  if (head !== view.head || loaded.page.needsPolling || loaded.error || isStale) await load();
}

/**
 * Follows a link to another page of the console without reloading the document.
 * @param {MouseEvent} event
 */
function handleClick(event) {
  if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  const link = /** @type {Element} */ (event.target).closest("a");
  if (!link || link.origin !== location.origin || link.target || link.hash) return;
  event.preventDefault();
  navigate(link.href);
}

function focusSearch() {
  const input = /** @type {HTMLElement | null} */ (document.querySelector("[type=search]"));
  input?.focus();
}

/** @type {Map<string, () => void>} */
const SHORTCUTS = new Map([
  ["[", stepBack],
  ["]", stepForward],
  ["n", () => setParams({ at: null })],
  ["/", focusSearch],
]);

/** @param {KeyboardEvent} event */
function handleKeyDown(event) {
  const shortcut = SHORTCUTS.get(event.key);
  const target = /** @type {Element} */ (event.target);
  const isTyping = target.closest("input:not([type=range]), textarea, select, dialog") !== null;
  if (!shortcut || isTyping || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  shortcut();
}

function handleHistoryChange() {
  // An open dialog was meant for the cluster and the moment that the user has just left.
  closeDialog();
  load();
}

applyTheme();
addEventListener("click", handleClick);
addEventListener("keydown", handleKeyDown);
addEventListener("popstate", handleHistoryChange);
addEventListener("reload", load);
await load();
while (true) {
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  await poll();
}
