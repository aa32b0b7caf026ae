// The console's only modal dialog. Showing something in it replaces what it showed before.

import { h, render } from "../dom.js";
import { asSentence } from "../format.js";
import { errorMessage } from "./basics.js";

/** @import {Children} from "../dom.js" */

function dialogElement() {
  return /** @type {HTMLDialogElement} */ (document.getElementById("dialog"));
}

/**
 * @param {symbol} key Identifies the contents. With the same key as in the last call, they are
 *   updated in place and keep what was typed. With another key they are replaced.
 * @param {string} title
 * @param {Children} children
 */
export function showDialog(key, title, ...children) {
  render("dialog", h("div", { key }, h("h2", { id: "dialog-title" }, title), children));
  const dialog = dialogElement();
  if (!dialog.open) dialog.showModal();
}

export function closeDialog() {
  dialogElement().close();
}

/**
 * Shows something that the user can only read and close.
 * @param {string} title
 * @param {Children} children
 */
export function showMessage(title, ...children) {
  const closeButton = h("button.primary", { onclick: closeDialog, autofocus: true }, "Close");
  showDialog(Symbol(), title, children, h(".buttons", null, closeButton));
}

/** @param {unknown} error */
export function showError(error) {
  showMessage("That did not work", errorMessage(error));
}

/**
 * Shows secrets that cannot be looked up again.
 * @param {string} title
 * @param {Record<string, string>} secretsByLabel
 * @param {Children} notes
 */
export function showSecrets(title, secretsByLabel, ...notes) {
  const secrets = Object.entries(secretsByLabel).map(([label, secret]) =>
    h("p", null, label, h("code.secret", null, secret)),
  );
  showMessage(title, secrets, notes, h("p.quiet", null, "This is shown only now."));
}

/**
 * Shows the notes in the results of a command. If there are none, it closes the dialog.
 * @param {Bus.ActionResult[]} results
 */
export function showNotesOrClose(results) {
  const notes = results.flatMap((result) => result.notes ?? []);
  if (notes.length === 0) {
    closeDialog();
    return;
  }
  const paragraphs = notes.map((note) => h("p", null, asSentence(note)));
  showMessage("Done, with a note", paragraphs);
}
