// One workload: why it stands as it does, its story, its pods, its output and its use.

import { ask, Refused } from "../bus.js";
import { h } from "../dom.js";
import { bytes, clock, commandLine, duration, number, percent, sentence, yaml } from "../format.js";
import { here, linkTo, workloadLink } from "../location.js";
import { badge, card, chips, empty, facts } from "../parts/basics.js";
import { chart, periodChoice, series } from "../parts/chart.js";
import { atOnce, confirmed } from "../parts/dialog.js";
import { grid } from "../parts/table.js";
import { list, may, view } from "../view.js";
import { output } from "./output.js";
import { KINDS } from "./submit.js";
import { labelsOf } from "./workloads.js";

/** @import {Child} from "../dom.js" */

const MOST_ENTRIES = 200;
const MOST_PODS = 100;
const TROUBLE = /evicted|failed|shrunk|retried|limit-reached/;

/** @type {(workload: Bus.WorkloadView) => Child} */
function why({ reason, lastEviction, freshStart, phase, placeInQueue, estimatedStartAt }) {
  const [project, name] = lastEviction?.by?.split("/") ?? [];
  const title = { Pending: "Why it waits", Failed: "Why it failed" }[phase] ?? "Why";
  const outlook = [
    placeInQueue && `It is number ${placeInQueue} in its project's queue.`,
    estimatedStartAt && `It should start by ${clock(estimatedStartAt)}.`,
  ];
  return [
    reason &&
      h(
        "section.callout",
        { class: phase === "Failed" && "bad" },
        h("h2", null, title),
        h("p", null, `${sentence(reason.message)}.`),
        h("p.quiet", null, [reason.remedy && `${sentence(reason.remedy)}.`, ...outlook].filter(Boolean).join(" ")),
      ),
    freshStart && h("section.callout", null, h("h2", null, "Started afresh"), h("p", null, `${sentence(freshStart)}.`)),
    lastEviction &&
      h(
        "section.callout.plain",
        null,
        h("h2", null, `Last eviction, ${clock(lastEviction.time)}`),
        h(
          "p",
          null,
          `${sentence(lastEviction.message)}. `,
          name && h("a", { href: workloadLink(project, name) }, `See ${name}`),
        ),
      ),
  ];
}

/**
 * Newest first. What came after the moment that is shown is faint.
 * @type {(entries: Bus.HistoryEntry[]) => Child}
 */
function timeline(entries) {
  const item = (/** @type {Bus.HistoryEntry} */ own) =>
    h(
      "li",
      {
        class: [TROUBLE.test(own.type) && "bad", own.position > view.position && view.at && "later"]
          .filter(Boolean)
          .join(" "),
      },
      h("a", { href: here({ at: own.position }), title: "Show the cluster as it was then" }, clock(own.time)),
      h("span", null, sentence(own.message), h("small", null, ` ${own.subject}`)),
    );
  return card(
    "Timeline",
    entries.length ? h("ol.timeline", null, entries.map(item)) : empty("Nothing that you may see has happened."),
  );
}

/** @type {(workload: Bus.WorkloadView) => Promise<Child>} */
async function actions({ kind, project, name, phase, lineage, createdBy, urls }) {
  const [noun, named] = [KINDS[kind], { project, name }];
  const asksCreator =
    createdBy !== view.name && may("settings:read") && !view.at && !may("workloads:administer", lineage);
  const isRestricted = asksCreator && (await ask({ settings: {} })).settings?.restrictToCreator;
  const isUnderWay = ["Pending", "Initializing", "Running", "Degraded"].includes(phase);
  const links = Object.entries(view.at || phase !== "Running" ? {} : urls).filter(([, url]) => /^https?:/.test(url));
  return [
    links.map(([port, href]) =>
      h("a.button.primary", { href, target: "_blank", rel: "noreferrer" }, `Open port ${port}`),
    ),
    isUnderWay && !isRestricted && may(`${noun}:update`, lineage) && atOnce("Suspend", { suspendWorkload: named }),
    phase === "Stopped" &&
      !isRestricted &&
      may(`${noun}:update`, lineage) &&
      atOnce("Resume", { resumeWorkload: named }),
    may(`${noun}:create`, lineage) &&
      h("a.button", { href: linkTo("/submit", { project, like: name }) }, "Copy and edit"),
    !isRestricted &&
      may(`${noun}:delete`, lineage) &&
      confirmed("Delete", name, "Its pods are stopped. Its history stays.", { deleteWorkload: named }),
  ];
}

