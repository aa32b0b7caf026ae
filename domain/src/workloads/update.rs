//! Changing an inference workload. If its pods are affected it gets a new revision, whose replicas replace the old.

use std::mem::take;

use allot_bus_schemas::{
    ActionResult, Audience, Metric, Outcome, Refusal, ServingPort, SubmitWorkload, UpdateWorkload,
    WorkloadKind, WorkloadName, WorkloadSpec, WorkloadSubmitted, change::Kind, fields::SPEC,
};
use serde_json::Value;

use super::{
    Stage, Workload,
    compose::{Composed, compose, lay_over},
    serving,
    submit::{result_for, settle, usual_of},
};
use crate::{
    ClusterId, SubjectId, Transaction,
    policies::{self, tree},
    secrets::{Vault, open_any, reveal, specs_of},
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
    let (existing, mut change) =
        (tx.state.find_workload(cluster, &name)?, update.spec.clone().unwrap_or_default());
    if !existing.can_be_updated() {
        let problem = "only an unfinished inference workload with replicas can be changed; delete it, and submit it again";
        return Err(Refusal::conflict(problem));
    }
    // Whether that changed anything would tell them the value.
    if existing.creator != tx.actor && !change.environment_variables.is_empty() {
        return Err(only_its_creator(&existing));
    }
    let old = revealed(vault, &existing.submitted)?;
    let mut base = old.spec.unwrap_or_default();
    let mut leader_spec =
        old.leader_spec.as_ref().map(|leader| without_inherited(leader, &base)).transpose()?;
    if let Some((leader, whole)) = leader_spec.as_mut().zip(old.leader_spec.as_ref()) {
        *leader = changed(leader, &take_leaders_part(&mut change, whole, &base))?;
    }
    make_way_for(&change, &mut base);
    let submit = SubmitWorkload {
        kind: old.kind,
        name: old.name,
        spec: Some(Box::new(changed(&base, &change)?)),
        leader_spec: leader_spec.map(Box::new),
        source_kind: old.source_kind,
        ..SubmitWorkload::default()
    };
    revise(tx, vault, &existing, &submit)
}

fn changed(base: &WorkloadSpec, change: &WorkloadSpec) -> Result<WorkloadSpec, Refusal> {
    let mut spec = tree::of(base)?;
    lay_over(&mut spec, change).map_err(|refusal| refusal.within("spec"))?;
    tree::into_spec(spec)
}

/// As at submission, a change is the leader's. The workers share it, but keep a program or an image of their own.
fn take_leaders_part(
    change: &mut WorkloadSpec,
    leader: &WorkloadSpec,
    workers: &WorkloadSpec,
) -> WorkloadSpec {
    let mut own = WorkloadSpec { probes: change.probes.take(), ..change.placed_alike() };
    if (&leader.command, &leader.args) != (&workers.command, &workers.args) {
        (own.command, own.args) = (take(&mut change.command), take(&mut change.args));
    }
    if leader.image != workers.image {
        own.image = take(&mut change.image);
    }
    own
}

/// Takes out what followed from the old values, and would contradict the new.
fn make_way_for(change: &WorkloadSpec, base: &mut WorkloadSpec) {
    if let Some((new, old)) = change.autoscaling.zip(base.autoscaling.as_mut()) {
        old.initial_replicas = None;
        let is_too_few = new.metric() != Metric::Unspecified && !serving::can_grow(old);
        old.max_replicas.take_if(|most| is_too_few || *most < new.min_replicas());
        old.metric_threshold_percentage.take_if(|_| new.metric() == Metric::Latency);
    }
    if let Some((new, old)) = change.serving_port.as_ref().zip(base.serving_port.as_mut())
        && *new != without_audience(new)
    {
        *old = without_audience(old);
    }
}

fn without_audience(port: &ServingPort) -> ServingPort {
    ServingPort { container: port.container, protocol: port.protocol, ..ServingPort::default() }
}

/// So that it inherits the workers' new values.
fn without_inherited(
    leader: &WorkloadSpec,
    workers: &WorkloadSpec,
) -> Result<WorkloadSpec, Refusal> {
    let (mut own, theirs) = (tree::of(leader)?, tree::of(workers)?);
    let has_their_program =
        ["image", "command", "args"].iter().all(|field| own.get(field) == theirs.get(field));
    let is_inherited = |name: &str, value: &Value| match name {
        "command" | "args" => has_their_program,
        _ => {
            SPEC.iter().any(|field| field.name == name && field.is_inherited)
                && theirs.get(name) == Some(value)
        }
    };
    own.as_object_mut()
        .into_iter()
        .for_each(|own| own.retain(|name, value| !is_inherited(name, value)));
    tree::into_spec(own)
}

