// The address bar holds all that says what is shown: the page, its filters, the cluster and the moment.

/** These go along from page to page. */
const KEPT = ["cluster", "at"];

/** Browsers ignore a page that changes its address much more often, as dragging the slider would. */
const WRITE_EVERY_MS = 350;

/** The address, while the bar has yet to get it. @type {string | null} */
let unwritten = null;
let isResting = false;

const query = () => new URL(unwritten ?? location.href, location.href).searchParams;

function write() {
  if (unwritten !== null) history.replaceState(null, "", unwritten);
  isResting = unwritten !== null;
  if (isResting) setTimeout(write, WRITE_EVERY_MS);
  unwritten = null;
}

addEventListener("popstate", () => {
  unwritten = null;
});

/** @type {(name: string) => string} */
export const param = (name) => query().get(name) ?? "";

/** @typedef {Record<string, string | number | null | undefined>} Changes */

/** @type {(path: string, all: URLSearchParams, changes: Changes) => string} */
function changed(path, all, changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === "" || value == null) all.delete(name);
    else all.set(name, String(value));
  }
  return all.size ? `${path}?${all}` : path;
}

/** @type {(path: string, changes?: Changes) => string} */
export const linkTo = (path, changes = {}) =>
  changed(path, new URLSearchParams(), { ...Object.fromEntries(KEPT.map((name) => [name, param(name)])), ...changes });

/** @type {(changes: Changes) => string} */
export const here = (changes) => changed(location.pathname, query(), changes);

/** @type {(project: string, name: string, changes?: Changes) => string} */
export const workloadLink = (project, name, changes) =>
  linkTo(`/workloads/${encodeURIComponent(project)}/${encodeURIComponent(name)}`, changes);

/** Has the page loaded again. */
export const reload = () => void dispatchEvent(new Event("reload"));

/** @type {(url: string) => void} */
export function go(url) {
  write();
  history.pushState(null, "", url);
  reload();
}

/**
 * Without a step in the browser's history.
 * @type {(changes: Changes) => void}
 */
export function adjust(changes) {
  unwritten = here(changes);
  if (!isResting) write();
  reload();
}
