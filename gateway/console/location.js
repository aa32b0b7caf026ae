// Reads and changes the URL. The URL holds everything that decides what is shown: the page, its
// filters, the cluster, and the moment in the cluster's history.
//
// Changes to the query string reach the address bar at a limited rate, so the address bar may lag.
// Read the query string only through this module, which also knows the change that is pending.

/**
 * Changes to the query string. An empty string, null or undefined removes its parameter.
 * @typedef {Record<string, string | number | null | undefined>} ParamChanges
 */

/** Links carry these parameters from page to page. */
const STICKY_PARAMS = ["cluster", "at"];

/** Browsers ignore a page that changes its URL much more often, as dragging the slider would. */
const MIN_WRITE_INTERVAL_MS = 350;

/**
 * The current URL, if it has not been written to the address bar yet.
 * @type {string | null}
 */
let pendingUrl = null;
let isThrottled = false;

addEventListener("popstate", () => {
  pendingUrl = null;
});

function flushPendingUrl() {
  if (pendingUrl === null) {
    isThrottled = false;
    return;
  }
  history.replaceState(null, "", pendingUrl);
  pendingUrl = null;
  isThrottled = true;
  setTimeout(flushPendingUrl, MIN_WRITE_INTERVAL_MS);
}

function currentParams() {
  return new URL(pendingUrl ?? location.href, location.href).searchParams;
}

/**
 * Returns a parameter of the query string, or an empty string if it is absent.
 * @param {string} name
 */
export function param(name) {
  return currentParams().get(name) ?? "";
}

/**
 * @param {string} path
 * @param {URLSearchParams} params
 * @param {ParamChanges} changes
 */
function buildUrl(path, params, changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === "" || value == null) {
      params.delete(name);
    } else {
      params.set(name, String(value));
    }
  }
  return params.size > 0 ? `${path}?${params}` : path;
}

/**
 * Returns the URL of a page, for the cluster and the moment that are shown.
 * @param {string} path
 * @param {ParamChanges} [changes]
 */
export function pageUrl(path, changes = {}) {
  const stickyParams = Object.fromEntries(STICKY_PARAMS.map((name) => [name, param(name)]));
  return buildUrl(path, new URLSearchParams(), { ...stickyParams, ...changes });
}

/** @param {ParamChanges} changes */
export function currentUrlWith(changes) {
  return buildUrl(location.pathname, currentParams(), changes);
}

/**
 * @param {string} project
 * @param {string} name
 */
export function workloadUrl(project, name) {
  return pageUrl(`/workloads/${encodeURIComponent(project)}/${encodeURIComponent(name)}`);
}

/** @param {string} name */
export function nodeUrl(name) {
  return pageUrl(`/nodes/${encodeURIComponent(name)}`);
}

/** Asks `app.js` to load the page's data again. The browser does not reload the document. */
export function reload() {
  dispatchEvent(new Event("reload"));
}

/**
 * Goes to a URL, and adds an entry to the browser's history.
 * @param {string} url
 */
export function navigate(url) {
  flushPendingUrl();
  history.pushState(null, "", url);
  reload();
}

/**
 * Changes the query string without adding an entry to the browser's history.
 * @param {ParamChanges} changes
 */
export function setParams(changes) {
  pendingUrl = currentUrlWith(changes);
  if (!isThrottled) flushPendingUrl();
  reload();
}
