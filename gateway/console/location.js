// The address bar holds all that says what is shown: the page, its filters, the cluster and the moment.

/** These go along from page to page. */
const KEPT = ["cluster", "at"];

/** @type {(name: string) => string} */
export const param = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** @typedef {Record<string, string | number | null | undefined>} Changes */

/** @type {(path: string, query: URLSearchParams, changes: Changes) => string} */
function changed(path, query, changes) {
  for (const [name, value] of Object.entries(changes)) {
    if (value === "" || value == null) query.delete(name);
    else query.set(name, String(value));
  }
  return query.size ? `${path}?${query}` : path;
}

/** @type {(path: string, changes?: Changes) => string} */
export const linkTo = (path, changes = {}) =>
  changed(path, new URLSearchParams(), { ...Object.fromEntries(KEPT.map((name) => [name, param(name)])), ...changes });

/** @type {(changes: Changes) => string} */
export const here = (changes) => changed(location.pathname, new URLSearchParams(location.search), changes);

/** @type {(project: string, name: string, changes?: Changes) => string} */
export const workloadLink = (project, name, changes) =>
  linkTo(`/workloads/${encodeURIComponent(project)}/${encodeURIComponent(name)}`, changes);

/** Has the page loaded again. */
export const reload = () => void dispatchEvent(new Event("reload"));

/** @type {(url: string) => void} */
export function go(url) {
  history.pushState(null, "", url);
  reload();
}

/**
 * Without a step in the browser's history.
 * @type {(changes: Changes) => void}
 */
export function adjust(changes) {
  history.replaceState(null, "", here(changes));
  reload();
}
