//! The benchmark of equal jobs, which shows how many a cluster can take in a second.
//!
//! Each stage submits workloads in bulk, while a probe times single submissions alongside. It ends
//! by killing the services and timing their recovery.

use std::{
    cell::Cell,
    ops::Range,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ApplyProject, Compute, DEFAULT, History, List, Phase, ProjectView, Refusal,
    SubmitWorkload, WorkloadKind, WorkloadSpec, WorkloadView, action::Kind, question,
};
use allot_node_agent::HOLLOW_EXIT;
use allot_simulator::BusySite;
use clap::Args;
use tokio::time::sleep;

use super::{
    ACTIONS_PER_COMMAND,
    stage::{Meter, Stage},
};
use crate::{
    objects,
    session::{OnOutage, Session},
};

// These constants define the benchmark. Changing one makes its results incomparable with published
// ones.
const PROJECTS: u64 = 10;
const DEFAULT_WORKLOADS: u64 = 10_000;
/// While running jobs to completion, at most this many are unfinished at a time.
const MAX_UNFINISHED: u64 = 2_000;
const ROUNDS: u64 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Args)]
#[group(id = "uniform")]
pub struct Flags {
    /// Submit this many one-GPU workloads that never finish, spread over ten projects. Those that
    /// get no GPU wait [default with --finished: 10000]
    #[arg(long, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    workloads: Option<u64>,
    /// First run this many one-GPU jobs to completion, in four rounds
    #[arg(long, value_parser = clap::value_parser!(u64).range(..=100_000_000))]
    finished: Option<u64>,
}

impl Flags {
    pub fn are_given(&self) -> bool {
        self.workloads.is_some() || self.finished.is_some()
    }

    pub async fn run(&self, session: Session, node_count: u32) -> anyhow::Result<Vec<Stage>> {
        let workloads = self.workloads.unwrap_or(DEFAULT_WORKLOADS);
        let finished = self.finished.unwrap_or(0);
        let load = Load::new(session).await?;
        let mut stages = Vec::new();
        for round in 0..ROUNDS {
            let jobs = finished * round / ROUNDS..finished * (round + 1) / ROUNDS;
            if !jobs.is_empty() {
                let name = format!("{} finished", jobs.end);
                stages.push(
                    load.measure(name, jobs.end - jobs.start, load.run_to_completion(jobs)).await?,
                );
            }
        }
        let running = workloads.min((BusySite::GPUS_PER_NODE * node_count).into());
        let name = format!("{running} running, {} waiting", workloads - running);
        stages.push(load.measure(name, workloads, load.fill(workloads, running)).await?);
        Ok(stages)
    }
}

struct Load {
    session: Session,
    probes_sent: Cell<u64>,
}

/// Whole GPUs, summed over all projects.
#[derive(Default)]
struct GpuDemand {
    held: u64,
    waiting: u64,
}

fn submission(name: String, project: String, gpus: u32, command: &str) -> Action {
    let compute = Some(Compute { gpu_devices_request: Some(gpus), ..Compute::default() });
    let spec =
        Some(WorkloadSpec { command: vec![command.into()], compute, ..WorkloadSpec::default() });
    Kind::SubmitWorkload(Box::new(SubmitWorkload {
        kind: WorkloadKind::Training.into(),
        name,
        project,
        spec: spec.map(Box::new),
        ..Default::default()
    }))
    .into()
}

fn project_name(number: u64) -> String {
    format!("team-{}", number % PROJECTS)
}

impl Load {
    async fn new(session: Session) -> Result<Self, Refusal> {
        let create = |number| {
            Kind::ApplyProject(ApplyProject {
                name: project_name(number),
                ..ApplyProject::default()
            })
        };
        session.send((0..PROJECTS).map(create)).await?;
        Ok(Self { session, probes_sent: Cell::new(0) })
    }

