//! Finding out what works on this machine's GPUs, by running pods on one of them as an agent would. It needs no cluster.

pub mod exercise;

use std::{
    fs,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{
    Assignment, Gpu, GpuShare, Inventory, LeaseTerms, Measure, PodNeeds, PodRun, Sharing,
    SwapTerms, WorkloadSpec,
    units::{CORE, format_bytes},
};
use anyhow::{Context, anyhow, ensure};
use exercise::Task;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::oneshot, time::sleep};

use crate::{Helper, Identity, Node, Pods, Settings, node::Supplies, pods::watch::Progress};

/// The name of its folder, its workloads and their creator.
const NAME: &str = "self-test";

const GIB: u64 = 1 << 30;
const TIMEOUT: Duration = Duration::from_secs(60);

/// For two pods to load the driver and compile a kernel, and then whole plans.
const WARMING: Duration = Duration::from_secs(4);
const MEASURING: Duration = Duration::from_secs(6);
const LEASES: LeaseTerms = LeaseTerms { lease_ms: 100, plan_ms: 1000, fair: false };

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

#[derive(Serialize)]
pub struct Trial {
    pub check: &'static str,
    pub result: Verdict,
    pub detail: String,
}

/// It works in a folder beneath the agent's, and on a GPU that no process is using.
pub async fn self_test(mut settings: Settings, identity: Identity) -> anyhow::Result<Vec<Trial>> {
    ensure!(settings.simulate_gpus.is_none(), "it tests real GPUs; leave out --simulate-gpus");
    settings.trust = vec![NAME.into()];
    settings.container_engine = Some("none".into());
    settings.copy_output_to = None;
    let folder = identity.folder.join(NAME);
    let pods = Pods::open(&folder)?;
    pods.stop_all().await?;
    fs::remove_dir_all(folder.join("pods")).and_then(|()| fs::create_dir(folder.join("pods")))?;
    let files = folder.join(uuid::Uuid::new_v4().to_string());
    fs::create_dir(&files)?;
    let node =
        Node::open(settings, Identity { folder: folder.clone(), ..identity }, pods.clone()).await?;
    let (inventory, watching) =
        (node.inventory().borrow().clone(), tokio::spawn(node.clone().keep_watch()));
    let trials = tokio::select! {
        trials = try_all(node, &inventory, files) => Ok(trials),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("it was interrupted")),
    };
    watching.abort();
    pods.stop_all().await?;
    fs::remove_dir_all(folder)?;
    trials
}

async fn try_all(node: Arc<Node>, inventory: &Inventory, files: PathBuf) -> Vec<Trial> {
    let of = |check, outcome: anyhow::Result<String>| match outcome {
        Ok(detail) => Trial { check, result: Verdict::Passed, detail },
        Err(error) => Trial { check, result: Verdict::Failed, detail: format!("{error:#}") },
    };
    let skipped =
        |check, detail: &str| Trial { check, result: Verdict::Skipped, detail: detail.to_owned() };
    let bench = free_gpu(inventory).map(|gpu| Bench { node, gpu, files, runs: AtomicU64::new(0) });
    let found = match &bench {
        Ok(bench) => bench.discovery(inventory).await,
        Err(error) => Err(anyhow!("{error}")),
    };
    let (bench, mut trials) = (bench.ok().filter(|_| found.is_ok()), vec![of("discovery", found)]);
    for check in ["isolation", "cooperative-limits", "time-slicing", "swap"] {
        let lack = inventory.lacks.iter().find(|lack| lack.code == check);
        trials.push(match (&bench, lack, check) {
            (None, ..) => skipped(check, "there is no GPU to try it on"),
            (_, Some(lack), _) => skipped(check, &format!("{}; {}", lack.message, lack.remedy)),
            (Some(bench), _, "isolation") => of(check, bench.isolation().await),
            (Some(bench), ..) if !bench.gpu.mig_profile.is_empty() => {
                skipped(check, "only MIG devices are free")
            }
            (Some(bench), _, "cooperative-limits") => of(check, bench.limits().await),
            (Some(bench), _, "time-slicing") => of(check, bench.slicing().await),
            (Some(bench), ..) => of(check, bench.swap().await),
        });
    }
    trials
}

