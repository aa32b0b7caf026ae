// The card on the overview that leads the user of a new cluster to a first job.

import { h } from "../dom.js";
import { pageUrl } from "../location.js";
import { button, card } from "../parts/basics.js";
import { list, listProjects, may, view } from "../view.js";
import { showAddNodesForm } from "./node-actions.js";
import { showNewProjectForm } from "./quota-actions.js";
import { submittableKinds } from "./workload-kinds.js";

/** @import {Child} from "../dom.js" */

/**
 * @typedef {object} Step
 * @property {string} title
 * @property {string} description
 * @property {boolean} isDone
 * @property {Child} action The button that carries out the step, if the user may do so.
 */

const FIRST_JOB = { name: "first", command: "sh -c 'echo I have $CUDA_VISIBLE_DEVICES; sleep 60'" };

/**
 * Returns the card, or null once a workload has started.
 * @param {number | undefined} podCount With any pods, there is no need to list the workloads.
 */
export async function gettingStartedCard(podCount = 0) {
  if (podCount > 0 || !may("workloads:read")) return null;
  const [{ workloads = [] }, projects] = await Promise.all([list("workload"), listProjects()]);
  if (workloads.some((workload) => workload.firstStartedAt)) return null;

  const firstJobUrl = pageUrl("/submit", FIRST_JOB);
  const maySubmit = submittableKinds().length > 0;
  /** @type {Step[]} */
  const steps = [
    {
      title: "Add a node",
      description: "A machine joins with one command.",
      isDone: view.clusters.some((cluster) => cluster.status === "connected"),
      action: may("nodes:join") && button("Add nodes", showAddNodesForm),
    },
    {
      title: "Give a project a quota",
      description: "A team always gets its quota, and borrows what others leave idle.",
      isDone: projects.some((project) => project.queues.some((queue) => queue.gpu?.quota)),
      action: may("project:create") && button("New project", showNewProjectForm),
    },
    {
      title: "Run a job",
      description: "You will see where it would run before you submit it.",
      isDone: false,
      action: maySubmit && h("a.button.primary", { href: firstJobUrl }, "Submit a first job"),
    },
  ];
  return card("Getting started", h("ol.guide", null, steps.map(stepItem)));
}

/** @param {Step} step */
function stepItem({ title, description, isDone, action }) {
  return h(
    "li",
    { class: isDone && "done" },
    h("div", null, h("strong", null, title), h("small", null, isDone ? "Done." : description)),
    !isDone && action,
  );
}
