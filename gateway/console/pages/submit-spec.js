// Between the fields of the submit form and the specs that are sent.

import { commandLine, pairLines, readLabels, readPairs } from "../format.js";

const PRIORITIES = ["very-low", "low", "medium-low", "medium", "medium-high", "high", "very-high"];

/**
 * A path in the spec, its label, how its text is read or else its choices, and the kinds that have it if not all do.
 * @typedef {[string, string, "text" | "number" | "list" | "pairs" | string[], string?]} SpecField
 */

/** @type {SpecField[]} */
export const FIELDS = [
  ["image", "Image", "text"],
  ["command", "Command", "text"],
  ["args", "Arguments", "text"],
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

/** Those of the fields that a master or a leader has too, but for the variables. */
const OF_A_POD = FIELDS.map(([path]) => path).filter((path) => /^(image|command|args|workingDir|compute\.)/.test(path));

/** @type {(spec: any, path: string) => any} */
export const at = (spec, path) => path.split(".").reduce((holder, name) => holder?.[name], spec);

/** @type {(spec: any, path: string, value: unknown) => void} */
function put(spec, path, value) {
  const [name, inner] = path.split(".");
  spec[name] = inner ? { ...spec[name], [inner]: value } : value;
}

/** @type {(a: unknown, b: unknown) => boolean} */
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/**
 * The field for the command has its arguments too. They have a field of their own only where there is no command.
 * @type {(spec: any, path: string) => string}
 */
export function textOf(spec, path) {
  // A policy has the items of a list under `instances`.
  const value = at(spec, path)?.instances ?? at(spec, path);
  if (path === "command") return value ? [value, spec.args].map(commandLine).join(" ").trim() : "";
  if (path === "args") return spec?.command ? "" : commandLine(value);
  if (!Array.isArray(value)) return typeof value === "object" ? "" : String(value ?? "");
  if (path === "nodePools") return value.join(", ");
  return pairLines(Object.fromEntries(value.filter(isPlain).map(({ name, value }) => [name, value ?? ""])));
}

/**
 * Whether the form shows this variable or label. One whose value comes from elsewhere goes along unseen.
 * @type {(item: Bus.EnvironmentVariable) => boolean}
 */
const isPlain = (item) => !(item.secret || item.configMap || item.podFieldRef || item.sealed || item.exclude);

/**
 * What the template has and the text no longer does is excluded, or it would come back.
 * @type {(path: string, text: string, original: any, template: any) => Bus.EnvironmentVariable[]}
 */
function itemsOf(path, text, original, template) {
  const pairs = path === "labels" ? readLabels(text) : readPairs(text);
  /** @type {(spec: any) => Bus.EnvironmentVariable[]} */
  const untyped = (spec) =>
    (at(spec, path) ?? []).filter((/** @type {Bus.NamedValue} */ item) => !Object.hasOwn(pairs, item.name ?? ""));
  return [
    ...untyped(original).filter((item) => !isPlain(item)),
    ...untyped(template)
      .filter(isPlain)
      .map(({ name }) => ({ name, exclude: true })),
    ...Object.entries(pairs).map(([name, value]) => ({ name, value })),
  ];
}

/**
 * The spec that is copied, if any, with what has been typed into these fields.
 * @type {(fields: SpecField[], typed: Record<string, string>, original: Bus.WorkloadSpec, template?: Bus.WorkloadSpec | null) => Bus.WorkloadSpec}
 */
export function specOf(fields, typed, original, template) {
  const spec = structuredClone(original);
  if ("command" in typed && original.command) delete spec.args;
  for (const [path, , reading] of fields.filter(([path]) => path in typed)) {
    const text = typed[path].trim();
    if (reading === "pairs") put(spec, path, itemsOf(path, typed[path], original, template));
    else if (!text) put(spec, path, undefined);
    else if (reading === "number") put(spec, path, Number(text));
    else put(spec, path, reading === "list" ? text.split(/[,\s]+/) : text);
  }
  return spec;
}

/**
 * The fields in which a master or a leader differs from its workers, and which an edit therefore leaves alone.
 * @type {(companion: Bus.WorkloadSpec, workers: Bus.WorkloadSpec) => string[]}
 */
export function pathsOfItsOwn(companion, workers) {
  const differs = (/** @type {string} */ path) => !same(at(companion, path), at(workers, path));
  // A program is changed with its arguments, and a portion is of the GPUs.
  /** @type {Record<string, string>} */
  const goesWith = { command: "args", args: "command", "compute.gpuPortionRequest": "compute.gpuDevicesRequest" };
  return OF_A_POD.filter((path) => differs(path) || (path in goesWith && differs(goesWith[path])));
}

/**
 * A copied master or leader, which follows the workers from `before` to `after` in all that it had in common with them.
 * @type {(companion: Bus.WorkloadSpec, before: Bus.WorkloadSpec, after: Bus.WorkloadSpec) => Bus.WorkloadSpec}
 */
export function following(companion, before, after) {
  const spec = structuredClone(companion);
  const kept = pathsOfItsOwn(companion, before);
  for (const path of OF_A_POD.filter((path) => !kept.includes(path))) {
    if (!same(at(before, path), at(after, path))) put(spec, path, at(after, path));
  }
  const [had, shared] = [companion.environmentVariables ?? [], before.environmentVariables ?? []];
  const ofItsOwn = had.filter((variable) => !shared.some((other) => same(variable, other)));
  const lacked = shared.filter((variable) => !had.some((other) => same(variable, other)));
  const isApart = (/** @type {Bus.EnvironmentVariable} */ { name }) =>
    [...ofItsOwn, ...lacked].some((other) => other.name === name);
  spec.environmentVariables = [
    ...ofItsOwn,
    ...(after.environmentVariables ?? []).filter((variable) => !isApart(variable)),
  ];
  return spec;
}
