//! The self-test's checks. Each runs one or two pods, and returns a sentence on what it saw.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{
    Assignment, Gpu, GpuShare, Inventory, LeaseTerms, Measure, PodNeeds, PodRun, Sharing,
    SwapTerms, WorkloadSpec,
    units::{CORE, format_bytes},
};
use anyhow::{anyhow, ensure};
use serde::de::DeserializeOwned;
use tokio::{
    sync::oneshot,
    time::{sleep, timeout},
};

use super::{
    NAME,
    exercise::{self, FILE_POLL_INTERVAL, Task},
};
use crate::{Helper, Node, lock, node::Supplies, pods::watch::Progress};

const GIB: u64 = 1 << 30;
const POD_TIMEOUT: Duration = Duration::from_secs(60);

/// Before time slicing is measured, two pods get this long to load the driver and compile a kernel.
const WARM_UP_TIME: Duration = Duration::from_secs(4);

/// Time slicing is measured over a whole number of plans, the periods (`plan_ms`) within which each
/// pod gets its share.
const MEASURING_TIME: Duration = Duration::from_secs(6);
const LEASE_TERMS: LeaseTerms = LeaseTerms { lease_ms: 100, plan_ms: 1000, fair: false };

/// The percentage points by which a measured share may be off.
const TOLERANCE_POINTS: f64 = 5.0;

/// The checks that follow a successful discovery.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Check {
    Isolation,
    CooperativeLimits,
    TimeSlicing,
    Swap,
}

impl Check {
    pub const ALL: [Self; 4] =
        [Self::Isolation, Self::CooperativeLimits, Self::TimeSlicing, Self::Swap];

    /// A check of a node's feature has the name of that feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Isolation => "isolation",
            Self::CooperativeLimits => "cooperative-limits",
            Self::TimeSlicing => "time-slicing",
            Self::Swap => "swap",
        }
    }
}

/// Runs pods on one GPU.
pub(super) struct Bench {
    node: Arc<Node>,
    gpu: Gpu,
    /// The pods read their tasks from this folder, and write their answers to it.
    task_folder: PathBuf,
    next_workload_id: AtomicU64,
}

impl Bench {
    pub fn new(node: Arc<Node>, gpu: Gpu, task_folder: PathBuf) -> Self {
        Self { node, gpu, task_folder, next_workload_id: AtomicU64::new(0) }
    }

    pub fn is_mig(&self) -> bool {
        !self.gpu.mig_profile.is_empty()
    }

    pub async fn check(&self, check: Check) -> anyhow::Result<String> {
        match check {
            Check::Isolation => self.check_isolation().await,
            Check::CooperativeLimits => self.check_limits().await,
            Check::TimeSlicing => self.check_time_slicing().await,
            Check::Swap => self.check_swap().await,
        }
    }

    pub async fn check_discovery(&self, inventory: &Inventory) -> anyhow::Result<String> {
        let Gpu { uuid, model, memory_bytes, .. } = &self.gpu;
        let seen: Vec<String> = self.run(self.whole_gpu_pod(), &[], &Task::List).await?;
        ensure!(self.is_only_its_gpu(&seen), "a pod that has {uuid} finds {seen:?} through CUDA");
        let count = inventory.gpus.len();
        let memory = format_bytes(*memory_bytes);
        Ok(format!("{count} found; the checks run on {uuid} ({model}, {memory})"))
    }

    /// For a MIG device only the count is checked, because CUDA may give the UUID of the whole GPU.
    fn is_only_its_gpu(&self, seen: &[String]) -> bool {
        matches!(seen, [only] if *only == self.gpu.uuid || self.is_mig())
    }

    async fn check_isolation(&self) -> anyhow::Result<String> {
        let unset = ["env", "-u", "CUDA_VISIBLE_DEVICES"];
        let remedy = "see what `allot agent doctor` says of cgroups";
        let seen: Vec<String> = self.run(self.whole_gpu_pod(), &unset, &Task::List).await?;
        ensure!(
            self.is_only_its_gpu(&seen),
            "a pod with one GPU can reach {}; {remedy}",
            seen.len()
        );
        let seen: Vec<String> = self.run(Assignment::default(), &unset, &Task::List).await?;
        ensure!(seen.is_empty(), "a pod with no GPU can reach {}; {remedy}", seen.len());
        Ok("without CUDA_VISIBLE_DEVICES, a pod still reaches only its own GPU".into())
    }

    async fn check_limits(&self) -> anyhow::Result<String> {
        let pod = self.pod(2 * GIB, 2 * GIB, Some(Sharing::default()));
        let task = Task::Allocate(vec![GIB, GIB + 1]);
        let (total_bytes, granted): (u64, Vec<bool>) = self.run(pod, &[], &task).await?;
        ensure!(total_bytes == 2 * GIB, "a pod with 2Gi is shown {}", format_bytes(total_bytes));
        ensure!(granted[0], "an allocation within the limit was refused");
        ensure!(!granted[1], "an allocation beyond the limit was granted");
        Ok("a pod with 2Gi is shown 2Gi, and is refused more".into())
    }

