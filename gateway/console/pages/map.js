// Every GPU of every node, coloured by the project that holds it.

import { h } from "../dom.js";
import { counted, naturally, number, percent } from "../format.js";
import { adjust, go, linkTo, param, workloadLink } from "../location.js";
import { card, empty, filter, projectColours, search } from "../parts/basics.js";
import { list, may, projects } from "../view.js";
import { standingOf } from "./nodes.js";

/** @import {Described} from "../dom.js" */

/** With more, nodes lose their names and GPUs are drawn small. */
const MOST_NAMED = 120;

const HIDDEN = "other projects";

/** @type {(node: Bus.NodeView, gpu: Bus.GpuView) => string} */
function describe(node, gpu) {
  const holders = gpu.holders.map(
    (own) =>
      `${own.workload ? `${own.project}/${own.workload}` : "another project's workload"} ${percent(100 * own.share)}`,
  );
  const lines = [
    `${node.name}, GPU ${gpu.number}: ${gpu.model} ${gpu.migProfile ?? ""}`,
    gpu.withheld && `${gpu.withheld.condition}: ${gpu.withheld.message}`,
  ];
  return [
    ...lines,
    ...(holders.length ? holders : [standingOf(node) === "ready" && !gpu.withheld ? "free" : standingOf(node)]),
  ]
    .filter(Boolean)
    .join("\n");
}

/**
 * A fraction fills its part of the square, from the bottom.
 * @type {(node: Bus.NodeView, gpu: Bus.GpuView, colourOf: (project: string | null) => string) => Described}
 */
export function square(node, gpu, colourOf) {
  let filled = 0;
  const bands = gpu.holders.map((own) => {
    filled += 100 * own.share;
    return `${colourOf(own.project)} 0 ${filled}%`;
  });
  const style = { "background-image": bands.length ? `linear-gradient(to top, ${bands}, transparent 0)` : "" };
  const [{ project, workload } = { project: null, workload: null }] = gpu.holders;
  /** @param {Event} event */
  const open = (event) => {
    event.preventDefault();
    event.stopPropagation();
    go(workloadLink(project ?? "", workload ?? ""));
  };
  const tone = gpu.withheld && (gpu.withheld.condition === "excluded" ? "excluded" : "faulty");
  return h("i.gpu", {
    class: tone,
    title: describe(node, gpu),
    style,
    onclick: workload && gpu.holders.length === 1 ? open : null,
  });
}

/** @type {(all: Bus.NodeView[]) => Promise<string[]>} */
async function groupings(all) {
  const levels = ((may("network-topologies:read") && (await list("topology")).topologies) || []).flatMap((own) =>
    own.levels.toReversed(),
  );
  const keys = [...new Set(all.flatMap((node) => Object.keys(node.labels)))]
    .filter((key) => key !== "kubernetes.io/hostname")
    .sort();
  const likely = [...keys.filter((key) => /rack/i.test(key)), ...levels.filter((key) => keys.includes(key))];
  return [...new Set([...likely, "pool", ...keys])];
}

/** @returns {Promise<import("../routes.js").Page>} */
export async function map() {
  const [{ nodes: all = [] }, known] = await Promise.all([list("node"), projects()]);
  if (!all.length)
    return {
      body: card(
        null,
        empty("No node has joined. ", h("a", { href: linkTo("/nodes") }, "Nodes"), " has the command that adds one."),
      ),
    };
  const [[usual, ...others], colours, chosen] = [await groupings(all), projectColours(known), param("project")];
  const colourOf = (/** @type {string | null} */ project) =>
    !chosen || chosen === (project ?? HIDDEN) ? colours(project) : "var(--line-strong)";
  const [by, wanted] = [param("by") || usual, param("q").toLowerCase()];
  const isWanted = (/** @type {Bus.NodeView} */ node) =>
    [node.name, ...node.gpus.flatMap((gpu) => gpu.holders.map((own) => own.workload))].join(" ").includes(wanted);
  const nodes = all.filter(isWanted).sort((a, b) => naturally(a.name, b.name));

  const tileOf = (/** @type {Bus.NodeView} */ node) => {
    const [standing, held] = [standingOf(node), node.gpus.reduce((sum, gpu) => sum + gpu.allocated, 0)];
    const label = `${node.name}: ${standing}, ${number(held)} of ${counted(node.gpus.length, "GPU")} allocated`;
    const props = {
      href: linkTo(`/nodes/${encodeURIComponent(node.name)}`),
      "aria-label": label,
      title: label,
      "data-standing": standing,
    };
    return h(
      "a.node",
      props,
      h("span.name", null, node.name, standing !== "ready" && h("em", null, standing)),
      h(
        "span.gpus",
        null,
        node.gpus.map((gpu) => square(node, gpu, colourOf)),
      ),
    );
  };
  const groups = [...Map.groupBy(nodes, (node) => (by === "pool" ? node.pool : (node.labels[by] ?? "(none)")))];
  const racks = groups
    .sort(([a], [b]) => naturally(a, b))
    .map(([name, own]) => {
      const gpus = own.flatMap((node) => node.gpus);
      const held = `${number(
        gpus.reduce((sum, gpu) => sum + gpu.allocated, 0),
        1,
      )} of ${number(gpus.length)}`;
      return h(
        "section.card.rack",
        { class: own.length > 48 && "wide" },
        h("h2", null, name, h("small", null, held)),
        h(".nodes", null, own.map(tileOf)),
      );
    });

  const holders = Map.groupBy(
    all.flatMap((node) => node.gpus).flatMap((gpu) => gpu.holders),
    (own) => own.project ?? HIDDEN,
  );
  const sums = [...holders].map(
    ([name, own]) => /** @type {const} */ ([name, own.reduce((sum, one) => sum + one.share, 0)]),
  );
  const keys = sums
    .sort((a, b) => b[1] - a[1])
    .map(([name, sum]) => {
      const props = {
        "aria-pressed": String(name === chosen),
        onclick: () => adjust({ project: name === chosen ? null : name }),
      };
      return h(
        "button.chip",
        props,
        h("i.swatch", { style: { background: colours(name) } }),
        name,
        h("small", null, number(sum, 1)),
      );
    });
  const signs = [
    h("span", null, h("i.gpu"), "free"),
    h("span", null, h("i.gpu.faulty"), "withheld"),
    h("span", null, h("i.gpu.out"), "node takes no work"),
  ];
  return {
    tools: [search("q", "Search nodes and workloads"), filter("by", "Group by", `By ${usual}`, others)],
    body: [
      h(".toolbar.keys", null, keys, h(".spacer"), h("span.legend", null, signs)),
      h(
        ".map",
        { class: nodes.length > MOST_NAMED && "dense" },
        racks.length ? racks : empty("Nothing matches the search."),
      ),
    ],
  };
}
