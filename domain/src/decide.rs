//! Decides a command: turns it into events, or refuses it.
//!
//! A command is a list of actions. Each is authorized and then handed to the module for its topic,
//! which emits events into one shared [`Transaction`]. A later action sees the effects of the
//! earlier ones. If any action is refused, the transaction is dropped, so a command takes effect
//! either completely or not at all.

use std::sync::Arc;

use allot_bus_schemas::{
    Action, ActionResult, Command, EntityType, Event, Export, Outcome, Refusal,
    action::Kind,
    change,
    limits::{ACTIONS_PER_COMMAND, KIB, OBJECT_BYTES, UNIT_BYTES},
};
use prost::Message;

use crate::{
    NodeId, State, Time, Transaction,
    access::{self, Grants, Sender, keys, logins, provider, roles, rules, settings, subjects},
    assets,
    log::{self, KnownVersions},
    names::{check_count, check_text},
    nodes, organization,
    outcome::result,
    policies,
    secrets::{Unsealed, Vault},
    sizes, versions, workloads,
};

/// What a decision needs besides the state and the command.
#[derive(Clone)]
pub struct Context {
    pub time: Time,
    pub sender: Sender,
    pub vault: Arc<dyn Vault>,
    pub known_versions: KnownVersions,
}

impl Context {
    /// Builds a context that leaves secrets unencrypted, for a state that is never stored.
    pub fn unsealed(time: Time, sender: Sender) -> Self {
        Self { time, sender, vault: Arc::new(Unsealed), known_versions: KnownVersions::default() }
    }
}

pub struct Decision {
    /// The transaction has the events, and the state after them.
    pub transaction: Transaction,
    pub results: Vec<ActionResult>,
}

/// Decides all of a command's actions, in order, or refuses the whole command.
pub fn decide(state: &State, command: &Command, context: Context) -> Result<Decision, Refusal> {
    check_command(command)?;
    let mut transaction = Transaction::new(state.clone(), context.time, context.sender.actor);
    transaction.trace_parent =
        context.sender.trace_parent.as_deref().unwrap_or_default().to_owned();
    transaction.command_id.clone_from(&command.id);
    transaction.origin = context.sender.origin();

    let mut results = Vec::new();
    for (index, action) in (0..).zip(&command.actions) {
        let result = decide_action(&mut transaction, &command.cluster, &context, action);
        let in_action = |refusal| Refusal { action: Some(index), ..refusal };
        let result = result.map_err(in_action)?;
        if let Some(expected) = command.expected_versions.get(&index) {
            versions::check(state, result.as_ref(), *expected).map_err(in_action)?;
        }
        results.extend(result);
    }

    check_size(&transaction.events, &results)?;
    Ok(Decision { transaction, results })
}

fn check_command(command: &Command) -> Result<(), Refusal> {
    if command.actions.is_empty() {
        let problem = "the command has no actions; give at least one";
        return Err(Refusal::invalid(problem).within("actions"));
    }
    check_count(command.actions.len(), ACTIONS_PER_COMMAND, "actions in one command")?;
    let exports =
        command.actions.iter().filter(|action| matches!(action.kind, Some(Kind::RecordExport(_))));
    check_count(exports.count(), 1, "exports in one command")?;
    versions::check_action_indexes(command)
}

/// The results count towards the size, because they are stored in the log as the command's receipt,
/// from which a retry is answered.
fn check_size(events: &[Event], results: &[ActionResult]) -> Result<(), Refusal> {
    let event_bytes: usize = events.iter().map(Message::encoded_len).sum();
    let result_bytes: usize = results.iter().map(Message::encoded_len).sum();
    let bytes = event_bytes + result_bytes;
    if bytes > UNIT_BYTES {
        return Err(Refusal::too_large(format!(
            "the command would record {} KiB, and the most is {} KiB; send fewer or smaller \
             actions at a time",
            bytes.div_ceil(KIB),
            UNIT_BYTES / KIB
        )));
    }
    Ok(())
}

