// The page of one workload: the reason for its phase, and its details, timeline, pods, output and
// usage.

import { ignoreNotFound, query } from "../bus.js";
import { h } from "../dom.js";
import {
  asSentence,
  capitalize,
  formatCommandLine,
  formatDuration,
  formatNumber,
  formatTime,
} from "../format.js";
import { currentUrlWith, nodeUrl, pageUrl, workloadUrl } from "../location.js";
import { actionButton, confirmButton } from "../parts/action-buttons.js";
import { badge, card, chips, emptyCard, emptyState, facts } from "../parts/basics.js";
import { plainTable } from "../parts/table.js";
import { usageCharts } from "../parts/usage-charts.js";
import { list, may, view } from "../view.js";
import { toYaml } from "../yaml.js";
import { outputCard } from "./output.js";
import { workloadPermission } from "./workload-kinds.js";

/** @import {Page} from "../routes.js" */

const MAX_EVENTS = 200;
const MAX_PODS = 100;
const BAD_EVENT_TYPES = /evicted|failed|shrunk|retried|limit-reached/;

/** A pod in one of these phases may write more output. */
const ACTIVE_PHASES = ["Initializing", "Running", "Degraded"];
const SUSPENDABLE_PHASES = ["Pending", ...ACTIVE_PHASES];

/** @type {Record<string, string>} */
const REASON_TITLES = { Pending: "Why it waits", Failed: "Why it failed" };

/**
 * @param {string} project
 * @param {string} name
 * @returns {Promise<Page>}
 */
export async function workloadPage(project, name) {
  const history = {
    entityType: "workload",
    entityName: name,
    project,
    result: "succeeded",
    newestFirst: true,
    limit: MAX_EVENTS,
  };
  const [workloadAnswer, { history: eventsOfName = [] }] = await Promise.all([
    list("workload", { project, name }).catch(ignoreNotFound),
    query({ history }),
  ]);
  const workload = workloadAnswer.workloads?.[0];
  if (!workload) return absentWorkloadPage(project, eventsOfName);

  const events = eventsOfName.filter((event) => isEventOf(workload, event));
  const mayReadOutput = may("workloads:output", workload.lineage);
  const [tools, output, charts] = await Promise.all([
    workloadActions(workload),
    mayReadOutput && outputCard(workload),
    usageCharts("workload", workload.id),
  ]);
  return {
    heading: [h("span.quiet", null, `${project} / `), name, badge(workload.phase)],
    tools,
    marks: events.map(toMark),
    needsPolling: mayReadOutput && workload.pods.some((pod) => ACTIVE_PHASES.includes(pod.phase)),
    body: [
      h("div", null, callouts(workload)),
      h(".pair", null, detailsCard(workload), timelineCard(events)),
      h("div", null, podsCard(workload.pods)),
      h("div", null, output),
      charts,
    ],
  };
}

/**
 * Returns the page of a name that no workload has at the moment that is shown.
 * @param {string} project
 * @param {Bus.HistoryEntry[]} events The events of workloads that had the name at other times.
 * @returns {Page}
 */
function absentWorkloadPage(project, events) {
  if (events.length === 0) {
    return { body: emptyCard(`Project ${project} has no workload of this name that you may see.`) };
  }
  const message =
    "It is not there at this moment. Choose a time in its timeline to see it as it was.";
  return { marks: events.map(toMark), body: [emptyCard(message), timelineCard(events)] };
}

/**
 * Tells a workload's events from those of other workloads that had its name. A workload with
 * members, such as a sweep, takes every event since its submission, because its members have ids of
 * their own.
 * @param {Bus.WorkloadView} workload
 * @param {Bus.HistoryEntry} event
 */
function isEventOf(workload, event) {
  if (event.entityId === workload.id) return true;
  return Boolean(workload.members) && event.time >= workload.submittedAt;
}

/** @param {Bus.HistoryEntry} event */
function toMark({ position, message, type }) {
  return { position, message, isBad: BAD_EVENT_TYPES.test(type) };
}

