// The form that submits a workload. As it is filled in, the real scheduler says what would become of it.

import { ask, send } from "../bus.js";
import { h } from "../dom.js";
import { commandLine, counted, readPairs, sentence } from "../format.js";
import { go, param, reload, workloadLink } from "../location.js";
import { card, empty, problem } from "../parts/basics.js";
import { complain, Filled, field, tellNotes } from "../parts/dialog.js";
import { list, may, placeOfProject, pools, projects, scopeText, view } from "../view.js";

/** @import {Child} from "../dom.js" */

/** With the noun of the permissions that each takes. @type {Record<string, string>} */
export const KINDS = {
  Training: "trainings",
  Workspace: "workspaces",
  Distributed: "trainings",
  Inference: "inferences",
};

export const maySubmit = () => Object.values(KINDS).some((noun) => may(`${noun}:create`));

const PRIORITIES = ["very-low", "low", "medium-low", "medium", "medium-high", "high", "very-high"];
const TYPING_PAUSE_MS = 250;

/**
 * A path in the spec, its label, how its text is read or else its choices, and the kinds that have it if not all do.
 * @type {[string, string, "text" | "number" | "list" | "pairs" | string[], string?][]}
 */
const FIELDS = [
  ["image", "Image", "text"],
  ["command", "Command", "text"],
  ["compute.gpuDevicesRequest", "GPUs", "number"],
  ["compute.gpuPortionRequest", "Portion of each", "number"],
  ["compute.cpuCoreRequest", "CPU cores", "number"],
  ["compute.cpuMemoryRequest", "Memory", "text"],
  ["distributedFramework", "Framework", ["PyTorch", "MPI", "TF", "XGBoost", "JAX"], "Distributed"],
  ["numWorkers", "Workers", "number", "Distributed"],
  ["servingPort.container", "Serving port", "number", "Inference"],
  ["autoscaling.minReplicas", "Replicas", "number", "Inference"],
  ["priorityClass", "Priority", PRIORITIES],
  ["preemptibility", "Preemptibility", ["preemptible", "non-preemptible"]],
  ["nodePools", "Node pools", "list"],
  ["workingDir", "Working directory", "text"],
  ["environmentVariables", "Variables, as NAME=VALUE lines", "pairs"],
  ["labels", "Labels, as NAME=VALUE lines", "pairs"],
];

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

/** Of a workload that is being copied: all that the form has no field for goes along. @type {Bus.SubmitWorkload} */
let original = {};

/** Its variables whose values only its creator is shown. @type {string[]} */
let hidden = [];

/** @type {(spec: any, path: string) => any} */
const at = (spec, path) => path.split(".").reduce((own, name) => own?.[name], spec);

/** @type {(value: any, path: string) => string} */
function asText(value, path) {
  if (path === "command") return commandLine(value);
  if (!Array.isArray(value)) return String(value ?? "");
  const pairs = value.filter((own) => own.value !== undefined).map((own) => `${own.name}=${own.value}`);
  return path === "nodePools" ? value.join(", ") : pairs.join("\n");
}

/** @type {(kind: string, isLocked: (path: string) => boolean) => Bus.WorkloadSpec} */
function specOf(kind, isLocked) {
  /** @type {any} */
  const spec = structuredClone(original.spec ?? {});
  for (const [path, , reading] of FIELDS.filter(
    ([own, , , only = kind]) => only === kind && own in typed && !isLocked(own),
  )) {
    const [text, names] = [typed[path].trim(), path.split(".")];
    const holder = names
      .slice(0, -1)
      .reduce((own, name) => Object.assign(own, { [name]: own[name] ?? {} })[name], spec);
    const pairs = () => Object.entries(readPairs(text)).map(([name, value]) => ({ name, value }));
    const value =
      { number: () => Number(text), list: () => text.split(/[,\s]+/), pairs }[String(reading)] ?? (() => text);
    const unshown =
      reading === "pairs"
        ? (at(spec, path) ?? []).filter((/** @type {Bus.NamedValue} */ own) => own.value === undefined)
        : [];
    holder[names[names.length - 1]] = unshown.length ? [...unshown, ...pairs()] : text ? value() : undefined;
  }
  return spec;
}

async function start() {
  [address, original, hidden] = [location.search, {}, []];
  typed = Object.fromEntries(["project", "name", "command"].filter(param).map((name) => [name, param(name)]));
  if (param("command")) typed["compute.gpuDevicesRequest"] = "1";
  if (!param("like")) return;
  const [own] = (await list("workload", { project: param("project"), name: param("like") })).workloads ?? [];
  const variables = own.spec?.environmentVariables;
  hidden = (variables ?? []).filter((one) => one.sealed).map((one) => one.name ?? "");
  const spec = {
    ...own.spec,
    environmentVariables: variables?.map((one) => (one.sealed ? { name: one.name, value: "" } : one)),
  };
  original = { spec, masterSpec: own.masterSpec ?? undefined, leaderSpec: own.leaderSpec ?? undefined };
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
  /** @type {(chosen: {name: string, kind: string, project: string, template: string}) => Bus.Action} */
  const action = (chosen) => ({ submitWorkload: { ...original, ...chosen, spec: specOf(chosen.kind, isLocked) } });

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
  const filled = [
    original.spec,
    preview?.result?.spec && template ? preview.result.spec : assets.find((own) => own.name === template)?.spec,
  ];

  const control = (/** @type {typeof FIELDS[number]} */ [name, label, reading]) => {
    const [rules, locked] = [rulesOf(name), isLocked(name)];
    const given = asText(
      filled.map((spec) => at(spec, name)).find((own) => own !== undefined),
      name,
    );
    const usual = asText(
      at(policy?.defaults, name) ?? (name in typed ? undefined : at(preview?.result?.spec, name)),
      name,
    );
    const allowed = /** @type {{value: string}[] | undefined} */ (
      rules.find((own) => own.rule === "options")?.value
    )?.map((own) => String(own.value ?? own));
    const choices = allowed ?? (Array.isArray(reading) ? reading : undefined);
    const placeholder =
      usual || EXAMPLES[name] || (name === "nodePools" ? known.map((own) => own.name).join(", ") : "");
    const own = field({
      name,
      label,
      kind: reading === "number" ? "number" : reading === "pairs" ? "lines" : undefined,
      options: choices && ["", ...choices],
      value: locked ? usual : (typed[name] ?? (reading === "pairs" && !original.spec ? "" : given)),
      hint: hintOf(rules),
      more: { placeholder, disabled: locked, rows: reading === "pairs" && 3 },
    });
    return h(
      "div",
      { key: name, class: name === "image" || name === "command" ? "whole" : reading === "pairs" && "half" },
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
    // The form may be ahead of this load.
    const { text } = new Filled(/** @type {HTMLFormElement} */ (event.target));
    const chosen = { name: text("name"), kind: text("kind"), project: text("project"), template: text("template") };
    try {
      tellNotes(await send(action(chosen)));
      go(workloadLink(chosen.project, chosen.name));
      address = null;
    } catch (error) {
      complain(error);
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
      hidden.length > 0 &&
        h("p.callout", null, `Only the original's creator sees the values of ${hidden.join(", ")}. Fill them in.`),
    ),
    h("button.primary", null, "Submit"),
  );
  return {
    body: h(
      "form.submit",
      { oninput, onchange: oninput, onsubmit },
      card(null, h(".fields", null, first, FIELDS.filter(([, , , only = kind]) => only === kind).map(control))),
      side,
    ),
  };
}