/// `submit` states all of it.
pub(super) fn revise(
    tx: &mut Transaction,
    vault: &dyn Vault,
    existing: &Workload,
    submit: &SubmitWorkload,
) -> Result<ActionResult, Refusal> {
    let (old, usual) = (revealed(vault, &existing.submitted)?, usual_of(&tx.state, existing));
    let place = tx.state.place_or_account(old.project_id);
    let Composed { submitted: new, violations, warnings } =
        compose(&tx.state, vault, place, submit, &usual)?;
    policies::refuse(violations)?;
    let fixed = |own: &WorkloadSubmitted| {
        (own.is_set, own.spec.as_ref().map(|spec| (spec.num_workers, spec.after.clone())))
    };
    if fixed(&new) != fixed(&old) {
        return Err(Refusal::conflict(
            "its workers and its dependencies cannot be changed; delete it, and submit it again",
        ));
    }

    let (mut revised, mut notes) = (WorkloadSubmitted::clone(&existing.submitted), warnings);
    let audience = |own: &WorkloadSubmitted| {
        own.spec.clone().map(|spec| (spec.serving_port, spec.exposed_urls))
    };
    if audience(&new) != audience(&old) && !may_change_audience(tx, existing, &new) {
        return Err(only_its_creator(existing));
    }
    if of_pods(&new) == of_pods(&old) {
        if new.spec == old.spec {
            return Ok(result_for(&old, Outcome::Unchanged));
        }
        let (sealed, stated) =
            (revised.spec.take().unwrap_or_default(), new.spec.unwrap_or_default());
        revised.spec = Some(Box::new(WorkloadSpec {
            environment_variables: sealed.environment_variables,
            ..*stated
        }));
        // Its first manifest no longer says what it is.
        revised.fingerprint.clear();
    } else if existing.creator == tx.actor {
        (revised, notes) = settle(tx, vault, existing.cluster, existing.project(), submit, &usual)?;
        (revised.id, revised.awaited, revised.revision) = (old.id, old.awaited, old.revision + 1);
    } else {
        return Err(only_its_creator(existing));
    }
    let result = ActionResult { notes, ..result_for(&revised, Outcome::Updated) };
    tx.emit(Kind::WorkloadUpdated(Box::new(revised)))?;
    Ok(result)
}

/// Whoever may update a model may close it to outsiders. Anything else is for its creator, for as long as they can act.
fn may_change_audience(tx: &Transaction, existing: &Workload, new: &WorkloadSubmitted) -> bool {
    let creator = tx.state.access.members.get(&SubjectId(existing.creator.id));
    let old = existing.spec();
    let closes = new.spec.as_ref().is_some_and(|new| {
        new.exposed_urls == old.exposed_urls
            && old.serving_port.as_ref().is_some_and(serving::is_open_to_outsiders)
            && new
                .serving_port
                .as_ref()
                .is_some_and(|port| port.authorization_type() == Audience::ProjectMembers)
    });
    existing.creator == tx.actor || closes || creator.is_none_or(|creator| creator.subject.disabled)
}

fn revealed(
    vault: &dyn Vault,
    submitted: &WorkloadSubmitted,
) -> Result<WorkloadSubmitted, Refusal> {
    let (mut own, values) = (submitted.clone(), open_any(vault, submitted.sealed.as_ref())?);
    specs_of(&mut own).for_each(|(holder, spec)| reveal(holder, spec, &values));
    Ok(own)
}

/// Its specs, without what only the gateway and the autoscaler read.
fn of_pods(submitted: &WorkloadSubmitted) -> (Box<WorkloadSpec>, Option<Box<WorkloadSpec>>) {
    let mut spec = submitted.spec.clone().unwrap_or_default();
    (spec.autoscaling, spec.serving_configuration) = (None, None);
    spec.serving_port = spec.serving_port.as_ref().map(without_audience);
    spec.exposed_urls
        .iter_mut()
        .for_each(|own| (own.authorized_users, own.authorized_groups) = Default::default());
    (spec, submitted.leader_spec.clone())
}

fn only_its_creator(existing: &Workload) -> Refusal {
    Refusal::forbidden(format!(
        "it runs with the identity and the secrets of {}, so only they can change what it runs and who may call it; others can change its scaling",
        existing.creator_name
    ))
}
