// Assets and policies. But for credentials, they are written as manifests.

import { send } from "../bus.js";
import { h } from "../dom.js";
import { clock, readPairs, yaml } from "../format.js";
import { linkTo, param } from "../location.js";
import { ago, button, card, empty } from "../parts/basics.js";
import { complain, confirmed, editManifest, form, tell } from "../parts/dialog.js";
import { grid, table } from "../parts/table.js";
import { list, may, scopesFor } from "../view.js";

/**
 * By type: its kind in a manifest, the noun of its permissions, and an example to start from.
 * @type {Record<string, [string, string, object]>}
 */
const TYPES = {
  template: ["Template", "templates", { spec: { image: "trainer:1", compute: { gpuDevicesRequest: 1 } } }],
  environment: ["Environment", "environments", { spec: { image: "trainer:1", command: "python train.py" } }],
  "compute-resource": [
    "ComputeResource",
    "compute-resources",
    { spec: { compute: { gpuDevicesRequest: 1, cpuCoreRequest: 8 } } },
  ],
  "data-source": [
    "DataSource",
    "data-sources",
    { spec: { storage: { nfs: [{ server: "filer", path: "/export", mountPath: "/data" }] } } },
  ],
  "config-map": ["ConfigMap", "data-sources", { data: { "settings.yaml": "rate: 0.1" } }],
  volume: ["Volume", "pvc-assets", {}],
  credential: ["", "credentials", {}],
};

/** @type {(text: string) => string} */
const base64 = (text) => btoa(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(""));

/** @type {(old?: Bus.AssetView) => Promise<void>} */
async function setCredential(old) {
  const places = old ? [old.scope ?? ""] : ["", ...(await scopesFor("credentials:create"))];
  /** @type {import("../parts/dialog.js").Field[]} */
  const fields = [
    { name: "name", label: "Name", value: old?.name, more: { required: true, readonly: Boolean(old) } },
    { name: "scope", label: "Scope", options: places, more: { placeholder: "Yours alone" } },
    { name: "type", label: "Type", options: old ? [old.credentialType] : ["generic", "registry", "access-key"] },
    {
      name: "values",
      label: "Values, as KEY=VALUE lines",
      kind: "lines",
      hint: `They are never shown again.${old ? " Keys that you leave out stay." : ""}`,
    },
  ];
  form(old ? `Edit ${old.name}` : "New credential", fields, "Save", ({ text }) => {
    const values = Object.fromEntries(
      Object.entries(readPairs(text("values"))).map(([key, value]) => [key, base64(value)]),
    );
    const name = text("scope") || text("name").startsWith("my/") ? text("name") : `my/${text("name")}`;
    return send({ setCredential: { name, scope: text("scope"), type: text("type"), values, update: Boolean(old) } });
  });
}

/**
 * Only one that is described has its variables' values.
 * @type {(asset: Bus.AssetView) => Promise<{manifest: object, version: number}>}
 */
