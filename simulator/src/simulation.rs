//! A cluster on a virtual clock.
//!
//! The simulation drives the same [`Engine`] as the control service, so its decisions are those
//! that a real cluster would make. Only the agents are replaced. At each instant, pods that are due
//! exit first, then the scenario's steps happen, and then the scheduler runs until it has nothing
//! left to do. The clock then jumps to the next step, exit or scheduler deadline.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ActionResult, ActorType, ApplyProject, Command, DEFAULT, EnrollNode, EntityType, Event,
    Inventory, LabelNode, Liveness, MarkNode, Outcome, Refusal, Word, action::Kind, change,
    keys::HARDWARE_PREFIX, limits::ACTIONS_PER_COMMAND, units::GPU,
};
use allot_commands::writer::EVENTS_PER_PASS;
use allot_documents::Problem;
use allot_domain::{
    ClusterId, Context, State, Time, Transaction, WorkloadId, access::Sender, begin_log, entity_of,
    workloads::Workload,
};
use allot_scheduler::Engine;
use serde::Serialize;

use crate::{
    agents::{Agents, Reports},
    scenario::Scenario,
    step::{Change, Step},
};

/// How many projects one command applies. This many stay within the limit on a command's size, even
/// with quotas in dozens of pools.
const PROJECTS_PER_COMMAND: usize = 50;

/// A step that the cluster refused.
#[derive(Clone, Debug, Serialize)]
pub struct Refused {
    /// The step's index in [`Scenario::steps`].
    pub step: usize,
    pub code: &'static str,
    pub message: String,
}

/// A workload as it was just before it was deleted.
pub(crate) struct DeletedWorkload {
    pub workload: Arc<Workload>,
    pub deleted_at: Time,
}

type Observer<'a> = &'a mut dyn FnMut(&Simulation, &[Event]);

pub struct Simulation {
    pub engine: Engine,
    pub now: Time,
    pub steps_taken: usize,
    /// Whether the last scheduling pass found nothing to do, and nothing has happened since.
    pub is_settled: bool,
    pub refused: Vec<Refused>,
    /// The longest that one scheduling pass took, in real time.
    pub slowest_pass: Duration,
    /// The deleted workloads, which the summary counts although the state no longer has them.
    pub(crate) deleted: Vec<DeletedWorkload>,
    /// The GPU time that the ready nodes have offered so far.
    pub(crate) capacity_gpu_ms: f64,
    /// A cache of the number of GPUs on ready nodes. Any event about a node clears it.
    ready_gpus: Option<usize>,
    agents: Agents,
    admin: Sender,
    cluster: ClusterId,
}

impl Simulation {
    /// Plays a scenario to its end. `observer` is called with the events of each command and of
    /// each scheduling pass.
    pub fn play(
        scenario: Scenario,
        mut observer: impl FnMut(&Self, &[Event]),
    ) -> Result<Self, Problem> {
        let Scenario { mut setup, steps, until, restart_cost } = scenario;
        let without_line = |refusal| Problem { line: None, refusal };
        let mut simulation = Self::new(restart_cost).map_err(without_line)?;
        // `allot up` always creates this project. Here it is created only if it is used, because
        // even an idle project affects time-based fair share.
        if setup.iter().chain(&steps).any(submits_to_default_project) {
            let project = ApplyProject { name: DEFAULT.into(), ..ApplyProject::default() };
            setup.insert(
                0,
                Step { at: 0, change: Change::act(Kind::ApplyProject(project)), line: None },
            );
        }
        simulation.set_up(setup, &mut observer)?;
        simulation.run(steps, until, &mut observer).map_err(without_line)?;
        Ok(simulation)
    }

