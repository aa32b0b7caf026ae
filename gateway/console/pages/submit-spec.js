// Converts between the text in the submit form's fields and the workload specs that are sent.
//
// A spec starts as a copy of the original workload's spec, or empty, and only the fields that the
// user has edited are written over it. So a copy keeps everything that the form has no field for.
//
// A "companion" is the master or the leader of a workload, which has a spec of its own. The form
// edits the workers' spec, and a companion follows those edits wherever it matched the workers.

import { formatCommandLine } from "../format.js";
import { formatPairs, parseLabels, parsePairs } from "../pairs.js";

/**
 * @typedef {object} SpecField
 * @property {string} path Its path in a spec, which is also its name in the form.
 * @property {string} label
 * @property {"text" | "number" | "list" | "pairs"} type How its text is parsed.
 * @property {string[]} [choices]
 * @property {string} [onlyForKind] The only kind of workload that has the field.
 * @property {string} [placeholder] What the empty field shows if nothing gives it a default.
 */

/** @type {SpecField[]} */
export const SPEC_FIELDS = [
  { path: "image", label: "Image", type: "text", placeholder: "None: a host process" },
  { path: "command", label: "Command", type: "text" },
  { path: "args", label: "Arguments", type: "text" },
  { path: "compute.gpuDevicesRequest", label: "GPUs", type: "number" },
  {
    path: "compute.gpuPortionRequest",
    label: "Portion of each",
    type: "number",
    placeholder: "Whole",
  },
  { path: "compute.cpuCoreRequest", label: "CPU cores", type: "number" },
  { path: "compute.cpuMemoryRequest", label: "Memory", type: "text", placeholder: "Such as 16Gi" },
  {
    path: "distributedFramework",
    label: "Framework",
    type: "text",
    choices: ["PyTorch", "MPI", "TF", "XGBoost", "JAX"],
    onlyForKind: "Distributed",
  },
  { path: "numWorkers", label: "Workers", type: "number", onlyForKind: "Distributed" },
  {
    path: "servingPort.container",
    label: "Serving port",
    type: "number",
    onlyForKind: "Inference",
  },
  { path: "autoscaling.minReplicas", label: "Replicas", type: "number", onlyForKind: "Inference" },
  {
    path: "priorityClass",
    label: "Priority",
    type: "text",
    choices: ["very-low", "low", "medium-low", "medium", "medium-high", "high", "very-high"],
  },
  {
    path: "preemptibility",
    label: "Preemptibility",
    type: "text",
    choices: ["preemptible", "non-preemptible"],
  },
  { path: "nodePools", label: "Node pools", type: "list" },
  { path: "workingDir", label: "Working directory", type: "text" },
  { path: "environmentVariables", label: "Variables, as NAME=VALUE lines", type: "pairs" },
  { path: "labels", label: "Labels, as NAME=VALUE lines", type: "pairs" },
];

/** A companion has these fields too. It also has variables, which are merged one by one. */
const COMPANION_PATHS = SPEC_FIELDS.map((field) => field.path).filter((path) =>
  /^(image|command|args|workingDir|compute\.)/.test(path),
);

/**
 * For a field, the other field that it makes no sense without. A command and its arguments belong
 * together, and a portion is a portion of the requested GPUs.
 * @type {Record<string, string>}
 */
const DEPENDS_ON = {
  command: "args",
  args: "command",
  "compute.gpuPortionRequest": "compute.gpuDevicesRequest",
};

/** @param {string} kind */
export function fieldsForKind(kind) {
  return SPEC_FIELDS.filter((field) => !field.onlyForKind || field.onlyForKind === kind);
}

/**
 * Returns the value at a dotted path, or undefined if any part of the path is absent.
 * @param {any} spec
 * @param {string} path
 * @returns {any}
 */
export function getPath(spec, path) {
  return path.split(".").reduce((parent, name) => parent?.[name], spec);
}

/**
 * @param {any} spec
 * @param {string} path A dotted path of one or two parts.
 * @param {unknown} value
 */
function setPath(spec, path, value) {
  const [name, innerName] = path.split(".");
  spec[name] = innerName ? { ...spec[name], [innerName]: value } : value;
}

/**
 * @param {unknown} a
 * @param {unknown} b
 */
function isSameJson(a, b) {
  return JSON.stringify(a) === JSON.stringify(b);
}

/**
 * Returns the text that a field shows for a spec. The command's field includes the arguments, so
 * the arguments' field has text only if there is no command.
 * @param {any} spec A workload's spec, or a policy's defaults.
 * @param {string} path
 * @returns {string}
 */
export function fieldText(spec, path) {
  // A policy keeps the items of a list under `instances`.
  const value = getPath(spec, path)?.instances ?? getPath(spec, path);
  if (path === "command") {
    if (!value) return "";
    return `${formatCommandLine(value)} ${formatCommandLine(spec.args)}`.trim();
  }
  if (path === "args") return spec?.command ? "" : formatCommandLine(value);
  if (Array.isArray(value)) return path === "nodePools" ? value.join(", ") : formatItems(value);
  if (value === undefined || typeof value === "object") return "";
  return String(value);
}

/** @param {Bus.EnvironmentVariable[]} items Variables or labels. */
function formatItems(items) {
  const pairs = items.filter(isShownInForm).map(({ name, value }) => [name, value ?? ""]);
  return formatPairs(Object.fromEntries(pairs));
}