fn free_gpu(inventory: &Inventory) -> anyhow::Result<Gpu> {
    let withheld = inventory.gpus.iter().filter_map(|gpu| gpu.withheld.as_ref());
    let busy =
        withheld.map(|why| format!("no GPU is free, since {}; drain the node first", why.message));
    let driver = inventory
        .findings
        .iter()
        .filter(|own| own.code.starts_with("driver-"))
        .map(|own| format!("{}; see what nvidia-smi says", own.message));
    let free = inventory
        .gpus
        .iter()
        .filter(|gpu| gpu.withheld.is_none())
        .min_by_key(|gpu| &gpu.mig_profile)
        .cloned();
    free.with_context(|| {
        driver.chain(busy).next().unwrap_or_else(|| "the driver lists no GPU".into())
    })
}

struct Bench {
    node: Arc<Node>,
    gpu: Gpu,
    files: PathBuf,
    runs: AtomicU64,
}

impl Bench {
    async fn discovery(&self, inventory: &Inventory) -> anyhow::Result<String> {
        let (seen, gpu): (Vec<String>, _) =
            (self.run(self.pod(0, 0, None), &[], &Task::List).await?, &self.gpu);
        ensure!(self.is_only_own(&seen), "a pod that has {} finds {seen:?} through CUDA", gpu.uuid);
        let memory = format_bytes(gpu.memory_bytes);
        Ok(format!(
            "{} found; the checks run on {} ({}, {memory})",
            inventory.gpus.len(),
            gpu.uuid,
            gpu.model
        ))
    }

    /// For a MIG device, CUDA may give the UUID of its GPU.
    fn is_only_own(&self, seen: &[String]) -> bool {
        matches!(seen, [only] if *only == self.gpu.uuid || !self.gpu.mig_profile.is_empty())
    }

    async fn isolation(&self) -> anyhow::Result<String> {
        let (unset, remedy) = (
            ["env", "-u", "CUDA_VISIBLE_DEVICES"],
            "see what `allot agent doctor` says of cgroups",
        );
        let with: Vec<String> = self.run(self.pod(0, 0, None), &unset, &Task::List).await?;
        ensure!(self.is_only_own(&with), "a pod with one GPU can reach {}; {remedy}", with.len());
        let without: Vec<String> = self.run(Assignment::default(), &unset, &Task::List).await?;
        ensure!(without.is_empty(), "a pod with no GPU can reach {}; {remedy}", without.len());
        Ok("without CUDA_VISIBLE_DEVICES, a pod still reaches only its own GPU".into())
    }

    async fn limits(&self) -> anyhow::Result<String> {
        let (pod, task) = (
            self.pod(2 * GIB, 2 * GIB, Some(Sharing::default())),
            Task::Allocate(vec![GIB, GIB + 1]),
        );
        let (total, granted): (u64, Vec<bool>) = self.run(pod, &[], &task).await?;
        ensure!(total == 2 * GIB, "a pod with 2Gi is shown {}", format_bytes(total));
        ensure!(granted[0], "an allocation within the limit was refused");
        ensure!(!granted[1], "an allocation beyond the limit was granted");
        Ok("a pod with 2Gi is shown 2Gi, and is refused more".into())
    }

    async fn slicing(&self) -> anyhow::Result<String> {
        let task =
            Task::Compute(SystemTime::now() + WARMING, SystemTime::now() + WARMING + MEASURING);
        let run = |quarters| {
            let bytes = self.gpu.memory_bytes / 4 * quarters;
            self.run::<f64>(
                self.pod(bytes, bytes, Some(Sharing { leases: Some(LEASES), swap: None })),
                &[],
                &task,
            )
        };
        let (small, large) = tokio::join!(run(1), run(3));
        let (small, large) = (small?, large?);
        let (part, busy) = (100.0 * small / (small + large), small + large);
        let detail = format!(
            "shares of 25% and 75% got {part:.0}% and {:.0}% of the work, and the GPU was {busy:.0}% busy",
            100.0 - part
        );
        ensure!((part - 25.0).abs() <= 5.0 && busy <= 105.0, detail);
        Ok(detail)
    }