    fn new(restart_cost: Time) -> Result<Self, Refusal> {
        let mut tx = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut tx, "")?;
        // A new log has exactly one user, who is its administrator.
        let admin_id = tx.state.access.members.keys().next().map_or(0, |id| id.0);
        Ok(Self {
            admin: Sender::new(ActorType::User, admin_id),
            cluster: tx.state.find_cluster(DEFAULT)?,
            engine: Engine::new(tx.state),
            now: 0,
            steps_taken: 0,
            is_settled: false,
            refused: Vec::new(),
            slowest_pass: Duration::ZERO,
            deleted: Vec::new(),
            capacity_gpu_ms: 0.0,
            ready_gpus: None,
            agents: Agents::new(restart_cost),
        })
    }

    /// Consecutive projects are applied in one command, which checks their quotas much faster.
    fn set_up(&mut self, setup: Vec<Step>, observer: Observer<'_>) -> Result<(), Problem> {
        let are_projects = |a: &Step, b: &Step| as_project(a).is_some() && as_project(b).is_some();
        for steps in setup.chunk_by(are_projects).flat_map(|run| run.chunks(PROJECTS_PER_COMMAND)) {
            let outcome = match steps {
                [step] => self.apply(step.change.clone(), observer),
                _ => {
                    let actions = steps.iter().filter_map(as_project).cloned().collect();
                    self.execute(self.admin.clone(), actions, observer).map(drop)
                }
            };
            outcome.map_err(|refusal| {
                let line = steps.get(refusal.action() as usize).unwrap_or(&steps[0]).line;
                Problem { line, refusal }
            })?;
        }
        Ok(())
    }

    pub fn state(&self) -> &State {
        self.engine.state()
    }

    fn run(
        &mut self,
        steps: Vec<Step>,
        until: Option<Time>,
        observer: Observer<'_>,
    ) -> Result<(), Refusal> {
        let mut steps: Vec<_> = steps.into_iter().enumerate().collect();
        steps.sort_by_key(|(_, step)| step.at);
        let mut steps = steps.into_iter().peekable();
        loop {
            let exits = self.agents.take_exits(self.now);
            self.send_reports(exits, observer)?;
            while let Some((index, step)) = steps.next_if(|(_, step)| step.at <= self.now) {
                self.steps_taken += 1;
                if let Err(refusal) = self.apply(step.change, observer) {
                    let code = refusal.code().word();
                    self.refused.push(Refused { step: index, code, message: refusal.to_string() });
                }
            }
            self.schedule_until_idle(observer)?;

            let next_step = steps.peek().map(|(_, step)| step.at);
            // A workload that never finishes matters only if nothing else will end the simulation.
            if let Some(id) = self.agents.never_finishes.take()
                && until.is_none()
                && next_step.is_none()
                && let Some(workload) = self.state().workloads.get(&id)
            {
                return Err(Refusal::invalid(format!(
                    "{} loses all its progress to restarts, and would never end; give `until`",
                    workload.name()
                )));
            }
            // The scheduler's deadlines alone do not keep the simulation going.
            let next_input = earliest(next_step, self.agents.next_exit());
            let Some(end) = until.or(next_input) else { return Ok(()) };
            match earliest(next_input, self.engine.wake_at()) {
                Some(next) if next <= end => self.advance_clock(next),
                _ => {
                    self.advance_clock(end);
                    return Ok(());
                }
            }
        }
    }

    fn advance_clock(&mut self, to: Time) {
        let nodes = self.engine.state().nodes.values();
        let gpus = *self.ready_gpus.get_or_insert_with(|| {
            let ready = nodes.filter(|node| node.ready);
            ready.map(|node| (node.capacity().gpu() / u128::from(GPU)) as usize).sum()
        });
        self.capacity_gpu_ms += gpus as f64 * (to - self.now) as f64;
        self.now = to;
    }

    fn schedule_until_idle(&mut self, observer: Observer<'_>) -> Result<(), Refusal> {
        loop {
            // The state shares its structure with its clones. Holding a clone makes every change
            // copy what it touches, so one is taken only if this pass might delete a workload.
            let may_delete =
                self.state().next_deadline().is_some() || self.engine.has_workloads_to_reconcile();
            let before = if may_delete { Some(self.state().clone()) } else { None };
            let started = Instant::now();
            let events = self.engine.schedule(self.now, EVENTS_PER_PASS)?;
            self.slowest_pass = self.slowest_pass.max(started.elapsed());
            if let Some(before) = before {
                self.record_deletions(before, &events);
            }
            self.is_settled = events.is_empty() && !self.engine.has_more_to_do();
            if self.is_settled {
                observer(self, &events);
                return Ok(());
            }
            self.deliver_events(&events, observer)?;
        }
    }

    fn apply(&mut self, change: Change, observer: Observer<'_>) -> Result<(), Refusal> {
        match change {
            Change::Act { action, run_times } => {
                let results = self.execute(self.admin.clone(), vec![action], observer)?;
                if let Some(result) = results.last()
                    && result.result() == Outcome::Created
                    && !run_times.is_empty()
                {
                    self.agents.set_run_times(WorkloadId(result.id), run_times);
                }
                Ok(())
            }
            Change::NodeJoins(name, inventory) => self.join_node(&name, inventory, observer),
            Change::NodeDown(name) => self.mark_node(&name, Liveness::Lost, observer),
            Change::NodeSilent(name) => self.mark_node(&name, Liveness::Silent, observer),
            Change::NodeUp(name) => self.mark_node(&name, Liveness::Ready, observer),
        }
    }

    /// Enrolls a node if it is new, and reports its inventory. An agent may report only hardware
    /// labels, so the administrator sets the others.
    fn join_node(
        &mut self,
        name: &str,
        mut inventory: Inventory,
        observer: Observer<'_>,
    ) -> Result<(), Refusal> {
        let set =
            inventory.labels.extract_if(.., |key, _| !key.starts_with(HARDWARE_PREFIX)).collect();
        if self.state().find_node(self.cluster, name).is_err() {
            let login = fake_login(self.state().last_event_id);
            let enroll = Kind::EnrollNode(EnrollNode { name: name.to_owned(), login });
            let label =
                Kind::LabelNode(LabelNode { name: name.to_owned(), set, remove: Vec::new() });
            self.execute(self.admin.clone(), vec![enroll.into(), label.into()], observer)?;
        }
        let agent = Sender::new(ActorType::Node, self.state().find_node(self.cluster, name)?.id.0);
        self.execute(agent, vec![Kind::ReportNode(inventory).into()], observer)?;
        Ok(())
    }

    fn mark_node(
        &mut self,
        name: &str,
        liveness: Liveness,
        observer: Observer<'_>,
    ) -> Result<(), Refusal> {
        let node_id = self.state().find_node(self.cluster, name)?.id.0;
        let mark = Kind::MarkNode(MarkNode { node_id, liveness: liveness.into() });
        self.execute(Sender::CONTROL, vec![mark.into()], observer)?;
        Ok(())
    }

    fn execute(
        &mut self,
        sender: Sender,
        actions: Vec<Action>,
        observer: Observer<'_>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        self.is_settled = false;
        let before = self.state().clone();
        let command = Command { actions, ..Command::default() };
        let (events, results) =
            self.engine.execute(&command, Context::unsealed(self.now, sender))?;
        if changes(&events).any(|kind| entity_of(kind).0 == EntityType::Node) {
            self.ready_gpus = None;
        }
        self.record_deletions(before, &events);
        self.deliver_events(&events, observer)?;
        Ok(results)
    }

    /// Keeps the workloads that `events` deleted. For a set (a sweep or an inference workload), it
    /// keeps the members.
    fn record_deletions(&mut self, before: State, events: &[Event]) {
        let mut ids = BTreeSet::new();
        for kind in changes(events) {
            if let change::Kind::WorkloadDeleted(deleted) = kind
                && let Some(workload) = before.workloads.get(&WorkloadId(deleted.id))
            {
                ids.extend(before.parts(workload).map(|part| part.id()));
            }
        }
        for workload in ids.iter().filter_map(|id| before.workloads.get(id)) {
            self.deleted.push(DeletedWorkload { workload: workload.clone(), deleted_at: self.now });
        }
    }

    /// Shows events to the observer and to the agents, and executes the agents' replies.
    fn deliver_events(&mut self, events: &[Event], observer: Observer<'_>) -> Result<(), Refusal> {
        observer(self, events);
        let reports = self.agents.react(self.engine.state(), events, self.now);
        self.send_reports(reports, observer)
    }

    fn send_reports(&mut self, reports: Reports, observer: Observer<'_>) -> Result<(), Refusal> {
        for (node, reports) in reports {
            for chunk in reports.chunks(ACTIONS_PER_COMMAND) {
                let actions =
                    chunk.iter().map(|report| Kind::ReportPod(report.clone()).into()).collect();
                self.execute(Sender::new(ActorType::Node, node.0), actions, observer)?;
            }
        }
        Ok(())
    }
}

fn changes(events: &[Event]) -> impl Iterator<Item = &change::Kind> {
    events.iter().filter_map(|event| event.change.as_ref()?.kind.as_ref())
}

fn earliest(first: Option<Time>, second: Option<Time>) -> Option<Time> {
    [first, second].into_iter().flatten().min()
}

fn as_project(step: &Step) -> Option<&Action> {
    match &step.change {
        Change::Act { action, .. } if matches!(action.kind, Some(Kind::ApplyProject(_))) => {
            Some(action)
        }
        _ => None,
    }
}

fn submits_to_default_project(step: &Step) -> bool {
    let Change::Act { action, .. } = &step.change else { return false };
    let Some(Kind::SubmitWorkload(submit)) = &action.kind else { return false };
    submit.project.is_empty() || submit.project == DEFAULT
}

/// Returns a string that looks like a NATS public key, and is different for each number. Keys are
/// base32, which lacks some digits, so the digits are replaced with letters.
fn fake_login(number: u64) -> String {
    let letters = format!("{number:055}").into_bytes().into_iter().map(|digit| digit - b'0' + b'A');
    format!("U{}", letters.map(char::from).collect::<String>())
}
