// A pod's output, as it grows.

import { ask } from "../bus.js";
import { h } from "../dom.js";
import { sentence } from "../format.js";
import { param } from "../location.js";
import { card, empty, filter } from "../parts/basics.js";

const FIRST_LINES = 500;
const MOST_CHARACTERS = 200_000;

/** @type {(key: string) => {key: string, text: string, offset: number, isComplete: boolean, lacksStart: boolean, missing: string, decoder: TextDecoder}} */
const unread = (key) => ({
  key,
  text: "",
  offset: 0,
  isComplete: false,
  lacksStart: false,
  missing: "",
  decoder: new TextDecoder(),
});

/** The last run that was shown, and how far it has been read. */
let read = unread("");

/**
 * Without colours, and with only the last state of each progress bar.
 * @type {(text: string) => string}
 */
// biome-ignore lint/suspicious/noControlCharactersInRegex: terminals' escapes are what it removes
const plain = (text) => text.replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "").replace(/^[^\n]*\r(?=[^\n])/gm, "");

/** @type {(workload: Bus.WorkloadView, pod: Bus.PodView) => Promise<void>} */
async function readOn({ id: workloadId, project, name }, { index: pod, attempt }) {
  const key = [workloadId, pod, attempt].join();
  if (read.key !== key) read = unread(key);
  if (read.isComplete) return;
  const from = read.offset ? { offset: read.offset } : { tail: FIRST_LINES };
  const { output = {} } = await ask({ readOutput: { project, name, workloadId, pod, attempt, ...from } });
  const data = Uint8Array.from(atob(output.data ?? ""), (character) => character.charCodeAt(0));
  const start = output.offset ?? 0;
  if (read.offset === 0) {
    read.lacksStart = start > 0;
  } else if (output.skippedBytes) {
    read.text += `\n[${output.skippedBytes} bytes here are no longer kept]\n`;
  }
  read.text += read.decoder.decode(data, { stream: true });
  if (read.text.length > MOST_CHARACTERS) {
    read.text = read.text.slice(-MOST_CHARACTERS);
    read.lacksStart = true;
  }
  read.offset = start + data.length;
  read.isComplete = output.complete ?? false;
  read.missing = output.missing ?? "";
}

/** @type {(workload: Bus.WorkloadView) => Promise<import("../dom.js").Child>} */
export async function output(workload) {
  const pod = workload.pods.find((own) => own.name === param("pod")) ?? workload.pods[0];
  if (!pod) return card("Output", empty("It has not run yet."));
  const trouble = await readOn(workload, pod).then(
    () => "",
    (/** @type {Error} */ error) => error.message,
  );
  const [first, ...others] = workload.pods.slice(0, 1000).map((own) => own.name);
  const end = read.missing || trouble;
  const text = read.text
    ? [
        read.lacksStart &&
          h("p.quiet", null, "Earlier output is not shown. `allot workload logs` prints all that is kept."),
        h(".output", { tabindex: 0, role: "log" }, h("pre", null, plain(read.text))),
        end && h("p.quiet", null, `${sentence(end)}.`),
      ]
    : empty(end || "It has written nothing.");
  return card(["Output", others.length > 0 && filter("pod", "Pod", first, others)], text);
}
