// The fields of the submit form that edit the spec.
//
// A field shows the user's edit, or else the value of the copied workload, or else that of the
// template. An empty field's placeholder shows what will be used instead. The project's policy may
// lock a field or limit its choices, and the field's hint says so.

import { h } from "../dom.js";
import { capitalize } from "../format.js";
import { formField } from "../parts/form.js";
import { fieldText, getPath } from "./submit-spec.js";

/** @import {Field} from "../parts/form.js" */
/** @import {SpecField} from "./submit-spec.js" */

/**
 * Everything that decides what the fields show.
 * @typedef {object} FieldContext
 * @property {Record<string, string>} edits The text of each edited field, by its path.
 * @property {Bus.WorkloadSpec} [originalSpec] The spec of the workload that is being copied.
 * @property {boolean} hasTemplate
 * @property {Bus.WorkloadSpec | null} [templateSpec] It is unset for a built-in template.
 * @property {Bus.WorkloadSpec} [previewSpec] The spec that the dry run resulted in.
 * @property {Bus.PolicyView} [policy] The effective policy for the project and the kind.
 * @property {string[]} poolNames
 */

const FULL_WIDTH_PATHS = ["image", "command", "args"];

/**
 * Returns a policy's settings for a field of the main spec, leaving out those for the separate spec
 * of a master or a leader.
 * @param {Bus.PolicyView | undefined} policy
 * @param {string} path
 */
function settingsFor(policy, path) {
  return (policy?.settings ?? []).filter((setting) => setting.field === path && !setting.section);
}

/**
 * @param {Bus.PolicyView | undefined} policy
 * @param {string} path
 */
export function isLocked(policy, path) {
  return settingsFor(policy, path).some(({ rule, value }) => rule === "canEdit" && value === false);
}

/**
 * @param {SpecField} field
 * @param {FieldContext} context
 */
export function specField(field, context) {
  const { path, label, type } = field;
  const { edits, policy, previewSpec } = context;
  const initial = initialText(field, context);
  // The arguments normally appear in the command's field.
  if (path === "args" && !initial && !(path in edits)) return h("div", { key: path, hidden: true });

  const settings = settingsFor(policy, path);
  const locked = isLocked(policy, path);
  const fallback = fallbackText(field, context);
  const value = locked ? fallback : (edits[path] ?? initial);
  const isMultiline = type === "pairs" || initial.includes("\n") || value.includes("\n");
  const choices = allowedChoices(settings) ?? field.choices;
  const example = path === "nodePools" ? context.poolNames.join(", ") : (field.placeholder ?? "");
  const itemsHint = type === "pairs" ? addedItemsHint(previewSpec, path, value) : "";

  /** @type {Field["kind"]} */
  let kind;
  if (type === "number") {
    kind = "number";
  } else if (isMultiline) {
    kind = "multiline";
  }
  const control = formField({
    name: path,
    label,
    kind,
    options: choices && ["", ...choices],
    value,
    hint: itemsHint + policyHint(settings),
    attributes: { placeholder: fallback || example, disabled: locked, rows: isMultiline && 3 },
  });
  return h("div", { key: path, class: widthClass(field) }, control);
}

/** @param {SpecField} field */
function widthClass({ path, type }) {
  if (FULL_WIDTH_PATHS.includes(path)) return "whole";
  return type === "pairs" ? "half" : null;
}

/**
 * Returns the text that a field has until the user edits it.
 * @param {SpecField} field
 * @param {FieldContext} context
 */
function initialText({ path, type }, { originalSpec, hasTemplate, templateSpec, previewSpec }) {
  // The preview shows what any template results in, even a built-in one. It cannot be used for the
  // variables and labels (type `pairs`), because it leaves out the variables' values and includes
  // the policy's labels.
  const usesPreview = hasTemplate && type !== "pairs";
  const specFromTemplate = usesPreview ? (previewSpec ?? templateSpec) : templateSpec;
  return fieldText(originalSpec, path) || fieldText(specFromTemplate, path);
}

/**
 * Returns the value that the workload gets if the field is empty or locked.
 * @param {SpecField} field
 * @param {FieldContext} context
 */
function fallbackText({ path, type }, { edits, previewSpec, policy }) {
  const policyDefault = fieldText(policy?.defaults, path);
  // For a field that the user has filled in, the preview only repeats what they typed.
  if (type === "pairs" || edits[path]) return policyDefault;
  return fieldText(previewSpec, path) || policyDefault;
}

/**
 * Returns the values to which the policy limits a field, or undefined if it has no such rule.
 * @param {Bus.SettingView[]} settings
 */
function allowedChoices(settings) {
  const setting = settings.find(({ rule }) => rule === "options");
  // An option is either a bare value or an object that holds one.
  const options = /** @type {{value?: unknown}[] | undefined} */ (setting?.value);
  return options?.map((option) => String(option.value ?? option));
}

/**
 * Names the variables or labels that the workload gets besides those in the field's text.
 * @param {Bus.WorkloadSpec | undefined} previewSpec
 * @param {string} path
 * @param {string} text
 */
function addedItemsHint(previewSpec, path, text) {
  /** @type {Bus.NamedValue[]} */
  const items = getPath(previewSpec, path) ?? [];
  const lines = text.split("\n");
  const addedNames = items
    .map((item) => item.name)
    .filter((name) => !lines.some((line) => line.startsWith(`${name}=`)));
  return addedNames.length > 0 ? `It also gets ${addedNames.join(", ")}. ` : "";
}

/**
 * Describes a field's settings, as in `At most 8 by the policy of project/vision`.
 * @param {Bus.SettingView[]} settings
 */
function policyHint(settings) {
  const described = settings.filter((setting) => describeSetting(setting) !== null);
  if (described.length === 0) return "";
  const descriptions = described.map(describeSetting).join(", ");
  const sources = [...new Set(described.map((setting) => setting.source))].join(" and ");
  return capitalize(`${descriptions} by the policy of ${sources}`);
}

/**
 * Returns a few words about a setting, or null if the hint does not mention it.
 * @param {Bus.SettingView} setting
 */
function describeSetting({ rule, value }) {
  switch (rule) {
    case "canEdit":
      return value === false ? "locked" : null;
    case "required":
      return value === true ? "required" : null;
    case "min":
      return `at least ${value}`;
    case "max":
      return `at most ${value}`;
    case "default":
      return "default";
    case "options":
      return "limited";
    default:
      return null;
  }
}
