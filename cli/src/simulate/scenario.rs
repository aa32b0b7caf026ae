//! Reading a scenario file.

use std::{collections::BTreeMap, io::Read};

use allot_bus_schemas::{
    Action, Inventory, Refusal, WorkloadName,
    action::Kind,
    limits::MIB,
    units::{self, CORE},
};
use allot_documents::{Node, Problem};
use allot_domain::Time;
use allot_manifests::Manifest;
use allot_node_agent::Simulated;
use serde::Deserialize;

pub(super) const FILE_BYTES: usize = 256 * MIB;

const MAX_NODES: u32 = 50_000;
const MAX_GPUS: u32 = 1_000_000;

/// Times are milliseconds from its start.
#[derive(Default)]
pub struct Scenario {
    /// Nodes and objects that are there at time 0. None of them may be refused.
    pub setting: Vec<Step>,
    pub steps: Vec<Step>,
    pub until: Option<Time>,
    pub restart_cost: Time,
}

#[derive(Clone)]
pub struct Step {
    pub at: Time,
    pub change: Change,
    /// In its file.
    pub line: Option<u32>,
}

#[derive(Clone)]
pub enum Change {
    /// With the run time of each pod, if it submits a workload. The last serves for further pods, and none is for ever.
    Act(Action, Vec<Time>),
    NodeJoins(String, Inventory),
    /// Its work is lost at once.
    NodeDown(String),
    /// Its work goes on.
    NodeSilent(String),
    NodeUp(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeGroup {
    name: Option<String>,
    count: Option<u32>,
    gpus: Option<u32>,
    gpu_memory: Option<String>,
    gpu_model: Option<String>,
    cpu: Option<f64>,
    memory: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    #[serde(default)]
    resources: BTreeMap<String, String>,
    #[serde(default)]
    networks: Vec<String>,
    /// How many equal sets, in order, the GPUs fall into.
    numa_nodes: Option<u32>,
    nvlink_groups: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StepFields {
    #[serde(default)]
    at: f64,
    #[serde(default)]
    runs_for: Vec<f64>,
    delete: Option<WorkloadName>,
    suspend: Option<WorkloadName>,
    resume: Option<WorkloadName>,
    node_down: Option<String>,
    node_up: Option<String>,
}

impl Scenario {
    pub fn read(source: impl Read) -> Result<Self, Problem> {
        let documents = allot_documents::parse(source, FILE_BYTES)?;
        let [root] = documents.as_slice() else {
            let line = documents.get(1).map_or(1, |second| second.line);
            return Err(Problem::invalid(
                line,
                "a scenario is one document; give it `nodes`, `objects` and `steps`",
            ));
        };
        root.expect_keys(&["nodes", "objects", "steps", "until", "restartCost"])?;
        let mut setting = match root.get("nodes") {
            Some(groups) => read_nodes(groups)?,
            None => read_nodes(&allot_documents::parse(b"{}".as_slice(), FILE_BYTES)?[0])?,
        };
        setting.extend(read_objects(root.get("objects").into_iter().flat_map(Node::items))?);
        let steps = root
            .get("steps")
            .into_iter()
            .flat_map(Node::items)
            .map(|step| read_step(step).map_err(|problem| problem.within("steps")));
        Ok(Self {
            setting,
            steps: steps.collect::<Result<_, _>>()?,
            until: read_seconds(root, "until")?,
            restart_cost: read_seconds(root, "restartCost")?.unwrap_or(0),
        })
    }
}

pub(super) fn read_objects<'a>(
    objects: impl Iterator<Item = &'a Node>,
) -> Result<Vec<Step>, Problem> {
    objects
        .map(|object| {
            Ok(Step {
                at: 0,
                change: Change::Act(read_manifest(object)?, Vec::new()),
                line: Some(object.line),
            })
        })
        .collect()
}

/// A simulated pod runs nothing, so it needs no command.
fn read_manifest(node: &Node) -> Result<Action, Problem> {
    let Manifest { mut action, cluster, .. } = Manifest::read(node)?;
    let named =
        if let Some(Kind::ApplyCluster(apply)) = &action.kind { &apply.name } else { &cluster };
    if !["", allot_bus_schemas::DEFAULT].contains(&named.as_str()) {
        return Err(Problem::invalid(
            node.line,
            "a simulation has one cluster, called default; name no other",
        ));
    }
    if let Some(Kind::SubmitWorkload(submit)) = &mut action.kind {
        let spec = submit.spec.get_or_insert_default();
        if spec.command.is_empty() && spec.image.is_empty() {
            spec.command.push("simulated".into());
        }
    }
    Ok(action)
}

pub(super) fn read_seconds(parent: &Node, field: &str) -> Result<Option<Time>, Problem> {
    let read = |node: &Node| {
        milliseconds(node.read().map_err(|problem| problem.within(field))?, parent, field)
    };
    parent.get(field).map(read).transpose()
}

fn milliseconds(seconds: f64, parent: &Node, field: &str) -> Result<Time, Problem> {
    let time = units::from_decimal((seconds * 1000.0).round() / 1000.0, 1000);
    time.map(|time| time as Time).map_err(|refusal| Problem {
        line: Some(parent.line_of(field)),
        refusal: refusal.within(field),
    })
}

fn read_step(node: &Node) -> Result<Step, Problem> {
    let fields: StepFields = node.read_part(&["apply"], &[])?;
    let runs = fields
        .runs_for
        .iter()
        .map(|seconds| milliseconds(*seconds, node, "runsFor"))
        .collect::<Result<Vec<_>, _>>()?;
    let applied = node
        .get("apply")
        .map(read_manifest)
        .transpose()
        .map_err(|problem| problem.within("apply"))?;
    if !runs.is_empty() && !matches!(applied, Some(Action { kind: Some(Kind::SubmitWorkload(_)) }))
    {
        return Err(Problem::invalid(
            node.line_of("runsFor"),
            "runsFor is for a step that applies a workload; remove it",
        ));
    }
    if runs.is_empty() && node.get("runsFor").is_some() {
        return Err(Problem::invalid(
            node.line_of("runsFor"),
            "runsFor is empty; give a time, or leave it out to run for ever",
        ));
    }
    let act = |kind: Kind| Change::Act(kind.into(), Vec::new());
    let changes = [
        applied.map(|action| Change::Act(action, runs)),
        fields.delete.map(Kind::DeleteWorkload).map(act),
        fields.suspend.map(Kind::SuspendWorkload).map(act),
        fields.resume.map(Kind::ResumeWorkload).map(act),
        fields.node_down.map(Change::NodeDown),
        fields.node_up.map(Change::NodeUp),
    ];
    let mut changes = changes.into_iter().flatten();
    match (changes.next(), changes.next()) {
        (Some(change), None) => {
            Ok(Step { at: milliseconds(fields.at, node, "at")?, change, line: Some(node.line) })
        }
        _ => Err(Problem::invalid(
            node.line,
            "give a step just one of apply, delete, suspend, resume, nodeDown and nodeUp",
        )),
    }
}

pub(super) fn read_nodes(groups: &Node) -> Result<Vec<Step>, Problem> {
    let mut joining: Vec<Step> = Vec::new();
    let mut names = std::collections::BTreeSet::new();
    let mut gpus = 0_u32;
    for node in groups.items() {
        let group: NodeGroup = node.read().map_err(|problem| problem.within("nodes"))?;
        let at_fault = |refusal: Refusal| Problem {
            line: Some(node.line_of(&refusal.field)),
            refusal: refusal.within("nodes"),
        };
        let (machine, count) = (group.machine().map_err(at_fault)?, group.count.unwrap_or(1));
        gpus = gpus.saturating_add(count.saturating_mul(machine.gpus));
        if count.saturating_add(joining.len() as u32) > MAX_NODES || gpus > MAX_GPUS {
            return Err(at_fault(Refusal::too_large(format!(
                "keep to {MAX_NODES} nodes and {MAX_GPUS} GPUs in all"
            ))));
        }
        for number in 1..=count {
            let name = format!("{}-{number}", group.name.as_deref().unwrap_or("n"));
            if !names.insert(name.clone()) {
                return Err(at_fault(Refusal::invalid(format!(
                    "two nodes would be called {name}; give each group its own name"
                ))));
            }
            let inventory = group.inventory(&machine, &name).map_err(at_fault)?;
            joining.push(Step {
                at: 0,
                change: Change::NodeJoins(name, inventory),
                line: Some(node.line),
            });
        }
    }
    Ok(joining)
}

impl NodeGroup {
    fn machine(&self) -> Result<Simulated, Refusal> {
        let usual = Simulated::default();
        let size = |text: &Option<String>, field, usual| {
            text.as_deref().map_or(Ok(usual), units::parse_memory).map_err(|r| r.within(field))
        };
        Ok(Simulated {
            gpus: self.gpus.unwrap_or(usual.gpus),
            gpu_memory_bytes: size(&self.gpu_memory, "gpuMemory", usual.gpu_memory_bytes)?,
            cpu_millicores: self
                .cpu
                .map_or(Ok(usual.cpu_millicores), |cores| units::from_decimal(cores, CORE))
                .map_err(|r| r.within("cpu"))?,
            memory_bytes: size(&self.memory, "memory", usual.memory_bytes)?,
            gpu_model: self.gpu_model.clone().unwrap_or(usual.gpu_model),
        })
    }

    fn inventory(&self, machine: &Simulated, name: &str) -> Result<Inventory, Refusal> {
        let mut inventory =
            Inventory { networks: self.networks.clone(), ..machine.hollow_inventory(name) };
        inventory.labels.extend(self.labels.clone());
        for (resource, amount) in &self.resources {
            inventory.extended_resources.insert(
                resource.clone(),
                units::parse_bytes(amount).map_err(|r| r.within("resources"))?,
            );
        }
        let set_of = |place: u32, sets: u32| {
            (u64::from(place) * u64::from(sets) / u64::from(machine.gpus)) as u32
        };
        for (place, gpu) in (0..).zip(&mut inventory.gpus) {
            gpu.numa_node = self.numa_nodes.map_or(0, |sets| set_of(place, sets));
            gpu.link_group = self
                .nvlink_groups
                .filter(|sets| *sets > 0)
                .map_or(0, |sets| set_of(place, sets) + 1);
        }
        Ok(inventory)
    }
}
