// A pod's output, as it grows.

import { ask } from "../bus.js";
import { h } from "../dom.js";
import { param } from "../location.js";
import { card, empty, filter } from "../parts/basics.js";

const FIRST_LINES = 500;
const MOST_CHARACTERS = 200_000;

/** The last run that was shown, and how far it has been read. */
let read = { key: "", text: "", offset: 0, isComplete: false, decoder: new TextDecoder() };

/**
 * Without colours, and with only the last state of each progress bar.
 * @type {(text: string) => string}
 */
// biome-ignore lint/suspicious/noControlCharactersInRegex: terminals' escapes are what it removes
const plain = (text) => text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").replace(/^[^\n]*\r(?=[^\n])/gm, "");

/** @type {(workload: Bus.WorkloadView, pod: Bus.PodView) => Promise<void>} */
async function readOn({ id: workloadId, project, name }, { index: pod, attempt }) {
  const key = [workloadId, pod, attempt].join();
  if (read.key !== key) read = { key, text: "", offset: 0, isComplete: false, decoder: new TextDecoder() };
  if (read.isComplete) return;
  const from = read.offset ? { offset: read.offset } : { tail: FIRST_LINES };
  const { output = {} } = await ask({ readOutput: { project, name, workloadId, pod, attempt, ...from } });
  const data = Uint8Array.from(atob(output.data ?? ""), (own) => own.charCodeAt(0));
  read.text = (read.text + read.decoder.decode(data, { stream: true })).slice(-MOST_CHARACTERS);
  [read.offset, read.isComplete] = [(output.offset ?? 0) + data.length, output.complete ?? false];
}

/** @type {(workload: Bus.WorkloadView) => Promise<import("../dom.js").Child>} */
export async function output(workload) {
  const pod = workload.pods.find((own) => own.name === param("pod")) ?? workload.pods[0];
  if (!pod) return card("Output", empty("It has not run yet."));
  const trouble = await readOn(workload, pod).catch((/** @type {Error} */ error) => error.message);
  const [first, ...others] = workload.pods.slice(0, 1000).map((own) => own.name);
  const text = read.text
    ? h(".output", { tabindex: 0, role: "log" }, h("pre", null, plain(read.text)))
    : empty(trouble ?? "It has written nothing.");
  return card(["Output", others.length > 0 && filter("pod", "Pod", first, others)], text);
}
