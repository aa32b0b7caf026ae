// The card beside the submit form, which says what would happen to the workload.

import { h } from "../dom.js";
import { asSentence, formatCount } from "../format.js";
import { card, errorMessage } from "../parts/basics.js";
import { independentPaths, SPEC_FIELDS } from "./submit-spec.js";

/** @import {Draft} from "./submit.js" */

/**
 * The outcome of a dry run. Both properties are unset while the form has nothing to run.
 * @typedef {object} DryRun
 * @property {Bus.Preview} [preview]
 * @property {unknown} [error]
 */

const MAX_EVICTIONS_LISTED = 10;

/**
 * @param {DryRun} dryRun
 * @param {Draft} draft
 */
export function placementCard(dryRun, draft) {
  const status = h(
    "div",
    { role: "status" },
    dryRunOutcome(dryRun),
    companionNote(draft.original),
    sealedVariablesNote(draft.sealedVariables),
  );
  return card("Placement", status, h("button.primary", null, "Submit"));
}

/** @param {DryRun} dryRun */
function dryRunOutcome({ preview, error }) {
  if (preview) {
    const notes = preview.result?.notes ?? [];
    return [
      verdict(preview),
      evictionList(preview),
      notes.map((note) => h("p.quiet", null, asSentence(note))),
    ];
  }
  if (error) return errorMessage(error);
  return h("p.quiet", null, "Give an image, a command or a template to see where it would run.");
}

/** @param {Bus.Preview} preview */
function verdict({ nodePool, nodes, reason }) {
  if (nodePool) {
    return [
      h("strong.good", null, "It would run now"),
      h("p", null, `On ${nodes.join(", ")}, in the pool ${nodePool}.`),
    ];
  }
  return [
    h("strong.waiting", null, "It would wait"),
    reason && h("p", null, asSentence(reason.message)),
    reason?.remedy && h("p.quiet", null, asSentence(reason.remedy)),
  ];
}

/** @param {Bus.Preview} preview */
function evictionList({ evictions, evictionCount }) {
  if (evictionCount === 0) return null;
  const victims = evictions
    .slice(0, MAX_EVICTIONS_LISTED)
    .map((eviction) => h("li", null, eviction.victim));
  return [
    h("p", null, `It would evict ${formatCount(evictionCount, "workload")}.`),
    h("ul", null, victims),
  ];
}

/**
 * Names the fields whose edits do not reach the master or the leader of a copied workload.
 * @param {Bus.SubmitWorkload} original
 */
function companionNote({ spec, masterSpec, leaderSpec }) {
  const companion = masterSpec ?? leaderSpec;
  if (!companion) return null;
  const paths = independentPaths(companion, spec ?? {});
  if (paths.length === 0) return null;
  const fields = SPEC_FIELDS.filter((field) => paths.includes(field.path));
  const labels = fields.map((field) => field.label).join(", ");
  const role = masterSpec ? "master" : "leader";
  return h("p.callout", null, `These are the workers', and the ${role} keeps its own: ${labels}.`);
}

/** @param {string[]} names */
function sealedVariablesNote(names) {
  if (names.length === 0) return null;
  const text = `Only the original's creator sees the values of ${names.join(", ")}. Fill them in.`;
  return h("p.callout", null, text);
}
