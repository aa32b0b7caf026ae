// Buttons that send one action.

import { send } from "../bus.js";
import { h } from "../dom.js";
import { button } from "./basics.js";
import { showError, showNotesOrClose } from "./dialog.js";
import { showForm } from "./form.js";

/**
 * Shows a button that sends its action without asking.
 * @param {string} label
 * @param {Bus.Action} action
 */
export function actionButton(label, action) {
  /** @param {MouseEvent} event */
  function onclick(event) {
    // By the second click of a double click, "Suspend" may already have become "Resume".
    const isRepeatedClick = event.detail > 1;
    if (!isRepeatedClick) send(action).then(showNotesOrClose, showError);
  }
  return h("button", { type: "button", onclick }, label);
}

/**
 * Shows a button that asks for confirmation before it sends its action.
 * @param {string} verb The label of the button, and the first word of the question.
 * @param {string} object The rest of the question.
 * @param {string} consequence
 * @param {Bus.Action} action
 */
export function confirmButton(verb, object, consequence, action) {
  return button(verb, () => {
    showForm(`${verb} ${object}?`, [consequence], verb, () => send(action));
  });
}
