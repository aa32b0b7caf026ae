//! The line that the history shows for each event.
//!
//! A line is shown beside the name of the event's object, so most lines have no grammatical
//! subject. Lines are stored in the index, so changing one needs a new [`super::LAYOUT`].

use std::collections::{BTreeMap, BTreeSet};

use allot_bus_schemas::{
    Eviction, GroupsClaim, Placement, PodStatus, Quota, Resource, Word,
    change::Kind,
    units::{GPU, format_bytes, format_duration, format_time},
};
use allot_domain::{
    access::Level,
    format_amount, list_first_names,
    outcomes::{ending, eviction_sentence, failure_sentence},
};

use super::names::Names;
use crate::facts::{self, Namer};

pub fn sentence(kind: &Kind, names: &mut Names) -> String {
    match kind {
        Kind::LogStarted(_) => "the log begins".into(),
        Kind::LogRestored(restored) if restored.lost_position.is_some() => format!(
            "an administrator accepted that the log lost its commits after position {}; a service \
             had seen position {}",
            restored.position,
            restored.lost_position()
        ),
        Kind::LogRestored(restored) => {
            let left_out = match restored.backup_position.saturating_sub(restored.position) {
                0 => String::new(),
                count => format!(", without the {count} later commits of the backup"),
            };
            format!(
                "restored from a backup to position {}, of {}{left_out}",
                restored.position,
                format_time(restored.time)
            )
        }
        Kind::LogVersionRaised(raised) => format!("the log now has version {}", raised.version),
        Kind::WriterElected(writer) => format!("{} now writes the log", writer.name),
        Kind::CommandRefused(refused) => {
            let refusal = refused.refusal.clone().unwrap_or_default();
            let rule = if refused.role.is_empty() {
                String::new()
            } else {
                format!(" ({} in {})", refused.role, refused.scope)
            };
            format!("{}{rule} refused as {}: {refusal}", refused.action, refusal.code().word())
        }
        Kind::RefusalsSummarised(summary) => {
            format!("{} more requests refused since {}", summary.count, format_time(summary.since))
        }
        Kind::Exported(export) => format!("saved {} rows as {}", export.rows, export.format),
        Kind::SignedIn(login) if login.access_key_id != 0 => {
            format!("signed in with the access key {}", names.name(login.access_key_id))
        }
        Kind::SignedIn(login) => format!("signed in by {}", login.method().word()),
        Kind::SignedOut(_) => "signed out".into(),
        Kind::SessionRenewed(_) => "the identity provider renewed a session".into(),
        Kind::SignInFailed(failed) => {
            format!("sign-in by {} failed: {}", failed.method().word(), failed.reason)
        }
        Kind::SignInFailuresSummarised(summary) => {
            let targets =
                summary.targets.iter().map(|(id, count)| format!("{count} as {}", names.name(*id)));
            let addresses =
                summary.addresses.iter().map(|(address, count)| format!("{count} from {address}"));
            let breakdown = targets.chain(addresses).collect::<Vec<_>>().join(", ");
            format!(
                "{} more sign-ins failed since {}: {breakdown}",
                summary.count,
                format_time(summary.since)
            )
        }
        Kind::PasswordReset(_) => "has a temporary password".into(),
        Kind::PasswordSet(_) => "chose a new password".into(),
        Kind::SecretRotated(_) | Kind::ProviderSecretSet(_) => "has a new secret".into(),
        Kind::UserUpdated(subject) | Kind::ServiceAccountUpdated(subject) if subject.disabled => {
            "is disabled".into()
        }
        Kind::ClaimsChanged(claims) => {
            let uid = claims.uid.map(|uid| format!("UID {uid}, ")).unwrap_or_default();
            let groups = match claims.groups_claim() {
                GroupsClaim::Unspecified => listed("groups", claims.groups.iter().cloned()),
                GroupsClaim::Missing => "no groups claim".into(),
                GroupsClaim::Overflowed => "too many groups to send".into(),
            };
            format!("by the identity provider, {uid}{groups}")
        }
        Kind::AccessKeyCreated(key) => {
            format!("acts as {} until {}", names.name(key.user_id), format_time(key.expires_at))
        }
        Kind::RoleCreated(role) | Kind::RoleUpdated(role) => {
            let disabled = if role.disabled { ", disabled" } else { "" };
            format!("{}{disabled}", listed("permission sets", role.permission_sets.iter().cloned()))
        }
        Kind::AccessRuleCreated(rule) => {
            let group = if rule.subject_id == 0 { "the group " } else { "" };
            format!(
                "{group}is {} in {}, by rule {}",
                facts::role_of(rule, names),
                names.scope(rule.scope_id),
                rule.id
            )
        }
        Kind::AccessRuleDeleted(id) => {
            let field = |name: &str| names.get(id.id).fields.get(name).cloned().unwrap_or_default();
            let [role, scope] = ["role", "scope"].map(field);
            format!("is no longer {role} in {scope} by rule {}", id.id)
        }
        Kind::JoinTokenCreated(token) => {
            format!("nodes may join with it until {}", format_time(token.expires_at))
        }
        Kind::JoinTokenUsed(_) => "a node joined with it".into(),
        Kind::LoginCreated(login) => {
            let until = login
                .expires_at
                .map(|end| format!(" until {}", format_time(end)))
                .unwrap_or_default();
            format!("may act as {}{until}", names.name(login.actor.unwrap_or_default().id))
        }
        Kind::LoginEnded(_) => "a login has ended".into(),

        Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => {
            quotas(&department.quota, names)
        }
        Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
            format!(
                "in department {}, {}",
                names.name(project.department_id),
                quotas(&project.quota, names)
            )
        }
        Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => {
            format!("levels {}", topology.levels.join(", "))
        }
        Kind::ClusterCreated(_)
        | Kind::NodePoolCreated(_)
        | Kind::UserCreated(_)
        | Kind::ServiceAccountCreated(_)
        | Kind::IdentityProviderCreated(_) => "created".into(),
        Kind::ClusterUpdated(_)
        | Kind::NodePoolUpdated(_)
        | Kind::SettingsUpdated(_)
        | Kind::UserUpdated(_)
        | Kind::ServiceAccountUpdated(_)
        | Kind::IdentityProviderUpdated(_) => "settings changed".into(),
        Kind::ClusterDeleted(_)
        | Kind::UserDeleted(_)
        | Kind::ServiceAccountDeleted(_)
        | Kind::AccessKeyDeleted(_)
        | Kind::RoleDeleted(_)
        | Kind::IdentityProviderDeleted(_)
        | Kind::JoinTokenDeleted(_)
        | Kind::DepartmentDeleted(_)
        | Kind::ProjectDeleted(_)
        | Kind::NodePoolDeleted(_)
        | Kind::TopologyDeleted(_)
        | Kind::NodeDeleted(_)
        | Kind::AssetDeleted(_) => "deleted".into(),
        Kind::WorkloadDeleted(id) => format!("deleted; its id was {}", id.id),
        Kind::ResultsDeleted(deleted) => {
            let run = deleted.run.unwrap_or_default();
            let what = match (deleted.output, deleted.files) {
                (true, true) => "output and files",
                (true, false) => "output",
                (false, _) => "files",
            };
            let size = format_bytes(deleted.bytes);
            format!(
                "the node deleted the {what} of pod {}, attempt {}, early ({size}): {}",
                run.index, run.attempt, deleted.reason
            )
        }
        Kind::VolumeOpened(opened) if opened.to_write => "opened to copy files to it".into(),
        Kind::VolumeOpened(_) => "opened to copy files from it".into(),

        Kind::AssetCreated(asset) | Kind::AssetUpdated(asset) => {
            let verb = if matches!(kind, Kind::AssetCreated(_)) { "created" } else { "changed" };
            match asset.owner_id {
                0 => format!("{verb} in {}", names.scope(asset.scope_id)),
                owner => format!("{verb} for {} alone", names.name(owner)),
            }
        }
        Kind::Resealed(_) => "its secrets are sealed for the new key".into(),
        Kind::LimitReached(reached) => format!("stopped at its {}", reached.limit().word()),

        Kind::NodeEnrolled(_) => "enrolled".into(),
        Kind::NodeInventoried(change) => {
            let Some(inventory) = &change.inventory else { return String::new() };
            let gpus = format_amount(Resource::Gpu, inventory.gpus.len() as u64 * GPU);
            let cpu = format_amount(Resource::Cpu, inventory.cpu_millicores);
            let memory = format_amount(Resource::Memory, inventory.memory_bytes);
            let simulated = if inventory.simulated { ", simulated" } else { "" };
            format!("has {gpus}, {cpu} and {memory}{simulated}")
        }
        Kind::GpuWithheld(change) | Kind::GpuRestored(change) => match &change.withheld {
            Some(why) => format!(
                "{} takes no work ({}): {}",
                change.uuid,
                why.condition().word(),
                why.message
            ),
            None => format!("{} takes work again", change.uuid),
        },
        Kind::NodeReady(_) => "its agent is heard from".into(),
        Kind::NodeNotReady(_) => "its agent is silent".into(),
        Kind::NodeCordoned(_) => "takes no new work".into(),
        Kind::NodeUncordoned(_) => "takes new work again".into(),
        Kind::NodeLabelled(change) => {
            listed("labels", change.labels.iter().map(|(key, value)| format!("{key}={value}")))
        }
        Kind::NodeTainted(change) => listed(
            "taints",
            change.taints.iter().map(|taint| format!("{}:{}", taint.key, taint.effect().word())),
        ),
        Kind::NodeMoved(change) => format!("now in pool {}", names.name(change.pool_id)),

        Kind::WorkloadSubmitted(workload) => {
            let priority =
                workload.spec.as_ref().map(|spec| spec.priority_class().word()).unwrap_or_default();
            format!("{} submitted at {priority} priority", workload.kind().word())
        }
        Kind::WorkloadUpdated(workload) => {
            let port = workload.spec.as_ref().and_then(|spec| spec.serving_port.as_ref());
            let audience =
                port.map(|port| format!("; open to {}", port.audience())).unwrap_or_default();
            format!("updated, and at revision {}{audience}", workload.revision)
        }
        Kind::MemberAdded(_) => "queues".into(),
        Kind::WorkloadReleased(_) => "is no longer held back".into(),
        Kind::WorkloadScaled(scale) => format!("scaled to {}: {}", scale.replicas, scale.why),
        Kind::PodEntered(entered) => {
            let passage = entered.passage.clone().unwrap_or_default();
            let pod = entered.run.unwrap_or_default().index;
            let what = list_first_names(passage.ports.iter().map(u32::to_string))
                .unwrap_or(passage.program.clone());
            format!("pod {pod} entered by {} {what}", passage.purpose().word()).trim_end().into()
        }
        Kind::WorkloadPlaced(placement) => {
            format!("attempt {} gets {}", placement.attempt, gpus_on_nodes(placement, names))
        }
        Kind::WorkloadGrown(placement) => format!("grows by {}", gpus_on_nodes(placement, names)),
        Kind::PodStarted(run) => format!("pod {} started", run.index),
        Kind::PodUpdated(update) => {
            let pod = update.run.unwrap_or_default().index;
            let status = update.status.clone().unwrap_or_default();
            format!("pod {pod}: {}", describe_status(&status))
        }
        Kind::PodEnded(ended) => {
            format!("pod {} {}", ended.run.unwrap_or_default().index, ending(ended.end.as_ref()))
        }
        Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) => {
            let cause = match eviction.for_workload_id {
                0 => names.name(eviction.node_id),
                id => {
                    let project = names.get(id).scope;
                    format!("{}/{}", names.name(project), names.name(id))
                }
            };
            eviction_in_history(eviction, &cause, names)
        }
        Kind::WorkloadRetried(failure) => match failure.pause_ms {
            0 => format!("{}, so it queues again", failure_sentence(failure)),
            pause_ms => {
                let pause = format_duration(pause_ms.into());
                format!("{}, so it queues again in {pause}", failure_sentence(failure))
            }
        },
        Kind::WorkloadFailed(failure) => failure_sentence(failure),
        Kind::WorkloadCompleted(_) => "every pod ended well".into(),
        Kind::WorkloadSuspended(_) => "suspended".into(),
        Kind::WorkloadResumed(_) => "queues again".into(),
        Kind::WorkloadDeleting(_) => "its pods are told to stop".into(),
        Kind::WorkloadRetired(id) => format!("now only in the history, with the id {}", id.id),
        Kind::RoomHeld(held) => match &held.placement {
            Some(placement) => format!("will get {}", gpus_on_nodes(placement, names)),
            None => String::new(),
        },
        Kind::RoomReleased(_) => "the room held for it is no longer to be had".into(),
        Kind::NodesReserved(reservation) => {
            format!("reserves {}", node_names(reservation.node_ids.iter().copied(), names))
        }
        Kind::ReservationEnded(_) => "no longer qualifies for its reserved nodes".into(),
    }
}

