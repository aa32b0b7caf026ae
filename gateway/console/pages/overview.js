// The cluster at a glance, and the way to a first job.

import { h } from "../dom.js";
import { counted, duration, number, percent } from "../format.js";
import { linkTo, workloadLink } from "../location.js";
import { button, card, empty } from "../parts/basics.js";
import { chart, periodChoice, series } from "../parts/chart.js";
import { grid } from "../parts/table.js";
import { list, may, projects, usage, view } from "../view.js";
import { addNodes } from "./nodes.js";
import { newProject } from "./quota.js";
import { maySubmit } from "./submit.js";

/** @import {Child, Described} from "../dom.js" */

/** For someone who sees only projects, the charts add up this many of them. */
const MOST_CHARTED = 10;

/** @type {[string, number][]} */
const WAITS = [
  ["Under 5m", 300],
  ["5m to 1h", 3600],
  ["1h to 1d", 86400],
  ["Over 1d", Infinity],
];

/** @type {(label: string, value: string | undefined, note: string, share?: number) => Described} */
const tile = (label, value, note, share) =>
  h(
    "section.card.tile",
    null,
    h("h2", null, label),
    h("strong", { class: !value && "quiet" }, value ?? "–"),
    h(".meter", null, h("i", { style: { width: `${Math.min(100, 100 * (share || 0))}%` } })),
    h("small", null, value ? note : "No GPU was sampled"),
  );

/** @type {(values: Record<string, number>, isWhole: boolean) => Described} */
function tiles(values, isWhole) {
  const { "gpus-allocated": allocated = 0, "gpu-utilization": used, "gpus-idle": idle } = values;
  const [ready = 0, all = 0] = isWhole
    ? [values["gpus-ready"], values.gpus]
    : [values["gpu-quota"], values["gpu-quota"]];
  const nodes = `of ${number(all)}, on ${counted(values["gpu-nodes-ready"] ?? 0, "ready node")}`;
  return h(
    ".tiles",
    null,
    isWhole
      ? tile("GPUs ready", number(ready), nodes, ready / all)
      : tile("GPU quota", number(ready), "of your projects", 1),
    tile(
      "Allocated",
      number(allocated),
      isWhole ? `${number(values["gpus-free"] ?? 0)} wholly free` : "to your projects",
      allocated / ready,
    ),
    tile("Used", used === undefined ? used : percent(used), "mean utilization", used / 100),
    tile("Idle", idle === undefined ? idle : number(idle), "allocated, and doing nothing", idle / allocated),
  );
}

/** @type {(pending: Bus.WorkloadView[]) => Described} */
function waiting(pending) {
  if (!pending.length) return card("Waiting", empty("Nothing is waiting."));
  const groups = Map.groupBy(pending, (own) => WAITS.findIndex(([, most]) => own.waitedSeconds < most));
  const bars = WAITS.map(([label], place) => {
    const own = groups.get(place) ?? [];
    const gpus = own.reduce((sum, one) => sum + one.gpusRequested, 0);
    const meter = h(".meter.waiting", null, h("i", { style: { width: `${(100 * own.length) / pending.length}%` } }));
    return h(
      "div",
      null,
      h("span", null, label),
      meter,
      h("small", null, `${counted(own.length, "workload")}, ${counted(gpus, "GPU")}`),
    );
  });
  const longest = grid(pending.toSorted((a, b) => b.waitedSeconds - a.waitedSeconds).slice(0, 5), [
    [
      "Longest waiting",
      (own) => `${own.project}/${own.name}`,
      (own) => h("a", { href: workloadLink(own.project, own.name) }, `${own.project}/${own.name}`),
    ],
    ["GPUs", (own) => own.gpusRequested],
    ["Waited", (own) => own.waitedSeconds, (own) => duration(own.waitedSeconds)],
    ["Why", (own) => own.reason?.message, (own) => h("span.prose", null, own.reason?.message)],
  ]);
  return card(
    ["Waiting", h("a", { href: linkTo("/workloads", { phase: "Pending" }) }, `All ${number(pending.length)}`)],
    h(".waits", null, bars),
    longest,
  );
}

/** @type {(values: Record<string, number>) => Promise<Child>} */
async function guide(values) {
  if (values.pods > 0 || !may("workloads:read")) return null;
  const [all, own] = await Promise.all([list("workload"), projects()]);
  if (all.workloads?.some((one) => one.firstStartedAt)) return null;
  const first = linkTo("/submit", { name: "first", command: "sh -c 'echo I have $CUDA_VISIBLE_DEVICES; sleep 60'" });
  /** @type {[boolean, string, string, Child][]} */
  const steps = [
    [
      view.clusters.some((one) => one.status === "connected"),
      "Add a node",
      "A machine joins with one command.",
      may("nodes:join") && button("Add nodes", addNodes),
    ],
    [
      own.some((one) => one.queues.some((queue) => queue.gpu?.quota)),
      "Give a project a quota",
      "A team always gets its quota, and borrows what others leave idle.",
      may("project:create") && button("New project", newProject),
    ],
    [
      false,
      "Run a job",
      "You will see where it would run before you submit it.",
      maySubmit() && h("a.button.primary", { href: first }, "Submit a first job"),
    ],
  ];
  const items = steps.map(([isDone, title, text, action]) =>
    h(
      "li",
      { class: isDone && "done" },
      h("div", null, h("strong", null, title), h("small", null, isDone ? "Done." : text)),
      !isDone && action,
    ),
  );
  return card("Getting started", h("ol.guide", null, items));
}

/** @type {(views: Bus.UsageView[]) => Record<string, number>} */
function total(views) {
  const known = Object.groupBy(
    views.flatMap((own) => Object.entries(own.values)),
    ([metric]) => metric,
  );
  const sums = Object.entries(known).map(([metric, all = []]) => {
    const sum = all.reduce((before, [, value]) => before + value, 0);
    return [metric, metric === "gpu-utilization" ? sum / all.length : sum];
  });
  return Object.fromEntries(sums);
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function overview() {
  const isWhole = may("cluster:read");
  if (!isWhole && !may("project:read"))
    return { body: card(null, empty("You have no role here yet. An administrator can give you one.")) };
  const level = isWhole ? "cluster" : "project";
  const [views, pending] = await Promise.all([
    usage({ level }),
    may("workloads:read") ? list("workload", { phase: "Pending" }) : null,
  ]);
  const lines = {
    "gpus-allocated": "Allocated",
    [isWhole ? "gpus-ready" : "gpu-quota"]: isWhole ? "Ready" : "Quota",
    "gpus-idle": "Idle",
  };
  const [values, ids] = [total(views), views.slice(0, MOST_CHARTED).map((own) => own.id)];
  const [past, steps] = await Promise.all([
    series(level, ids, [...Object.keys(lines), "gpu-utilization", "workloads-waiting"]),
    guide(values),
  ]);
  // The log has no samples, so those of a past moment are the means of the span that it is in.
  const then = view.at && ids.length === 1 ? past.points.at(-1) : {};
  const charts = [
    chart(views.length > ids.length ? `GPUs of ${ids.length} of your projects` : "GPUs", past, lines),
    ids.length === 1 &&
      chart("GPU utilization", past, { "gpu-utilization": "Utilization" }, { show: percent, most: 100 }),
    chart("Workloads waiting", past, { "workloads-waiting": "Waiting" }),
  ];
  return {
    tools: periodChoice(),
    body: [
      h("div", null, steps),
      tiles({ ...then, ...values }, isWhole),
      h(".charts", null, charts),
      pending && waiting(pending.workloads ?? []),
    ],
  };
}
