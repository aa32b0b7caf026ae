//! Measuring one stage of a benchmark.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use allot_bus_schemas::{Component, ComponentKind, List, ProjectView, Refusal};
use anyhow::Context;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs::process::Process;
use serde::Serialize;
use tokio::time::sleep;

use crate::{
    objects,
    output::{self, Cell, Rows},
    session::{OnOutage, Session},
    status,
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Stage {
    stage: String,
    seconds: f64,
    per_second: f64,
    /// The latency of the requests that were timed during the stage.
    command_median_ms: f64,
    command_p99_ms: f64,
    /// The processor time of the leading control service, for each item that the stage counts.
    writer_cpu_ms: f64,
    /// The sum of the peak memory of NATS and of each service.
    memory_mib: u64,
    /// The time from killing the control and projections services until the cluster has answered a
    /// command and a query.
    restart_seconds: Option<f64>,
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
        "writerCpuMs",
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
            self.writer_cpu_ms.into(),
        ]]
    }
}

/// A stage in progress.
pub struct Meter {
    name: String,
    /// The bus's servers and the services.
    components: Vec<Component>,
    writer_cpu_before: Duration,
    pub started: Instant,
    latencies: RefCell<Vec<Duration>>,
}

impl Meter {
    pub async fn start(session: &Session, name: String) -> anyhow::Result<Self> {
        output::note(&format!("measuring: {name}"));
        let mut components = status::get(session).await?.components;
        components.retain(|component| component.kind() != ComponentKind::Agent);
        Ok(Self {
            name,
            writer_cpu_before: writer_cpu(&components)?,
            components,
            started: Instant::now(),
            latencies: RefCell::default(),
        })
    }

    /// Runs a request, and counts its latency.
    pub async fn time<T>(&self, request: impl Future<Output = T>) -> T {
        let sent = Instant::now();
        let outcome = request.await;
        self.latencies.borrow_mut().push(sent.elapsed());
        outcome
    }

    /// Ends a stage that handled `count` items, and whose work was done at `ended`.
    pub fn finish(&self, count: usize, ended: Instant) -> anyhow::Result<Stage> {
        let mut latencies = self.latencies.take();
        latencies.sort();
        let percentile_ms = |percent: usize| {
            let index = (latencies.len() * percent).div_ceil(100).saturating_sub(1);
            latencies.get(index).map_or(0.0, |latency| rounded(latency.as_secs_f64() * 1000.0))
        };
        let seconds = (ended - self.started).as_secs_f64();
        let writer_cpu = writer_cpu(&self.components)?.saturating_sub(self.writer_cpu_before);
        Ok(Stage {
            stage: self.name.clone(),
            seconds: rounded(seconds),
            per_second: (count as f64 / seconds).round(),
            command_median_ms: percentile_ms(50),
            command_p99_ms: percentile_ms(99),
            writer_cpu_ms: rounded(writer_cpu.as_secs_f64() * 1000.0 / count.max(1) as f64),
            memory_mib: peak_memory_mib(&self.components)?,
            restart_seconds: None,
        })
    }

    /// Kills the control and projections services, and records in the stage how long they take to
    /// answer `command` and a query again.
    pub async fn time_restart(
        &self,
        stage: &mut Stage,
        session: &Session,
        command: impl AsyncFn() -> Result<(), Refusal>,
    ) -> anyhow::Result<()> {
        let started = Instant::now();
        let mut pids = Vec::new();
        for component in &self.components {
            if matches!(component.kind(), ComponentKind::Control | ComponentKind::Projections) {
                pids.push(Pid::from_raw(component.pid as i32));
            }
        }
        for &pid in &pids {
            kill(pid, Signal::SIGKILL)?;
        }
        // Wait until they are gone. A request that reached a dying service would have to time out.
        while pids.iter().any(|&pid| kill(pid, None).is_ok()) {
            sleep(EXIT_POLL_INTERVAL).await;
        }
        sleep(EXIT_POLL_INTERVAL).await;
        OnOutage::Retry.run(command).await?;
        let query = async || objects::list::<ProjectView>(session, List::default()).await;
        OnOutage::Retry.run(query).await?;
        stage.restart_seconds = Some(rounded(started.elapsed().as_secs_f64()));
        Ok(())
    }
}

fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

fn writer_cpu(components: &[Component]) -> anyhow::Result<Duration> {
    let is_writer =
        |component: &&Component| component.kind() == ComponentKind::Control && component.leader;
    let mut ticks = 0;
    for writer in components.iter().filter(is_writer) {
        let stat = process_of(writer)?.stat()?;
        ticks += stat.utime + stat.stime;
    }
    Ok(Duration::from_secs_f64(ticks as f64 / procfs::ticks_per_second() as f64))
}

fn peak_memory_mib(components: &[Component]) -> anyhow::Result<u64> {
    let mut total_kib = 0;
    for component in components {
        total_kib += process_of(component)?.status()?.vmhwm.context("a service has ended")?;
    }
    Ok(total_kib / 1024)
}

fn process_of(component: &Component) -> anyhow::Result<Process> {
    Process::new(component.pid as i32).with_context(|| format!("{} has ended", component.name))
}
