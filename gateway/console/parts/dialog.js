// The one modal dialog: forms, confirmations, and secrets that are shown once.

import { readManifest, send, sendExpecting } from "../bus.js";
import { draw, h } from "../dom.js";
import { sentence, yaml } from "../format.js";
import { param } from "../location.js";
import { button, options, problem } from "./basics.js";

/** @import {Child, Children, Described} from "../dom.js" */

/**
 * @typedef {object} Field
 * @property {string} name
 * @property {string} label
 * @property {"number" | "lines" | "checks"} [kind] One line of text when unset, or a choice if it has options.
 * @property {string | number | string[] | null} [value]
 * @property {string[]} [options]
 * @property {Child} [hint]
 * @property {Record<string, unknown>} [more] Further attributes.
 */

const dialog = () => /** @type {HTMLDialogElement} */ (document.getElementById("dialog"));
export const close = () => dialog().close();

/** @type {(field: Field) => Described} */
export function field({ name, label, kind, value, options: choices, hint, more }) {
  const note = hint && h("small", null, hint);
  if (kind === "checks") {
    const isChosen = (/** @type {string} */ own) => Array.isArray(value) && value.includes(own);
    const box = (/** @type {string} */ own) =>
      h("input", { type: "checkbox", name, value: own, checked: isChosen(own) });
    return h(
      "fieldset",
      null,
      h("legend", null, label),
      choices?.map((own) => h("label", null, box(own), own)),
      note,
    );
  }
  const props = { name, value: value ?? choices?.[0] ?? "", autocomplete: "off", spellcheck: "false", ...more };
  const control = choices
    ? h("select", props, options(choices, { "": String(more?.placeholder ?? "") }))
    : kind === "lines"
      ? h("textarea", { rows: 4, ...props })
      : h("input", { type: kind, step: kind && "any", ...props });
  return h("label.field", null, label, control, note);
}

/** What a form's fields hold. */
export class Filled {
  /** @param {HTMLFormElement} form */
  constructor(form) {
    this.data = new FormData(form);
  }

  /** @type {(name: string) => string} */
  text = (name) => String(this.data.get(name) ?? "").trim();

  /** @type {(name: string) => number | undefined} */
  number = (name) => (this.text(name) ? Number(this.text(name)) : undefined);

  /** @type {(name: string) => string[]} */
  all = (name) => this.data.getAll(name).map(String);
}

/** @type {(key: unknown, title: string, ...children: Children) => void} */
function show(key, title, ...children) {
  draw("dialog", h("div", { key }, h("h2", { id: "dialog-title" }, title), children));
  if (!dialog().open) dialog().showModal();
}

/** @type {(title: string, ...children: Children) => void} */
export const tell = (title, ...children) =>
  show({}, title, children, h(".buttons", null, h("button.primary", { onclick: close, autofocus: true }, "Close")));

/** @type {(title: string, secrets: Record<string, string>, ...more: Children) => void} */
export function reveal(title, secrets, ...more) {
  const lines = Object.entries(secrets).map(([label, own]) => h("p", null, label, h("code.secret", null, own)));
  tell(title, lines, more, h("p.quiet", null, "This is shown only now."));
}

/** @type {(results: Bus.ActionResult[]) => void} */
export function tellNotes(results) {
  const notes = results.flatMap((own) => own.notes ?? []).map((note) => h("p", null, `${sentence(note)}.`));
  if (notes.length) tell("Done, with a note", notes);
  else close();
}

/**
 * A refusal is shown in the form, which keeps what was typed. If `act` gives no results, it has shown its own.
 * @type {(title: string, body: (Field | string)[], verb: string, act: (filled: Filled) => Promise<Bus.ActionResult[] | undefined>) => void}
 */
export function form(title, body, verb, act) {
  const [key, fields] = [{}, body.map((own) => (typeof own === "string" ? h("p", null, own) : field(own)))];
  const tone = /^(Delete|Drain)/.test(verb) ? "danger" : "primary";
  /** @type {(isBusy: boolean, error?: unknown) => void} */
  const redraw = (isBusy, error) => {
    const buttons = h(".buttons", null, button("Cancel", close), h("button", { class: tone, disabled: isBusy }, verb));
    show(key, title, h("form", { onsubmit }, fields, h("div", null, Boolean(error) && problem(error)), buttons));
  };
  /** @param {SubmitEvent} event */
  async function onsubmit(event) {
    event.preventDefault();
    redraw(true);
    try {
      if (param("at")) throw new Error("The page has gone to the past, where nothing can be changed; go back to now.");
      const results = await act(new Filled(/** @type {HTMLFormElement} */ (event.target)));
      if (results) tellNotes(results);
    } catch (error) {
      redraw(false, error);
    }
  }
  redraw(false);
}

/** @type {(verb: string, what: string, consequence: string, action: Bus.Action) => Described} */
export const confirmed = (verb, what, consequence, action) =>
  button(verb, () => form(`${verb} ${what}?`, [consequence], verb, () => send(action)));

/** @type {(verb: string, action: Bus.Action) => Described} */
export function atOnce(verb, action) {
  /** @param {MouseEvent} event */
  const onclick = (event) => {
    // By the second click of a double click, the button may have become its opposite.
    if (event.detail <= 1) send(action).then(tellNotes, complain);
  };
  return h("button", { type: "button", onclick }, verb);
}

/** @type {(error: unknown) => void} */
export const complain = (error) => tell("That did not work", problem(error));

/**
 * What tells the object of an action from all others.
 * @type {(action: Bus.Action) => string}
 */
function identityOf(action) {
  const [[verb, { type, name, scope, workloadKind }]] = /** @type {[string, any][]} */ (Object.entries(action));
  return JSON.stringify([verb, type, name, scope, workloadKind]);
}

/**
 * With a version, the manifest is of an object that exists, and is applied only if nobody has changed that since. Any
 * other object in the text has to be new, so nothing is overwritten.
 * @type {(title: string, manifest: object, version?: number) => void}
 */
export function editManifest(title, manifest, version) {
  const shown = `${yaml(manifest)}\n`;
  const hint = version ? "As for allot apply. Under another name it is created as a copy." : "As for allot apply.";
  /** @type {Field} */
  const text = { name: "manifest", label: "Manifest", kind: "lines", value: shown, hint, more: { rows: 16 } };
  form(title, [text], "Apply", async (filled) => {
    const actions = await readManifest(filled.text("manifest"));
    const edited = version ? (await readManifest(shown)).map(identityOf) : [];
    const versions = actions.map((action) => (version && edited.includes(identityOf(action)) ? version : 0));
    return sendExpecting(actions, versions);
  });
}
