// The list of nodes, and one node.

import { ask, newSecret, send } from "../bus.js";
import { h } from "../dom.js";
import { bytes, counted, naturally, number, pairLines, percent, readLabels, sentence } from "../format.js";
import { linkTo, workloadLink } from "../location.js";
import { badge, button, card, chips, empty, facts, projectColours } from "../parts/basics.js";
import { atOnce, confirmed, form, reveal } from "../parts/dialog.js";
import { grid, table } from "../parts/table.js";
import { inCluster, list, may, projects, usage } from "../view.js";
import { square } from "./map.js";
import { unlessMissing, useCharts } from "./workload.js";

/** @import {Child} from "../dom.js" */

/** @type {(node: Bus.NodeView) => string} */
export const standingOf = (node) =>
  !node.ready ? "not ready" : node.takesNoWork ? "unfit" : node.cordoned ? "cordoned" : "ready";

/** @type {(taint: Bus.Taint) => string} */
const taintText = ({ key, value = "", effect }) => `${key}=${value}:${effect}`;

/** @type {(line: string) => Bus.Taint} */
function readTaint(line) {
  const [pair, effect] = line.split(":").map((part) => part.trim());
  if (!effect) throw new Error(`The taint “${line}” has no effect; write it as KEY=VALUE:NoSchedule.`);
  const [[key, value]] = Object.entries(readLabels(pair.includes("=") ? pair : `${pair}=`));
  return { key, value, effect };
}

export function addNodes() {
  const fields = /** @type {import("../parts/dialog.js").Field[]} */ ([
    { name: "uses", label: "How many nodes", kind: "number", value: 1, more: { min: 1, step: 1 } },
    { name: "labels", label: "Their labels, as KEY=VALUE lines", kind: "lines", more: { placeholder: "rack=a" } },
  ]);
  form("Add nodes", fields, "Create a join token", async ({ text, number: read }) => {
    const [{ secret, hash }, { status }] = await Promise.all([newSecret("joinToken"), ask({ status: {} })]);
    await send({
      createJoinToken: { hash, validForSeconds: 3600, uses: read("uses"), labels: readLabels(text("labels")) },
    });
    const command = `allot agent --url ${status?.url ?? location.origin} --join-token ${secret}`;
    reveal(
      "Add nodes",
      { "Run this on each machine, within an hour:": command },
      h("p", null, "Add --host-processes for workloads without an image."),
    );
    return undefined;
  });
}

/** @type {(node: Bus.NodeView) => void} */
function edit({ name, labels, taints }) {
  const fields = /** @type {import("../parts/dialog.js").Field[]} */ ([
    { name: "labels", label: "Labels, as KEY=VALUE lines", kind: "lines", value: pairLines(labels), more: { rows: 8 } },
    {
      name: "taints",
      label: "Taints, as KEY=VALUE:EFFECT lines",
      kind: "lines",
      value: taints.map(taintText).join("\n"),
      hint: "NoSchedule, PreferNoSchedule or NoExecute",
    },
  ]);
  form(`Edit ${name}`, fields, "Save", ({ text }) => {
    const wanted = readLabels(text("labels"));
    const changed = Object.fromEntries(Object.entries(wanted).filter(([key, value]) => labels[key] !== value));
    const typed = text("taints")
      .split("\n")
      .filter((line) => line.trim())
      .map(readTaint);
    const [before, after] = [taints.map(taintText), typed.map(taintText)];
    const remove = taints.filter((old) => !after.includes(taintText(old))).map((old) => old.key ?? "");
    // Removing goes by key, so the other effects of a removed key are set again.
    const set = typed.filter((taint) => !before.includes(taintText(taint)) || remove.includes(taint.key ?? ""));
    return send(
      { labelNode: { name, set: changed, remove: Object.keys(labels).filter((key) => !(key in wanted)) } },
      { taintNode: { name, remove: [...new Set(remove)] } },
      { taintNode: { name, set } },
    );
  });
}

