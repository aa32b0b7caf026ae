//! `allot bench`: loads a throwaway cluster of hollow nodes, and measures it.

use std::{
    cell::{Cell as Counter, RefCell},
    fs,
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant},
};

use allot_bus_schemas::{
    Action, ApplyProject, ComponentKind, Compute, DEFAULT, History, List, Phase, ProjectView,
    Refusal, SubmitWorkload, WorkloadKind, WorkloadSpec, WorkloadView, action::Kind, question,
};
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
    deployment::replicas,
    objects,
    output::{self, Cell, Output, Rows},
    session::{Session, ride_out},
    signals::stop_signal,
    status,
    up::{Layout, LocalCluster, Nodes, Setup},
};

const PROJECTS: u64 = 10;
const SUBMITTED_AT_ONCE: u64 = 200;

/// Of the jobs that finish, no more than this are unfinished at a time.
const MAX_UNFINISHED: u64 = 2_000;
const ROUNDS: u64 = 4;
const POLL: Duration = Duration::from_millis(50);
const PROBE_EVERY: Duration = Duration::from_millis(10);

#[derive(Args)]
#[command(
    after_help = "The bus, the services, authorization and fsync are real. Only the nodes are hollow.

Example:
  allot bench --nodes 1000 --workloads 10000"
)]
pub struct Bench {
    /// Hollow nodes, of 8 GPUs each
    #[arg(long, default_value_t = 1_000, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    nodes: u32,
    /// One-GPU workloads that stay, in ten projects. Those that find no GPU wait
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(..=1_000_000))]
    workloads: u64,
    /// Jobs to run to their end beforehand, in four rounds
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u64).range(..=100_000_000))]
    finished: u64,
    /// NATS servers, and instances of each service
    #[arg(long, value_name = "1|3|5", value_parser = replicas)]
    replicas: Option<usize>,
    /// A folder on the disk to measure [default: the one for temporary files]
    #[arg(long)]
    dir: Option<PathBuf>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Stage {
    stage: String,
    seconds: f64,
    per_second: f64,
    /// Of single submissions, sent one after another meanwhile.
    command_median_ms: f64,
    command_p99_ms: f64,
    /// The peaks of the bus and the services, added up.
    memory_mib: u64,
    /// From killing the control and projections services until a command and a query are answered.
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
        let figures = [self.seconds, self.per_second, self.command_median_ms, self.command_p99_ms];
        let rest = [self.memory_mib.into(), self.restart_seconds.into()];
        vec![
            [(&self.stage).into()].into_iter().chain(figures.map(Cell::from)).chain(rest).collect(),
        ]
    }
}

impl Bench {
    pub async fn run(self, output: Output) -> anyhow::Result<()> {
        let (stop, parent) = (stop_signal()?, self.dir.clone().unwrap_or_else(std::env::temp_dir));
        let folder = tempfile::Builder::new().prefix("allot-bench-").tempdir_in(&parent);
        let folder = folder.with_context(|| {
            format!("cannot write in {}; choose another --dir", parent.display())
        })?;
        let nodes = Nodes::Simulated { count: self.nodes, gpus: 8, hollow: true };
        let mut cluster = LocalCluster::new(Setup::prepare(
            &Layout::at(folder.path())?,
            0,
            self.replicas,
            |_| Ok(nodes),
        )?);
        output::note(&format!("starting {nodes}"));
        let outcome = tokio::select! {
            stages = async { self.load(&Load::new(cluster.start().await?.0).await?).await } => stages,
            () = stop => Err(anyhow::anyhow!("interrupted")),
        };
        cluster.stop(false).await;
        output.list(&outcome?)
    }

    async fn load(&self, load: &Load) -> anyhow::Result<Vec<Stage>> {
        let mut stages = Vec::new();
        let rounds = (0..ROUNDS)
            .map(|round| self.finished * round / ROUNDS..self.finished * (round + 1) / ROUNDS);
        for jobs in rounds.filter(|jobs| !jobs.is_empty()) {
            let (name, count) = (format!("{} finished", jobs.end), jobs.end - jobs.start);
            stages.push(load.measure(name, count, load.finish(jobs)).await?);
        }
        let running = self.workloads.min(8 * u64::from(self.nodes));
        let name = format!("{running} running, {} waiting", self.workloads - running);
        stages.push(load.measure(name, self.workloads, load.fill(self.workloads, running)).await?);
        Ok(stages)
    }
}

struct Load {
    session: Session,
    probes: Counter<u64>,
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

fn project(number: u64) -> String {
    format!("team-{}", number % PROJECTS)
}

fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

impl Load {
    async fn new(session: Session) -> Result<Self, Refusal> {
        let create = |number| {
            Kind::ApplyProject(ApplyProject { name: project(number), ..ApplyProject::default() })
        };
        session.send((0..PROJECTS).map(create)).await?;
        Ok(Self { session, probes: Counter::new(0) })
    }

