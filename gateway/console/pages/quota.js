// Each department's and project's quota, fair share, holding and demand, on one bar.

import { send } from "../bus.js";
import { h } from "../dom.js";
import { bytes, number } from "../format.js";
import { linkTo, param } from "../location.js";
import { button, card, empty, filter, projectColours } from "../parts/basics.js";
import { confirmed, editManifest, form } from "../parts/dialog.js";
import { quotaField } from "../parts/quota-field.js";
import { departments, inCluster, may, placeOfDepartment, placeOfProject, pools, projects } from "../view.js";

/** @import {Child, Described} from "../dom.js" */

/** @typedef {Bus.ProjectView | Bus.DepartmentView} Queue */
/** @typedef {"gpu" | "cpu" | "memory"} Resource */

const NOTHING = { quota: 0, limit: null, fairShare: 0, held: 0, waiting: 0 };

/** @type {(pool: string, gpus: number | undefined) => Record<string, Bus.Quota>} */
const quotaOf = (pool, gpus) => (gpus === undefined ? {} : { [pool]: { gpu: { deserved: gpus } } });

export async function newProject() {
  const [homes, known] = await Promise.all([departments(), pools()]);
  const names = homes.filter((own) => may("project:create", placeOfDepartment(own))).map((own) => own.name);
  const fields = /** @type {import("../parts/dialog.js").Field[]} */ ([
    { name: "name", label: "Name", more: { required: true } },
    { name: "department", label: "Department", options: names },
    {
      name: "gpus",
      label: "GPU quota",
      kind: "number",
      hint: "It always gets this many, and may borrow more.",
      more: { min: 0 },
    },
    {
      name: "pool",
      label: "In the node pool",
      options: known.map((own) => own.name),
      value: param("pool") || "default",
    },
  ]);
  form("New project", fields, "Create", ({ text, number: read }) =>
    send({
      applyProject: {
        name: text("name"),
        department: text("department"),
        quota: quotaOf(text("pool"), read("gpus")),
        createOnly: true,
      },
    }),
  );
}

function newDepartment() {
  const fields = [
    {
      name: "name",
      label: "Name",
      hint: "Its quota is the sum of its projects', until you set one.",
      more: { required: true },
    },
  ];
  form("New department", fields, "Create", ({ text }) =>
    send({ applyDepartment: { name: text("name"), createOnly: true } }),
  );
}

/** @type {(standing: Bus.Standing, most: number, colour: string, show: (value: number) => string) => Described} */
function bar({ quota: promised, fairShare, held, waiting }, most, colour, show) {
  const along = (/** @type {number} */ value) => `${Math.min(100, (100 * value) / most)}%`;
  const within = Math.min(held, promised ?? held);
  const label = `Quota ${promised === null ? "unlimited" : show(promised)}, fair share ${show(fairShare)}, held ${show(held)}, waiting ${show(waiting)}`;
  return h(
    ".bar",
    { role: "img", "aria-label": label, title: label, style: { "--own": colour } },
    h(
      ".fill",
      null,
      h("i.within", { style: { width: along(within) } }),
      h("i.over", { style: { width: along(held - within) } }),
      h("i.wanted", { style: { width: along(waiting) } }),
    ),
    h("i.share", { style: { left: along(fairShare) } }),
    promised !== null && h("i.promise", { style: { left: along(promised) } }),
  );
}

