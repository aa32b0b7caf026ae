// Questions and commands, which the gateway passes on in the user's name.

import { param, reload } from "./location.js";

export class Refused extends Error {
  /** @param {Bus.Refusal} refusal */
  constructor(refusal) {
    // The versions are the console's own business, so that field is not named.
    const field = refusal.field === "expectedVersions" ? undefined : refusal.field;
    super(field ? `${field}: ${refusal.message}` : refusal.message);
    this.refusal = { ...refusal, field };
  }
}

let isLeaving = false;

/**
 * The gateway then shows the sign-in form, which leads back here.
 * @type {() => Promise<never>}
 */
function leave() {
  if (!isLeaving) location.reload();
  isLeaving = true;
  return new Promise(() => {});
}

/** @type {(route: string, body: unknown) => Promise<any>} */
async function post(route, body) {
  const request = { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const [response, reply] = await fetch(`/console/${route}`, request)
    .then(async (own) => /** @type {const} */ ([own, await own.json()]))
    .catch(() => {
      const outcome = route === "command" ? " The outcome is unknown, so look before you repeat it." : "";
      throw new Refused({ code: "unavailable", message: `The gateway does not answer.${outcome}` });
    });
  if (response.status === 401) return leave();
  if (!response.ok) throw new Refused(reply);
  return reply;
}

/** @type {(question: Bus.Question, page?: string) => Promise<Bus.Answer>} */
export const ask = (question, page) => post("query", { question, page, cluster: param("cluster") });

/**
 * Of the account, whichever cluster is shown.
 * @type {(question: Bus.Question) => Promise<Bus.Answer>}
 */
export const askAccount = (question) => post("query", { question });

/**
 * Each action has the version that its object must still have, or 0 if it must not exist yet.
 * @type {(actions: Bus.Action[], versions: number[]) => Promise<Bus.ActionResult[]>}
 */
export async function sendExpecting(actions, versions) {
  const reply = await post("command", { actions, cluster: param("cluster"), expectedVersions: { ...versions } });
  reload();
  return reply.results ?? [];
}

/**
 * For actions that say only what is to change.
 * @type {(...actions: Bus.Action[]) => Promise<Bus.ActionResult[]>}
 */
export const send = (...actions) => sendExpecting(actions, []);

/** @type {(text: string) => Promise<Bus.Action[]>} */
export const readManifest = (text) => post("manifest", text);

/** @type {(kind: "password" | "client" | "joinToken") => Promise<{secret: string, hash: string}>} */
export const newSecret = (kind) => post("secret", kind);
