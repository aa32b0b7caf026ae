// The list of workloads.

import { h } from "../dom.js";
import { clock, duration, number } from "../format.js";
import { linkTo, param, workloadLink } from "../location.js";
import { ago, badge, filter } from "../parts/basics.js";
import { table } from "../parts/table.js";
import { list, projects } from "../view.js";
import { KINDS, maySubmit } from "./submit.js";

const PHASES = ["Pending", "Initializing", "Running", "Degraded", "Stopped", "Completed", "Failed", "Deleting"];

/** @type {(workload: Bus.WorkloadView) => string[]} */
export const labelsOf = (workload) => (workload.spec?.labels ?? []).map((own) => `${own.name}=${own.value ?? ""}`);

/** @returns {Promise<import("../routes.js").Page>} */
export async function workloads() {
  const [project, phase, kind, user] = ["project", "phase", "kind", "user"].map(param);
  const [{ workloads: all = [] }, known] = await Promise.all([list("workload", { phase }), projects()]);
  const is = (/** @type {string} */ wanted, /** @type {string} */ own) => !wanted || wanted === own;
  const rows = all.filter((own) => is(project, own.project) && is(kind, own.kind) && is(user, own.createdBy)).reverse();
  const filters = [
    filter(
      "project",
      "Project",
      "All projects",
      known.map((own) => own.name),
    ),
    filter("phase", "Phase", "All phases", PHASES),
    filter("kind", "Kind", "All kinds", Object.keys(KINDS)),
    filter("user", "Creator", "Anyone's", all.map((own) => own.createdBy).sort()),
  ];
  const body = table({
    what: "workloads",
    rows,
    filters,
    none: all.length || phase ? "No workload matches these filters." : "There are no workloads.",
    columns: [
      ["Name", (own) => own.name, (own) => h("a", { href: workloadLink(own.project, own.name) }, own.name)],
      ["Project", (own) => own.project],
      ["Kind", (own) => own.kind],
      ["Phase", (own) => own.phase, (own) => badge(own.phase)],
      [
        "GPUs",
        (own) => own.gpusHeld || own.gpusRequested,
        (own) => h("span", { class: !own.gpusHeld && "quiet" }, number(own.gpusHeld || own.gpusRequested)),
      ],
      ["Waited", (own) => own.waitedSeconds, (own) => duration(own.waitedSeconds)],
      ["Creator", (own) => own.createdBy],
      ["Submitted", (own) => clock(own.submittedAt), (own) => ago(own.submittedAt)],
      [
        "Reason",
        (own) => own.reason?.message,
        (own) => h("span.clipped", { title: own.reason?.message }, own.reason?.message),
      ],
    ],
  });
  return { body, tools: maySubmit() && h("a.button.primary", { href: linkTo("/submit", { project }) }, "Submit") };
}