    /// Most of the GPU counts as reserved, so that little host memory is needed.
    async fn swap(&self) -> anyhow::Result<String> {
        let terms = SwapTerms {
            host_bytes: GIB,
            reserved_gpu_bytes: self.gpu.memory_bytes.saturating_sub(GIB / 4),
        };
        let (bytes, [first_filled, second_filled]) =
            (GIB / 16 * 3, ["first", "second"].map(|name| self.files.join(name)));
        // A limit that the driver keeps must have room for a context too.
        let pod = || self.pod(GIB / 8, 2 * GIB, Some(Sharing { leases: None, swap: Some(terms) }));
        let keep = |pattern, filled: &PathBuf| Task::Keep {
            bytes,
            pattern,
            filled: filled.clone(),
            awaited: second_filled.clone(),
        };
        let (first, second) = (keep(0x5a, &first_filled), keep(0xc3, &second_filled));
        let newcomer = async {
            while !first_filled.exists() {
                sleep(Duration::from_millis(20)).await;
            }
            self.run::<()>(pod(), &[], &second).await
        };
        tokio::try_join!(self.run::<()>(pod(), &[], &first), newcomer)?;
        let (sample, _) = self.node.sample(Default::default()).await;
        let moved: f64 = sample
            .gpus
            .iter()
            .filter_map(|gpu| gpu.values.get(&Measure::GpuMemorySwappedTotalBytes.into()))
            .sum();
        ensure!(moved >= bytes as f64, "no memory was swapped out");
        Ok(format!(
            "{} went to host memory for another pod's sake, and came back whole",
            format_bytes(bytes)
        ))
    }

    fn pod(&self, request_bytes: u64, limit_bytes: u64, sharing: Option<Sharing>) -> Assignment {
        let gpus = vec![GpuShare { uuid: self.gpu.uuid.clone(), request_bytes, limit_bytes }];
        // Or on a busy machine it could not keep the GPU busy.
        let needs = Some(PodNeeds { cpu_millicores: CORE, ..PodNeeds::default() });
        Assignment { gpus, sharing, needs, ..Assignment::default() }
    }

    /// `before` are words of the command before the exercise's own.
    async fn run<T: DeserializeOwned>(
        &self,
        pod: Assignment,
        before: &[&str],
        task: &Task,
    ) -> anyhow::Result<T> {
        let run =
            PodRun { workload_id: self.runs.fetch_add(1, Ordering::Relaxed), index: 0, attempt: 1 };
        let file = self.files.join(format!("{}.task", run.workload_id));
        fs::write(&file, serde_json::to_vec(task)?)?;
        let (program, helper) =
            (std::env::current_exe()?, Helper::ExerciseGpu { task: file.clone() }.command());
        let own = [program.as_os_str()]
            .into_iter()
            .chain(helper.get_args())
            .map(|word| word.to_string_lossy().into_owned());
        let spec = WorkloadSpec {
            command: before.iter().map(ToString::to_string).chain(own).collect(),
            ..WorkloadSpec::default()
        };
        let pod = Assignment {
            run: Some(run),
            workload: NAME.into(),
            creator: NAME.into(),
            spec: Some(spec.into()),
            ..pod
        };

        let ((_stop, stopped), said) = (oneshot::channel(), std::sync::Mutex::new(String::new()));
        let note = |progress| match progress {
            Progress::Stands { status, .. } => {
                crate::lock(&said).extend(status.notice.map(|notice| notice.message))
            }
            Progress::Ended(end) if !end.is_success() => {
                *crate::lock(&said) = format!("its pod failed: {}", end.message)
            }
            Progress::Ended(_) => {}
        };
        let running = self.node.run((0, run), Some(pod), Ok(Supplies::default()), stopped, note);
        tokio::time::timeout(TIMEOUT, running)
            .await
            .ok()
            .context("its pod was still running after a minute")?;
        let said = crate::lock(&said).clone();
        ensure!(said.is_empty(), said);
        serde_json::from_slice::<Result<T, String>>(&fs::read(exercise::answer_file(&file))?)?
            .map_err(|error| anyhow!(error))
    }
}
