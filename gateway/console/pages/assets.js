// The lists of assets, with one tab for each type. Credentials are edited in a form, and all other
// assets as manifests.

import { send } from "../bus.js";
import { h } from "../dom.js";
import { formatTime } from "../format.js";
import { pageUrl, param } from "../location.js";
import { parsePairs } from "../pairs.js";
import { confirmButton } from "../parts/action-buttons.js";
import { button, emptyCard, timeAgo } from "../parts/basics.js";
import { showError, showMessage } from "../parts/dialog.js";
import { showForm } from "../parts/form.js";
import { editManifest } from "../parts/manifest-editor.js";
import { dataTable } from "../parts/table.js";
import { list, may, permittedScopes } from "../view.js";
import { toYaml } from "../yaml.js";

/** @import {Field} from "../parts/form.js" */
/** @import {Page} from "../routes.js" */

/**
 * @typedef {object} AssetType
 * @property {string} permissionNoun The part of its permissions before the colon.
 * @property {string} [manifestKind] Its `kind` in a manifest. Credentials have no manifest.
 * @property {object} [example] What the manifest of a new asset starts with.
 */

/** @type {Record<string, AssetType>} */
const ASSET_TYPES = {
  template: {
    permissionNoun: "templates",
    manifestKind: "Template",
    example: { spec: { image: "trainer:1", compute: { gpuDevicesRequest: 1 } } },
  },
  environment: {
    permissionNoun: "environments",
    manifestKind: "Environment",
    example: { spec: { image: "trainer:1", command: "python train.py" } },
  },
  "compute-resource": {
    permissionNoun: "compute-resources",
    manifestKind: "ComputeResource",
    example: { spec: { compute: { gpuDevicesRequest: 1, cpuCoreRequest: 8 } } },
  },
  "data-source": {
    permissionNoun: "data-sources",
    manifestKind: "DataSource",
    example: {
      spec: { storage: { nfs: [{ server: "filer", path: "/export", mountPath: "/data" }] } },
    },
  },
  "config-map": {
    permissionNoun: "data-sources",
    manifestKind: "ConfigMap",
    example: { data: { "settings.yaml": "rate: 0.1" } },
  },
  volume: { permissionNoun: "pvc-assets", manifestKind: "Volume" },
  credential: { permissionNoun: "credentials" },
};

/** The name of a credential that belongs to a user rather than to a scope starts with this. */
const PERSONAL_PREFIX = "my/";

/** @returns {Promise<Page>} */
export async function assetsPage() {
  const readableTypes = Object.keys(ASSET_TYPES).filter((type) => may(permission(type, "read")));
  if (readableTypes.length === 0) return { body: emptyCard("You may see no assets.") };
  const type = readableTypes.includes(param("type")) ? param("type") : readableTypes[0];
  const label = typeLabel(type);
  const tabs = typeTabs(readableTypes, type);

  const { assets = [] } = await list(type);
  const table = dataTable({
    name: `${label}s`,
    rows: assets,
    emptyMessage:
      `There is no ${label} yet. ` +
      "Workloads can use those of their project, or of any scope above it.",
    columns: [
      { label: "Name", value: (asset) => asset.name },
      { label: "Scope", value: (asset) => asset.scope ?? "yours alone" },
      {
        label: "Holds",
        value: summarizeContents,
        render: (asset) => h("span.clipped", null, summarizeContents(asset)),
      },
      { label: "Description", value: (asset) => asset.description },
      { label: "Created by", value: (asset) => asset.createdBy },
      {
        label: "Changed",
        value: (asset) => formatTime(asset.updatedAt),
        render: (asset) => timeAgo(asset.updatedAt),
      },
    ],
    actions: (asset) => assetActions(type, asset),
  });
  const mayCreate = may(permission(type, "create"));
  return {
    body: [tabs, table],
    tools: mayCreate && button(`New ${label}`, () => createAsset(type), "primary"),
  };
}

/**
 * @param {string} type
 * @param {string} verb
 */
function permission(type, verb) {
  return `${ASSET_TYPES[type].permissionNoun}:${verb}`;
}

/** @param {string} type */
function typeLabel(type) {
  return type.replace("-", " ");
}

/**
 * @param {string[]} types
 * @param {string} currentType
 */
function typeTabs(types, currentType) {
  const tabs = types.map((type) => {
    const href = pageUrl("/assets", { type });
    return h("a", { href, "aria-current": type === currentType && "page" }, `${typeLabel(type)}s`);
  });
  return h("nav.tabs", { "aria-label": "Types" }, tabs);
}

