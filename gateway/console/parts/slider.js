// The time slider, which shows any page as it was in the past.
//
// It runs over the positions in the log (the numbers of its commits) rather than over time, so that
// quiet nights take no space and every change can be reached. Moving it only sets the URL parameter
// `at`.

import { query, queryAccount } from "../bus.js";
import { h, onFinishedEdit, withValue } from "../dom.js";
import { formatDuration, formatNumber, formatTime } from "../format.js";
import { param, setParams } from "../location.js";
import { view } from "../view.js";
import { showError } from "./dialog.js";

/**
 * An event of the current page, which is marked on the slider.
 * @typedef {object} Mark
 * @property {number} position
 * @property {string} message
 * @property {boolean} [isBad]
 */

const MAX_EVENTS_FETCHED = 20;
const MAX_EVENTS_SHOWN = 2;

/**
 * The marks that were last rendered. The keyboard shortcuts step between them too.
 * @type {Mark[]}
 */
let currentMarks = [];

/** The value that the time field was last rendered with. */
let timeFieldValue = "";

/** Fetches the events at the past position that is shown, as far as the user may see them. */
export async function fetchEventsAtMoment() {
  if (!view.at) return [];
  const history = { since: view.at, until: view.at, limit: MAX_EVENTS_FETCHED };
  const answer = await query({ history });
  return answer.history ?? [];
}

/** Returns the position that the user last chose, which may not have loaded yet. */
function requestedPosition() {
  return Math.min(Number(param("at")) || view.head, view.head);
}

/** @param {number} position The last position in the log stands for the present. */
function goToPosition(position) {
  setParams({ at: position >= view.head ? null : Math.max(1, position) });
}

function markedPositions() {
  return currentMarks.map((mark) => mark.position);
}

/** Goes to the previous mark, or back by one position if there is none. */
export function stepBack() {
  const current = requestedPosition();
  const earlier = markedPositions().filter((position) => position < current);
  goToPosition(earlier.length > 0 ? Math.max(...earlier) : current - 1);
}

/** Goes to the next mark, or after the last to the present. Without marks it goes one position. */
export function stepForward() {
  const current = requestedPosition();
  if (currentMarks.length === 0) {
    goToPosition(current + 1);
    return;
  }
  const later = markedPositions().filter((position) => position > current);
  goToPosition(later.length > 0 ? Math.min(...later) : view.head);
}

/** @param {string} localTime The value of a `datetime-local` field. */
async function goToTime(localTime) {
  const date = new Date(localTime);
  if (Number.isNaN(date.getTime()) || date.getFullYear() < 1970) return;
  // The field has whole seconds. Going to the end of the second includes the commits within it.
  const at = { time: new Date(date.getTime() + 999).toISOString() };
  // Any answer about a moment carries that moment's position.
  const answer = await queryAccount({ list: { type: "cluster", at } });
  goToPosition(answer.position ?? 1);
}

/**
 * @param {object} state
 * @param {Mark[]} state.marks
 * @param {Bus.HistoryEntry[]} state.events What happened at the past position that is shown.
 * @param {boolean} state.isLive Whether the last load of the page succeeded.
 */
export function slider({ marks, events, isLive }) {
  currentMarks = marks;
  const controls = [
    stepButton({ symbol: "‹", label: "Earlier change", shortcut: "[", onclick: stepBack }),
    h(".track", null, rangeInput(), h(".marks", null, marks.map(tick))),
    stepButton({ symbol: "›", label: "Later change", shortcut: "]", onclick: stepForward }),
    timeField(),
    h(".now", null, view.at ? backToNowButton() : liveIndicator(isLive)),
  ];
  return h("header.time", null, h(".controls", null, controls), view.at && pastCaption(events));
}

/** @param {{symbol: string, label: string, shortcut: string, onclick: () => void}} step */
function stepButton({ symbol, label, shortcut, onclick }) {
  const props = { "aria-label": label, title: `${label} (${shortcut})`, onclick };
  return h("button.icon", props, symbol);
}

function rangeInput() {
  return h("input", {
    type: "range",
    name: "at",
    min: 1,
    max: view.head,
    value: requestedPosition(),
    "aria-label": "Moment in the cluster's history",
    "aria-valuetext": view.at ? formatTime(view.timeMs) : "now",
    oninput: withValue((position) => goToPosition(Number(position))),
  });
}

/** @param {Mark} mark */
function tick({ position, message, isBad }) {
  const leftPercent = (100 * (position - 1)) / Math.max(view.head - 1, 1);
  return h("i", {
    class: isBad && "bad",
    title: message,
    style: { left: `${leftPercent}%` },
    onclick: () => goToPosition(position),
  });
}

function timeField() {
  // Entering a time goes to a commit, whose own time may differ. While the field has the focus, it
  // keeps the time that the user entered.
  const hasFocus = document.activeElement?.matches("[type=datetime-local]");
  if (!hasFocus) timeFieldValue = formatTime(view.timeMs).replace(" ", "T");
  return h("input", {
    type: "datetime-local",
    step: 1,
    max: "9999-12-31T23:59:59",
    "aria-label": "Go to a time",
    value: timeFieldValue,
    ...onFinishedEdit((localTime) => goToTime(localTime).catch(showError)),
  });
}

function backToNowButton() {
  const props = { onclick: () => goToPosition(view.head), title: "Back to now (n)" };
  return h("button.primary", props, "Back to now");
}

/** @param {boolean} isLive */
function liveIndicator(isLive) {
  return h("span.live", { class: !isLive && "stalled" }, isLive ? "Live" : "Not live");
}

/** @param {Bus.HistoryEntry[]} events */
function pastCaption(events) {
  const age = formatDuration((Date.now() - view.timeMs) / 1000);
  const position = `${formatNumber(view.position)} of ${formatNumber(view.head)}`;
  const summaries = events
    .slice(0, MAX_EVENTS_SHOWN)
    .map((event) => [h("b", null, event.entityName || event.subject), `: ${event.message}. `]);
  return h(
    ".caption",
    { role: "status" },
    h("strong", null, "The past, read-only"),
    h("span", null, `${age} ago, at position ${position}`),
    h("span.happened", null, summaries, events.length > MAX_EVENTS_SHOWN && "And more."),
  );
}
