// Sends queries and commands to the gateway, which passes them to the bus as the signed-in user.

import { param, reload } from "./location.js";

/** A request was refused, or the gateway could not be reached. */
export class RefusalError extends Error {
  /** @param {Bus.Refusal} refusal */
  constructor(refusal) {
    // The console fills in `expectedVersions` itself, so that name would mean nothing to the user.
    const field = refusal.field === "expectedVersions" ? undefined : refusal.field;
    super(field ? `${field}: ${refusal.message}` : refusal.message);
    this.refusal = { ...refusal, field };
  }
}

/**
 * Turns a `not-found` refusal into an empty answer, and throws any other error again.
 * @param {unknown} error
 * @returns {Bus.Answer}
 */
export function ignoreNotFound(error) {
  if (error instanceof RefusalError && error.refusal.code === "not-found") return {};
  throw error;
}

let isLeavingToSignIn = false;

/**
 * Reloads the document, so that the gateway shows the sign-in form, which leads back to this page.
 * The promise never resolves, so the caller shows no error in the meantime.
 * @returns {Promise<never>}
 */
function leaveToSignIn() {
  if (!isLeavingToSignIn) location.reload();
  isLeavingToSignIn = true;
  return new Promise(() => {});
}

/**
 * @param {"query" | "command" | "manifest" | "secret"} route
 * @param {unknown} body
 * @returns {Promise<any>}
 */
async function post(route, body) {
  const request = {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(body),
  };
  let response;
  let reply;
  try {
    response = await fetch(`/console/${route}`, request);
    reply = await response.json();
  } catch {
    let message = "The gateway does not answer.";
    if (route === "command") message += " The outcome is unknown, so look before you repeat it.";
    throw new RefusalError({ code: "unavailable", message });
  }
  if (response.status === 401) return leaveToSignIn();
  if (!response.ok) throw new RefusalError(reply);
  return reply;
}

/**
 * Asks a question about the cluster that is shown.
 * @param {Bus.Question} question
 * @param {string} [page] The `nextPage` of an earlier answer.
 * @returns {Promise<Bus.Answer>}
 */
export function query(question, page) {
  return post("query", { question, page, cluster: param("cluster") });
}

/**
 * Asks a question about the account, regardless of which cluster is shown.
 * @param {Bus.Question} question
 * @returns {Promise<Bus.Answer>}
 */
export function queryAccount(question) {
  return post("query", { question });
}

/** The version to expect of an object that must not exist yet. */
export const NEW_OBJECT_VERSION = 0;

/**
 * Sends a command that is refused if someone else has changed one of its objects, and then reloads
 * the page. Use it for actions that replace a whole object.
 * @param {Bus.Action[]} actions
 * @param {number[]} versions For each action, the version that its object must still have.
 * @returns {Promise<Bus.ActionResult[]>}
 */
export async function sendWithVersions(actions, versions) {
  // The command holds the versions as a map whose keys are the indexes of the actions.
  const expectedVersions = { ...versions };
  const reply = await post("command", { actions, cluster: param("cluster"), expectedVersions });
  reload();
  return reply.results ?? [];
}

/**
 * Sends a command, and then reloads the page. Use it for actions that name only what is to change.
 * @param {Bus.Action[]} actions
 */
export function send(...actions) {
  return sendWithVersions(actions, []);
}

/**
 * Has the gateway turn a YAML manifest into actions, without applying them.
 * @param {string} text
 * @returns {Promise<Bus.Action[]>}
 */
export function parseManifest(text) {
  return post("manifest", text);
}

/**
 * Has the gateway generate a secret. The secret is for the user, and its hash is for the command.
 * @param {"password" | "client" | "joinToken"} kind
 * @returns {Promise<{secret: string, hash: string}>}
 */
export function generateSecret(kind) {
  return post("secret", kind);
}