/**
 * Returns whether the setting `restrictToCreator` keeps the user from changing this workload. If
 * the user may not read the setting, the buttons are shown and the service decides.
 * @param {Bus.WorkloadView} workload
 */
async function isRestrictedToCreator({ createdBy, lineage }) {
  if (createdBy === view.userName || may("workloads:administer", lineage)) return false;
  if (view.at || !may("settings:read")) return false;
  const { settings } = await query({ settings: {} });
  return settings?.restrictToCreator ?? false;
}

/** @param {Bus.WorkloadView} workload */
async function workloadActions(workload) {
  const { kind, project, name, phase, lineage } = workload;
  const isRestricted = await isRestrictedToCreator(workload);
  const mayUpdate = !isRestricted && may(workloadPermission(kind, "update"), lineage);
  const mayDelete = !isRestricted && may(workloadPermission(kind, "delete"), lineage);

  const buttons = portLinks(workload);
  if (mayUpdate && SUSPENDABLE_PHASES.includes(phase)) {
    buttons.push(actionButton("Suspend", { suspendWorkload: { project, name } }));
  }
  if (mayUpdate && phase === "Stopped") {
    buttons.push(actionButton("Resume", { resumeWorkload: { project, name } }));
  }
  if (may(workloadPermission(kind, "create"), lineage)) {
    const href = pageUrl("/submit", { project, like: name });
    buttons.push(h("a.button", { href }, "Copy and edit"));
  }
  if (mayDelete) {
    const consequence = "Its pods are stopped. Its history stays.";
    buttons.push(confirmButton("Delete", name, consequence, { deleteWorkload: { project, name } }));
  }
  return buttons;
}

/** @param {Bus.WorkloadView} workload */
function portLinks({ phase, urls }) {
  if (view.at || phase !== "Running") return [];
  return Object.entries(urls)
    .filter(([, url]) => /^https?:/.test(url))
    .map(([port, href]) =>
      h("a.button.primary", { href, target: "_blank", rel: "noreferrer" }, `Open port ${port}`),
    );
}

/** @param {Bus.WorkloadView} workload */
function callouts(workload) {
  const { freshStart, lastEviction } = workload;
  return [
    reasonCallout(workload),
    freshStart && freshStartCallout(freshStart),
    lastEviction && evictionCallout(lastEviction),
  ];
}

/** @param {Bus.WorkloadView} workload */
function reasonCallout({ reason, phase, placeInQueue, estimatedStartAt }) {
  if (!reason) return null;
  const notes = [];
  if (reason.remedy) notes.push(asSentence(reason.remedy));
  if (placeInQueue) notes.push(`It is number ${placeInQueue} in its project's queue.`);
  if (estimatedStartAt) notes.push(`It should start by ${formatTime(estimatedStartAt)}.`);
  return h(
    "section.callout",
    { class: phase === "Failed" && "bad" },
    h("h2", null, REASON_TITLES[phase] ?? "Why"),
    h("p", null, asSentence(reason.message)),
    h("p.quiet", null, notes.join(" ")),
  );
}

/** @param {string} message */
function freshStartCallout(message) {
  return h(
    "section.callout",
    null,
    h("h2", null, "Started afresh"),
    h("p", null, asSentence(message)),
  );
}

/** @param {Bus.EvictionView} eviction */
function evictionCallout({ time, message, by }) {
  // `by` names the workload that this one was evicted for, as `project/name`.
  const [project, name] = by?.split("/") ?? [];
  const link = name && h("a", { href: workloadUrl(project, name) }, `See ${name}`);
  return h(
    "section.callout.plain",
    null,
    h("h2", null, `Last eviction, ${formatTime(time)}`),
    h("p", null, `${asSentence(message)} `, link),
  );
}