/// Describes an eviction. `cause` names the workload or the node that caused it.
pub fn eviction_in_history(eviction: &Eviction, cause: &str, names: &mut Names) -> String {
    let queue = names.get(eviction.excess.unwrap_or_default().queue_id);
    let kind =
        if matches!(queue.above, Some((Level::Department, _))) { "department" } else { "project" };
    eviction_sentence(eviction, cause, &format!("{kind} {}", queue.name))
}

fn describe_status(status: &PodStatus) -> String {
    let mut parts = Vec::new();
    if let Some(notice) = &status.notice {
        parts.push(notice.message.clone());
    }
    if !status.fresh_start.is_empty() {
        parts.push(status.fresh_start.clone());
    }
    if status.readiness != 0 {
        parts.push(status.readiness().word().to_owned());
    }
    for port in &status.ports {
        parts.push(format!("port {} is at {}", port.container, port.external()));
    }
    if status.gpu_memory_enforcement != 0 {
        parts.push(format!("its GPU memory limit is {}", status.gpu_memory_enforcement().word()));
    }
    if parts.is_empty() { "nothing holds it up".into() } else { parts.join("; ") }
}

fn gpus_on_nodes(placement: &Placement, names: &mut Names) -> String {
    let charge: u64 = placement.pods.iter().map(|pod| u64::from(pod.gpu_charge)).sum();
    let nodes = node_names(placement.pods.iter().map(|pod| pod.node_id), names);
    format!("{} on {nodes}", format_amount(Resource::Gpu, charge))
}

fn node_names(ids: impl Iterator<Item = u64>, names: &mut Names) -> String {
    let distinct: BTreeSet<_> = ids.collect();
    list_first_names(distinct.into_iter().map(|id| names.name(id))).unwrap_or_default()
}

fn quotas(quotas: &BTreeMap<u64, Quota>, names: &mut Names) -> String {
    let specified = quotas.iter().filter_map(|(pool, quota)| {
        Some(format!("{} in {}", quota.gpu?.deserved?, names.name(*pool)))
    });
    match list_first_names(specified) {
        Some(quotas) => format!("GPU quota {quotas}"),
        None => "no GPU quota stated".into(),
    }
}

fn listed(plural: &str, items: impl Iterator<Item = String>) -> String {
    match list_first_names(items) {
        Some(items) => format!("{plural} {items}"),
        None => format!("no {plural} set"),
    }
}