    async fn check_time_slicing(&self) -> anyhow::Result<String> {
        let from = SystemTime::now() + WARM_UP_TIME;
        let task = Task::Compute { from, until: from + MEASURING_TIME };
        let run_with_quarters = |quarters| {
            let bytes = self.gpu.memory_bytes / 4 * quarters;
            let sharing = Sharing { leases: Some(LEASE_TERMS), swap: None };
            self.run::<f64>(self.pod(bytes, bytes, Some(sharing)), &[], &task)
        };
        let (small, large) = tokio::join!(run_with_quarters(1), run_with_quarters(3));
        let small_percent = small?;
        let busy_percent = small_percent + large?;
        let small_part = 100.0 * small_percent / busy_percent;
        let large_part = 100.0 - small_part;
        let detail = format!(
            "shares of 25% and 75% got {small_part:.0}% and {large_part:.0}% of the work, and the \
             GPU was {busy_percent:.0}% busy"
        );
        let is_fair = (small_part - 25.0).abs() <= TOLERANCE_POINTS;
        // More than all of the time would mean that the two pods ran at once.
        ensure!(is_fair && busy_percent <= 100.0 + TOLERANCE_POINTS, detail);
        Ok(detail)
    }

    /// Runs two pods that do not fit together. The first checks its memory after the second has
    /// filled its own.
    async fn check_swap(&self) -> anyhow::Result<String> {
        // Most of the GPU counts as reserved, so that little host memory is needed.
        let reserved_gpu_bytes = self.gpu.memory_bytes.saturating_sub(GIB / 4);
        let terms = SwapTerms { host_bytes: GIB, reserved_gpu_bytes };
        let bytes = GIB / 16 * 3;
        // The limit is generous, because a driver that enforces it also counts the pod's context.
        let pod = || self.pod(GIB / 8, 2 * GIB, Some(Sharing { leases: None, swap: Some(terms) }));
        let first_filled = self.task_folder.join("first");
        let second_filled = self.task_folder.join("second");
        let task = |pattern, filled: &Path| Task::Keep {
            bytes,
            pattern,
            filled: filled.to_owned(),
            awaited: second_filled.clone(),
        };
        let first_task = task(0x5a, &first_filled);
        let second_task = task(0xc3, &second_filled);
        let second = async {
            while !first_filled.exists() {
                sleep(FILE_POLL_INTERVAL).await;
            }
            self.run::<()>(pod(), &[], &second_task).await
        };
        tokio::try_join!(self.run::<()>(pod(), &[], &first_task), second)?;

        let (sample, _) = self.node.sample(Default::default()).await;
        let measure = Measure::GpuMemorySwappedTotalBytes.into();
        let swapped_bytes: f64 =
            sample.gpus.iter().filter_map(|gpu| gpu.values.get(&measure)).sum();
        ensure!(swapped_bytes >= bytes as f64, "no memory was swapped out");
        let amount = format_bytes(bytes);
        Ok(format!("{amount} went to host memory for another pod's sake, and came back whole"))
    }

    fn whole_gpu_pod(&self) -> Assignment {
        self.pod(0, 0, None)
    }

    fn pod(&self, request_bytes: u64, limit_bytes: u64, sharing: Option<Sharing>) -> Assignment {
        let gpus = vec![GpuShare { uuid: self.gpu.uuid.clone(), request_bytes, limit_bytes }];
        // Without a core of its own, a pod on a busy machine could not keep the GPU busy.
        let needs = Some(PodNeeds { cpu_millicores: CORE, ..PodNeeds::default() });
        Assignment { gpus, sharing, needs, ..Assignment::default() }
    }

    /// Runs a task in a pod, and returns its answer. `wrapper` is put before the pod's command.
    async fn run<T: DeserializeOwned>(
        &self,
        pod: Assignment,
        wrapper: &[&str],
        task: &Task,
    ) -> anyhow::Result<T> {
        let workload_id = self.next_workload_id.fetch_add(1, Ordering::Relaxed);
        let run = PodRun { workload_id, index: 0, attempt: 1 };
        let task_file = self.task_folder.join(format!("{workload_id}.task"));
        fs::write(&task_file, serde_json::to_vec(task)?)?;

        let mut command: Vec<_> = wrapper.iter().map(ToString::to_string).collect();
        command.push(std::env::current_exe()?.to_string_lossy().into_owned());
        let helper = Helper::ExerciseGpu { task: task_file.clone() }.command();
        command.extend(helper.get_args().map(|word| word.to_string_lossy().into_owned()));
        let pod = Assignment {
            run: Some(run),
            workload: NAME.into(),
            creator: NAME.into(),
            spec: Some(WorkloadSpec { command, ..WorkloadSpec::default() }.into()),
            ..pod
        };
        self.run_to_end(run, pod).await?;

        let answer = fs::read(exercise::answer_file(&task_file))?;
        let answer: Result<T, String> = serde_json::from_slice(&answer)?;
        answer.map_err(|error| anyhow!(error))
    }

    /// Fails if the pod fails, or if the node has any notice about it.
    async fn run_to_end(&self, run: PodRun, pod: Assignment) -> anyhow::Result<()> {
        let problem = Mutex::new(String::new());
        let on_progress = |progress| match progress {
            Progress::Status { status, .. } => {
                if let Some(notice) = status.notice {
                    lock(&problem).push_str(&notice.message);
                }
            }
            Progress::Ended(end) => {
                if !end.is_success() {
                    *lock(&problem) = format!("its pod failed: {}", end.message);
                }
            }
        };
        let (_stop, stop_requested) = oneshot::channel();
        let supplies = Ok(Supplies::default());
        let running = self.node.run((0, run), Some(pod), supplies, stop_requested, on_progress);
        let has_ended = timeout(POD_TIMEOUT, running).await.is_ok();
        ensure!(has_ended, "its pod was still running after a minute");
        let problem = lock(&problem).clone();
        ensure!(problem.is_empty(), problem);
        Ok(())
    }
}
