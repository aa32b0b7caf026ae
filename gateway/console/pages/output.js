// The card on a workload's page that follows a pod's output.
//
// The first load of the page reads the last lines of the output, and each later load appends what
// has been written since. The text is kept here between loads, for one run (one attempt of one
// pod).

import { query } from "../bus.js";
import { h } from "../dom.js";
import { asSentence } from "../format.js";
import { param } from "../location.js";
import { card, emptyState, filterSelect } from "../parts/basics.js";

const INITIAL_LINES = 500;
const MAX_CHARACTERS = 200_000;
const MAX_PODS_LISTED = 1000;

// biome-ignore lint/suspicious/noControlCharactersInRegex: A terminal's escapes start with ESC.
const TERMINAL_ESCAPE = /\x1b\[[0-9;?]*[A-Za-z]/g;

/** Matches the part of a line that a carriage return makes a terminal overwrite. */
const OVERWRITTEN_TEXT = /^[^\n]*\r(?=[^\n])/gm;

/**
 * @typedef {object} OutputBuffer
 * @property {string} runKey Identifies the run of the pod.
 * @property {string} text
 * @property {number} nextOffset The offset of the first byte that has not been read.
 * @property {boolean} isComplete Whether the run has ended and all its output has been read.
 * @property {boolean} isTruncated Whether `text` lacks the start of the output.
 * @property {string} missingReason The service's explanation of output that is not available.
 * @property {TextDecoder} decoder It holds on to a character that is split between two reads.
 */

let buffer = emptyBuffer("");

/**
 * @param {string} runKey
 * @returns {OutputBuffer}
 */
function emptyBuffer(runKey) {
  return {
    runKey,
    text: "",
    nextOffset: 0,
    isComplete: false,
    isTruncated: false,
    missingReason: "",
    decoder: new TextDecoder(),
  };
}

/** @param {Bus.WorkloadView} workload */
export async function outputCard(workload) {
  const { pods } = workload;
  if (pods.length === 0) return card("Output", emptyState("It has not run yet."));
  const chosenPod = pods.find((pod) => pod.name === param("pod")) ?? pods[0];

  let readError = "";
  try {
    await readNewOutput(workload, chosenPod);
  } catch (error) {
    readError = /** @type {Error} */ (error).message;
  }

  const [firstPod, ...otherPods] = pods.slice(0, MAX_PODS_LISTED).map((pod) => pod.name);
  const podSelect = otherPods.length > 0 && filterSelect("pod", "Pod", firstPod, otherPods);
  return card(["Output", podSelect], bufferContents(buffer.missingReason || readError));
}

/** @param {string} problem Why some output cannot be shown, or an empty string. */
function bufferContents(problem) {
  if (!buffer.text) return emptyState(problem || "It has written nothing.");
  const truncationNote =
    "Earlier output is not shown. `allot workload logs` prints all that is kept.";
  // This removes colours, and keeps only the last state of each progress bar.
  const plainText = buffer.text.replace(TERMINAL_ESCAPE, "").replace(OVERWRITTEN_TEXT, "");
  return [
    buffer.isTruncated && h("p.quiet", null, truncationNote),
    h(".output", { tabindex: 0, role: "log" }, h("pre", null, plainText)),
    problem && h("p.quiet", null, asSentence(problem)),
  ];
}

/**
 * Appends the pod's new output to the buffer. It starts a new buffer for a different run.
 * @param {Bus.WorkloadView} workload
 * @param {Bus.PodView} pod
 */
async function readNewOutput(workload, pod) {
  const runKey = [workload.id, pod.index, pod.attempt].join();
  if (buffer.runKey !== runKey) buffer = emptyBuffer(runKey);
  if (buffer.isComplete) return;

  const isFirstRead = buffer.nextOffset === 0;
  const range = isFirstRead ? { tail: INITIAL_LINES } : { offset: buffer.nextOffset };
  const readOutput = {
    project: workload.project,
    name: workload.name,
    workloadId: workload.id,
    pod: pod.index,
    attempt: pod.attempt,
    ...range,
  };
  const { output = {} } = await query({ readOutput });
  const bytes = Uint8Array.from(atob(output.data ?? ""), (character) => character.charCodeAt(0));
  const startOffset = output.offset ?? 0;

  if (isFirstRead) {
    buffer.isTruncated = startOffset > 0;
  } else if (output.skippedBytes) {
    buffer.text += `\n[${output.skippedBytes} bytes here are no longer kept]\n`;
  }
  buffer.text += buffer.decoder.decode(bytes, { stream: true });
  if (buffer.text.length > MAX_CHARACTERS) {
    buffer.text = buffer.text.slice(-MAX_CHARACTERS);
    buffer.isTruncated = true;
  }
  buffer.nextOffset = startOffset + bytes.length;
  buffer.isComplete = output.complete ?? false;
  buffer.missingReason = output.missing ?? "";
}
