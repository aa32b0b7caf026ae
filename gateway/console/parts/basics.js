// The small elements that pages are built from.

import { h, withValue } from "../dom.js";
import { capitalize, formatDuration, formatTime } from "../format.js";
import { param, setParams, workloadUrl } from "../location.js";
import { view } from "../view.js";

/** @import {Child, Children} from "../dom.js" */

/**
 * The CSS class that colours the badge of each status. Any other status gets a neutral badge.
 * @type {Record<string, string>}
 */
const BADGE_CLASSES = {
  Running: "good",
  ready: "good",
  active: "good",
  Completed: "done",
  Pending: "waiting",
  Initializing: "waiting",
  Degraded: "waiting",
  cordoned: "waiting",
  Failed: "bad",
  failed: "bad",
  "not ready": "bad",
  unfit: "bad",
};

/** @param {string} status */
export function badge(status) {
  return h("span.badge", { class: BADGE_CLASSES[status] }, status);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {string} [className]
 */
export function button(label, onclick, className) {
  return h("button", { type: "button", class: className, onclick }, label);
}

/**
 * @param {Child} title
 * @param {Children} children
 */
export function card(title, ...children) {
  return h("section.card", null, title && h("h2", null, title), children);
}

/**
 * Shows a message in the place of content that is absent.
 * @param {Children} message
 */
export function emptyState(...message) {
  return h("p.empty", null, message);
}

/**
 * Shows a card that holds only a message about absent content.
 * @param {Children} message
 */
export function emptyCard(...message) {
  return card(null, emptyState(message));
}

/**
 * Shows how long before the displayed moment a time was.
 * @param {string | null} time
 * @returns {Child}
 */
export function timeAgo(time) {
  if (!time) return time;
  const ageSeconds = Math.max(0, view.timeMs - Date.parse(time)) / 1000;
  return h("time", { title: formatTime(time) }, `${formatDuration(ageSeconds)} ago`);
}

/**
 * Shows a link to a workload, labelled `project/name`.
 * @param {string} project
 * @param {string} name
 */
export function workloadLink(project, name) {
  return h("a", { href: workloadUrl(project, name) }, `${project}/${name}`);
}

/**
 * Shows a list of labels with their values, and leaves out the labels that have no value.
 * @param {Record<string, Child>} valuesByLabel
 */
export function facts(valuesByLabel) {
  const items = Object.entries(valuesByLabel)
    .filter(([, value]) => hasContent(value))
    .map(([label, value]) => [h("dt", null, label), h("dd", null, value)]);
  return h("dl.facts", null, items);
}

/** @param {Child} value */
function hasContent(value) {
  if (Array.isArray(value)) return value.length > 0;
  return value === 0 || Boolean(value);
}

/** @param {string[]} texts */
export function chips(texts) {
  return texts.map((text) => h("span.chip", null, text));
}

/**
 * Shows an error. If a policy refused the request, it lists the violations.
 * @param {unknown} error
 */
export function errorMessage(error) {
  const { message, refusal } = /** @type {Error & {refusal?: Bus.Refusal}} */ (error);
  const violations = refusal?.violations ?? [];
  if (violations.length > 0) {
    const items = violations.map((violation) =>
      h("li", null, `${violation.field}: ${violation.message} (${violation.source})`),
    );
    return h(".problem", { role: "alert" }, "It breaks a policy.", h("ul", null, items));
  }
  // A message about a field starts with the field's name, whose case must not change.
  return h(".problem", { role: "alert" }, refusal?.field ? message : capitalize(message));
}

/**
 * Describes the options of a `select`.
 * @param {string[]} values
 * @param {Record<string, string>} [labels] A value that has no label is shown as it is.
 */
export function options(values, labels = {}) {
  return values.map((value) => h("option", { value }, labels[value] ?? value));
}

/**
 * Changes a filter in the URL, and returns to the first page of results.
 * @param {string} name
 * @param {string} value
 */
export function setFilter(name, value) {
  setParams({ [name]: value, page: null });
}

/**
 * Shows a drop-down list whose choice is kept in the URL.
 * @param {string} name The URL parameter.
 * @param {string} label The name that screen readers announce.
 * @param {string} defaultLabel The text of the option that removes the parameter.
 * @param {string[]} values
 */
export function filterSelect(name, label, defaultLabel, values) {
  const value = param(name);
  const onchange = withValue((chosen) => setFilter(name, chosen));
  // The URL may hold a value that is not on offer, and the list must still show it.
  const allValues = [...new Set(["", ...values, value])];
  const props = { name, "aria-label": label, value, onchange };
  return h("select", props, options(allValues, { "": defaultLabel }));
}

/**
 * Shows a search box whose text is kept in the URL.
 * @param {string} name The URL parameter.
 * @param {string} label The name that screen readers announce.
 */
export function searchBox(name, label) {
  return h("input", {
    type: "search",
    name,
    "aria-label": label,
    placeholder: "Search",
    value: param(name),
    oninput: withValue((text) => setFilter(name, text)),
  });
}
