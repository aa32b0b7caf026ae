// Charts of metrics, over a period that ends at the moment that is shown.
//
// A chart is an SVG image that is one unit wide for each point and 100 units high. The browser
// stretches it to fit its card, so the labels of the axes are HTML outside the image.

import { h } from "../dom.js";
import { formatNumber, formatTime } from "../format.js";
import { param } from "../location.js";
import { fetchUsage, view } from "../view.js";
import { card, emptyState, filterSelect } from "./basics.js";

const POINT_COUNT = 60;
const HOUR_MS = 3_600_000;
const DAY_MS = 24 * HOUR_MS;

/**
 * The periods that the user can choose instead of the default of one hour.
 * @type {Record<string, number>}
 */
const PERIODS_MS = { "6h": 6 * HOUR_MS, "24h": DAY_MS, "7d": 7 * DAY_MS, "30d": 30 * DAY_MS };

/**
 * The values of one time step, by metric. A metric that was not measured is absent.
 * @typedef {Record<string, number>} Point
 */

/**
 * @typedef {object} Series
 * @property {number} startMs
 * @property {number} stepMs
 * @property {Point[]} points
 */

/**
 * How the vertical axis is drawn.
 * @typedef {object} Scale
 * @property {(value: number) => string} [format]
 * @property {number} [max] The top of the axis. By default it is the largest value, rounded up.
 * @property {number} [base] The base of the units to round in: 1024 for sizes, and 10 by default.
 */

export function periodSelect() {
  return filterSelect("period", "Period", "1h", Object.keys(PERIODS_MS));
}

/**
 * Fetches metrics for the chosen period. If there are several ids, their values are added up.
 * @param {string} level The type of the objects, such as `node`.
 * @param {number[]} ids
 * @param {string[]} metrics
 * @returns {Promise<Series>}
 */
export async function fetchSeries(level, ids, metrics) {
  const stepMs = (PERIODS_MS[param("period")] ?? HOUR_MS) / POINT_COUNT;
  const startMs = (Math.ceil(view.timeMs / stepMs) - POINT_COUNT) * stepMs;
  const period = {
    since: new Date(startMs).toISOString(),
    until: new Date(startMs + POINT_COUNT * stepMs).toISOString(),
    points: POINT_COUNT,
  };
  const usages = await Promise.all(ids.map((id) => fetchUsage({ level, id, metrics, period })));

  /** @type {Point[]} */
  const points = Array.from({ length: POINT_COUNT }, () => ({}));
  for (const { time, values } of usages.flat().flatMap((usage) => usage.points)) {
    const point = points[Math.round((Date.parse(time) - startMs) / stepMs)];
    for (const [metric, value] of Object.entries(values)) {
      point[metric] = (point[metric] ?? 0) + value;
    }
  }
  return { startMs, stepMs, points };
}

/**
 * Returns those of the metrics that have a value anywhere in the series.
 * @param {Series} series
 * @param {string[]} metrics
 */
export function measuredMetrics(series, metrics) {
  return metrics.filter((metric) => series.points.some((point) => metric in point));
}

/**
 * Shows a card with one line for each metric. A line has a gap where nothing was measured.
 * @param {string} title
 * @param {Series} series
 * @param {Record<string, string>} labels The metrics to draw, each with its label.
 * @param {Scale} [scale]
 */
export function chart(title, series, labels, { format = formatNumber, max, base = 10 } = {}) {
  const { startMs, stepMs, points } = series;
  const metrics = measuredMetrics(series, Object.keys(labels));
  if (metrics.length === 0) return card(title, emptyState("Nothing was measured in this period."));

  const values = points.flatMap((point) => metrics.map((metric) => point[metric] ?? 0));
  const axisMax = max ?? roundUp(Math.max(...values), base);

  /** @param {string} metric */
  function colourClass(metric) {
    return `series-${Object.keys(labels).indexOf(metric)}`;
  }

  const gridLines = [0, 50, 100].map((y) => h("line", { x2: POINT_COUNT, y1: y, y2: y }));
  const paths = metrics.map((metric) => {
    const { area, line } = pathData(points, metric, axisMax);
    return [
      h("path.area", { class: colourClass(metric), d: area }),
      h("path.line", { class: colourClass(metric), d: line }),
    ];
  });
  const tooltips = points.map((point, x) => {
    const readings = metrics
      .filter((metric) => metric in point)
      .map((metric) => `${labels[metric]}: ${format(point[metric])}`);
    const text = [formatTime(startMs + x * stepMs), ...readings].join("\n");
    return h("rect", { x, width: 1, height: 100 }, h("title", null, text));
  });
  const imageProps = {
    viewBox: `0 0 ${POINT_COUNT} 100`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": title,
  };
  const valueLabels = [axisMax, axisMax / 2, 0].map((value) => h("span", null, format(value)));
  const legend = metrics.map((metric) =>
    h("span", { class: colourClass(metric) }, h("i.swatch"), labels[metric]),
  );
  return card(
    [title, metrics.length > 1 && h("span.legend", null, legend)],
    h(
      ".chart",
      null,
      h(".values", null, valueLabels),
      h("svg", imageProps, gridLines, paths, tooltips),
      timeAxis(series),
    ),
  );
}

/**
 * Returns the SVG path data of a metric's stepped line, and of the area under it.
 * @param {Point[]} points
 * @param {string} metric
 * @param {number} axisMax
 */
function pathData(points, metric, axisMax) {
  let area = "";
  let line = "";
  for (const [x, point] of points.entries()) {
    if (!(metric in point)) continue;
    const y = (100 - (100 * point[metric]) / axisMax).toFixed(2);
    const continuesLine = x > 0 && metric in points[x - 1];
    area += `M${x} 100V${y}h1V100z`;
    line += `${continuesLine ? "L" : "M"}${x} ${y}h1`;
  }
  return { area, line };
}

/**
 * Labels the start, the middle and the end of the period, with the date if the period is long.
 * @param {Series} series
 */
function timeAxis({ startMs, stepMs }) {
  const showsDate = POINT_COUNT * stepMs > 6 * HOUR_MS;
  const omittedPrefix = showsDate ? "YYYY-" : "YYYY-MM-DD ";
  const labels = [0, POINT_COUNT / 2, POINT_COUNT].map((x) => {
    const time = formatTime(startMs + x * stepMs);
    return h("span", null, time.slice(omittedPrefix.length, "YYYY-MM-DD hh:mm".length));
  });
  return h(".times", null, labels);
}

/**
 * Rounds a value up to one that makes a good label, such as 40 or 8Gi.
 * @param {number} value
 * @param {number} base
 */
function roundUp(value, base) {
  const unit = base ** Math.floor(Math.log(Math.max(value, 1)) / Math.log(base));
  const powerOfTen = 10 ** Math.floor(Math.log10(Math.max(value / unit, 1)));
  const step = unit * powerOfTen;
  const multiple = [1, 2, 4, 6, 8].find((candidate) => candidate * step >= value) ?? 10;
  return multiple * step;
}
