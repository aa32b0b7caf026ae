//! Changing an inference workload.
//!
//! An update is laid over the stored specs to make a complete submission, which is resolved like a
//! new one. If that changes what the pods run, the workload gets a new revision, whose replicas
//! replace the old ones. If it changes only scaling or who may call the model, the pods stay.

use std::mem::take;

use allot_bus_schemas::{
    ActionResult, Audience, Metric, Outcome, Refusal, ServingPort, SubmitWorkload, UpdateWorkload,
    WorkloadKind, WorkloadName, WorkloadSpec, WorkloadSubmitted, change::Kind, fields::SPEC,
};
use serde_json::Value;

use super::{
    Role, Stage, Workload,
    audience::is_open_to_outsiders,
    layers::lay_over,
    resolve::{Resolved, admit, resolve},
    result_for,
    spec::{Checked, Defaults, can_grow},
};
use crate::{
    ClusterId, SubjectId, Transaction,
    policies::{self, tree},
    secrets::{Vault, open_any, reveal_all},
    within::Within,
};

impl Workload {
    pub fn can_be_updated(&self) -> bool {
        let is_live = matches!(self.stage, Stage::Held | Stage::Supervising | Stage::Suspended);
        is_live && self.set.is_some() && self.submitted.kind() == WorkloadKind::Inference
    }
}

pub(crate) fn update(
    tx: &mut Transaction,
    vault: &dyn Vault,
    cluster: ClusterId,
    update: &UpdateWorkload,
) -> Result<ActionResult, Refusal> {
    let name = WorkloadName { project: update.project.clone(), name: update.name.clone() };
    let existing = tx.state.find_workload(cluster, &name)?;
    if !existing.can_be_updated() {
        return Err(Refusal::conflict(
            "only an unfinished inference workload with replicas can be changed; delete it, and \
             submit it again",
        ));
    }
    let change = update.spec.clone().unwrap_or_default();
    // Only the creator may change environment variables. Anyone else could test a guess at a
    // variable's value by seeing whether the update changed anything.
    if existing.creator != tx.actor && !change.environment_variables.is_empty() {
        return Err(only_its_creator(&existing));
    }

    let values = open_any(vault, existing.submitted.sealed.as_ref())?;
    let old = reveal_all(&existing.submitted, &values);
    let submit = changed_submission(&old, *change)?;
    let defaults = Defaults::for_existing(&tx.state, &existing);
    let resolved = resolve(&tx.state, vault, existing.project(), &submit, &defaults)?;
    revise(tx, vault, &existing, &old, &submit, resolved)
}

/// Writes the submission that would have created the workload with the change already made.
fn changed_submission(
    old: &WorkloadSubmitted,
    mut change: WorkloadSpec,
) -> Result<SubmitWorkload, Refusal> {
    let mut workers = old.spec.clone().unwrap_or_default();
    let mut leader_spec = None;
    if let Some(leader) = &old.leader_spec {
        let leaders_change = take_leaders_part(&mut change, leader, &workers);
        leader_spec = Some(with_change(without_inherited(leader, &workers)?, &leaders_change)?);
    }
    clear_superseded(&mut workers, &change);
    Ok(SubmitWorkload {
        kind: old.kind,
        name: old.name.clone(),
        spec: Some(with_change(tree::of(&workers)?, &change)?),
        leader_spec,
        source_kind: old.source_kind.clone(),
        ..SubmitWorkload::default()
    })
}

fn with_change(mut base: Value, change: &WorkloadSpec) -> Result<Box<WorkloadSpec>, Refusal> {
    lay_over(&mut base, &tree::of(change).within(Role::Worker.holder())?);
    tree::into_spec(base).map(Box::new)
}

/// Returns the part of a change that is for the leader (the first pod of a model that spans several
/// nodes), and removes from `change` what the workers must not get. As at submission, a change
/// describes the leader. The workers share it, except that they keep a program or an image that
/// differs from the leader's.
fn take_leaders_part(
    change: &mut WorkloadSpec,
    leader: &WorkloadSpec,
    workers: &WorkloadSpec,
) -> WorkloadSpec {
    let mut part = WorkloadSpec { probes: change.probes.take(), ..change.placement_fields() };
    if leader.command != workers.command || leader.args != workers.args {
        part.command = take(&mut change.command);
        part.args = take(&mut change.args);
    }
    if leader.image != workers.image {
        part.image = take(&mut change.image);
    }
    part
}

/// Removes from the leader's spec what it inherited, so that it inherits the workers' new values.
fn without_inherited(leader: &WorkloadSpec, workers: &WorkloadSpec) -> Result<Value, Refusal> {
    let has_same_program = leader.image == workers.image
        && leader.command == workers.command
        && leader.args == workers.args;
    let mut leader = tree::of(leader)?;
    let workers = tree::of(workers)?;
    let was_inherited = |name: &str, value: &Value| {
        if matches!(name, "command" | "args") {
            return has_same_program;
        }
        let is_inheritable = SPEC.iter().any(|field| field.name == name && field.is_inherited);
        is_inheritable && workers.get(name) == Some(value)
    };
    if let Some(fields) = leader.as_object_mut() {
        fields.retain(|name, value| !was_inherited(name, value));
    }
    Ok(leader)
}

