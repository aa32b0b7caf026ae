//! A cluster on a virtual clock.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ActionResult, ActorType, ApplyProject, Command, DEFAULT, EnrollNode, Event, LabelNode,
    Liveness, MarkNode, Outcome, Refusal, Word, action::Kind, change, keys::HARDWARE_PREFIX,
    limits::ACTIONS_PER_COMMAND, units::GPU,
};
use allot_commands::writer::EVENTS_PER_PASS;
use allot_documents::Problem;
use allot_domain::{
    ClusterId, Context, State, Time, Transaction, WorkloadId, access::Sender, begin_log,
    workloads::Workload,
};
use allot_scheduler::Engine;
use serde::Serialize;

use super::{
    Change, Scenario, Step,
    runs::{Reports, Runs},
};

#[derive(Clone, Debug, Serialize)]
pub struct Refused {
    pub step: usize,
    pub code: &'static str,
    pub message: String,
}

/// Called after each command and each pass, with its events.
type Observer<'a> = &'a mut dyn FnMut(&Simulation, &[Event]);

pub struct Simulation {
    pub engine: Engine,
    pub now: Time,
    pub steps_taken: usize,
    /// The last pass found nothing to do, and nothing has happened since.
    pub is_settled: bool,
    pub refused: Vec<Refused>,
    /// In real time.
    pub slowest_pass: Duration,
    /// As they were just before they went.
    pub(super) deleted: Vec<(Arc<Workload>, Time)>,
    /// The integral of the ready nodes' GPUs, in GPU-milliseconds.
    pub(super) gpu_capacity: f64,
    ready_gpus: Option<usize>,
    runs: Runs,
    admin: Sender,
    cluster: ClusterId,
}

impl Simulation {
    pub fn play(
        scenario: Scenario,
        mut observer: impl FnMut(&Self, &[Event]),
    ) -> Result<Self, Problem> {
        let Scenario { mut setting, steps, until, restart_cost } = scenario;
        let fault = |refusal| Problem { line: None, refusal };
        let mut simulation = Self::new(restart_cost).map_err(fault)?;
        add_default_project(&mut setting, &steps);
        for Step { change, line, .. } in setting {
            simulation.take(change, &mut observer).map_err(|refusal| Problem { line, refusal })?;
        }
        let mut steps: Vec<_> = steps.into_iter().enumerate().collect();
        steps.sort_by_key(|(_, step)| step.at);
        simulation.run(steps, until, &mut observer).map_err(fault)?;
        Ok(simulation)
    }

    fn new(restart_cost: Time) -> Result<Self, Refusal> {
        let mut tx = Transaction::by(ActorType::Control, State::default(), 0);
        begin_log(&mut tx, "")?;
        let mut runs = Runs::default();
        runs.restart_cost = restart_cost;
        Ok(Self {
            admin: Sender::new(
                ActorType::User,
                tx.state.access.members.keys().next().map_or(0, |id| id.0),
            ),
            cluster: tx.state.find_cluster(DEFAULT)?,
            engine: Engine::new(tx.state),
            now: 0,
            steps_taken: 0,
            is_settled: false,
            refused: Vec::new(),
            slowest_pass: Duration::ZERO,
            deleted: Vec::new(),
            gpu_capacity: 0.0,
            ready_gpus: None,
            runs,
        })
    }

    pub fn state(&self) -> &State {
        self.engine.state()
    }

    /// At each instant runs end first, then the steps are taken, then the scheduler runs until it settles.
    fn run(
        &mut self,
        steps: Vec<(usize, Step)>,
        until: Option<Time>,
        observer: Observer<'_>,
    ) -> Result<(), Refusal> {
        let mut steps = steps.into_iter().peekable();
        loop {
            let ended = self.runs.end_due(self.now);
            self.report(ended, observer)?;
            while let Some((step, Step { change, .. })) =
                steps.next_if(|(_, step)| step.at <= self.now)
            {
                self.steps_taken += 1;
                if let Err(refusal) = self.take(change, observer) {
                    self.refused.push(Refused {
                        step,
                        code: refusal.code().word(),
                        message: refusal.to_string(),
                    });
                }
            }
            self.settle(observer)?;

            let is_last = until.is_none() && steps.peek().is_none();
            if let Some(workload) = self
                .runs
                .never_ends
                .take()
                .filter(|_| is_last)
                .and_then(|id| self.state().workloads.get(&id))
            {
                let name = workload.name();
                return Err(Refusal::invalid(format!(
                    "{name} loses all its progress to restarts, and would never end; give `until`"
                )));
            }
            let next_input =
                steps.peek().map(|(_, step)| step.at).into_iter().chain(self.runs.next_end()).min();
            let Some(horizon) = until.or(next_input) else { return Ok(()) };
            let next = next_input
                .into_iter()
                .chain(self.engine.wake_at())
                .min()
                .filter(|next| *next <= horizon);
            self.advance(next.unwrap_or(horizon));
            if next.is_none() {
                return Ok(());
            }
        }
    }

    fn advance(&mut self, to: Time) {
        let nodes = self.engine.state().nodes.values();
        let gpus = *self.ready_gpus.get_or_insert_with(|| {
            nodes
                .filter(|node| node.ready)
                .map(|node| (node.capacity().gpu() / u128::from(GPU)) as usize)
                .sum()
        });
        self.gpu_capacity += gpus as f64 * (to - self.now) as f64;
        self.now = to;
    }