/** @param {Bus.WorkloadView} workload */
function detailsCard(workload) {
  const { project, spec, members, traffic } = workload;
  const details = facts({
    Project: h("a", { href: pageUrl("/workloads", { project }) }, project),
    Kind: workload.kind,
    GPUs: describeGpus(workload),
    "Node pool": workload.nodePool,
    Priority: [spec?.priorityClass, spec?.preemptibility].filter(Boolean).join(", "),
    Image: spec?.image,
    Command:
      spec?.command && h("code", null, formatCommandLine([spec.command, spec.args ?? []].flat())),
    Members: members && describeMembers(members),
    "Last minute": traffic && `${traffic.requests} requests, ${traffic.failures} failures`,
    URL: workload.url && h("code", null, workload.url),
    Labels: namedValueChips(spec?.labels ?? []),
    Annotations: namedValueChips(spec?.annotations ?? []),
    Submitted: `${formatTime(workload.submittedAt)} by ${workload.createdBy}`,
    Waited: formatDuration(workload.waitedSeconds),
    // The limit is shown in days, hours, minutes and seconds, so that it is exact.
    "Time limit": workload.timeLimitSeconds && formatDuration(workload.timeLimitSeconds, 4),
    Preemptions: workload.preemptions || null,
    Retries: workload.retries || null,
    "Exit status": workload.exitCode,
  });
  return card(
    "Details",
    details,
    foldedSpec("Spec", spec),
    foldedSpec("Master's spec", workload.masterSpec),
    foldedSpec("Leader's spec", workload.leaderSpec),
  );
}

/** @param {Bus.WorkloadView} workload */
function describeGpus({ gpusHeld, gpusRequested, simulated }) {
  const text = `${formatNumber(gpusHeld)} held, ${formatNumber(gpusRequested)} requested`;
  return simulated ? `${text} (simulated)` : text;
}

/** @param {Bus.Tally} members */
function describeMembers({ running, wanted, waiting, completed, failed }) {
  return [
    `${running} running of ${wanted}`,
    `${waiting} waiting`,
    `${completed} completed`,
    `${failed} failed`,
  ].join(", ");
}

/** @param {Bus.NamedValue[]} items */
function namedValueChips(items) {
  return chips(items.map(({ name, value }) => `${name}=${value ?? ""}`));
}

/**
 * @param {string} title
 * @param {Bus.WorkloadSpec | null} spec
 */
function foldedSpec(title, spec) {
  if (!spec) return null;
  return h("details", null, h("summary", null, title), h("pre", null, toYaml(spec)));
}

/** @param {Bus.HistoryEntry[]} events */
function timelineCard(events) {
  if (events.length === 0) {
    return card("Timeline", emptyState("Nothing that you may see has happened."));
  }
  return card("Timeline", h("ol.timeline", null, events.map(timelineItem)));
}

/** @param {Bus.HistoryEntry} event */
function timelineItem({ type, position, time, message, subject }) {
  const classes = [];
  if (BAD_EVENT_TYPES.test(type)) classes.push("bad");
  // An event that came after the moment that is shown is drawn faint.
  if (view.at && position > view.position) classes.push("later");
  const href = currentUrlWith({ at: position });
  return h(
    "li",
    { class: classes.join(" ") },
    h("a", { href, title: "Show the cluster as it was then" }, formatTime(time)),
    h("span", null, capitalize(message), h("small", null, ` ${subject}`)),
  );
}

/** @param {Bus.PodView[]} pods */
function podsCard(pods) {
  if (pods.length === 0) return null;
  const table = plainTable(pods.slice(0, MAX_PODS), [
    { label: "Pod", value: (pod) => pod.name },
    { label: "Phase", value: (pod) => pod.phase, render: podBadge },
    { label: "Node", value: (pod) => pod.node, render: podNodeCell },
    { label: "GPUs", value: (pod) => pod.gpus.length },
    { label: "Attempt", value: (pod) => pod.attempt },
    { label: "Exit status", value: (pod) => pod.exitCode },
  ]);
  if (pods.length <= MAX_PODS) return card("Pods", table);
  return card(`The first ${MAX_PODS} of ${formatNumber(pods.length)} pods`, table);
}

/** @param {Bus.PodView} pod */
function podBadge({ phase, stopping }) {
  return badge(stopping && phase === "Running" ? "stopping" : phase);
}

/** @param {Bus.PodView} pod */
function podNodeCell({ node }) {
  return may("nodes:read") ? h("a", { href: nodeUrl(node) }, node) : node;
}