/** @type {(queue: Queue, place: Bus.Lineage) => Child} */
function actions(queue, place) {
  const { name, quota: stated, schedulingRules, version } = queue;
  const isProject = "department" in queue;
  const [noun, kind] = isProject ? ["project", "Project"] : ["department", "Department"];
  const more = isProject && {
    department: queue.department,
    defaultNodePools: queue.defaultNodePools,
    allow: queue.allow,
  };
  const remove = isProject ? { deleteProject: { name } } : { deleteDepartment: { name } };
  return [
    may(`${noun}:update`, place) &&
      button("Edit", () =>
        editManifest(`Edit ${name}`, { kind, name, ...more, quota: stated, schedulingRules }, version),
      ),
    may(`${noun}:delete`, place) &&
      (isProject || name !== "default") &&
      confirmed("Delete", `${noun} ${name}`, "Its assets, policies and access rules go with it.", remove),
  ];
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function quota() {
  const [homes, all, known] = await Promise.all([departments(), projects(), pools()]);
  const [pool, colourOf] = [param("pool") || "default", projectColours(all)];
  const resource = /** @type {Resource[]} */ (["cpu", "memory"]).find((own) => own === param("resource")) ?? "gpu";
  const show = resource === "memory" ? bytes : number;
  /** @type {(queue: Queue) => Bus.Standing} */
  const standingOf = (queue) => queue.queues.find((own) => own.nodePool === pool)?.[resource] ?? NOTHING;
  // A long queue must not shrink all else to nothing, so it may run off the end.
  const ends = [...homes, ...all].map(standingOf).map((own) => Math.max(own.quota ?? 0, own.fairShare, own.held));
  const most = Math.max(1, ...ends) * 1.25;

  /** @type {(queue: Queue, place: Bus.Lineage) => Described} */
  const row = (queue, place) => {
    const [type, own] = ["department" in queue ? "project" : "department", standingOf(queue)];
    /** @type {(field: "deserved" | "limit", value: number | null) => Child} */
    const amount = (field, value) => quotaField({ queue, pool, resource, field }, value, may(`${type}:update`, place));
    const name =
      type === "project" && may("workloads:read", place)
        ? h("a", { href: linkTo("/workloads", { project: queue.name }) }, queue.name)
        : queue.name;
    const figures = [
      amount("deserved", own.quota),
      amount("limit", own.limit),
      show(own.fairShare),
      show(own.held),
      show(own.waiting),
    ];
    return h(
      "tr",
      { class: type, key: queue.id },
      h("th", { scope: "row" }, name),
      h("td.wide", null, bar(own, most, type === "project" ? colourOf(queue.name) : "var(--other)", show)),
      figures.map((figure) => h("td.number", null, figure)),
      h("td.actions", null, actions(queue, place)),
    );
  };
  const projectRow = (/** @type {Bus.ProjectView} */ own) => row(own, placeOfProject(own));
  const rows = [
    homes.map((home) => [
      row(home, placeOfDepartment(home)),
      all.filter((own) => own.departmentId === home.id).map(projectRow),
    ]),
    all.filter((own) => !homes.some((home) => home.id === own.departmentId)).map(projectRow),
  ];
  const signs = {
    within: "held within quota",
    over: "borrowed",
    wanted: "waiting",
    promise: "quota",
    share: "fair share",
  };
  const legend = h(
    "span.legend.bars",
    null,
    Object.entries(signs).map(([sign, text]) => h("span", null, h("i", { class: sign }), text)),
  );
  const head = h(
    "tr",
    null,
    h("th", null, "Name"),
    h("th", null, "Standing"),
    ["Quota", "Limit", "Fair share", "Held", "Waiting"].map((own) => h("th.number", null, own)),
    h("th", { "aria-label": "Actions" }),
  );
  const others = known.map((own) => own.name).filter((name) => name !== "default");
  return {
    tools: [
      may("department:create", inCluster()) && button("New department", newDepartment),
      may("project:create") && button("New project", newProject, "primary"),
    ],
    body: [
      h(
        ".toolbar",
        null,
        filter("pool", "Node pool", "default pool", others),
        filter("resource", "Resource", "gpu", ["cpu", "memory"]),
        h(".spacer"),
        legend,
      ),
      all.length + homes.length
        ? h(
            "section.card.flush",
            null,
            h(".scroll", null, h("table.quota", null, h("thead", null, head), h("tbody", null, rows))),
          )
        : card(null, empty("There is no project yet.")),
    ],
  };
}