    async fn submit(
        &self,
        prefix: &str,
        from: u64,
        end: u64,
        command: &str,
    ) -> Result<(), Refusal> {
        let numbers = from..end.min(from + SUBMITTED_AT_ONCE);
        let each = |number| submission(format!("{prefix}-{number}"), project(number), 1, command);
        self.session.send(numbers.map(each)).await.map(drop)
    }

    /// The GPUs that are held, and that are waited for.
    async fn standing(&self) -> Result<(u64, u64), Refusal> {
        let projects: Vec<ProjectView> = objects::list(&self.session, List::default()).await?;
        let gpus =
            projects.iter().flat_map(|project| &project.queues).filter_map(|queue| queue.gpu);
        Ok(gpus.fold((0, 0), |(held, waiting), own| {
            (held + own.held as u64, waiting + own.waiting as u64)
        }))
    }

    async fn drain_to(&self, most: u64) -> Result<(), Refusal> {
        while self.standing().await.map(|(held, waiting)| held + waiting > most)? {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn finish(&self, jobs: Range<u64>) -> Result<(), Refusal> {
        for from in jobs.clone().step_by(SUBMITTED_AT_ONCE as usize) {
            self.drain_to(MAX_UNFINISHED - SUBMITTED_AT_ONCE).await?;
            self.submit("job", from, jobs.end, HOLLOW_EXIT).await?;
        }
        self.drain_to(0).await
    }

    async fn fill(&self, workloads: u64, running: u64) -> Result<(), Refusal> {
        for from in (0..workloads).step_by(SUBMITTED_AT_ONCE as usize) {
            self.submit("work", from, workloads, "work").await?;
        }
        let starting = List { phase: Phase::Initializing.into(), ..List::default() };
        let is_starting = async || {
            let all = objects::list::<WorkloadView>(&self.session, starting.clone()).await?;
            Ok::<_, Refusal>(all.iter().any(|workload| workload.project != DEFAULT))
        };
        while self.standing().await?.0 < running || is_starting().await? {
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn newest_entry(&self) -> Result<(), Refusal> {
        let history = History { newest_first: true, limit: 1, ..History::default() };
        self.session.client().await?.pages(question::Kind::History(history)).next().await.map(drop)
    }

    async fn probe(&self) -> Result<(), Refusal> {
        let name = format!("probe-{}", self.probes.replace(self.probes.get() + 1));
        self.session.send([submission(name, DEFAULT.into(), 0, HOLLOW_EXIT)]).await.map(drop)
    }

    async fn measure(
        &self,
        stage: String,
        count: u64,
        work: impl Future<Output = Result<(), Refusal>>,
    ) -> anyhow::Result<Stage> {
        output::note(&format!("loading it until {stage}"));
        let (began, latencies) = (Instant::now(), RefCell::new(Vec::new()));
        let probe = async || {
            let sent = Instant::now();
            self.probe().await.map(|()| latencies.borrow_mut().push(sent.elapsed()))
        };
        let is_over = Counter::new(false);
        let probing = async {
            // The last one is waited for, since it may be the slowest.
            while probe().await.map(|()| !is_over.get())? {
                sleep(PROBE_EVERY).await;
            }
            Ok(())
        };
        let timed = async {
            work.await?;
            // The history lags, and a short load would otherwise be over before it has begun.
            ride_out(true, async || self.newest_entry().await).await?;
            is_over.set(true);
            Ok::<_, Refusal>(began.elapsed().as_secs_f64())
        };
        let ((), seconds) = tokio::try_join!(probing, timed)?;
        let mut latencies = latencies.take();
        latencies.sort();
        let percentile = |percent: usize| {
            rounded(latencies[(latencies.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1e3)
        };
        let (memory_mib, restart) = self.weigh_and_restart().await?;
        Ok(Stage {
            stage,
            seconds: rounded(seconds),
            per_second: (count as f64 / seconds).round(),
            command_median_ms: percentile(50),
            command_p99_ms: percentile(99),
            memory_mib,
            restart_seconds: rounded(restart.as_secs_f64()),
        })
    }

    async fn weigh_and_restart(&self) -> anyhow::Result<(u64, Duration)> {
        let mut services = status::get(&self.session).await?.components;
        services.retain(|service| service.kind() != ComponentKind::Agent);
        let peaks =
            services.iter().map(|service| peak_kib(service.pid).context("a service has ended"));
        let (kib, began) = (peaks.sum::<anyhow::Result<u64>>()?, Instant::now());
        services.retain(|own| {
            matches!(own.kind(), ComponentKind::Control | ComponentKind::Projections)
        });
        let pids = || services.iter().map(|service| Pid::from_raw(service.pid as i32));
        pids().try_for_each(|pid| kill(pid, Signal::SIGKILL))?;
        // A request that reached a dying service would be waited for in vain.
        while pids().any(|pid| kill(pid, None).is_ok()) {
            sleep(PROBE_EVERY).await;
        }
        sleep(PROBE_EVERY).await;
        ride_out(true, async || self.probe().await).await?;
        ride_out(true, async || self.standing().await).await?;
        Ok((kib / 1024, began.elapsed()))
    }
}

fn peak_kib(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}
