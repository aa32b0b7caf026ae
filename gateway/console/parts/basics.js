// The small things that pages are made of.

import { h, withValue } from "../dom.js";
import { clock, duration, sentence } from "../format.js";
import { adjust, param } from "../location.js";
import { view } from "../view.js";

/** @import {Child, Children, Described} from "../dom.js" */

/** @type {Record<string, string>} */
const TONES = {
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

/** @type {(word: string) => Described} */
export const badge = (word) => h("span.badge", { class: TONES[word] }, word);

/** @type {(label: string, onclick: () => unknown, kind?: string) => Described} */
export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);

/** @type {(title: Child, ...children: Children) => Described} */
export const card = (title, ...children) => h("section.card", null, title && h("h2", null, title), children);

/** @type {(...children: Children) => Described} */
export const empty = (...children) => h("p.empty", null, children);

/**
 * Counted back from the moment that is shown.
 * @type {(time: string | null) => Child}
 */
export const ago = (time) =>
  time && h("time", { title: clock(time) }, `${duration(Math.max(0, view.time - Date.parse(time)) / 1000)} ago`);

/**
 * Those without a value are left out.
 * @type {(all: Record<string, Child>) => Described}
 */
export function facts(all) {
  const stated = Object.entries(all).filter(([, own]) => own === 0 || (Array.isArray(own) ? own.length : own));
  return h(
    "dl.facts",
    null,
    stated.map(([label, own]) => [h("dt", null, label), h("dd", null, own)]),
  );
}

/** @type {(texts: string[]) => Children} */
export const chips = (texts) => texts.map((text) => h("span.chip", null, text));

/** @type {(error: unknown) => Described} */
export function problem(error) {
  const { message, refusal } = /** @type {Error & {refusal?: Bus.Refusal}} */ (error);
  const broken = (refusal?.violations ?? []).map((own) =>
    h("li", null, `${own.field}: ${own.message} (${own.source})`),
  );
  const text = broken.length ? "It breaks a policy." : refusal?.field ? message : sentence(message);
  return h(".problem", { role: "alert" }, text, broken.length > 0 && h("ul", null, broken));
}

/** @type {(values: string[], labels?: Record<string, string>) => Described[]} */
export const options = (values, labels = {}) => values.map((value) => h("option", { value }, labels[value] ?? value));

/**
 * A choice that is kept in the address. `unset` is what having made none is called.
 * @type {(name: string, label: string, unset: string, values: string[]) => Described}
 */
export function filter(name, label, unset, values) {
  const [value, onchange] = [param(name), withValue((own) => adjust({ [name]: own, page: null }))];
  const all = [...new Set(["", ...values, value])];
  return h("select", { name, "aria-label": label, value, onchange }, options(all, { "": unset }));
}

/** @type {(name: string, label: string) => Described} */
export function search(name, label) {
  const oninput = withValue((own) => adjust({ [name]: own, page: null }));
  return h("input", { type: "search", name, "aria-label": label, placeholder: "Search", value: param(name), oninput });
}

/**
 * Neighbours in the list get hues that are far apart.
 * @type {(all: Bus.ProjectView[]) => (project: string | null) => string}
 */
export function projectColours(all) {
  const colour = (/** @type {number} */ place) =>
    `oklch(${[0.62, 0.72, 0.66, 0.78][place % 4]} 0.14 ${255 + place * 137.5})`;
  const colours = new Map(all.map((own, place) => [own.name, colour(place)]));
  return (project) => colours.get(project ?? "") ?? "var(--other)";
}
