// The list of workloads, newest first.

import { h } from "../dom.js";
import { formatDuration, formatNumber, formatTime } from "../format.js";
import { pageUrl, param, workloadUrl } from "../location.js";
import { badge, filterSelect, timeAgo } from "../parts/basics.js";
import { dataTable } from "../parts/table.js";
import { list, listProjects } from "../view.js";
import { submittableKinds, WORKLOAD_KINDS } from "./workload-kinds.js";

/** @import {Column} from "../parts/table.js" */
/** @import {Page} from "../routes.js" */

const PHASES = [
  "Pending",
  "Initializing",
  "Running",
  "Degraded",
  "Stopped",
  "Completed",
  "Failed",
  "Deleting",
];

/** @type {Column<Bus.WorkloadView>[]} */
const COLUMNS = [
  {
    label: "Name",
    value: (workload) => workload.name,
    render: ({ project, name }) => h("a", { href: workloadUrl(project, name) }, name),
  },
  { label: "Project", value: (workload) => workload.project },
  { label: "Kind", value: (workload) => workload.kind },
  {
    label: "Phase",
    value: (workload) => workload.phase,
    render: (workload) => badge(workload.phase),
  },
  { label: "GPUs", value: gpuCount, render: gpuCell },
  {
    label: "Waited",
    value: (workload) => workload.waitedSeconds,
    render: (workload) => formatDuration(workload.waitedSeconds),
  },
  { label: "Creator", value: (workload) => workload.createdBy },
  {
    label: "Submitted",
    value: (workload) => formatTime(workload.submittedAt),
    render: (workload) => timeAgo(workload.submittedAt),
  },
  {
    label: "Reason",
    value: (workload) => workload.reason?.message,
    render: ({ reason }) => h("span.clipped", { title: reason?.message }, reason?.message),
  },
];

/** @returns {Promise<Page>} */
export async function workloadsPage() {
  const phase = param("phase");
  const project = param("project");
  const kind = param("kind");
  const creator = param("user");
  const [{ workloads = [] }, projects] = await Promise.all([
    list("workload", { phase }),
    listProjects(),
  ]);
  const rows = workloads
    .filter((workload) => !project || workload.project === project)
    .filter((workload) => !kind || workload.kind === kind)
    .filter((workload) => !creator || workload.createdBy === creator)
    .reverse();

  const projectNames = projects.map(({ name }) => name);
  const creators = workloads.map((workload) => workload.createdBy).sort();
  const isFiltered = workloads.length > 0 || phase !== "";
  const body = dataTable({
    name: "workloads",
    rows,
    columns: COLUMNS,
    emptyMessage: isFiltered ? "No workload matches these filters." : "There are no workloads.",
    filters: [
      filterSelect("project", "Project", "All projects", projectNames),
      filterSelect("phase", "Phase", "All phases", PHASES),
      filterSelect("kind", "Kind", "All kinds", WORKLOAD_KINDS),
      filterSelect("user", "Creator", "Anyone's", creators),
    ],
  });
  const submitLink = h("a.button.primary", { href: pageUrl("/submit", { project }) }, "Submit");
  return { body, tools: submittableKinds().length > 0 && submitLink };
}

/**
 * Returns how many GPUs a workload holds or, if it holds none, how many it requests.
 * @param {Bus.WorkloadView} workload
 */
function gpuCount(workload) {
  return workload.gpusHeld || workload.gpusRequested;
}

/** @param {Bus.WorkloadView} workload */
function gpuCell(workload) {
  return h("span", { class: !workload.gpusHeld && "quiet" }, formatNumber(gpuCount(workload)));
}