/// Decides one action. Agents' reports and the control service's own actions have no result,
/// because nobody would read it, and it would have to be stored in a receipt.
fn decide_action(
    tx: &mut Transaction,
    cluster: &str,
    context: &Context,
    action: &Action,
) -> Result<Option<ActionResult>, Refusal> {
    let sender = &context.sender;
    let vault = &*context.vault;
    let kind = action
        .kind
        .as_ref()
        .ok_or_else(|| Refusal::invalid("the action is empty; say what to do"))?;
    // The grants are worked out for each action, because an earlier one may have changed them.
    let grants = &Grants::of(&tx.state, sender);
    let cluster = grants.find_cluster(&tx.state, cluster)?;
    access::authorize_action(&tx.state, grants, cluster, kind)?;
    if action.encoded_len() > OBJECT_BYTES {
        return Err(Refusal::too_large(format!(
            "the object is over {} KiB; make it smaller",
            OBJECT_BYTES / KIB
        )));
    }
    sizes::check_action(kind)?;
    let access_before = tx.state.access.clone();
    let result = match kind {
        Kind::ApplyCluster(apply) => organization::apply_cluster(tx, apply),
        Kind::DeleteCluster(named) => organization::delete_cluster(tx, &named.name),
        Kind::ApplySettings(given) => settings::apply(tx, given),
        Kind::UpdateSettings(given) => settings::update(tx, given),
        Kind::RaiseLogVersion(wanted) => {
            log::raise_version(tx, &context.known_versions, wanted.version)
        }
        Kind::ApplyDepartment(apply) => organization::apply_department(tx, cluster, apply),
        Kind::DeleteDepartment(named) => organization::delete_department(tx, cluster, &named.name),
        Kind::ApplyProject(apply) => organization::apply_project(tx, cluster, apply),
        Kind::DeleteProject(named) => {
            organization::delete_project(tx, grants, cluster, &named.name)
        }
        Kind::AllowInProject(change) => organization::allow_in_project(tx, cluster, change),
        Kind::UpdateQuota(update) => organization::update_quota(tx, cluster, update),
        Kind::ApplyNodePool(settings) => organization::apply_pool(tx, cluster, settings),
        Kind::DeleteNodePool(named) => organization::delete_pool(tx, grants, cluster, &named.name),
        Kind::ApplyTopology(apply) => organization::apply_topology(tx, cluster, apply),
        Kind::DeleteTopology(named) => organization::delete_topology(tx, cluster, &named.name),

        Kind::EnrollNode(enroll) => nodes::enroll(tx, cluster, enroll),
        Kind::DeleteNode(named) => nodes::delete(tx, cluster, &named.name),
        Kind::CordonNode(named) => nodes::cordon(tx, cluster, &named.name),
        Kind::UncordonNode(named) => nodes::uncordon(tx, cluster, &named.name),
        Kind::DrainNode(named) => nodes::drain(tx, cluster, &named.name),
        Kind::LabelNode(label) => nodes::label(tx, cluster, label),
        Kind::TaintNode(taint) => nodes::taint(tx, cluster, taint),
        Kind::CreateJoinToken(create) => nodes::create_token(tx, cluster, create),
        Kind::DeleteJoinToken(named) => nodes::delete_token(tx, cluster, &named.name),

        Kind::SubmitWorkload(submit) => workloads::submit(tx, vault, cluster, submit),
        Kind::UpdateWorkload(update) => workloads::update(tx, vault, cluster, update),
        Kind::SuspendWorkload(name) => workloads::suspend(tx, cluster, name),
        Kind::ResumeWorkload(name) => workloads::resume(tx, cluster, name),
        Kind::DeleteWorkload(name) => workloads::delete(tx, cluster, name),

        Kind::ApplyAsset(apply) => assets::apply_asset(tx, grants, vault, cluster, apply),
        Kind::SetCredential(set) => assets::set_credential(tx, grants, vault, cluster, set),
        Kind::SetChannel(set) => assets::channels::set(tx, grants, vault, cluster, set),
        Kind::ApplyPolicy(apply) => policies::set(tx, grants, vault, cluster, apply),
        Kind::DeleteAsset(named) => assets::delete(tx, grants, cluster, named),

        Kind::CreateLogin(create) => logins::create(tx, sender, create),
        Kind::SignOut(_) => logins::sign_out(tx, sender),
        Kind::RecordExport(export) => record_export(tx, export),

        Kind::ApplyUser(apply) => subjects::apply(tx, grants, cluster, EntityType::User, apply),
        Kind::UpdateUser(update) => subjects::update(tx, grants, cluster, EntityType::User, update),
        Kind::DeleteUser(named) => subjects::delete(tx, grants, EntityType::User, &named.name),
        Kind::ResetPassword(set) => keys::replace(tx, grants, EntityType::User, set),
        Kind::ApplyServiceAccount(apply) => {
            subjects::apply(tx, grants, cluster, EntityType::ServiceAccount, apply)
        }
        Kind::UpdateServiceAccount(update) => {
            subjects::update(tx, grants, cluster, EntityType::ServiceAccount, update)
        }
        Kind::DeleteServiceAccount(named) => {
            subjects::delete(tx, grants, EntityType::ServiceAccount, &named.name)
        }
        Kind::RotateSecret(set) => keys::replace(tx, grants, EntityType::ServiceAccount, set),
        Kind::CreateAccessKey(create) => keys::create(tx, sender, create),
        Kind::DeleteAccessKey(key) => keys::delete(tx, grants, key),
        Kind::ApplyRole(apply) => roles::apply(tx, grants, apply),
        Kind::UpdateRole(update) => roles::update(tx, grants, update),
        Kind::DeleteRole(named) => roles::delete(tx, grants, &named.name),
        Kind::ApplyAccessRule(apply) => rules::apply(tx, grants, cluster, apply),
        Kind::DeleteAccessRule(named) => rules::delete(tx, grants, &named.name),
        Kind::ApplyIdentityProvider(settings) => provider::apply(tx, sender, grants, settings),
        Kind::SetProviderSecret(set) => provider::set_secret(tx, set),
        Kind::DeleteIdentityProvider(named) => provider::delete(tx, sender, grants, &named.name),

        Kind::ReportNode(inventory) => {
            nodes::report(tx, NodeId(sender.actor.id), inventory)?;
            return Ok(None);
        }
        Kind::ReportPod(report) => {
            workloads::report(tx, NodeId(sender.actor.id), report)?;
            return Ok(None);
        }
        Kind::ReportDeletion(deletion) => {
            workloads::report_deletion(tx, deletion)?;
            return Ok(None);
        }
        Kind::MarkNode(mark) => {
            nodes::mark(tx, mark)?;
            return Ok(None);
        }
        Kind::ScaleWorkload(scale) => {
            workloads::scale(tx, scale)?;
            return Ok(None);
        }
        Kind::Expire(_) => {
            logins::expire(tx)?;
            workloads::retire(tx)?;
            return Ok(None);
        }
    }?;
    rules::keep_an_administrator(&access_before, &tx.state.access)?;
    Ok(Some(result))
}

/// Records in the audit history that somebody exported data.
fn record_export(tx: &mut Transaction, export: &Export) -> Result<ActionResult, Refusal> {
    check_text(&export.what)?;
    check_text(&export.format)?;
    tx.emit(change::Kind::Exported(export.clone()))?;
    Ok(result("Export", &export.what, 0, Outcome::Created))
}
