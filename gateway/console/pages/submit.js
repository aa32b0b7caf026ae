// The form that submits a workload.
//
// The user's edits are kept in a draft, which outlives each load of the page. A pause in typing
// loads the page again, and each load sends the draft as a dry run, so the real scheduler says what
// would happen to it. The draft starts over when the query string changes, and after a submission.

import { query, send } from "../bus.js";
import { h, inputOf } from "../dom.js";
import { navigate, param, reload, workloadUrl } from "../location.js";
import { card, emptyCard } from "../parts/basics.js";
import { showError, showNotesOrClose } from "../parts/dialog.js";
import { FormValues, formField } from "../parts/form.js";
import {
  list,
  listIfPermitted,
  listNodePools,
  listProjects,
  may,
  projectLineage,
  scopeName,
  view,
} from "../view.js";
import { isLocked, specField } from "./submit-fields.js";
import { placementCard } from "./submit-preview.js";
import { buildSpec, fieldsForKind, getPath, updateCompanion } from "./submit-spec.js";
import { submittableKinds, workloadPermission } from "./workload-kinds.js";

/** @import {Page} from "../routes.js" */
/** @import {DryRun} from "./submit-preview.js" */

/**
 * @typedef {object} Draft
 * @property {string | null} queryString What the draft was started from. Null makes it start over.
 * @property {Record<string, string>} edits The text of each edited field, by the field's name.
 * @property {Bus.SubmitWorkload} original The specs of the workload that is being copied, if any.
 * @property {string[]} sealedVariables The original's variables whose values the user may not see.
 */

/**
 * The values of the form that are not part of the spec.
 * @typedef {object} Choices
 * @property {string} name
 * @property {string} kind
 * @property {string} project
 * @property {string} template It is empty for no template.
 */

/**
 * What the chosen project offers and demands.
 * @typedef {object} ProjectContext
 * @property {string[]} templateNames The first is empty, and stands for no template.
 * @property {string} template The name of the chosen template.
 * @property {Bus.WorkloadSpec | null} [templateSpec] It is unset for a built-in template.
 * @property {Bus.PolicyView} [policy] The effective policy for the chosen kind.
 * @property {string[]} poolNames
 */

/** The preview is updated once the user has stopped typing for this long. */
const TYPING_PAUSE_MS = 250;

/** These URL parameters fill in the fields of the same names. */
const PREFILL_PARAMS = ["project", "name", "command"];

/** @type {Draft} */
let draft = { queryString: null, edits: {}, original: {}, sealedVariables: [] };
let reloadTimer = 0;
let isSending = false;

/** @returns {Promise<Page>} */
export async function submitPage() {
  const kinds = submittableKinds();
  if (kinds.length === 0) {
    const message = view.at
      ? "Nothing can be submitted in the past."
      : "You may not submit workloads. An administrator can give you the role ai-practitioner.";
    return { body: emptyCard(message) };
  }
  if (draft.queryString !== location.search) await startDraft();
  const { edits, original } = draft;

  const kind = chosenOrFirst(kinds, edits.kind);
  const projectNames = await listProjectsAccepting(kind);
  if (projectNames.length === 0) {
    return { body: emptyCard("There is no project to submit it in. Create one under Quota.") };
  }
  const project = chosenOrFirst(projectNames, edits.project);
  const context = await fetchProjectContext(project, kind);
  const { templateNames, template, templateSpec, policy, poolNames } = context;
  const dryRun = await tryDraft(
    { name: edits.name || "unnamed", kind, project, template },
    context,
  );

  const fieldContext = {
    edits,
    originalSpec: original.spec,
    hasTemplate: template !== "",
    templateSpec,
    previewSpec: dryRun.preview?.result?.spec,
    policy,
    poolNames,
  };
  const fields = [
    formField({ name: "name", label: "Name", value: edits.name, attributes: { required: true } }),
    formField({ name: "project", label: "Project", options: projectNames, value: project }),
    formField({ name: "kind", label: "Kind", options: kinds, value: kind }),
    formField({
      name: "template",
      label: "Template",
      options: templateNames,
      value: template,
      attributes: { placeholder: "None" },
    }),
    fieldsForKind(kind).map((field) => specField(field, fieldContext)),
  ];
  const handlers = {
    oninput: recordEdit,
    onchange: recordEdit,
    /** @param {SubmitEvent} event */
    onsubmit: (event) => submitDraft(event, context),
  };
  const fieldsCard = card(null, h(".fields", null, fields));
  return { body: h("form.submit", handlers, fieldsCard, placementCard(dryRun, draft)) };
}

/**
 * @param {string[]} options
 * @param {string} chosen
 */
function chosenOrFirst(options, chosen) {
  return options.includes(chosen) ? chosen : options[0];
}

/** Starts a draft from the URL, whose parameter `like` names a workload to copy. */
async function startDraft() {
  draft = { queryString: location.search, edits: {}, original: {}, sealedVariables: [] };
  for (const name of PREFILL_PARAMS) {
    if (param(name)) draft.edits[name] = param(name);
  }
  if (param("command")) draft.edits["compute.gpuDevicesRequest"] = "1";
  if (param("like")) await copyIntoDraft(param("project"), param("like"));
}

