// The form that submits a workload. As it is filled in, the real scheduler says what would become of it.

import { ask, send } from "../bus.js";
import { h } from "../dom.js";
import { counted, sentence } from "../format.js";
import { go, param, reload, workloadLink } from "../location.js";
import { card, empty, problem } from "../parts/basics.js";
import { complain, Filled, field, tellNotes } from "../parts/dialog.js";
import { list, may, placeOfProject, pools, projects, scopeText, view } from "../view.js";
import { at, FIELDS, following, pathsOfItsOwn, specOf, textOf } from "./submit-spec.js";

/** @import {Child} from "../dom.js" */
/** @import {SpecField} from "./submit-spec.js" */

/** With the noun of the permissions that each takes. @type {Record<string, string>} */
export const KINDS = {
  Training: "trainings",
  Workspace: "workspaces",
  Distributed: "trainings",
  Inference: "inferences",
};

export const maySubmit = () => Object.values(KINDS).some((noun) => may(`${noun}:create`));

const TYPING_PAUSE_MS = 250;

/** @type {Record<string, string>} */
const EXAMPLES = {
  image: "None: a host process",
  "compute.gpuPortionRequest": "Whole",
  "compute.cpuMemoryRequest": "Such as 16Gi",
};

/** What has been typed, by field. It starts afresh with the address. @type {Record<string, string>} */
let typed = {};
/** @type {string | null} */
let address = null;
let pause = 0;
let isSending = false;

/** Of a workload that is being copied: all that the form has no field for goes along. @type {Bus.SubmitWorkload} */
let original = {};

/** Its variables whose values only its creator is shown. @type {string[]} */
let hidden = [];

/**
 * Only its creator is shown a variable's value, so anyone else has to fill it in.
 * @type {(spec: Bus.WorkloadSpec | null) => Bus.WorkloadSpec | undefined}
 */
function withoutSeals(spec) {
  if (!spec) return undefined;
  const variables = spec.environmentVariables?.map((one) => (one.sealed ? { name: one.name, value: "" } : one));
  return { ...spec, environmentVariables: variables };
}

/** @type {(chosen: Bus.SubmitWorkload, fields: SpecField[], template?: Bus.WorkloadSpec | null) => Bus.Action} */
function submission(chosen, fields, template) {
  const before = original.spec ?? {};
  const spec = specOf(fields, typed, before, template);
  const [masterSpec, leaderSpec] = [original.masterSpec, original.leaderSpec].map(
    (companion) => companion && following(companion, before, spec),
  );
  return { submitWorkload: { ...chosen, spec, masterSpec, leaderSpec } };
}

/** @type {() => Child} */
function noteOnCompanion() {
  const companion = original.masterSpec ?? original.leaderSpec;
  const paths = companion ? pathsOfItsOwn(companion, original.spec ?? {}) : [];
  const labels = FIELDS.filter(([path]) => paths.includes(path)).map(([, label]) => label);
  const role = original.masterSpec ? "master" : "leader";
  return (
    labels.length > 0 &&
    h("p.callout", null, `These are the workers', and the ${role} keeps its own: ${labels.join(", ")}.`)
  );
}

async function start() {
  [address, original, hidden] = [location.search, {}, []];
  typed = Object.fromEntries(["project", "name", "command"].filter(param).map((name) => [name, param(name)]));
  if (param("command")) typed["compute.gpuDevicesRequest"] = "1";
  if (!param("like")) return;
  const [own] = (await list("workload", { project: param("project"), name: param("like") })).workloads ?? [];
  const variables = own.spec?.environmentVariables;
  hidden = (variables ?? []).filter((one) => one.sealed).map((one) => one.name ?? "");
  const [spec, masterSpec, leaderSpec] = [own.spec, own.masterSpec, own.leaderSpec].map(withoutSeals);
  original = { spec, masterSpec, leaderSpec };
  Object.assign(typed, { kind: own.kind, name: `${own.name}-copy` });
}