    /// Submits one command's worth of one-GPU workloads, from the start of `numbers`.
    async fn submit_batch(
        &self,
        prefix: &str,
        numbers: Range<u64>,
        command: &str,
    ) -> Result<(), Refusal> {
        let batch = numbers.take(ACTIONS_PER_COMMAND);
        let actions = batch.map(|number| {
            submission(format!("{prefix}-{number}"), project_name(number), 1, command)
        });
        self.session.send(actions).await?;
        Ok(())
    }

    async fn gpu_demand(&self) -> Result<GpuDemand, Refusal> {
        let projects: Vec<ProjectView> = objects::list(&self.session, List::default()).await?;
        let mut demand = GpuDemand::default();
        for gpus in
            projects.iter().flat_map(|project| &project.queues).filter_map(|queue| queue.gpu)
        {
            demand.held += gpus.held as u64;
            demand.waiting += gpus.waiting as u64;
        }
        Ok(demand)
    }

    async fn wait_for_unfinished_at_most(&self, max_jobs: u64) -> Result<(), Refusal> {
        loop {
            let demand = self.gpu_demand().await?;
            if demand.held + demand.waiting <= max_jobs {
                return Ok(());
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn run_to_completion(&self, jobs: Range<u64>) -> Result<(), Refusal> {
        for first in jobs.clone().step_by(ACTIONS_PER_COMMAND) {
            self.wait_for_unfinished_at_most(MAX_UNFINISHED - ACTIONS_PER_COMMAND as u64).await?;
            self.submit_batch("job", first..jobs.end, HOLLOW_EXIT).await?;
        }
        self.wait_for_unfinished_at_most(0).await
    }

    /// Submits workloads that never finish, and waits until `running` of them are running.
    async fn fill(&self, workloads: u64, running: u64) -> Result<(), Refusal> {
        for first in (0..workloads).step_by(ACTIONS_PER_COMMAND) {
            self.submit_batch("work", first..workloads, "work").await?;
        }
        while self.gpu_demand().await?.held < running || self.any_still_starting().await? {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Returns whether any workload is still initializing. It ignores the probe's jobs, which are
    /// in the project `default`.
    async fn any_still_starting(&self) -> Result<bool, Refusal> {
        let filter = List { phase: Phase::Initializing.into(), ..List::default() };
        let starting: Vec<WorkloadView> = objects::list(&self.session, filter).await?;
        Ok(starting.iter().any(|workload| workload.project != DEFAULT))
    }

    async fn read_newest_history_entry(&self) -> Result<(), Refusal> {
        let history = History { newest_first: true, limit: 1, ..History::default() };
        self.session.client().await?.pages(question::Kind::History(history)).next().await?;
        Ok(())
    }

    /// Submits one job that needs no GPU and exits at once.
    async fn probe(&self) -> Result<(), Refusal> {
        let number = self.probes_sent.get();
        self.probes_sent.set(number + 1);
        let action = submission(format!("probe-{number}"), DEFAULT.into(), 0, HOLLOW_EXIT);
        self.session.send([action]).await?;
        Ok(())
    }

    /// Runs `work`, which submits `count` workloads, and measures it.
    async fn measure(
        &self,
        stage: String,
        count: u64,
        work: impl Future<Output = Result<(), Refusal>>,
    ) -> anyhow::Result<Stage> {
        let meter = Meter::start(&self.session, stage).await?;
        let is_over = Cell::new(false);
        let probing = async {
            // A probe that is in flight when the work ends still counts, since it may be the
            // slowest.
            loop {
                meter.time(self.probe()).await?;
                if is_over.get() {
                    return Ok(());
                }
                sleep(PROBE_INTERVAL).await;
            }
        };
        let working = async {
            work.await?;
            // The history is indexed in the background. Waiting for it counts that work too.
            OnOutage::Retry.run(async || self.read_newest_history_entry().await).await?;
            is_over.set(true);
            Ok::<_, Refusal>(Instant::now())
        };
        let ((), ended) = tokio::try_join!(probing, working)?;
        let mut stage = meter.finish(count as usize, ended)?;
        meter.time_restart(&mut stage, &self.session, async || self.probe().await).await?;
        Ok(stage)
    }
}
