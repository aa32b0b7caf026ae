//! `allot bench`: puts a throwaway cluster of hollow nodes under load, and measures it. A hollow
//! node is simulated, and starts no processes.
//!
//! A benchmark has stages. Each stage submits workloads in bulk, while a probe times single
//! submissions alongside. It ends by reading the services' peak memory, killing the services, and
//! timing their recovery.

use std::{
    cell::Cell as SharedCell,
    fs,
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ApplyProject, Component, ComponentKind, Compute, DEFAULT, History, List, Phase,
    ProjectView, Refusal, SubmitWorkload, WorkloadKind, WorkloadSpec, WorkloadView, action::Kind,
    question,
};
use allot_deploy::local::{Layout, LocalCluster, Nodes, Setup};
use allot_node_agent::HOLLOW_EXIT;
use anyhow::Context;
use clap::Args;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Serialize;
use tokio::time::sleep;

use crate::{
    backup::RestoreFirst,
    objects,
    output::{self, Cell, Output, Rows},
    server_parsers::replicas,
    session::{OnOutage, Session},
    signals::stop_signal,
    status, up,
};

// These constants define the benchmark. Changing one makes its results incomparable with published
// ones.
const PROJECTS: u64 = 10;
const GPUS_PER_NODE: u32 = 8;
const SUBMISSIONS_PER_COMMAND: u64 = 200;
/// While running jobs to completion, at most this many are unfinished at a time.
const MAX_UNFINISHED: u64 = 2_000;
const ROUNDS: u64 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const PROBE_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Args)]
#[command(
    after_help = "The bus, the services, authorization and fsync are real. Only the nodes are \
        simulated: they report pods as running without starting them.

Example:
  allot bench --nodes 1000 --workloads 10000"
)]
pub struct Bench {
    /// The number of simulated nodes. Each has 8 GPUs
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: u32,
    /// The number of one-GPU workloads that never finish, spread over ten projects. Those that get
    /// no GPU wait
    #[arg(
        long,
        default_value_t = 10_000,
        value_parser = clap::value_parser!(u64).range(..=1_000_000)
    )]
    workloads: u64,
    /// First run this many jobs to completion, in four rounds
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u64).range(..=100_000_000))]
    finished: u64,
    /// The number of NATS servers, and of instances of each service [default: 1]
    #[arg(long, value_name = "1|3|5", value_parser = replicas)]
    replicas: Option<usize>,
    /// Put the cluster in this folder, to measure that folder's disk [default: the folder for
    /// temporary files]
    #[arg(long)]
    dir: Option<PathBuf>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stage {
    stage: String,
    seconds: f64,
    per_second: f64,
    /// The latency of single submissions that were sent one after another during the stage.
    command_median_ms: f64,
    command_p99_ms: f64,
    /// The sum of the peak memory of NATS and of each service.
    memory_mib: u64,
    /// The time from killing the control and projections services until the cluster has answered a
    /// command and a query.
    restart_seconds: f64,
}

impl Rows for Stage {
    const COLUMNS: &[&str] = &[
        "stage",
        "seconds",
        "perSecond",
        "commandMedianMs",
        "commandP99Ms",
        "memoryMib",
        "restartSeconds",
    ];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.stage).into(),
            self.seconds.into(),
            self.per_second.into(),
            self.command_median_ms.into(),
            self.command_p99_ms.into(),
            self.memory_mib.into(),
            self.restart_seconds.into(),
        ]]
    }
}

impl Bench {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let stop = stop_signal()?;
        let parent = self.dir.clone().unwrap_or_else(std::env::temp_dir);
        let folder = tempfile::Builder::new().prefix("allot-bench-").tempdir_in(&parent);
        let folder = folder.with_context(|| {
            format!("cannot write in {}; choose another --dir", parent.display())
        })?;
        let nodes = Nodes::Simulated { count: self.nodes, gpus: GPUS_PER_NODE, hollow: true };
        let setup = Setup::prepare(&Layout::at(folder.path())?, 0, self.replicas, |_| Ok(nodes))?;
        let mut cluster = LocalCluster::new(setup);
        output::note(&format!("starting {nodes}"));
        let outcome = tokio::select! {
            stages = self.run_stages(&mut cluster) => stages,
            () = stop => Err(anyhow::anyhow!("interrupted")),
        };
        // Hollow nodes have no processes to stop.
        cluster.stop_but_leave_workloads().await;
        output.list(&outcome?)
    }

    async fn run_stages(&self, cluster: &mut LocalCluster) -> anyhow::Result<Vec<Stage>> {
        let (session, _) = up::start(cluster, &RestoreFirst::default()).await?;
        let load = Load::new(session).await?;
        let mut stages = Vec::new();
        for round in 0..ROUNDS {
            let jobs = self.finished * round / ROUNDS..self.finished * (round + 1) / ROUNDS;
            if !jobs.is_empty() {
                let name = format!("{} finished", jobs.end);
                stages.push(
                    load.measure(name, jobs.end - jobs.start, load.run_to_completion(jobs)).await?,
                );
            }
        }
        let running = self.workloads.min(u64::from(GPUS_PER_NODE) * u64::from(self.nodes));
        let name = format!("{running} running, {} waiting", self.workloads - running);
        stages.push(load.measure(name, self.workloads, load.fill(self.workloads, running)).await?);
        Ok(stages)
    }
}