/** @param {Bus.AssetView} asset */
function summarizeContents({ keys, volume, spec }) {
  const keyNames = keys.join(", ");
  if (keyNames) return keyNames;
  if (volume?.storageClass) return volume.storageClass;
  if (spec?.image) return spec.image;
  return toYaml(spec?.compute ?? spec?.storage ?? "").replace(/\s+/g, " ");
}

/**
 * @param {string} type
 * @param {Bus.AssetView} asset
 */
function assetActions(type, asset) {
  /** @param {"update" | "delete"} verb */
  function mayChange(verb) {
    // An asset without a scope is personal, and takes the same permission as a personal access key.
    if (!asset.scope) return may("access-keys:create");
    return may(permission(type, verb), asset.lineage);
  }

  const hasManifest = Boolean(ASSET_TYPES[type].manifestKind);
  const buttons = [];
  if (mayChange("update")) {
    const edit = hasManifest ? editAssetManifest : showCredentialForm;
    buttons.push(button("Edit", () => edit(asset).catch(showError)));
  } else if (hasManifest) {
    buttons.push(button("Show", () => showAssetManifest(asset).catch(showError)));
  }
  if (mayChange("delete")) {
    const consequence = "No unfinished workload may still use it.";
    const deleteAsset = { type, name: asset.name, scope: asset.scope ?? "" };
    buttons.push(confirmButton("Delete", asset.name, consequence, { deleteAsset }));
  }
  return buttons;
}

/** @param {string} type */
async function createAsset(type) {
  const { manifestKind, example } = ASSET_TYPES[type];
  if (!manifestKind) {
    await showCredentialForm();
    return;
  }
  const scopes = await permittedScopes(permission(type, "create"));
  const manifest = { kind: manifestKind, name: "", scope: scopes.at(-1), ...example };
  editManifest(`New ${typeLabel(type)}`, manifest);
}

/**
 * Fetches an asset again by its name, because a list of assets leaves out the values of environment
 * variables.
 * @param {Bus.AssetView} listedAsset
 */
async function fetchManifest({ type, name, scope }) {
  const { assets = [] } = await list(type, { name, scope: scope ?? "" });
  const { description, spec, data, volume, version } = assets[0];
  const manifest = {
    kind: ASSET_TYPES[type].manifestKind,
    name,
    scope,
    description: description || null,
    spec,
    data: type === "config-map" ? data : null,
    storageClass: volume?.storageClass,
  };
  return { manifest, version };
}

/** @param {Bus.AssetView} asset */
async function editAssetManifest(asset) {
  const { manifest, version } = await fetchManifest(asset);
  editManifest(`Edit ${asset.name}`, manifest, version);
}

/** @param {Bus.AssetView} asset */
async function showAssetManifest(asset) {
  const { manifest } = await fetchManifest(asset);
  showMessage(asset.name, h("pre", null, toYaml(manifest)));
}

/** @param {Bus.AssetView} [existing] The credential to edit. Without one, the form creates one. */
async function showCredentialForm(existing) {
  // The empty scope stands for a personal credential.
  const scopes = existing
    ? [existing.scope ?? ""]
    : ["", ...(await permittedScopes("credentials:create"))];
  const types = existing ? [existing.credentialType] : ["generic", "registry", "access-key"];
  let hint = "They are never shown again.";
  if (existing) hint += " Keys that you leave out stay.";
  /** @type {Field[]} */
  const fields = [
    {
      name: "name",
      label: "Name",
      value: existing?.name,
      attributes: { required: true, readonly: Boolean(existing) },
    },
    { name: "scope", label: "Scope", options: scopes, attributes: { placeholder: "Yours alone" } },
    { name: "type", label: "Type", options: types },
    { name: "values", label: "Values, as KEY=VALUE lines", kind: "multiline", hint },
  ];
  showForm(existing ? `Edit ${existing.name}` : "New credential", fields, "Save", (values) => {
    const scope = values.text("scope");
    let name = values.text("name");
    if (!scope && !name.startsWith(PERSONAL_PREFIX)) name = PERSONAL_PREFIX + name;
    const pairs = Object.entries(parsePairs(values.text("values")));
    const setCredential = {
      name,
      scope,
      type: values.text("type"),
      values: Object.fromEntries(pairs.map(([key, value]) => [key, toBase64(value)])),
      update: Boolean(existing),
    };
    return send({ setCredential });
  });
}

/**
 * Encodes the UTF-8 bytes of a text. `btoa` alone accepts only characters up to U+00FF.
 * @param {string} text
 */
function toBase64(text) {
  const bytes = new TextEncoder().encode(text);
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}