/** @type {(node: Bus.NodeView) => Child} */
function actions(own) {
  const [named, here] = [{ name: own.name }, inCluster()];
  return [
    may("nodes:cordon", here) &&
      (own.cordoned ? atOnce("Uncordon", { uncordonNode: named }) : atOnce("Cordon", { cordonNode: named })),
    may("nodes:drain", here) &&
      confirmed(
        "Drain",
        own.name,
        `It is cordoned, and the work of its ${counted(own.pods, "pod")} queues again. Inference replicas are replaced first.`,
        {
          drainNode: named,
        },
      ),
    may("nodes:label", here) && button("Edit", () => edit(own)),
    may("nodes:delete", here) &&
      confirmed("Delete", own.name, "Its agent is shut out, and would have to join again.", { deleteNode: named }),
  ];
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function nodes() {
  const held = (/** @type {Bus.NodeView} */ own) => own.gpus.reduce((sum, gpu) => sum + gpu.allocated, 0);
  const body = table({
    what: "nodes",
    rows: ((await list("node")).nodes ?? []).sort((a, b) => naturally(a.name, b.name)),
    none: "No node has joined.",
    actions,
    columns: [
      [
        "Name",
        (own) => own.name,
        (own) => h("a", { href: linkTo(`/nodes/${encodeURIComponent(own.name)}`) }, own.name),
      ],
      ["Status", standingOf, (own) => badge(standingOf(own))],
      ["Pool", (own) => own.pool],
      ["Model", (own) => [own.gpus[0]?.model, own.simulated && "(simulated)"].filter(Boolean).join(" ")],
      ["GPUs held", held, (own) => `${number(held(own))} of ${own.gpus.length}`],
      ["Withheld", (own) => own.gpus.filter((gpu) => gpu.withheld).length],
      [
        "Cores held",
        (own) => own.cpuCoresAllocated,
        (own) => `${number(own.cpuCoresAllocated)} of ${number(own.cpuCores)}`,
      ],
      ["Pods", (own) => own.pods],
    ],
  });
  return { body, tools: may("nodes:join", inCluster()) && button("Add nodes", addNodes, "primary") };
}

/** @type {(name: string) => Promise<import("../routes.js").Page>} */
export async function node(name) {
  const [{ nodes: [own] = [] }, known, { history = [] }] = await Promise.all([
    list("node", { name }).catch(unlessMissing),
    projects(),
    ask({ history: { entityType: "node", entityName: name, newestFirst: true, limit: 200 } }),
  ]);
  const marks = history.map(({ position, message, type }) => ({
    position,
    message,
    isBad: /not-ready|withheld/.test(type),
  }));
  if (!own) return { marks, body: card(null, empty("There is no node of this name at this moment.")) };
  const [used, charts] = await Promise.all([usage({ level: "gpu", id: own.id }), useCharts("node", own.id)]);
  const measure = (/** @type {Bus.GpuView} */ gpu, /** @type {string} */ metric) =>
    used.find((one) => one.gpu === gpu.number)?.values[metric];
  /** @type {(metric: string, show: (value: number) => string) => (gpu: Bus.GpuView) => Child} */
  const shown = (metric, show) => (gpu) =>
    measure(gpu, metric) === undefined ? null : show(measure(gpu, metric) ?? 0);
  /** @type {(label: string, metric: string, show: (value: number) => string) => import("../parts/table.js").Column<Bus.GpuView>[]} */
  const ifMeasured = (label, metric, show) =>
    used.some((one) => metric in one.values) ? [[label, (gpu) => measure(gpu, metric), shown(metric, show)]] : [];
  const holder = (/** @type {Bus.GpuHolder} */ { project, workload, share }) =>
    h(
      "div",
      null,
      project && workload
        ? h("a", { href: workloadLink(project, workload) }, `${project}/${workload}`)
        : "another project's workload",
      share < 1 && h("small", null, ` ${percent(100 * share)}`),
    );
  const gpus = grid(own.gpus, [
    [
      "GPU",
      (gpu) => String(gpu.number),
      (gpu) => h("span.gpus", { title: gpu.uuid }, square(own, gpu, projectColours(known)), ` ${gpu.number}`),
    ],
    ["Model", (gpu) => `${gpu.model} ${gpu.migProfile ?? ""} ${bytes(gpu.memoryBytes)}`],
    ["Held by", (gpu) => gpu.withheld?.message ?? "", (gpu) => (gpu.holders.length ? gpu.holders.map(holder) : null)],
    ["Utilization", (gpu) => measure(gpu, "gpu-utilization"), shown("gpu-utilization", percent)],
    ["Memory used", (gpu) => measure(gpu, "gpu-memory-used-bytes"), shown("gpu-memory-used-bytes", bytes)],
    ...ifMeasured("Leased", "gpu-lease-share", percent),
    ...ifMeasured("Swapped out", "gpu-memory-swapped-bytes", bytes),
    ...ifMeasured("Limit kills", "gpu-limit-kills", number),
  ]);
  const stated = facts({
    Pool: own.movingTo ? `${own.pool}, moving to ${own.movingTo}` : own.pool,
    Address: own.address,
    "Cores held": `${number(own.cpuCoresAllocated)} of ${number(own.cpuCores)}`,
    "Memory held": `${bytes(own.memoryBytesAllocated)} of ${bytes(own.memoryBytes)}`,
    "Reserved for": own.reservedFor,
    Labels: chips(pairLines(own.labels).split("\n")),
    Taints: chips(own.taints.map(taintText)),
    Features: own.features.join(", "),
  });
  const findings = own.findings.map((one) =>
    h(
      "section.callout",
      null,
      h("p", null, `${sentence(one.message ?? "")}.`),
      h("p.quiet", null, one.remedy && `To mend it: ${one.remedy}`),
    ),
  );
  return {
    heading: [name, badge(standingOf(own)), own.simulated && badge("simulated")],
    tools: actions(own),
    marks,
    body: [
      h("div", null, findings),
      h(".pair", null, card("GPUs", own.gpus.length ? gpus : empty("It has none.")), card("Details", stated)),
      charts,
    ],
  };
}