struct Load {
    session: Session,
    probes_sent: SharedCell<u64>,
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

fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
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
        Ok(Self { session, probes_sent: SharedCell::new(0) })
    }

    /// Submits one command's worth of one-GPU workloads, from the start of `numbers`.
    async fn submit_batch(
        &self,
        prefix: &str,
        numbers: Range<u64>,
        command: &str,
    ) -> Result<(), Refusal> {
        let batch = numbers.take(SUBMISSIONS_PER_COMMAND as usize);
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
        for first in jobs.clone().step_by(SUBMISSIONS_PER_COMMAND as usize) {
            self.wait_for_unfinished_at_most(MAX_UNFINISHED - SUBMISSIONS_PER_COMMAND).await?;
            self.submit_batch("job", first..jobs.end, HOLLOW_EXIT).await?;
        }
        self.wait_for_unfinished_at_most(0).await
    }

    /// Submits workloads that never finish, and waits until `running` of them are running.
    async fn fill(&self, workloads: u64, running: u64) -> Result<(), Refusal> {
        for first in (0..workloads).step_by(SUBMISSIONS_PER_COMMAND as usize) {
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
        output::note(&format!("loading the cluster until {stage}"));
        let started = Instant::now();
        let is_over = SharedCell::new(false);
        let probing = async {
            let mut latencies = Vec::new();
            // A probe that is in flight when the work ends still counts, since it may be the
            // slowest.
            loop {
                let sent = Instant::now();
                self.probe().await?;
                latencies.push(sent.elapsed());
                if is_over.get() {
                    return Ok(latencies);
                }
                sleep(PROBE_INTERVAL).await;
            }
        };
        let working = async {
            work.await?;
            // The history is indexed in the background. Waiting for it counts that work too.
            OnOutage::Retry.run(async || self.read_newest_history_entry().await).await?;
            is_over.set(true);
            Ok::<_, Refusal>(started.elapsed().as_secs_f64())
        };
        let (mut latencies, seconds) = tokio::try_join!(probing, working)?;
        latencies.sort();
        let percentile_ms = |percent: usize| {
            let index = (latencies.len() * percent).div_ceil(100) - 1;
            rounded(latencies[index].as_secs_f64() * 1000.0)
        };
        let components = status::get(&self.session).await?.components;
        let memory_mib = peak_memory_mib(&components)?;
        let restart = self.time_restart(&components).await?;
        Ok(Stage {
            stage,
            seconds: rounded(seconds),
            per_second: (count as f64 / seconds).round(),
            command_median_ms: percentile_ms(50),
            command_p99_ms: percentile_ms(99),
            memory_mib,
            restart_seconds: rounded(restart.as_secs_f64()),
        })
    }

    /// Kills the control and projections services, and measures how long they take to come back.
    async fn time_restart(&self, components: &[Component]) -> anyhow::Result<Duration> {
        let started = Instant::now();
        let pids: Vec<_> = components
            .iter()
            .filter(|component| {
                matches!(component.kind(), ComponentKind::Control | ComponentKind::Projections)
            })
            .map(|component| Pid::from_raw(component.pid as i32))
            .collect();
        for &pid in &pids {
            kill(pid, Signal::SIGKILL)?;
        }
        // Wait until they are gone. A request that reached a dying service would have to time out.
        while pids.iter().any(|&pid| kill(pid, None).is_ok()) {
            sleep(PROBE_INTERVAL).await;
        }
        sleep(PROBE_INTERVAL).await;
        OnOutage::Retry.run(async || self.probe().await).await?;
        OnOutage::Retry.run(async || self.gpu_demand().await).await?;
        Ok(started.elapsed())
    }
}

/// Sums the peak memory of all components except the agents.
fn peak_memory_mib(components: &[Component]) -> anyhow::Result<u64> {
    let mut total_kib = 0;
    for component in components.iter().filter(|component| component.kind() != ComponentKind::Agent)
    {
        total_kib += peak_memory_kib(component.pid).context("a service has ended")?;
    }
    Ok(total_kib / 1024)
}

fn peak_memory_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    value.split_whitespace().next()?.parse().ok()
}