/** @type {(preview: Bus.Preview) => Child} */
function outlook({ nodePool, nodes, reason, evictions, evictionCount, result }) {
  const verdict = nodePool
    ? [h("strong.good", null, "It would run now"), h("p", null, `On ${nodes.join(", ")}, in the pool ${nodePool}.`)]
    : [
        h("strong.waiting", null, "It would wait"),
        reason && h("p", null, `${sentence(reason.message)}.`),
        reason?.remedy && h("p.quiet", null, `${sentence(reason.remedy)}.`),
      ];
  const victims = evictions.slice(0, 10).map((own) => h("li", null, own.victim));
  return [
    verdict,
    evictionCount > 0 && [
      h("p", null, `It would evict ${counted(evictionCount, "workload")}.`),
      h("ul", null, victims),
    ],
    result?.notes?.map((note) => h("p.quiet", null, `${sentence(note)}.`)),
  ];
}

/** @type {(rules: Bus.SettingView[]) => string} */
function hintOf(rules) {
  /** @type {(own: Bus.SettingView) => string | false | undefined} */
  const say = ({ rule, value }) =>
    ({
      canEdit: value === false && "locked",
      required: value === true && "required",
      min: `at least ${value}`,
      max: `at most ${value}`,
      default: "default",
      options: "limited",
    })[rule];
  const said = rules.filter(say);
  return said.length
    ? sentence(
        `${said.map(say).join(", ")} by the policy of ${[...new Set(said.map((own) => own.source))].join(" and ")}`,
      )
    : "";
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function submit() {
  const kinds = Object.keys(KINDS).filter((own) => may(`${KINDS[own]}:create`));
  if (!kinds.length)
    return {
      body: card(
        null,
        empty(
          view.at
            ? "Nothing can be submitted in the past."
            : "You may not submit workloads. An administrator can give you the role ai-practitioner.",
        ),
      ),
    };
  if (address !== location.search) await start();
  const kind = kinds.find((own) => own === typed.kind) ?? kinds[0];
  const homes = (await projects())
    .filter((own) => may(`${KINDS[kind]}:create`, placeOfProject(own)))
    .map((own) => own.name);
  const project = homes.find((own) => own === typed.project) ?? homes[0];
  if (!project) return { body: card(null, empty("There is no project to submit it in. Create one under Quota.")) };

  const scope = scopeText("project", project);
  const [{ assets = [] }, { policies: [policy] = [] }, known] = await Promise.all([
    may("templates:read") ? list("template", { scope }) : /** @type {Bus.Answer} */ ({}),
    may("policies:read") ? list("policy", { scope, name: kind, effective: true }) : /** @type {Bus.Answer} */ ({}),
    pools(),
  ]);
  const templates = [...new Set(["", ...assets.map((own) => own.name), ...view.permits.builtInTemplates])];
  const template = templates.find((own) => own === typed.template) ?? "";
  const rulesOf = (/** @type {string} */ path) =>
    (policy?.settings ?? []).filter((own) => own.field === path && !own.section);
  const isLocked = (/** @type {string} */ path) =>
    rulesOf(path).some((own) => own.rule === "canEdit" && own.value === false);
  // Only a template that is described has its variables' values.
  const isListed = assets.some((own) => own.name === template);
  const described = isListed ? (await list("template", { scope, name: template })).assets?.[0].spec : undefined;
  /** @type {(chosenKind?: string) => SpecField[]} */
  const fieldsOf = (chosenKind) => FIELDS.filter(([, , , only = chosenKind]) => only === chosenKind);
  /** @type {(chosen: Bus.SubmitWorkload) => Bus.Action} */
  const action = (chosen) =>
    submission(
      chosen,
      fieldsOf(chosen.kind).filter(([path]) => !isLocked(path)),
      chosen.template === template ? described : undefined,
    );

  const isBlank = !(typed.command || typed.image || template || original.spec || at(policy?.defaults, "image"));
  const tried = async () =>
    (await ask({ dryRun: { actions: [action({ name: typed.name || "unnamed", kind, project, template })] } }))
      .previews?.[0];
  const [preview, trouble] = isBlank
    ? []
    : await tried().then(
        (own) => [own],
        (error) => [undefined, error],
      );
  const foreseenSpec = preview?.result?.spec;
  const givenOf = (/** @type {string} */ path) => {
    // A preview has no values of variables, and has the labels of the policy too.
    const isItemized = path === "environmentVariables" || path === "labels";
    const ofTemplate = template && !isItemized ? (foreseenSpec ?? described) : described;
    return textOf(original.spec, path) || textOf(ofTemplate, path);
  };
  /** @type {(path: string, text: string) => string} */
  const furtherItems = (path, text) => {
    const names = (at(foreseenSpec, path) ?? []).map((/** @type {Bus.NamedValue} */ item) => item.name);
    const further = names.filter((/** @type {string} */ name) => !`\n${text}`.includes(`\n${name}=`));
    return further.length ? `It also gets ${further.join(", ")}. ` : "";
  };

  const control = (/** @type {SpecField} */ [name, label, reading]) => {
    const [rules, locked] = [rulesOf(name), isLocked(name)];
    const given = givenOf(name);
    if (name === "args" && !given && !(name in typed)) return h("div", { key: name, hidden: true });
    // An empty field shows what will be used instead.
    const outcome = reading === "pairs" || typed[name] ? "" : textOf(foreseenSpec, name);
    const usual = outcome || textOf(policy?.defaults, name);
    const value = locked ? usual : (typed[name] ?? given);
    const hasLines = reading === "pairs" || `${given}${value}`.includes("\n");
    const allowed = /** @type {{value: string}[] | undefined} */ (
      rules.find((own) => own.rule === "options")?.value
    )?.map((own) => String(own.value ?? own));
    const choices = allowed ?? (Array.isArray(reading) ? reading : undefined);
    const placeholder =
      usual || EXAMPLES[name] || (name === "nodePools" ? known.map((own) => own.name).join(", ") : "");
    const own = field({
      name,
      label,
      kind: reading === "number" ? "number" : hasLines ? "lines" : undefined,
      options: choices && ["", ...choices],
      value,
      hint: (reading === "pairs" ? furtherItems(name, value) : "") + hintOf(rules),
      more: { placeholder, disabled: locked, rows: hasLines && 3 },
    });
    return h(
      "div",
      { key: name, class: ["image", "command", "args"].includes(name) ? "whole" : reading === "pairs" && "half" },
      own,
    );
  };
  /** @param {Event} event */
  const oninput = (event) => {
    const { name, value } = /** @type {HTMLInputElement} */ (event.target);
    typed[name] = value;
    clearTimeout(pause);
    pause = setTimeout(reload, TYPING_PAUSE_MS);
  };
  /** @param {SubmitEvent} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    // The form may be ahead of this load.
    const { text } = new Filled(/** @type {HTMLFormElement} */ (event.target));
    const chosen = { name: text("name"), kind: text("kind"), project: text("project"), template: text("template") };
    try {
      tellNotes(await send(action(chosen)));
      go(workloadLink(chosen.project, chosen.name));
      address = null;
    } catch (error) {
      complain(error);
    } finally {
      isSending = false;
    }
  };
  const first = [
    field({ name: "name", label: "Name", value: typed.name, more: { required: true } }),
    field({ name: "project", label: "Project", options: homes, value: project }),
    field({ name: "kind", label: "Kind", options: kinds, value: kind }),
    field({ name: "template", label: "Template", options: templates, value: template, more: { placeholder: "None" } }),
  ];
  const foreseen = preview
    ? outlook(preview)
    : trouble
      ? problem(trouble)
      : h("p.quiet", null, "Give an image, a command or a template to see where it would run.");
  const side = card(
    "Placement",
    h(
      "div",
      { role: "status" },
      foreseen,
      noteOnCompanion(),
      hidden.length > 0 &&
        h("p.callout", null, `Only the original's creator sees the values of ${hidden.join(", ")}. Fill them in.`),
    ),
    h("button.primary", null, "Submit"),
  );
  return {
    body: h(
      "form.submit",
      { oninput, onchange: oninput, onsubmit },
      card(null, h(".fields", null, first, fieldsOf(kind).map(control))),
      side,
    ),
  };
}
