// One quota or limit in the table of quotas, which is changed by typing over it.

import { send, sendExpecting } from "../bus.js";
import { h } from "../dom.js";
import { exactBytes } from "../format.js";
import { complain, tellNotes } from "./dialog.js";

/**
 * @typedef {object} Term
 * @property {Bus.ProjectView | Bus.DepartmentView} queue
 * @property {string} pool
 * @property {"gpu" | "cpu" | "memory"} resource
 * @property {"deserved" | "limit"} field
 */

const UNLIMITED = "unlimited";

/** @type {(term: Term) => "project" | "department"} */
const typeOf = ({ queue }) => ("department" in queue ? "project" : "department");

/**
 * A department without a quota of its own has the sum of its projects'.
 * @type {(term: Term) => boolean}
 */
const canBeSum = (term) => typeOf(term) === "department" && term.field === "deserved";

/** @type {(term: Term, typed: string) => Promise<Bus.ActionResult[]>} */
async function save(term, typed) {
  const { queue, pool, resource, field } = term;
  if (!typed && canBeSum(term)) {
    const quota = structuredClone(queue.quota);
    delete quota[pool]?.[resource]?.deserved;
    const applyDepartment = { name: queue.name, quota, schedulingRules: queue.schedulingRules ?? undefined };
    return sendExpecting([{ applyDepartment }], [queue.version]);
  }
  const text = !typed || typed === UNLIMITED ? "-1" : typed;
  if (resource !== "memory" && !Number.isFinite(Number(text))) {
    throw new Error(`“${typed}” is no number; write it like 2 or 0.5.`);
  }
  const quota = { [resource]: { [field]: resource === "memory" ? text : Number(text) } };
  return send({ updateQuota: { type: typeOf(term), name: queue.name, nodePool: pool, quota } });
}

/**
 * The amount is null when it is unlimited. It is shown exactly, since it can be saved again.
 * @type {(term: Term, amount: number | null, isEditable: boolean) => import("../dom.js").Child}
 */
export function quotaField(term, amount, isEditable) {
  const { queue, pool, resource, field } = term;
  const exact = amount === null ? UNLIMITED : resource === "memory" ? exactBytes(amount) : String(amount);
  if (!isEditable) return amount === null ? h("span.quiet", null, exact) : exact;

  const isEmpty = canBeSum(term) ? queue.quota[pool]?.[resource]?.deserved === undefined : amount === null;
  const shown = isEmpty ? "" : exact;
  /** @param {Event} event */
  const restore = (event) => {
    const input = /** @type {HTMLInputElement} */ (event.target);
    delete input.dataset.typed;
    input.value = shown;
  };
  /** @param {Event} event */
  const oninput = (event) => {
    /** @type {HTMLInputElement} */ (event.target).dataset.typed = "yes";
  };
  /**
   * Only Enter counts: half of a number is another quota, and a smaller one may evict work.
   * @param {KeyboardEvent} event
   */
  const onkeydown = async (event) => {
    const input = /** @type {HTMLInputElement} */ (event.target);
    if (event.key === "Escape") restore(event);
    if (event.key !== "Enter" || !input.dataset.typed) return;
    delete input.dataset.typed;
    await save(term, input.value.trim()).then(tellNotes, (error) => {
      restore(event);
      complain(error);
    });
  };
  return h("input.inline", {
    value: shown,
    placeholder: canBeSum(term) ? (isEmpty ? `sum: ${exact}` : "sum") : UNLIMITED,
    inputmode: resource !== "memory" && "decimal",
    "aria-label": `${field === "limit" ? "Limit" : "Quota"} of ${typeOf(term)} ${queue.name}`,
    title: "Enter saves it",
    oninput,
    onkeydown,
    onblur: restore,
  });
}
