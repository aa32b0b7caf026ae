// A form in which an object is created or edited as a YAML manifest.

import { NEW_OBJECT_VERSION, parseManifest, sendWithVersions } from "../bus.js";
import { toYaml } from "../yaml.js";
import { showForm } from "./form.js";

/** @import {Field} from "./form.js" */

/**
 * Opens the editor. It never overwrites anything that the user has not seen: the edited object
 * must be unchanged since it was read, and every other object in the text must be new.
 * @param {string} title
 * @param {object} manifest
 * @param {number} [version] The version of the object that is edited. It is unset for a new one.
 */
export function editManifest(title, manifest, version) {
  const originalText = `${toYaml(manifest)}\n`;
  /** @type {Field} */
  const field = {
    name: "manifest",
    label: "Manifest",
    kind: "multiline",
    value: originalText,
    hint: version
      ? "As for allot apply. Under another name it is created as a copy."
      : "As for allot apply.",
    attributes: { rows: 16 },
  };
  showForm(title, [field], "Apply", async (values) => {
    const actions = await parseManifest(values.text("manifest"));
    const originalActions = version ? await parseManifest(originalText) : [];
    const editedObjects = originalActions.map(objectKey);
    const versions = actions.map((action) =>
      version && editedObjects.includes(objectKey(action)) ? version : NEW_OBJECT_VERSION,
    );
    return sendWithVersions(actions, versions);
  });
}

/**
 * Returns a string that is equal for two actions only if they apply to the same object.
 * @param {Bus.Action} action
 */
function objectKey(action) {
  // An action has exactly one field, whose name says what kind of action it is.
  const [actionKind, body] = /** @type {[string, any]} */ (Object.entries(action)[0]);
  return JSON.stringify([actionKind, body.type, body.name, body.scope, body.workloadKind]);
}