/** @type {(own: Bus.WorkloadView) => Child} */
function details(own) {
  const { spec, members, traffic } = own;
  const stated = facts({
    Project: h("a", { href: linkTo("/workloads", { project: own.project }) }, own.project),
    Kind: own.kind,
    GPUs: `${number(own.gpusHeld)} held, ${number(own.gpusRequested)} requested${own.simulated ? " (simulated)" : ""}`,
    "Node pool": own.nodePool,
    Priority: [spec?.priorityClass, spec?.preemptibility].filter(Boolean).join(", "),
    Image: spec?.image,
    Command: spec?.command && h("code", null, commandLine([spec.command, spec.args ?? []].flat())),
    Members:
      members &&
      `${members.running} running of ${members.wanted}, ${members.waiting} waiting, ${members.completed} completed, ${members.failed} failed`,
    "Last minute": traffic && `${traffic.requests} requests, ${traffic.failures} failures`,
    URL: own.url && h("code", null, own.url),
    Labels: chips(labelsOf(own)),
    Annotations: chips((spec?.annotations ?? []).map((one) => `${one.name}=${one.value ?? ""}`)),
    Submitted: `${clock(own.submittedAt)} by ${own.createdBy}`,
    Waited: duration(own.waitedSeconds),
    "Time limit": own.timeLimitSeconds && duration(own.timeLimitSeconds, 4),
    Preemptions: own.preemptions || null,
    Retries: own.retries || null,
    "Exit status": own.exitCode,
  });
  const specs = Object.entries({ Spec: spec, "Master's spec": own.masterSpec, "Leader's spec": own.leaderSpec });
  const folded = specs.map(
    ([title, one]) => one && h("details", null, h("summary", null, title), h("pre", null, yaml(one))),
  );
  return card("Details", stated, folded);
}

/** @type {(pods: Bus.PodView[]) => Child} */
function podsOf(pods) {
  const node = (/** @type {Bus.PodView} */ own) =>
    may("nodes:read") ? h("a", { href: linkTo(`/nodes/${encodeURIComponent(own.node)}`) }, own.node) : own.node;
  const rows = grid(pods.slice(0, MOST_PODS), [
    ["Pod", (own) => own.name],
    ["Phase", (own) => own.phase, (own) => badge(own.stopping && own.phase === "Running" ? "stopping" : own.phase)],
    ["Node", (own) => own.node, node],
    ["GPUs", (own) => own.gpus.length],
    ["Attempt", (own) => own.attempt],
    ["Exit status", (own) => own.exitCode],
  ]);
  return (
    pods.length > 0 &&
    card(pods.length > MOST_PODS ? `The first ${MOST_PODS} of ${number(pods.length)} pods` : "Pods", rows)
  );
}

/** @type {(level: string, id: number) => Promise<Child>} */
export async function useCharts(level, id) {
  const busy = { "gpu-utilization": "Utilization", "gpu-lease-share": "Leased" };
  const memory = { "gpu-memory-used-bytes": "Used", "gpu-memory-swapped-bytes": "Swapped out" };
  const kills = { "gpu-limit-kills": "Over a limit", "gpu-reclaim-kills": "Borrowed" };
  const ofGpus = Object.keys({ ...busy, ...memory, ...kills });
  const past = await series(level, [id], [...ofGpus, "cpu-used-cores", "memory-used-bytes"]);
  const sizes = { show: bytes, base: 1024 };
  const has = (/** @type {object} */ lines) =>
    past.points.some((point) => Object.keys(lines).some((metric) => metric in point));
  const charts = [
    has(memory) && chart("GPU utilization", past, busy, { show: percent, most: 100 }),
    has(memory) && chart("GPU memory", past, memory, sizes),
    has(kills) && chart("Kills for GPU memory", past, kills),
    chart("CPU cores", past, { "cpu-used-cores": "Used" }),
    chart("Memory", past, { "memory-used-bytes": "Used" }, sizes),
  ];
  return [h(".heading", null, h("h2", null, "Use"), periodChoice()), h(".charts", null, charts)];
}

/** @type {(error: unknown) => Bus.Answer} */
export function unlessMissing(error) {
  if (error instanceof Refused && error.refusal.code === "not-found") return {};
  throw error;
}

/** @type {(project: string, name: string) => Promise<import("../routes.js").Page>} */
export async function workload(project, name) {
  const story = {
    entityType: "workload",
    entityName: name,
    project,
    result: "succeeded",
    newestFirst: true,
    limit: MOST_ENTRIES,
  };
  const [{ workloads: [own] = [] }, { history = [] }] = await Promise.all([
    list("workload", { project, name }).catch(unlessMissing),
    ask({ history: story }),
  ]);
  const entries = history.filter(
    (entry) => !own || entry.entityId === own.id || (own.members && entry.time >= own.submittedAt),
  );
  const marks = entries.map(({ position, message, type }) => ({ position, message, isBad: TROUBLE.test(type) }));
  if (!own) {
    const when = entries.length
      ? "It is not there at this moment. Choose a time in its timeline to see it as it was."
      : `Project ${project} has no workload of this name that you may see.`;
    return { marks, body: [card(null, empty(when)), entries.length > 0 && timeline(entries)] };
  }
  const showsOutput = may("workloads:output", own.lineage);
  const [tools, written, charts] = await Promise.all([
    actions(own),
    showsOutput && output(own),
    useCharts("workload", own.id),
  ]);
  return {
    heading: [h("span.quiet", null, `${project} / `), name, badge(own.phase)],
    tools,
    marks,
    isRestless: showsOutput && own.pods.some((pod) => ["Initializing", "Running", "Degraded"].includes(pod.phase)),
    body: [
      h("div", null, why(own)),
      h(".pair", null, details(own), timeline(entries)),
      h("div", null, podsOf(own.pods)),
      h("div", null, written),
      charts,
    ],
  };
}
