//! From a command to its events, or to a refusal.

use allot_bus_schemas::{
    Action, ActionResult, ActorType, Cluster, Command, DEFAULT, Department, LogStarted, Login, NodePool,
    NodePoolSettings, Outcome, Refusal, User,
    action::Kind,
    change,
    limits::{ACTIONS_PER_COMMAND, KIB, OBJECT_BYTES, UNIT_BYTES},
};
use prost::Message;

use crate::{
    ClusterId, Corrupt, NodeId, State, Time, Transaction,
    access::{self, Sender},
    names::check_count,
    nodes, organization, workloads,
};

#[derive(Clone, Copy)]
pub struct Context {
    pub time: Time,
    pub sender: Sender,
}

pub struct Decision {
    /// The events, and the state after them.
    pub transaction: Transaction,
    pub results: Vec<ActionResult>,
}

/// Decides all of a command's actions, in order, or refuses the whole command.
pub fn decide(state: &State, command: &Command, context: Context) -> Result<Decision, Refusal> {
    if command.actions.is_empty() {
        return Err(Refusal::invalid("the command has no actions; give at least one").within("actions"));
    }
    check_count(command.actions.len(), ACTIONS_PER_COMMAND, "actions in one command")?;
    let cluster = state.find_cluster(&command.cluster)?;
    let mut transaction = Transaction::new(state.clone(), context.time, context.sender.actor);
    transaction.command_id.clone_from(&command.id);

    let mut results = Vec::new();
    for (index, action) in (0..).zip(&command.actions) {
        let result = decide_action(&mut transaction, cluster, context.sender, action);
        results.extend(result.map_err(|refusal| Refusal { action: Some(index), ..refusal })?);
    }

    let events: usize = transaction.events.iter().map(Message::encoded_len).sum();
    let bytes = events + results.iter().map(Message::encoded_len).sum::<usize>();
    if bytes > UNIT_BYTES {
        return Err(Refusal::too_large(format!(
            "the command would record {} KiB, and the most is {} KiB; send fewer or smaller actions at a time",
            bytes.div_ceil(KIB),
            UNIT_BYTES / KIB
        )));
    }
    Ok(Decision { transaction, results })
}

/// Reports and the control service's own actions have no result: nobody reads it, and it would have to be remembered.
fn decide_action(
    tx: &mut Transaction,
    cluster: ClusterId,
    sender: Sender,
    action: &Action,
) -> Result<Option<ActionResult>, Refusal> {
    let kind = action.kind.as_ref().ok_or_else(|| Refusal::invalid("the action is empty; say what to do"))?;
    access::authorize_action(&tx.state, sender, kind)?;
    if action.encoded_len() > OBJECT_BYTES {
        return Err(Refusal::too_large(format!("the object is over {} KiB; make it smaller", OBJECT_BYTES / KIB)));
    }
    let own_node = NodeId(sender.actor.id);
    let result = match kind {
        Kind::ApplyCluster(apply) => organization::apply_cluster(tx, apply),
        Kind::ApplyDepartment(apply) => organization::apply_department(tx, cluster, apply),
        Kind::DeleteDepartment(named) => organization::delete_department(tx, cluster, &named.name),
        Kind::ApplyProject(apply) => organization::apply_project(tx, cluster, apply),
        Kind::DeleteProject(named) => organization::delete_project(tx, cluster, &named.name),
        Kind::UpdateQuota(update) => organization::update_quota(tx, cluster, update),
        Kind::ApplyNodePool(settings) => organization::apply_pool(tx, cluster, settings),
        Kind::DeleteNodePool(named) => organization::delete_pool(tx, cluster, &named.name),
        Kind::ApplyTopology(apply) => organization::apply_topology(tx, cluster, apply),
        Kind::DeleteTopology(named) => organization::delete_topology(tx, cluster, &named.name),

        Kind::EnrollNode(enroll) => nodes::enroll(tx, cluster, enroll),
        Kind::DeleteNode(named) => nodes::delete(tx, cluster, &named.name),
        Kind::CordonNode(named) => nodes::cordon(tx, cluster, &named.name, true),
        Kind::UncordonNode(named) => nodes::cordon(tx, cluster, &named.name, false),
        Kind::DrainNode(named) => nodes::drain(tx, cluster, &named.name),
        Kind::LabelNode(label) => nodes::label(tx, cluster, label),
        Kind::TaintNode(taint) => nodes::taint(tx, cluster, taint),

        Kind::SubmitWorkload(submit) => workloads::submit(tx, cluster, submit),
        Kind::SuspendWorkload(name) => workloads::suspend(tx, cluster, name),
        Kind::ResumeWorkload(name) => workloads::resume(tx, cluster, name),
        Kind::DeleteWorkload(name) => workloads::delete(tx, cluster, name),

        Kind::CreateLogin(create) => access::create_login(tx, sender, create),

        Kind::ReportNode(inventory) => return nodes::report(tx, own_node, inventory).map(|()| None),
        Kind::ReportPod(report) => return workloads::report(tx, own_node, report).map(|()| None),
        Kind::MarkNode(mark) => return nodes::mark(tx, mark).map(|()| None),
        Kind::Expire(_) => return access::expire_logins(tx).and_then(|()| workloads::retire(tx)).map(|()| None),
    };
    result.map(Some)
}

pub(crate) fn result(kind: &str, name: &str, id: u64, outcome: Outcome) -> ActionResult {
    ActionResult { kind: kind.into(), name: name.into(), id, result: outcome.into(), ..ActionResult::default() }
}

/// The first events of every log: the user `admin` with this login, and the `default` cluster, pool and department.
pub fn begin_log(tx: &mut Transaction, admin_login: &str) -> Result<(), Corrupt> {
    use change::Kind as Event;
    tx.emit(Event::LogStarted(LogStarted { incarnation: tx.time.max(1).unsigned_abs() }))?;

    let id = tx.state.next_id();
    tx.emit(Event::UserCreated(User { id, name: "admin".into(), administrator: true }))?;
    let actor = Some(Sender::new(ActorType::User, id).actor);
    tx.emit(Event::LoginCreated(Login { login: admin_login.into(), actor, expires_at: None }))?;

    let cluster_id = tx.state.next_id();
    tx.emit(Event::ClusterCreated(Cluster { id: cluster_id, name: DEFAULT.into(), settings: None }))?;
    let settings = Some(NodePoolSettings { name: DEFAULT.into(), ..NodePoolSettings::default() });
    tx.emit(Event::NodePoolCreated(NodePool { id: tx.state.next_id(), cluster_id, topology_id: 0, settings }))?;
    let department = Department { id: tx.state.next_id(), name: DEFAULT.into(), cluster_id, ..Department::default() };
    tx.emit(Event::DepartmentCreated(department))
}