/**
 * Returns whether the form shows a variable or a label. One that has no literal value is not shown,
 * but a copy still keeps it.
 * @param {Bus.EnvironmentVariable} item
 */
function isShownInForm(item) {
  return !(item.secret || item.configMap || item.podFieldRef || item.sealed || item.exclude);
}

/**
 * The specs whose values the form started with.
 * @typedef {object} BaseSpecs
 * @property {Bus.WorkloadSpec} original The spec that is being copied, or an empty one.
 * @property {Bus.WorkloadSpec | null} [template]
 */

/**
 * Returns the original spec with the user's edits of these fields applied.
 * @param {SpecField[]} fields
 * @param {Record<string, string>} edits The text of each edited field, by its path.
 * @param {BaseSpecs} bases
 */
export function buildSpec(fields, edits, bases) {
  const spec = structuredClone(bases.original);
  // The command's field included the original's arguments, so its text replaces them too.
  if ("command" in edits && bases.original.command) delete spec.args;
  for (const field of fields) {
    if (field.path in edits) setPath(spec, field.path, parseField(field, edits[field.path], bases));
  }
  return spec;
}

/**
 * @param {SpecField} field
 * @param {string} text
 * @param {BaseSpecs} bases
 */
function parseField({ path, type }, text, bases) {
  if (type === "pairs") return parseItems(path, text, bases);
  const trimmed = text.trim();
  if (!trimmed) return undefined;
  if (type === "number") return Number(trimmed);
  if (type === "list") return trimmed.split(/[,\s]+/);
  return trimmed;
}

/**
 * Parses the variables or the labels.
 * @param {string} path
 * @param {string} text
 * @param {BaseSpecs} bases
 * @returns {Bus.EnvironmentVariable[]}
 */
function parseItems(path, text, { original, template }) {
  const pairs = path === "labels" ? parseLabels(text) : parsePairs(text);

  /** @param {Bus.WorkloadSpec | null | undefined} spec */
  function itemsNotInText(spec) {
    /** @type {Bus.EnvironmentVariable[]} */
    const items = getPath(spec, path) ?? [];
    return items.filter((item) => !Object.hasOwn(pairs, item.name ?? ""));
  }

  const hiddenItems = itemsNotInText(original).filter((item) => !isShownInForm(item));
  // The template would bring back an item that the user has deleted, unless the spec excludes it.
  const exclusions = itemsNotInText(template)
    .filter(isShownInForm)
    .map(({ name }) => ({ name, exclude: true }));
  const typedItems = Object.entries(pairs).map(([name, value]) => ({ name, value }));
  return [...hiddenItems, ...exclusions, ...typedItems];
}

/**
 * Returns the paths at which a companion differs from its workers. Edits leave those alone.
 * @param {Bus.WorkloadSpec} companion
 * @param {Bus.WorkloadSpec} workers
 */
export function independentPaths(companion, workers) {
  /** @param {string} path */
  function differs(path) {
    return !isSameJson(getPath(companion, path), getPath(workers, path));
  }

  return COMPANION_PATHS.filter(
    (path) => differs(path) || (path in DEPENDS_ON && differs(DEPENDS_ON[path])),
  );
}

/**
 * Returns a companion's spec with the workers' edits applied wherever it matched the workers.
 * @param {Bus.WorkloadSpec} companion
 * @param {Bus.WorkloadSpec} oldWorkers
 * @param {Bus.WorkloadSpec} newWorkers
 */
export function updateCompanion(companion, oldWorkers, newWorkers) {
  const spec = structuredClone(companion);
  const keptPaths = independentPaths(companion, oldWorkers);
  for (const path of COMPANION_PATHS) {
    const newValue = getPath(newWorkers, path);
    const isEdited = !isSameJson(getPath(oldWorkers, path), newValue);
    if (isEdited && !keptPaths.includes(path)) setPath(spec, path, newValue);
  }
  spec.environmentVariables = mergeVariables(
    companion.environmentVariables ?? [],
    oldWorkers.environmentVariables ?? [],
    newWorkers.environmentVariables ?? [],
  );
  return spec;
}

/**
 * Returns a companion's variables after an edit. It takes the workers' new variables, except under
 * the names for which it differed from the workers.
 * @param {Bus.EnvironmentVariable[]} companion
 * @param {Bus.EnvironmentVariable[]} oldWorkers
 * @param {Bus.EnvironmentVariable[]} newWorkers
 */
function mergeVariables(companion, oldWorkers, newWorkers) {
  const onlyInCompanion = difference(companion, oldWorkers);
  const onlyInWorkers = difference(oldWorkers, companion);
  const differingNames = new Set([...onlyInCompanion, ...onlyInWorkers].map(({ name }) => name));
  const shared = newWorkers.filter(({ name }) => !differingNames.has(name));
  return [...onlyInCompanion, ...shared];
}

/**
 * Returns the variables that have no exact match in `others`.
 * @param {Bus.EnvironmentVariable[]} variables
 * @param {Bus.EnvironmentVariable[]} others
 */
function difference(variables, others) {
  return variables.filter((variable) => !others.some((other) => isSameJson(variable, other)));
}
