// The state of a node and of its GPUs, as the map and the pages about nodes show it.

import { h } from "../dom.js";
import { formatPercent } from "../format.js";
import { navigate, workloadUrl } from "../location.js";
import { sum } from "../numbers.js";

/** @import {ColourOf} from "./colours.js" */

/** The label for a holder of a GPU whose name the user may not see. */
export const HIDDEN_WORKLOAD = "another project's workload";

/** @param {Bus.NodeView} node */
export function nodeStatus(node) {
  if (!node.ready) return "not ready";
  if (node.takesNoWork) return "unfit";
  if (node.cordoned) return "cordoned";
  return "ready";
}

/**
 * Returns how many of these GPUs are allocated, counting fractions.
 * @param {Bus.GpuView[]} gpus
 */
export function allocatedGpus(gpus) {
  return sum(gpus.map((gpu) => gpu.allocated));
}

/**
 * Shows a GPU as a square, which its holders fill from the bottom in proportion to their shares.
 * @param {Bus.NodeView} node
 * @param {Bus.GpuView} gpu
 * @param {ColourOf} colourOf
 */
export function gpuSquare(node, gpu, colourOf) {
  return h("i.gpu", {
    class: withheldClass(gpu),
    title: tooltip(node, gpu),
    style: { "background-image": holderGradient(gpu, colourOf) },
    onclick: clickHandler(gpu),
  });
}

/** @param {Bus.GpuView} gpu */
function withheldClass(gpu) {
  if (!gpu.withheld) return null;
  return gpu.withheld.condition === "excluded" ? "excluded" : "faulty";
}

/**
 * @param {Bus.GpuView} gpu
 * @param {ColourOf} colourOf
 */
function holderGradient(gpu, colourOf) {
  if (gpu.holders.length === 0) return "";
  const stops = [];
  let filledPercent = 0;
  for (const holder of gpu.holders) {
    filledPercent += 100 * holder.share;
    // A stop at 0 starts where the previous one ends, which gives a sharp edge.
    stops.push(`${colourOf(holder.project)} 0 ${filledPercent}%`);
  }
  return `linear-gradient(to top, ${stops.join(",")}, transparent 0)`;
}

/**
 * Returns a handler that opens the GPU's workload, if it has exactly one and the user may see it.
 * @param {Bus.GpuView} gpu
 * @returns {((event: Event) => void) | null}
 */
function clickHandler(gpu) {
  if (gpu.holders.length !== 1) return null;
  const { project, workload } = gpu.holders[0];
  if (!workload) return null;
  return (event) => {
    // On the map the square is inside a link to its node, which must not be followed.
    event.preventDefault();
    event.stopPropagation();
    navigate(workloadUrl(project ?? "", workload));
  };
}

/**
 * @param {Bus.NodeView} node
 * @param {Bus.GpuView} gpu
 */
function tooltip(node, gpu) {
  const lines = [`${node.name}, GPU ${gpu.number}: ${gpu.model} ${gpu.migProfile ?? ""}`];
  if (gpu.withheld) lines.push(`${gpu.withheld.condition}: ${gpu.withheld.message}`);
  for (const holder of gpu.holders) {
    const name = holder.workload ? `${holder.project}/${holder.workload}` : HIDDEN_WORKLOAD;
    lines.push(`${name} ${formatPercent(100 * holder.share)}`);
  }
  if (gpu.holders.length === 0) {
    const status = nodeStatus(node);
    lines.push(status === "ready" && !gpu.withheld ? "free" : status);
  }
  return lines.join("\n");
}
