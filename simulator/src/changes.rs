//! Makes a scenario from a recording of a cluster's history, with the quotas, pools or nodes that
//! the user wants to try.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Read,
};

use allot_bus_schemas::{EntityType, Refusal};
use allot_documents::{Node, Problem};
use allot_domain::{Time, attempted};

use crate::{
    node_groups::read_nodes,
    recording::Recording,
    scenario::{MAX_FILE_BYTES, Scenario, read_objects, read_time},
    step::{Change, Step},
};

/// The order in which objects are created at time 0. Each refers only to types before it.
const CREATION_ORDER: [EntityType; 6] = [
    EntityType::Cluster,
    EntityType::Topology,
    EntityType::NodePool,
    EntityType::Department,
    EntityType::Project,
    EntityType::Node,
];

/// The contents of the file that `allot simulate --with` names.
#[derive(Default)]
pub struct Changes {
    /// Each of these replaces the recorded object of the same type and name, for the whole run.
    objects: Vec<Step>,
    /// When this is set, it replaces all recorded nodes.
    nodes: Option<Vec<Step>>,
    add_nodes: Vec<Step>,
    remove_nodes: BTreeSet<String>,
    restart_cost: Time,
}

/// The object that a step is about.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Entity {
    kind: EntityType,
    name: String,
}

impl Entity {
    fn node(name: &str) -> Self {
        Self { kind: EntityType::Node, name: name.to_owned() }
    }

    fn of(step: &Step) -> Self {
        match &step.change {
            Change::Act { action, .. } => match action.kind.as_ref().map(attempted) {
                Some(target) => Self { kind: target.entity_type(), name: target.entity_name },
                None => Self::default(),
            },
            Change::NodeJoins(name, _)
            | Change::NodeDown(name)
            | Change::NodeSilent(name)
            | Change::NodeUp(name) => Self::node(name),
        }
    }
}

impl Changes {
    /// Reads a file of changes. A plain file of manifests is read as if it were `objects`.
    pub fn read(source: impl Read) -> Result<Self, Problem> {
        let documents = allot_documents::parse(source, MAX_FILE_BYTES)?;
        let mut changes = Self::default();
        let root = match documents.as_slice() {
            [root] if root.items().all(|item| item.get("kind").is_none()) => root,
            _ => {
                changes.objects = read_objects(documents.iter().flat_map(Node::items))?;
                return Ok(changes);
            }
        };
        root.expect_keys(&["objects", "nodes", "addNodes", "removeNodes", "restartCost"])?;
        if let Some(objects) = root.get("objects") {
            changes.objects = read_objects(objects.items())?;
        }
        if let Some(groups) = root.get("nodes") {
            changes.nodes = Some(read_nodes(groups)?);
        }
        if let Some(groups) = root.get("addNodes") {
            changes.add_nodes = read_nodes(groups)?;
        }
        if let Some(names) = root.get("removeNodes") {
            changes.remove_nodes = names.read()?;
        }
        changes.restart_cost = read_time(root, "restartCost")?.unwrap_or(0);
        Ok(changes)
    }

    /// Returns the changes for the baseline simulation. They are empty except for the restart cost,
    /// which describes the workloads and not the cluster.
    pub fn baseline(&self) -> Self {
        Self { restart_cost: self.restart_cost, ..Self::default() }
    }

    pub fn apply_to(&self, recording: &Recording) -> Result<Scenario, Refusal> {
        let recorded: BTreeSet<_> = recording.steps.iter().map(Entity::of).collect();
        self.check_names(&recorded)?;

        let mut steps = self.nodes.clone().unwrap_or_default();
        steps.extend(self.add_nodes.iter().cloned());
        let new_objects = self.objects.iter().filter(|step| !recorded.contains(&Entity::of(step)));
        steps.extend(new_objects.cloned());

        // A changed object takes the place of each of its recorded versions, so it is still applied
        // after the objects that it refers to.
        let replacements: BTreeMap<_, _> =
            self.objects.iter().map(|step| (Entity::of(step), step)).collect();
        for step in &recording.steps {
            let entity = Entity::of(step);
            if entity.kind == EntityType::Node && !self.keeps_node(&entity.name) {
                continue;
            }
            let replacement = replacements.get(&entity).copied().unwrap_or(step);
            steps.push(Step { at: step.at, ..replacement.clone() });
        }
        steps.sort_by_cached_key(|step| (step.at, creation_rank(step)));
        Ok(Scenario {
            setup: Vec::new(),
            steps,
            until: Some(recording.length),
            restart_cost: self.restart_cost,
        })
    }

    fn keeps_node(&self, name: &str) -> bool {
        self.nodes.is_none() && !self.remove_nodes.contains(name)
    }

    /// Catches mistyped names, which would otherwise silently have no effect.
    fn check_names(&self, recorded: &BTreeSet<Entity>) -> Result<(), Refusal> {
        for name in &self.remove_nodes {
            if !recorded.contains(&Entity::node(name)) {
                return Err(Refusal::not_found(format!(
                    "removeNodes: the history has no node {name:?}; check the name"
                )));
            }
        }
        for entity in self.objects.iter().map(Entity::of) {
            if entity.kind == EntityType::Project && !recorded.contains(&entity) {
                return Err(Refusal::not_found(format!(
                    "the history has no project {:?}, so it would have no work; check the name",
                    entity.name
                )));
            }
        }
        for node in self.add_nodes.iter().map(Entity::of) {
            if recorded.contains(&node) && self.keeps_node(&node.name) {
                return Err(Refusal::conflict(format!(
                    "addNodes: the history has a node {}; give the group another name",
                    node.name
                )));
            }
        }
        Ok(())
    }
}

/// Orders the steps at time 0 by [`CREATION_ORDER`]. All other steps get the same, last rank, so a
/// stable sort keeps their recorded order.
fn creation_rank(step: &Step) -> usize {
    if step.at != 0 {
        return CREATION_ORDER.len();
    }
    let kind = Entity::of(step).kind;
    CREATION_ORDER.iter().position(|ranked| *ranked == kind).unwrap_or(CREATION_ORDER.len())
}