/// Clears the stored values that followed from the old settings and would contradict the change.
fn clear_superseded(spec: &mut WorkloadSpec, change: &WorkloadSpec) {
    if let (Some(old), Some(new)) = (&mut spec.autoscaling, &change.autoscaling) {
        old.initial_replicas = None;
        let prevents_scaling = new.metric() != Metric::Unspecified && !can_grow(old);
        if prevents_scaling || old.max_replicas() < new.min_replicas() {
            old.max_replicas = None;
        }
        if new.metric() == Metric::Latency {
            old.metric_threshold_percentage = None;
        }
    }
    // A new audience (who may call the model) replaces the old one as a whole.
    if let (Some(old), Some(new)) = (&mut spec.serving_port, &change.serving_port)
        && *new != without_audience(new)
    {
        *old = without_audience(old);
    }
}

fn without_audience(port: &ServingPort) -> ServingPort {
    ServingPort { container: port.container, protocol: port.protocol, ..ServingPort::default() }
}

/// Replaces the specs of `existing` by those that the complete submission `submit` resolved to.
/// `old` is the workload's current event, with its secret values decrypted.
pub(super) fn revise(
    tx: &mut Transaction,
    vault: &dyn Vault,
    existing: &Workload,
    old: &WorkloadSubmitted,
    submit: &SubmitWorkload,
    mut resolved: Resolved,
) -> Result<ActionResult, Refusal> {
    policies::refuse(take(&mut resolved.violations))?;
    let new = &resolved.submitted;
    let old_spec = old.spec.clone().unwrap_or_default();
    let new_spec = new.spec.clone().unwrap_or_default();
    if new.is_set != old.is_set
        || new_spec.num_workers != old_spec.num_workers
        || new_spec.after != old_spec.after
    {
        return Err(Refusal::conflict(
            "its workers and its dependencies cannot be changed; delete it, and submit it again",
        ));
    }
    let changes_audience = new_spec.serving_port != old_spec.serving_port
        || new_spec.exposed_urls != old_spec.exposed_urls;
    if changes_audience && !may_change_audience(tx, existing, &new_spec) {
        return Err(only_its_creator(existing));
    }

    let changes_pods =
        pod_fields(&new_spec) != pod_fields(&old_spec) || new.leader_spec != old.leader_spec;
    let Checked { submitted: revised, warnings } = if changes_pods {
        if existing.creator != tx.actor {
            return Err(only_its_creator(existing));
        }
        let mut admitted =
            admit(tx, vault, existing.cluster, existing.project(), submit, resolved)?;
        admitted.submitted.id = old.id;
        admitted.submitted.awaited.clone_from(&old.awaited);
        admitted.submitted.revision = old.revision + 1;
        admitted
    } else if new_spec == old_spec {
        return Ok(result_for(old, Outcome::Unchanged));
    } else {
        Checked { submitted: with_same_pods(existing, new_spec), warnings: resolved.warnings }
    };
    let result = ActionResult { notes: warnings, ..result_for(&revised, Outcome::Updated) };
    tx.emit(Kind::WorkloadUpdated(Box::new(revised)))?;
    Ok(result)
}

/// Builds the event for a change that leaves the pods as they are.
fn with_same_pods(existing: &Workload, mut spec: Box<WorkloadSpec>) -> WorkloadSubmitted {
    // The variables are unchanged, and must stay in their encrypted form.
    spec.environment_variables.clone_from(&existing.spec().environment_variables);
    WorkloadSubmitted {
        spec: Some(spec),
        // The manifest that was first submitted no longer describes the workload.
        fingerprint: Vec::new(),
        ..WorkloadSubmitted::clone(&existing.submitted)
    }
}

/// Anybody who may update a model may close it to outsiders. Any other change to who may call it is
/// for its creator, unless the creator has been deleted or disabled.
fn may_change_audience(tx: &Transaction, existing: &Workload, new: &WorkloadSpec) -> bool {
    let old = existing.spec();
    let is_for_members = |port: &ServingPort| port.authorization_type() == Audience::ProjectMembers;
    let closes_to_outsiders = new.exposed_urls == old.exposed_urls
        && old.serving_port.as_ref().is_some_and(is_open_to_outsiders)
        && new.serving_port.as_ref().is_some_and(is_for_members);
    let creator = tx.state.access.members.get(&SubjectId(existing.creator.id));
    let creator_is_gone = creator.is_none_or(|creator| creator.subject.disabled);
    existing.creator == tx.actor || closes_to_outsiders || creator_is_gone
}

/// Returns the spec without the fields that only the gateway and the autoscaler read.
fn pod_fields(spec: &WorkloadSpec) -> WorkloadSpec {
    let mut spec = spec.clone();
    spec.autoscaling = None;
    spec.serving_configuration = None;
    spec.serving_port = spec.serving_port.as_ref().map(without_audience);
    for exposed in &mut spec.exposed_urls {
        exposed.authorized_users.clear();
        exposed.authorized_groups.clear();
    }
    spec
}

fn only_its_creator(existing: &Workload) -> Refusal {
    Refusal::forbidden(format!(
        "it runs with the identity and the secrets of {}, so only they can change what it runs and \
         who may call it; others can change its scaling",
        existing.creator_name
    ))
}