async function manifestOf({ type, name, scope }) {
  const [{ description, spec, data, volume, version }] = (await list(type, { name, scope: scope ?? "" })).assets ?? [];
  const contents = { spec, data: type === "config-map" ? data : null, storageClass: volume?.storageClass };
  return { manifest: { kind: TYPES[type][0], name, scope, description: description || null, ...contents }, version };
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function assets() {
  const types = Object.keys(TYPES).filter((own) => may(`${TYPES[own][1]}:read`));
  const type = types.find((own) => own === param("type")) ?? types[0];
  if (!type) return { body: card(null, empty("You may see no assets.")) };
  const [[kind, noun, example], what] = [TYPES[type], type.replace("-", " ")];
  const create = async () =>
    editManifest(`New ${what}`, { kind, name: "", scope: (await scopesFor(`${noun}:create`)).at(-1), ...example });
  const actions = (/** @type {Bus.AssetView} */ own) => {
    const allows = (/** @type {string} */ verb) =>
      own.scope ? may(`${noun}:${verb}`, own.lineage) : may("access-keys:create");
    const edit = () =>
      kind
        ? manifestOf(own).then(({ manifest, version }) => editManifest(`Edit ${own.name}`, manifest, version), complain)
        : setCredential(own);
    const show = () => manifestOf(own).then(({ manifest }) => tell(own.name, h("pre", null, yaml(manifest))), complain);
    return [
      allows("update") ? button("Edit", edit) : kind && button("Show", show),
      allows("delete") &&
        confirmed("Delete", own.name, "No unfinished workload may still use it.", {
          deleteAsset: { type, name: own.name, scope: own.scope ?? "" },
        }),
    ];
  };
  const holds = (/** @type {Bus.AssetView} */ own) =>
    own.keys.join(", ") ||
    own.volume?.storageClass ||
    own.spec?.image ||
    yaml(own.spec?.compute ?? own.spec?.storage ?? "").replace(/\s+/g, " ");
  const tabs = types.map((own) =>
    h(
      "a",
      { href: linkTo("/assets", { type: own }), "aria-current": own === type && "page" },
      `${own.replace("-", " ")}s`,
    ),
  );
  const rows = table({
    what: `${what}s`,
    rows: (await list(type)).assets ?? [],
    none: `There is no ${what} yet. Workloads can use those of their project, or of any scope above it.`,
    actions,
    columns: [
      ["Name", (own) => own.name],
      ["Scope", (own) => own.scope ?? "yours alone"],
      ["Holds", holds, (own) => h("span.clipped", null, holds(own))],
      ["Description", (own) => own.description],
      ["Created by", (own) => own.createdBy],
      ["Changed", (own) => clock(own.updatedAt), (own) => ago(own.updatedAt)],
    ],
  });
  return {
    body: [h("nav.tabs", { "aria-label": "Types" }, tabs), rows],
    tools: may(`${noun}:create`) && button(`New ${what}`, kind ? create : () => setCredential(), "primary"),
  };
}

/** @type {(policy: Bus.PolicyView) => Promise<void>} */
async function showEffective({ scope, workloadKind }) {
  const [{ settings }] = (await list("policy", { scope, name: workloadKind, effective: true })).policies ?? [];
  const rows = grid(settings, [
    ["Field", (own) => [own.section, own.field].filter(Boolean).join(": ")],
    ["Rule", (own) => own.rule],
    ["Value", (own) => JSON.stringify(own.value)],
    ["From", (own) => own.source],
  ]);
  tell(`${workloadKind} in ${scope}`, rows);
}

/** @type {(policy: Bus.PolicyView) => Promise<void>} */
async function editPolicy({ scope, workloadKind }) {
  const [{ defaults, rules, imposedAssets, version }] =
    (await list("policy", { scope, name: workloadKind })).policies ?? [];
  editManifest("Edit policy", { kind: "Policy", scope, workloadKind, defaults, rules, imposedAssets }, version);
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function policies() {
  const example = {
    workloadKind: "Training",
    defaults: { compute: { gpuDevicesRequest: 1 } },
    rules: { compute: { gpuDevicesRequest: { max: 8 } } },
  };
  const create = async () =>
    editManifest("New policy", { kind: "Policy", scope: (await scopesFor("policies:create")).at(-1), ...example });
  const fieldsOf = (/** @type {Bus.PolicyView} */ own) =>
    [...new Set(own.settings.map((setting) => setting.field))].join(", ");
  const body = table({
    what: "policies",
    rows: (await list("policy")).policies ?? [],
    none: "There is no policy yet. One gives workloads defaults, and sets limits to what they may ask for.",
    columns: [
      ["Scope", (own) => own.scope],
      ["Kind", (own) => own.workloadKind],
      ["Fields", fieldsOf, (own) => h("span.clipped", null, fieldsOf(own))],
      ["Created by", (own) => own.createdBy],
      ["Changed", (own) => own.updatedAt && clock(own.updatedAt), (own) => ago(own.updatedAt)],
    ],
    actions: (own) => [
      button("What holds", () => showEffective(own).catch(complain)),
      may("policies:update", own.lineage) && button("Edit", () => editPolicy(own).catch(complain)),
      may("policies:delete", own.lineage) &&
        confirmed("Delete", "this policy", "Workloads that have been submitted keep what it gave them.", {
          deleteAsset: { type: "policy", name: own.workloadKind.toLowerCase(), scope: own.scope },
        }),
    ],
  });
  return { body, tools: may("policies:create") && button("New policy", create, "primary") };
}
