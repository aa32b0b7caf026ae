// One quota or limit in the table of quotas. The user changes it by typing over it.

import { send, sendWithVersions } from "../bus.js";
import { h, inputOf } from "../dom.js";
import { formatExactBytes } from "../format.js";
import { showError, showNotesOrClose } from "./dialog.js";

/** @import {Child} from "../dom.js" */

/** @typedef {Bus.ProjectView | Bus.DepartmentView} Queue */
/** @typedef {"gpu" | "cpu" | "memory"} Resource */

/**
 * Identifies one number in a queue's quota.
 * @typedef {object} QuotaSetting
 * @property {Queue} queue
 * @property {string} pool
 * @property {Resource} resource
 * @property {"deserved" | "limit"} field
 */

const UNLIMITED_LABEL = "unlimited";

/** The value that means "unlimited" in a command. */
const UNLIMITED_AMOUNT = "-1";

/** @param {Queue} queue */
export function queueType(queue) {
  return "department" in queue ? "project" : "department";
}

/**
 * A department that has no quota of its own gets the sum of its projects' quotas. Any other
 * setting is unlimited when its field is empty.
 * @param {QuotaSetting} setting
 */
function defaultsToSum({ queue, field }) {
  return queueType(queue) === "department" && field === "deserved";
}

/**
 * Resets a department's quota to the sum of its projects' quotas. `updateQuota` cannot remove a
 * value, so this replaces the whole department.
 * @param {QuotaSetting} setting
 */
function clearDepartmentQuota({ queue, pool, resource }) {
  const quota = structuredClone(queue.quota);
  delete quota[pool]?.[resource]?.deserved;
  const schedulingRules = queue.schedulingRules ?? undefined;
  const applyDepartment = { name: queue.name, quota, schedulingRules };
  return sendWithVersions([{ applyDepartment }], [queue.version]);
}

/**
 * @param {Resource} resource
 * @param {string} text
 */
function parseAmount(resource, text) {
  const amount = !text || text === UNLIMITED_LABEL ? UNLIMITED_AMOUNT : text;
  // A size has a unit, and the service parses it.
  if (resource === "memory") return amount;
  if (!Number.isFinite(Number(amount))) {
    throw new Error(`“${text}” is no number; write it like 2 or 0.5.`);
  }
  return Number(amount);
}

/**
 * Formats an amount without rounding it, because the user may save the text again.
 * @param {Resource} resource
 * @param {number | null} amount
 */
function formatAmount(resource, amount) {
  if (amount === null) return UNLIMITED_LABEL;
  return resource === "memory" ? formatExactBytes(amount) : String(amount);
}

/**
 * @param {QuotaSetting} setting
 * @param {string} text
 */
async function save(setting, text) {
  if (!text && defaultsToSum(setting)) return clearDepartmentQuota(setting);
  const { queue, pool, resource, field } = setting;
  const quota = { [resource]: { [field]: parseAmount(resource, text) } };
  return send({ updateQuota: { type: queueType(queue), name: queue.name, nodePool: pool, quota } });
}

/**
 * Returns the text of the field, and the placeholder that says what an empty field means.
 * @param {QuotaSetting} setting
 * @param {number | null} amount
 */
function fieldTexts(setting, amount) {
  const { queue, pool, resource } = setting;
  const text = formatAmount(resource, amount);
  if (!defaultsToSum(setting)) {
    return { value: amount === null ? "" : text, placeholder: UNLIMITED_LABEL };
  }
  const isSum = queue.quota[pool]?.[resource]?.deserved === undefined;
  if (isSum) return { value: "", placeholder: `sum: ${text}` };
  return { value: text, placeholder: "sum" };
}

/**
 * Shows an amount to a user who may not change it.
 * @param {Resource} resource
 * @param {number | null} amount It is null when it is unlimited.
 * @returns {Child}
 */
export function readOnlyQuota(resource, amount) {
  const text = formatAmount(resource, amount);
  return amount === null ? h("span.quiet", null, text) : text;
}

/**
 * Shows an amount in a field. Only Enter saves it, and leaving the field discards the edit, because
 * a half-typed number is a valid smaller quota that may evict workloads.
 * @param {QuotaSetting} setting
 * @param {number | null} amount It is null when it is unlimited.
 */
export function quotaField(setting, amount) {
  const { queue, resource, field } = setting;
  const { value, placeholder } = fieldTexts(setting, amount);

  /** @param {Event} event */
  function startEdit(event) {
    inputOf(event).dataset.typed = "yes";
  }

  /** @param {Event} event */
  function discardEdit(event) {
    const input = inputOf(event);
    delete input.dataset.typed;
    input.value = value;
  }

  /** @param {KeyboardEvent} event */
  async function handleKeyDown(event) {
    const input = inputOf(event);
    if (event.key === "Escape") discardEdit(event);
    if (event.key !== "Enter" || !input.dataset.typed) return;
    delete input.dataset.typed;
    try {
      showNotesOrClose(await save(setting, input.value.trim()));
    } catch (error) {
      discardEdit(event);
      showError(error);
    }
  }

  const fieldLabel = field === "limit" ? "Limit" : "Quota";
  return h("input.inline", {
    value,
    placeholder,
    inputmode: resource !== "memory" && "decimal",
    "aria-label": `${fieldLabel} of ${queueType(queue)} ${queue.name}`,
    title: "Enter saves it",
    oninput: startEdit,
    onkeydown: handleKeyDown,
    onblur: discardEdit,
  });
}
