// The consumption report.

import { ask } from "../bus.js";
import { h, whenSettled } from "../dom.js";
import { duration, number, percent, sentence } from "../format.js";
import { adjust, param } from "../location.js";
import { filter, problem } from "../parts/basics.js";
import { table } from "../parts/table.js";
import { view } from "../view.js";

const DAY = 86_400_000;

/** Working it out reads the period's whole log, so it is not done again at each change. */
const FRESH_FOR_MS = 60_000;

/** @type {{key: string, madeAt: number, rows: Bus.Consumption[]}} */
let last = { key: "", madeAt: 0, rows: [] };

/** @type {(name: string, label: string, type: string, usual?: string) => import("../dom.js").Described} */
const setting = (name, label, type, usual = "") =>
  h(
    "label",
    null,
    label,
    h("input", {
      type,
      name,
      step: type === "number" && "any",
      value: param(name) || usual,
      max: type === "date" && "9999-12-31",
      ...whenSettled((own) => adjust({ [name]: own })),
    }),
  );

/** @type {(time: number) => string} */
const dayOf = (time) => new Date(time).toLocaleDateString("sv");

/** @type {() => [string, string]} */
const period = () => [param("from") || dayOf(view.time - 29 * DAY), param("to") || dayOf(view.time)];

/**
 * For the period and the price that the address has now.
 * @type {(by: string) => Bus.Question}
 */
function question(by) {
  const [from, to] = period();
  const [since, end] = [new Date(`${from}T00:00`), new Date(`${to}T24:00`)];
  const until = view.at && view.time < end.getTime() ? view.at : { time: end.toISOString() };
  const price = param("price") ? Number(param("price")) : undefined;
  return { consumption: { since: { time: since.toISOString() }, until, price, [`by${sentence(by)}`]: true } };
}

/** @type {(by: string) => Promise<Bus.Consumption[]>} */
const fetchRows = async (by) => (await ask(question(by))).consumption ?? [];

/** @type {(by: string) => Promise<undefined>} */
async function renew(by) {
  const key = JSON.stringify([question(by), param("cluster")]);
  if (key !== last.key || Date.now() - last.madeAt > FRESH_FOR_MS) {
    last = { key, madeAt: Date.now(), rows: await fetchRows(by) };
  }
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function report() {
  const by = /** @type {const} */ (["department", "user", "pool"]).find((own) => own === param("by")) ?? "project";
  const [from, to] = period();
  const trouble = await renew(by).catch((error) => {
    last = { key: "", madeAt: 0, rows: [] };
    return problem(error);
  });
  const most = Math.max(...last.rows.map((own) => own.gpuHours));
  const bar = (/** @type {Bus.Consumption} */ own) => {
    const parts = Object.entries({ within: own.gpuHoursWithinQuota, over: own.gpuHoursOverQuota });
    return h(
      ".figure",
      null,
      h(
        ".bar",
        null,
        h(
          ".fill",
          null,
          parts.map(([part, hours]) => h("i", { class: part, style: { width: `${(100 * hours) / most || 0}%` } })),
        ),
      ),
      number(own.gpuHours),
    );
  };
  const rows = table({
    what: "consumption",
    rows: last.rows,
    fetchRows: () => fetchRows(by),
    none: trouble ? "There is no report." : "Nothing was held or waited for in this period.",
    filters: [
      filter("by", "Group by", "By project", ["department", "user", "pool"]),
      setting("from", "From", "date", from),
      setting("to", "to", "date", to),
      setting("price", "Price of a GPU-hour", "number"),
    ],
    columns: [
      [sentence(by), (own) => own[by]],
      ["GPU-hours", (own) => own.gpuHours, bar],
      ["Within quota", (own) => own.gpuHoursWithinQuota],
      ["Over quota", (own) => own.gpuHoursOverQuota],
      ["Idle*", (own) => own.sampledIdleGpuHours],
      [
        "Sampled*",
        (own) => own.sampledPercent,
        (own) => (own.sampledPercent === null ? null : percent(own.sampledPercent)),
      ],
      ["Starts", (own) => own.starts],
      [
        "Mean wait",
        (own) => own.meanWaitSeconds,
        (own) => (own.meanWaitSeconds === null ? null : duration(own.meanWaitSeconds)),
      ],
      ["Preemptions", (own) => own.preemptions],
      ["Cost", (own) => own.cost],
    ],
  });
  return {
    body: [
      h("div", null, trouble),
      rows,
      h(
        "p.quiet",
        null,
        "* Idle GPU-hours are those seen in samples, which cover this much of the GPU-hours. The rest is exact, from the log.",
      ),
    ],
  };
}
