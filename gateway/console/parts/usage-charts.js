// The charts of what a node or a workload uses.

import { h } from "../dom.js";
import { formatBytes, formatPercent } from "../format.js";
import { chart, fetchSeries, measuredMetrics, periodSelect } from "./chart.js";

const GPU_UTILIZATION = { "gpu-utilization": "Utilization", "gpu-lease-share": "Leased" };
const GPU_MEMORY = { "gpu-memory-used-bytes": "Used", "gpu-memory-swapped-bytes": "Swapped out" };
const GPU_KILLS = { "gpu-limit-kills": "Over a limit", "gpu-reclaim-kills": "Borrowed" };
const CPU = { "cpu-used-cores": "Used" };
const MEMORY = { "memory-used-bytes": "Used" };

const PERCENT_SCALE = { format: formatPercent, max: 100 };
const BYTES_SCALE = { format: formatBytes, base: 1024 };

/**
 * @param {"node" | "workload"} level
 * @param {number} id
 */
export async function usageCharts(level, id) {
  const metrics = [GPU_UTILIZATION, GPU_MEMORY, GPU_KILLS, CPU, MEMORY].flatMap(Object.keys);
  const series = await fetchSeries(level, [id], metrics);
  const hasGpus = measuredMetrics(series, Object.keys(GPU_MEMORY)).length > 0;
  const hasKills = measuredMetrics(series, Object.keys(GPU_KILLS)).length > 0;
  const charts = [
    hasGpus && chart("GPU utilization", series, GPU_UTILIZATION, PERCENT_SCALE),
    hasGpus && chart("GPU memory", series, GPU_MEMORY, BYTES_SCALE),
    hasKills && chart("Kills for GPU memory", series, GPU_KILLS),
    chart("CPU cores", series, CPU),
    chart("Memory", series, MEMORY, BYTES_SCALE),
  ];
  return [h(".heading", null, h("h2", null, "Use"), periodSelect()), h(".charts", null, charts)];
}
