// The time slider. It runs over the log's positions, so that quiet nights take no room and every change can be reached.

import { ask, askAccount } from "../bus.js";
import { h, whenSettled, withValue } from "../dom.js";
import { clock, duration, number } from "../format.js";
import { adjust, param } from "../location.js";
import { view } from "../view.js";
import { complain } from "./dialog.js";

/** @import {Child, Described} from "../dom.js" */

/** @typedef {{position: number, message: string, isBad?: boolean}} Mark */

/** What was done at the position that is shown, as far as the user may see. */
export async function happenings() {
  const history = { since: view.at, until: view.at, limit: 20 };
  return (view.at && (await ask({ history })).history) || [];
}

/** @type {(position: number) => void} */
const goTo = (position) => adjust({ at: position >= view.head ? null : Math.max(1, position) });

/** Where it was last moved to, which may be ahead of what has loaded. */
const wanted = () => Math.min(Number(param("at")) || view.head, view.head);

/** @type {Mark[]} */
let marks = [];
let lastTime = "";

/**
 * To the next of the page's own events, or else by one position.
 * @type {(way: 1 | -1) => void}
 */
export function step(way) {
  const ahead = marks.map((mark) => mark.position).filter((position) => (position - wanted()) * way > 0);
  if (ahead.length) goTo(way > 0 ? Math.min(...ahead) : Math.max(...ahead));
  else goTo(marks.length && way > 0 ? view.head : wanted() + way);
}

/** @type {(local: string) => Promise<void>} */
async function goToTime(local) {
  if (!(new Date(local).getFullYear() >= 1970)) return;
  // The field has whole seconds, and stands for the end of one.
  const at = { time: new Date(new Date(local).getTime() + 999).toISOString() };
  const { position = 1 } = await askAccount({ list: { type: "cluster", at } });
  goTo(position);
}

/** @type {(entries: Bus.HistoryEntry[]) => Child} */
function caption(entries) {
  const [shown, rest] = [entries.slice(0, 2), entries.length - 2];
  const told = shown.map((own) => [h("b", null, own.entityName || own.subject), `: ${own.message}. `]);
  return h(
    ".caption",
    { role: "status" },
    h("strong", null, "The past, read-only"),
    h(
      "span",
      null,
      `${duration((Date.now() - view.time) / 1000)} ago, at position ${number(view.position)} of ${number(view.head)}`,
    ),
    h("span.happened", null, told, rest > 0 && "And more."),
  );
}

/** @type {(pageMarks: Mark[], entries: Bus.HistoryEntry[], isCurrent: boolean) => Described} */
export function slider(pageMarks, entries, isCurrent) {
  marks = pageMarks;
  const along = (/** @type {number} */ position) => `${(100 * (position - 1)) / Math.max(view.head - 1, 1)}%`;
  const ticks = marks.map((mark) =>
    h("i", {
      class: mark.isBad && "bad",
      title: mark.message,
      style: { left: along(mark.position) },
      onclick: () => goTo(mark.position),
    }),
  );
  /** @type {(way: 1 | -1, sign: string, label: string, key: string) => Described} */
  const stepper = (way, sign, label, key) =>
    h("button.icon", { "aria-label": label, title: `${label} (${key})`, onclick: () => step(way) }, sign);
  const range = h("input", {
    type: "range",
    name: "at",
    min: 1,
    max: view.head,
    value: wanted(),
    "aria-label": "Moment in the cluster's history",
    "aria-valuetext": view.at ? clock(view.time) : "now",
    oninput: withValue((own) => goTo(Number(own))),
  });
  const time = h("input", {
    type: "datetime-local",
    step: 1,
    max: "9999-12-31T23:59:59",
    "aria-label": "Go to a time",
    // While it is being typed in, the moment that it leads to must not be written over it.
    value: document.activeElement?.matches("[type=datetime-local]") ? lastTime : clock(view.time).replace(" ", "T"),
    ...whenSettled((own) => goToTime(own).catch(complain)),
  });
  lastTime = time.props.value;
  const now = view.at
    ? h("button.primary", { onclick: () => goTo(view.head), title: "Back to now (n)" }, "Back to now")
    : h("span.live", { class: !isCurrent && "stalled" }, isCurrent ? "Live" : "Not live");
  const controls = [
    stepper(-1, "‹", "Earlier change", "["),
    h(".track", null, range, h(".marks", null, ticks)),
    stepper(1, "›", "Later change", "]"),
    time,
    h(".now", null, now),
  ];
  return h("header.time", null, h(".controls", null, controls), view.at && caption(entries));
}