/**
 * @param {string} project
 * @param {string} name
 */
async function copyIntoDraft(project, name) {
  const { workloads = [] } = await list("workload", { project, name });
  const workload = workloads[0];
  const variables = workload.spec?.environmentVariables ?? [];
  draft.sealedVariables = variables
    .filter((variable) => variable.sealed)
    .map((variable) => variable.name ?? "");
  draft.original = {
    spec: blankSealedVariables(workload.spec),
    masterSpec: blankSealedVariables(workload.masterSpec),
    leaderSpec: blankSealedVariables(workload.leaderSpec),
  };
  draft.edits.kind = workload.kind;
  draft.edits.name = `${workload.name}-copy`;
}

/**
 * Only a workload's creator is shown the values of its variables. Anyone else gets them marked
 * `sealed`, without a readable value, so this turns them into empty variables for the user to fill
 * in.
 * @param {Bus.WorkloadSpec | null} spec
 * @returns {Bus.WorkloadSpec | undefined}
 */
function blankSealedVariables(spec) {
  if (!spec) return undefined;
  const environmentVariables = spec.environmentVariables?.map((variable) =>
    variable.sealed ? { name: variable.name, value: "" } : variable,
  );
  return { ...spec, environmentVariables };
}

/**
 * Returns the names of the projects in which the user may submit this kind of workload.
 * @param {string} kind
 */
async function listProjectsAccepting(kind) {
  const projects = await listProjects();
  return projects
    .filter((project) => may(workloadPermission(kind, "create"), projectLineage(project)))
    .map((project) => project.name);
}

/**
 * @param {string} project
 * @param {string} kind
 * @returns {Promise<ProjectContext>}
 */
async function fetchProjectContext(project, kind) {
  const scope = scopeName("project", project);
  const [{ assets = [] }, { policies = [] }, pools] = await Promise.all([
    listIfPermitted("templates:read", "template", { scope }),
    listIfPermitted("policies:read", "policy", { scope, name: kind, effective: true }),
    listNodePools(),
  ]);
  const assetNames = assets.map((asset) => asset.name);
  const templateNames = [...new Set(["", ...assetNames, ...view.permits.builtInTemplates])];
  const template = chosenOrFirst(templateNames, draft.edits.template);

  let templateSpec;
  if (assetNames.includes(template)) {
    // A template has the values of its variables only when it is fetched by its name.
    const answer = await list("template", { scope, name: template });
    templateSpec = answer.assets?.[0].spec;
  }
  const poolNames = pools.map((pool) => pool.name);
  return { templateNames, template, templateSpec, policy: policies[0], poolNames };
}

/**
 * Builds the action that submits the draft. It throws if the text of a field cannot be parsed.
 * @param {Choices} choices
 * @param {ProjectContext} context
 * @returns {Bus.Action}
 */
function buildAction(choices, context) {
  const { spec: originalSpec = {}, masterSpec, leaderSpec } = draft.original;
  const fields = fieldsForKind(choices.kind).filter(({ path }) => !isLocked(context.policy, path));
  // The user may have chosen another template since the context was fetched.
  const template = choices.template === context.template ? context.templateSpec : undefined;
  const spec = buildSpec(fields, draft.edits, { original: originalSpec, template });
  const submitWorkload = {
    ...choices,
    spec,
    masterSpec: masterSpec && updateCompanion(masterSpec, originalSpec, spec),
    leaderSpec: leaderSpec && updateCompanion(leaderSpec, originalSpec, spec),
  };
  return { submitWorkload };
}

/**
 * Sends the draft as a dry run, unless nothing says yet what it should run.
 * @param {Choices} choices
 * @param {ProjectContext} context
 * @returns {Promise<DryRun>}
 */
async function tryDraft(choices, context) {
  const { edits, original } = draft;
  const defaultImage = getPath(context.policy?.defaults, "image");
  const hasProgram =
    edits.command || edits.image || choices.template || original.spec || defaultImage;
  if (!hasProgram) return {};
  try {
    const answer = await query({ dryRun: { actions: [buildAction(choices, context)] } });
    return { preview: answer.previews?.[0] };
  } catch (error) {
    return { error };
  }
}

/** @param {Event} event */
function recordEdit(event) {
  const { name, value } = inputOf(event);
  draft.edits[name] = value;
  clearTimeout(reloadTimer);
  reloadTimer = setTimeout(reload, TYPING_PAUSE_MS);
}

/**
 * @param {SubmitEvent} event
 * @param {ProjectContext} context
 */
async function submitDraft(event, context) {
  event.preventDefault();
  if (isSending) return;
  isSending = true;
  // The choices are read from the form, because they may have changed since the page last loaded.
  const values = new FormValues(event);
  const choices = {
    name: values.text("name"),
    kind: values.text("kind"),
    project: values.text("project"),
    template: values.text("template"),
  };
  try {
    showNotesOrClose(await send(buildAction(choices, context)));
    navigate(workloadUrl(choices.project, choices.name));
    draft.queryString = null;
  } catch (error) {
    showError(error);
  } finally {
    isSending = false;
  }
}
