// Measures over a period that ends at the moment that is shown.

import { h } from "../dom.js";
import { clock, number } from "../format.js";
import { param } from "../location.js";
import { usage, view } from "../view.js";
import { card, empty, filter } from "./basics.js";

/** @import {Child, Described} from "../dom.js" */

const POINTS = 60;
const HOUR = 3_600_000;

/** @type {Record<string, number>} */
const PERIODS = { "6h": 6 * HOUR, "24h": 24 * HOUR, "7d": 168 * HOUR, "30d": 720 * HOUR };

export const periodChoice = () => filter("period", "Period", "1h", Object.keys(PERIODS));

/** @typedef {{since: number, step: number, points: Record<string, number>[]}} Series */

/**
 * Those of several objects are added up.
 * @type {(level: string, ids: number[], metrics: string[]) => Promise<Series>}
 */
export async function series(level, ids, metrics) {
  const step = (PERIODS[param("period")] ?? HOUR) / POINTS;
  const since = (Math.ceil(view.time / step) - POINTS) * step;
  const [start, end] = [since, since + POINTS * step].map((time) => new Date(time).toISOString());
  const period = { since: start, until: end, points: POINTS };
  const views = await Promise.all(ids.map((id) => usage({ level, id, metrics, period })));
  /** @type {Series["points"]} */
  const points = Array.from({ length: POINTS }, () => ({}));
  for (const { time, values } of views.flat().flatMap((own) => own.points)) {
    const point = points[Math.round((Date.parse(time) - since) / step)];
    for (const [metric, value] of Object.entries(values)) point[metric] = (point[metric] ?? 0) + value;
  }
  return { since, step, points };
}

/** @type {(largest: number, base: number) => number} */
function roundUp(largest, base) {
  const unit = base ** Math.floor(Math.log(Math.max(largest, 1)) / Math.log(base));
  const tens = 10 ** Math.floor(Math.log10(Math.max(largest / unit, 1)));
  return unit * tens * ([1, 2, 4, 6, 8].find((own) => own * unit * tens >= largest) ?? 10);
}

/**
 * `lines` has a label for each measure. Where nothing is known, a line has a gap.
 * @type {(title: string, series: Series, lines: Record<string, string>, scale?: {show?: (value: number) => string, most?: number, base?: number}) => Child}
 */
export function chart(title, { since, step, points }, lines, { show = number, most, base = 10 } = {}) {
  const known = Object.keys(lines).filter((metric) => points.some((point) => metric in point));
  if (!known.length) return card(title, empty("Nothing was measured in this period."));
  const top = most ?? roundUp(Math.max(...points.flatMap((point) => known.map((metric) => point[metric] ?? 0))), base);
  const y = (/** @type {number} */ value) => (100 - (100 * value) / top).toFixed(2);
  const paths = known.map((metric) => {
    const steps = points.map((point, x) =>
      metric in point ? `${metric in (points[x - 1] ?? {}) ? "L" : "M"}${x} ${y(point[metric])}h1` : "",
    );
    const bars = points.map((point, x) => (metric in point ? `M${x} 100V${y(point[metric])}h1V100z` : ""));
    const tone = `series-${Object.keys(lines).indexOf(metric)}`;
    return [h("path.area", { class: tone, d: bars.join("") }), h("path.line", { class: tone, d: steps.join("") })];
  });
  /** @type {(point: Record<string, number>, x: number) => Described} */
  const spot = (point, x) => {
    const values = known
      .filter((metric) => metric in point)
      .map((metric) => `${lines[metric]}: ${show(point[metric])}`);
    return h("rect", { x, width: 1, height: 100 }, h("title", null, [clock(since + x * step), ...values].join("\n")));
  };
  const rules = [0, 50, 100].map((at) => h("line", { x2: POINTS, y1: at, y2: at }));
  const time = (/** @type {number} */ x) =>
    h("span", null, clock(since + x * step).slice(POINTS * step > 6 * HOUR ? 5 : 11, 16));
  const legend = known.map((metric) =>
    h("span", { class: `series-${Object.keys(lines).indexOf(metric)}` }, h("i.swatch"), lines[metric]),
  );
  return card(
    [title, known.length > 1 && h("span.legend", null, legend)],
    h(
      ".chart",
      null,
      h(
        ".values",
        null,
        [top, top / 2, 0].map((value) => h("span", null, show(value))),
      ),
      h(
        "svg",
        { viewBox: `0 0 ${POINTS} 100`, preserveAspectRatio: "none", role: "img", "aria-label": title },
        rules,
        paths,
        points.map(spot),
      ),
      h(".times", null, [0, POINTS / 2, POINTS].map(time)),
    ),
  );
}
