// Form fields, and forms that open in the dialog.

import { h } from "../dom.js";
import { param } from "../location.js";
import { button, errorMessage, options } from "./basics.js";
import { closeDialog, showDialog, showNotesOrClose } from "./dialog.js";

/** @import {Child} from "../dom.js" */

/**
 * @typedef {object} Field
 * @property {string} name
 * @property {string} label
 * @property {"number" | "multiline" | "checkboxes"} [kind] By default a field is one line of text,
 *   or a drop-down list if it has options.
 * @property {string | number | string[] | null} [value]
 * @property {string[]} [options]
 * @property {Child} [hint]
 * @property {Record<string, unknown>} [attributes] Further attributes of the control.
 */

/**
 * Sends a form's command and returns the results. If it shows a dialog of its own, it returns
 * nothing, so that the dialog stays open.
 * @typedef {(values: FormValues) => Promise<Bus.ActionResult[] | undefined>} SubmitHandler
 */

/** @param {Field} field */
export function formField(field) {
  const hint = field.hint && h("small", null, field.hint);
  if (field.kind === "checkboxes") {
    return h("fieldset", null, h("legend", null, field.label), checkboxes(field), hint);
  }
  return h("label.field", null, field.label, control(field), hint);
}

/** @param {Field} field */
function checkboxes({ name, value, options: choices = [] }) {
  return choices.map((choice) => {
    const checked = Array.isArray(value) && value.includes(choice);
    const checkbox = h("input", { type: "checkbox", name, value: choice, checked });
    return h("label", null, checkbox, choice);
  });
}

/** @param {Field} field */
function control({ name, kind, value, options: choices, attributes }) {
  const props = {
    name,
    value: value ?? choices?.[0] ?? "",
    autocomplete: "off",
    spellcheck: "false",
    ...attributes,
  };
  if (choices) {
    // A `select` has no placeholder, so the placeholder labels the empty option.
    const emptyLabel = String(attributes?.placeholder ?? "");
    return h("select", props, options(choices, { "": emptyLabel }));
  }
  if (kind === "multiline") return h("textarea", { rows: 4, ...props });
  if (kind === "number") return h("input", { type: "number", step: "any", ...props });
  return h("input", props);
}

/** The values in a form's fields at the time that it was submitted. */
export class FormValues {
  /** @param {SubmitEvent} event */
  constructor(event) {
    this.data = new FormData(/** @type {HTMLFormElement} */ (event.target));
  }

  /**
   * Returns a field's text without the white space around it.
   * @param {string} name
   */
  text(name) {
    return String(this.data.get(name) ?? "").trim();
  }

  /**
   * Returns a field's number, or undefined if the field is empty.
   * @param {string} name
   */
  number(name) {
    const text = this.text(name);
    return text ? Number(text) : undefined;
  }

  /**
   * Returns the values of the checkboxes of this name that are checked.
   * @param {string} name
   */
  checked(name) {
    return this.data.getAll(name).map(String);
  }
}

/**
 * Opens a form in the dialog. If `submit` throws, the form shows the error and keeps its values.
 * @param {string} title
 * @param {(Field | string)[]} contents A string is shown as a paragraph.
 * @param {string} submitLabel
 * @param {SubmitHandler} submit
 */
export function showForm(title, contents, submitLabel, submit) {
  const key = Symbol();
  const fields = contents.map((item) =>
    typeof item === "string" ? h("p", null, item) : formField(item),
  );
  const isDestructive = /^(Delete|Drain)/.test(submitLabel);

  /** @param {{isBusy: boolean, error?: unknown}} state */
  function renderForm({ isBusy, error }) {
    const submitProps = { class: isDestructive ? "danger" : "primary", disabled: isBusy };
    const form = h(
      "form",
      { onsubmit: handleSubmit },
      fields,
      h("div", null, Boolean(error) && errorMessage(error)),
      h(".buttons", null, button("Cancel", closeDialog), h("button", submitProps, submitLabel)),
    );
    showDialog(key, title, form);
  }

  /** @param {SubmitEvent} event */
  async function handleSubmit(event) {
    event.preventDefault();
    renderForm({ isBusy: true });
    try {
      if (param("at")) {
        throw new Error(
          "The page has gone to the past, where nothing can be changed; go back to now.",
        );
      }
      const results = await submit(new FormValues(event));
      if (results) showNotesOrClose(results);
    } catch (error) {
      renderForm({ isBusy: false, error });
    }
  }

  renderForm({ isBusy: false });
}
