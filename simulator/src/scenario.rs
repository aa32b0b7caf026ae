//! Reads a scenario file. Times are seconds in the file, and milliseconds in memory.

use std::io::Read;

use allot_bus_schemas::{Action, DEFAULT, WorkloadName, action::Kind, limits::MIB, units};
use allot_documents::{Node, Problem};
use allot_domain::Time;
use allot_manifests::Manifest;
use serde::Deserialize;

use crate::{
    node_groups::read_nodes,
    step::{Change, Step},
};

/// This is far larger than the limit for manifests, since a scenario may hold a long trace of jobs.
pub(crate) const MAX_FILE_BYTES: usize = 256 * MIB;

#[derive(Default)]
pub struct Scenario {
    /// The nodes and objects that exist at time 0. The simulation fails if one is refused.
    pub setup: Vec<Step>,
    /// What happens afterwards. A step that is refused is reported, and the simulation continues.
    pub steps: Vec<Step>,
    /// When to stop. By default the simulation stops once no step is left and no running pod is due
    /// to end.
    pub until: Option<Time>,
    /// How much progress a workload loses each time it is interrupted.
    pub restart_cost: Time,
}

/// The fields of a step other than `apply`, which holds a manifest.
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
        let documents = allot_documents::parse(source, MAX_FILE_BYTES)?;
        let [root] = documents.as_slice() else {
            let line = documents.get(1).map_or(1, |second| second.line);
            let message = "a scenario is one document; give it `nodes`, `objects` and `steps`";
            return Err(Problem::invalid(line, message));
        };
        root.expect_keys(&["nodes", "objects", "steps", "until", "restartCost"])?;
        let mut setup = match root.get("nodes") {
            Some(groups) => read_nodes(groups)?,
            // An empty group is one node with the default hardware.
            None => read_nodes(&allot_documents::parse(b"{}".as_slice(), MAX_FILE_BYTES)?[0])?,
        };
        if let Some(objects) = root.get("objects") {
            setup.extend(read_objects(objects.items())?);
        }
        let mut steps = Vec::new();
        if let Some(list) = root.get("steps") {
            for step in list.items() {
                steps.push(read_step(step).map_err(|problem| problem.within("steps"))?);
            }
        }
        Ok(Self {
            setup,
            steps,
            until: read_time(root, "until")?,
            restart_cost: read_time(root, "restartCost")?.unwrap_or(0),
        })
    }
}

/// Reads manifests as steps at time 0.
pub(crate) fn read_objects<'a>(
    objects: impl Iterator<Item = &'a Node>,
) -> Result<Vec<Step>, Problem> {
    let mut steps = Vec::new();
    for object in objects {
        steps.push(Step {
            at: 0,
            change: Change::act(read_manifest(object)?),
            line: Some(object.line),
        });
    }
    Ok(steps)
}

fn read_manifest(node: &Node) -> Result<Action, Problem> {
    let Manifest { mut action, cluster, .. } = Manifest::read(node)?;
    let cluster = match &action.kind {
        Some(Kind::ApplyCluster(apply)) => &apply.name,
        _ => &cluster,
    };
    if !cluster.is_empty() && cluster != DEFAULT {
        let message = "a simulation has one cluster, called default; name no other";
        return Err(Problem::invalid(node.line, message));
    }
    // The rules require a command or an image, but a simulated pod runs nothing.
    if let Some(Kind::SubmitWorkload(submit)) = &mut action.kind {
        let spec = submit.spec.get_or_insert_default();
        if spec.command.is_empty() && spec.image.is_empty() {
            spec.command.push("simulated".into());
        }
    }
    Ok(action)
}

/// Reads an optional field that holds a number of seconds.
pub(crate) fn read_time(parent: &Node, field: &str) -> Result<Option<Time>, Problem> {
    let Some(node) = parent.get(field) else { return Ok(None) };
    let seconds = node.read().map_err(|problem| problem.within(field))?;
    to_milliseconds(seconds, parent, field).map(Some)
}

/// `parent` and `field` say where the value came from, for the error.
fn to_milliseconds(seconds: f64, parent: &Node, field: &str) -> Result<Time, Problem> {
    let rounded_seconds = (seconds * 1000.0).round() / 1000.0;
    match units::from_decimal(rounded_seconds, 1000) {
        Ok(milliseconds) => Ok(milliseconds as Time),
        Err(refusal) => {
            Err(Problem { line: Some(parent.line_of(field)), refusal: refusal.within(field) })
        }
    }
}

fn read_step(node: &Node) -> Result<Step, Problem> {
    let fields: StepFields = node.read_part(&["apply"], &[])?;
    let mut run_times = Vec::new();
    for seconds in fields.runs_for {
        run_times.push(to_milliseconds(seconds, node, "runsFor")?);
    }
    let applied = match node.get("apply") {
        Some(manifest) => Some(read_manifest(manifest).map_err(|problem| problem.within("apply"))?),
        None => None,
    };
    let submits_workload = matches!(applied, Some(Action { kind: Some(Kind::SubmitWorkload(_)) }));
    if !run_times.is_empty() && !submits_workload {
        let message = "runsFor is for a step that applies a workload; remove it";
        return Err(Problem::invalid(node.line_of("runsFor"), message));
    }
    if run_times.is_empty() && node.get("runsFor").is_some() {
        let message = "runsFor is empty; give a time, or leave it out to run for ever";
        return Err(Problem::invalid(node.line_of("runsFor"), message));
    }
    let changes = [
        applied.map(|action| Change::Act { action, run_times }),
        fields.delete.map(Kind::DeleteWorkload).map(Change::act),
        fields.suspend.map(Kind::SuspendWorkload).map(Change::act),
        fields.resume.map(Kind::ResumeWorkload).map(Change::act),
        fields.node_down.map(Change::NodeDown),
        fields.node_up.map(Change::NodeUp),
    ];
    let mut given = changes.into_iter().flatten();
    let (Some(change), None) = (given.next(), given.next()) else {
        let message = "give a step just one of apply, delete, suspend, resume, nodeDown and nodeUp";
        return Err(Problem::invalid(node.line, message));
    };
    Ok(Step { at: to_milliseconds(fields.at, node, "at")?, change, line: Some(node.line) })
}