    fn settle(&mut self, observer: Observer<'_>) -> Result<(), Refusal> {
        loop {
            // The copy would make each change to the state copy what it changes, so it is kept only if it may be needed.
            let before = (self.state().next_deadline().is_some() || self.engine.has_overseeing())
                .then(|| self.state().clone());
            let began = Instant::now();
            let events = self.engine.schedule(self.now, EVENTS_PER_PASS)?;
            self.slowest_pass = self.slowest_pass.max(began.elapsed());
            before.into_iter().for_each(|before| self.note_deletions(before, &events));
            self.is_settled = events.is_empty();
            if self.is_settled {
                observer(self, &events);
                return Ok(());
            }
            self.follow_up(&events, observer)?;
        }
    }

    fn take(&mut self, change: Change, observer: Observer<'_>) -> Result<(), Refusal> {
        let (name, liveness) = match change {
            Change::Act(action, runs) => {
                let created =
                    |result: &ActionResult| result.result() == Outcome::Created && !runs.is_empty();
                if let Some(result) =
                    self.execute(self.admin.clone(), vec![action], observer)?.pop().filter(created)
                {
                    self.runs.expect(WorkloadId(result.id), runs);
                }
                return Ok(());
            }
            Change::NodeJoins(name, mut inventory) => {
                if self.state().find_node(self.cluster, &name).is_err() {
                    let login = made_up_login(self.state().last_event_id);
                    let set = inventory
                        .labels
                        .extract_if(.., |key, _| !key.starts_with(HARDWARE_PREFIX))
                        .collect();
                    let label =
                        Kind::LabelNode(LabelNode { name: name.clone(), set, remove: Vec::new() });
                    let enroll = Kind::EnrollNode(EnrollNode { name: name.clone(), login });
                    self.execute(self.admin.clone(), vec![enroll.into(), label.into()], observer)?;
                }
                inventory.labels.retain(|key, _| key.starts_with(HARDWARE_PREFIX));
                let agent =
                    Sender::new(ActorType::Node, self.state().find_node(self.cluster, &name)?.id.0);
                return self
                    .execute(agent, vec![Kind::ReportNode(inventory).into()], observer)
                    .map(drop);
            }
            Change::NodeDown(name) => (name, Liveness::Lost),
            Change::NodeSilent(name) => (name, Liveness::Silent),
            Change::NodeUp(name) => (name, Liveness::Ready),
        };
        let mark = MarkNode {
            node_id: self.state().find_node(self.cluster, &name)?.id.0,
            liveness: liveness.into(),
        };
        self.execute(Sender::CONTROL, vec![Kind::MarkNode(mark).into()], observer).map(drop)
    }

    fn execute(
        &mut self,
        sender: Sender,
        actions: Vec<Action>,
        observer: Observer<'_>,
    ) -> Result<Vec<ActionResult>, Refusal> {
        self.is_settled = false;
        let before = self.state().clone();
        let (events, results) = self.engine.execute(
            &Command { actions, ..Command::default() },
            Context::unsealed(self.now, sender),
        )?;
        for kind in events.iter().filter_map(|event| event.change.as_ref()?.kind.as_ref()) {
            self.ready_gpus.take_if(|_| {
                allot_domain::entity_of(kind).0 == allot_bus_schemas::EntityType::Node
            });
        }
        self.note_deletions(before, &events);
        self.follow_up(&events, observer)?;
        Ok(results)
    }

    fn note_deletions(&mut self, before: State, events: &[Event]) {
        let deleted =
            events.iter().filter_map(|event| match event.change.as_ref()?.kind.as_ref()? {
                change::Kind::WorkloadDeleted(id) => before.workloads.get(&WorkloadId(id.id)),
                _ => None,
            });
        let parts = deleted
            .flat_map(|own| before.parts(own))
            .map(|part| part.id())
            .collect::<BTreeSet<_>>();
        self.deleted.extend(
            parts
                .iter()
                .filter_map(|id| before.workloads.get(id))
                .map(|part| (part.clone(), self.now)),
        );
    }

    fn follow_up(&mut self, events: &[Event], observer: Observer<'_>) -> Result<(), Refusal> {
        observer(self, events);
        let reports = self.runs.react(self.engine.state(), events, self.now);
        self.report(reports, observer)
    }

    fn report(&mut self, reports: Reports, observer: Observer<'_>) -> Result<(), Refusal> {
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

/// As `allot up` does, but only if it is used: an idle project would still be a sibling in time-based fair share.
fn add_default_project(setting: &mut Vec<Step>, steps: &[Step]) {
    let actions = setting.iter().chain(steps).filter_map(|step| {
        if let Change::Act(action, _) = &step.change { action.kind.as_ref() } else { None }
    });
    let projects: BTreeSet<&str> = actions
        .filter_map(|kind| {
            if let Kind::SubmitWorkload(submit) = kind {
                Some(submit.project.as_str())
            } else {
                None
            }
        })
        .collect();
    if projects.contains("") || projects.contains(DEFAULT) {
        let project =
            Kind::ApplyProject(ApplyProject { name: DEFAULT.into(), ..ApplyProject::default() });
        setting
            .insert(0, Step { at: 0, change: Change::Act(project.into(), Vec::new()), line: None });
    }
}

/// Shaped like a public key, and different for each number.
fn made_up_login(number: u64) -> String {
    format!("U{number:055}")
        .chars()
        .map(|c| c.to_digit(10).map_or(c, |digit| char::from(b'A' + digit as u8)))
        .collect()
}
