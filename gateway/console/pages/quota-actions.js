// The buttons and forms that create, edit and delete projects and departments.

import { send } from "../bus.js";
import { param } from "../location.js";
import { confirmButton } from "../parts/action-buttons.js";
import { button } from "../parts/basics.js";
import { showForm } from "../parts/form.js";
import { editManifest } from "../parts/manifest-editor.js";
import { queueType } from "../parts/quota-field.js";
import { departmentLineage, listDepartments, listNodePools, may } from "../view.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Queue} from "../parts/quota-field.js" */

export async function showNewProjectForm() {
  const [departments, pools] = await Promise.all([listDepartments(), listNodePools()]);
  const departmentNames = departments
    .filter((department) => may("project:create", departmentLineage(department)))
    .map((department) => department.name);
  /** @type {Field[]} */
  const fields = [
    { name: "name", label: "Name", attributes: { required: true } },
    { name: "department", label: "Department", options: departmentNames },
    {
      name: "gpus",
      label: "GPU quota",
      kind: "number",
      hint: "It always gets this many, and may borrow more.",
      attributes: { min: 0 },
    },
    {
      name: "pool",
      label: "In the node pool",
      options: pools.map((pool) => pool.name),
      value: param("pool") || "default",
    },
  ];
  showForm("New project", fields, "Create", (values) => {
    const gpus = values.number("gpus");
    /** @type {Record<string, Bus.Quota>} */
    const quota = {};
    if (gpus !== undefined) quota[values.text("pool")] = { gpu: { deserved: gpus } };
    const applyProject = {
      name: values.text("name"),
      department: values.text("department"),
      quota,
      createOnly: true,
    };
    return send({ applyProject });
  });
}

export function showNewDepartmentForm() {
  /** @type {Field} */
  const nameField = {
    name: "name",
    label: "Name",
    hint: "Its quota is the sum of its projects', until you set one.",
    attributes: { required: true },
  };
  showForm("New department", [nameField], "Create", (values) =>
    send({ applyDepartment: { name: values.text("name"), createOnly: true } }),
  );
}

/**
 * @param {Queue} queue
 * @param {Bus.Lineage} lineage
 */
export function queueActions(queue, lineage) {
  const { name, version } = queue;
  const type = queueType(queue);
  const buttons = [];
  if (may(`${type}:update`, lineage)) {
    buttons.push(button("Edit", () => editManifest(`Edit ${name}`, toManifest(queue), version)));
  }
  const isDefaultDepartment = type === "department" && name === "default";
  if (may(`${type}:delete`, lineage) && !isDefaultDepartment) {
    const consequence = "Its assets, policies and access rules go with it.";
    const action =
      type === "project" ? { deleteProject: { name } } : { deleteDepartment: { name } };
    buttons.push(confirmButton("Delete", `${type} ${name}`, consequence, action));
  }
  return buttons;
}

/** @param {Queue} queue */
function toManifest(queue) {
  const { name, quota, schedulingRules } = queue;
  if ("department" in queue) {
    const { department, defaultNodePools, allow } = queue;
    return { kind: "Project", name, department, defaultNodePools, allow, quota, schedulingRules };
  }
  return { kind: "Department", name, quota, schedulingRules };
}
