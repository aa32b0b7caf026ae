// The map: every GPU of every node, coloured by the project that holds it.

import { h } from "../dom.js";
import { compareNaturally, formatCount, formatNumber } from "../format.js";
import { nodeUrl, pageUrl, param, setParams } from "../location.js";
import { sum } from "../numbers.js";
import { emptyCard, emptyState, filterSelect, searchBox } from "../parts/basics.js";
import { projectColours } from "../parts/colours.js";
import { allocatedGpus, gpuSquare, nodeStatus } from "../parts/node-state.js";
import { list, listIfPermitted, listProjects } from "../view.js";

/** @import {ColourOf} from "../parts/colours.js" */
/** @import {Page} from "../routes.js" */

/** With more nodes than this, the map leaves out their names and draws the GPUs small. */
const MAX_NAMED_NODES = 120;

/** A group with more nodes than this gets a wide card. */
const MAX_NODES_IN_NARROW_GROUP = 48;

/** The label for all the projects whose names the user may not see. */
const HIDDEN_PROJECTS = "other projects";

/** @returns {Promise<Page>} */
export async function mapPage() {
  const [{ nodes = [] }, projects] = await Promise.all([list("node"), listProjects()]);
  if (nodes.length === 0) {
    const link = h("a", { href: pageUrl("/nodes") }, "Nodes");
    return { body: emptyCard("No node has joined. ", link, " has the command that adds one.") };
  }

  const [defaultGrouping, ...otherGroupings] = await listGroupings(nodes);
  const grouping = param("by") || defaultGrouping;
  const colourOf = projectColours(projects);
  const highlightedProject = param("project");
  const gpuColourOf = highlighting(highlightedProject, colourOf);

  const search = param("q").toLowerCase();
  const shownNodes = nodes
    .filter((node) => searchableText(node).toLowerCase().includes(search))
    .sort((a, b) => compareNaturally(a.name, b.name));
  const groups = [...Map.groupBy(shownNodes, (node) => groupName(node, grouping))]
    .sort(([a], [b]) => compareNaturally(a, b))
    .map(([name, members]) => groupCard(name, members, gpuColourOf));

  const chips = projectChips(nodes, highlightedProject, colourOf);
  return {
    tools: [
      searchBox("q", "Search nodes and workloads"),
      filterSelect("by", "Group by", `By ${defaultGrouping}`, otherGroupings),
    ],
    body: [
      h(".toolbar.keys", null, chips, h(".spacer"), legend()),
      h(
        ".map",
        { class: shownNodes.length > MAX_NAMED_NODES && "dense" },
        groups.length > 0 ? groups : emptyState("Nothing matches the search."),
      ),
    ],
  };
}

/**
 * Returns what nodes can be grouped by, which is `pool` and the keys of their labels. Racks and
 * the levels of topologies come first, since the first grouping is the default.
 * @param {Bus.NodeView[]} nodes
 */
async function listGroupings(nodes) {
  const { topologies = [] } = await listIfPermitted("network-topologies:read", "topology");
  const levels = topologies.flatMap((topology) => topology.levels.toReversed());
  const labelKeys = [...new Set(nodes.flatMap((node) => Object.keys(node.labels)))]
    .filter((key) => key !== "kubernetes.io/hostname")
    .sort();
  const rackKeys = labelKeys.filter((key) => /rack/i.test(key));
  const levelKeys = levels.filter((key) => labelKeys.includes(key));
  return [...new Set([...rackKeys, ...levelKeys, "pool", ...labelKeys])];
}

/**
 * @param {Bus.NodeView} node
 * @param {string} grouping
 */
function groupName(node, grouping) {
  if (grouping === "pool") return node.pool;
  return node.labels[grouping] ?? "(none)";
}

/** @param {Bus.NodeView} node */
function searchableText(node) {
  const workloads = node.gpus.flatMap((gpu) => gpu.holders).map((holder) => holder.workload);
  return [node.name, ...workloads].join(" ");
}

/**
 * Returns colours in which every project but the highlighted one is grey.
 * @param {string} highlightedProject Empty if no project is highlighted.
 * @param {ColourOf} colourOf
 * @returns {ColourOf}
 */
function highlighting(highlightedProject, colourOf) {
  if (!highlightedProject) return colourOf;
  return (project) => {
    const isHighlighted = (project ?? HIDDEN_PROJECTS) === highlightedProject;
    return isHighlighted ? colourOf(project) : "var(--line-strong)";
  };
}

/**
 * @param {string} name
 * @param {Bus.NodeView[]} nodes
 * @param {ColourOf} colourOf
 */
function groupCard(name, nodes, colourOf) {
  const gpus = nodes.flatMap((node) => node.gpus);
  const allocation = `${formatNumber(allocatedGpus(gpus), 1)} of ${formatNumber(gpus.length)}`;
  const tiles = nodes.map((node) => nodeTile(node, colourOf));
  return h(
    "section.card.rack",
    { class: nodes.length > MAX_NODES_IN_NARROW_GROUP && "wide" },
    h("h2", null, name, h("small", null, allocation)),
    h(".nodes", null, tiles),
  );
}

/**
 * @param {Bus.NodeView} node
 * @param {ColourOf} colourOf
 */
function nodeTile(node, colourOf) {
  const status = nodeStatus(node);
  const allocated = formatNumber(allocatedGpus(node.gpus));
  const total = formatCount(node.gpus.length, "GPU");
  const label = `${node.name}: ${status}, ${allocated} of ${total} allocated`;
  const squares = node.gpus.map((gpu) => gpuSquare(node, gpu, colourOf));
  return h(
    "a.node",
    { href: nodeUrl(node.name), "aria-label": label, title: label, "data-standing": status },
    h("span.name", null, node.name, status !== "ready" && h("em", null, status)),
    h("span.gpus", null, squares),
  );
}

/**
 * Shows a chip for each project that holds GPUs, largest first. A click highlights the project.
 * @param {Bus.NodeView[]} nodes
 * @param {string} highlightedProject
 * @param {ColourOf} colourOf
 */
function projectChips(nodes, highlightedProject, colourOf) {
  const allHolders = nodes.flatMap((node) => node.gpus).flatMap((gpu) => gpu.holders);
  const holdersByProject = Map.groupBy(allHolders, (holder) => holder.project ?? HIDDEN_PROJECTS);
  const totals = [...holdersByProject].map(([project, holders]) => ({
    project,
    gpus: sum(holders.map((holder) => holder.share)),
  }));
  totals.sort((a, b) => b.gpus - a.gpus);

  return totals.map(({ project, gpus }) => {
    const isHighlighted = project === highlightedProject;
    const props = {
      "aria-pressed": String(isHighlighted),
      onclick: () => setParams({ project: isHighlighted ? null : project }),
    };
    const swatch = h("i.swatch", { style: { background: colourOf(project) } });
    return h("button.chip", props, swatch, project, h("small", null, formatNumber(gpus, 1)));
  });
}

function legend() {
  return h(
    "span.legend",
    null,
    h("span", null, h("i.gpu"), "free"),
    h("span", null, h("i.gpu.faulty"), "withheld"),
    h("span", null, h("i.gpu.out"), "node takes no work"),
  );
}
