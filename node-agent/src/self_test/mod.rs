//! `allot agent self-test` finds out what works on this machine's GPUs. It runs pods on one of them
//! just as an agent would, and needs no cluster. [`checks`] has the checks, and [`exercise`] is the
//! program in their pods.

mod checks;
pub mod exercise;

use std::{fs, path::PathBuf, sync::Arc};

use allot_bus_schemas::{Gpu, Inventory};
use anyhow::{anyhow, bail, ensure};
use checks::{Bench, Check};
use serde::Serialize;

use crate::{Identity, Node, Pods, Settings};

/// The name of the self-test's folder, of its workloads and of their creator.
const NAME: &str = "self-test";

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

/// The outcome of one check.
#[derive(Serialize)]
pub struct Trial {
    pub check: &'static str,
    pub result: Verdict,
    pub detail: String,
}

impl Trial {
    fn finished(check: &'static str, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self { check, result: Verdict::Passed, detail },
            Err(error) => Self { check, result: Verdict::Failed, detail: format!("{error:#}") },
        }
    }

    fn skipped(check: Check, reason: &str) -> Self {
        Self { check: check.name(), result: Verdict::Skipped, detail: reason.to_owned() }
    }
}

/// Runs every check, on a GPU that no process is using and in a folder beneath the agent's.
pub async fn self_test(mut settings: Settings, identity: Identity) -> anyhow::Result<Vec<Trial>> {
    ensure!(settings.simulate_gpus.is_none(), "it tests real GPUs; leave out --simulate-gpus");
    settings.trust = vec![NAME.into()];
    settings.container_engine = Some("none".into());
    settings.copy_output_to = None;

    // An earlier self-test that was killed may have left pods and their records behind.
    let folder = identity.folder.join(NAME);
    let pods = Pods::open(&folder)?;
    pods.stop_all().await?;
    fs::remove_dir_all(folder.join("pods"))?;
    fs::create_dir(folder.join("pods"))?;
    let task_folder = folder.join(uuid::Uuid::new_v4().to_string());
    fs::create_dir(&task_folder)?;

    let identity = Identity { folder: folder.clone(), ..identity };
    let node = Node::open(settings, identity, pods.clone()).await?;
    let inventory = node.inventory().borrow().clone();
    let monitor = tokio::spawn(node.clone().monitor());
    let trials = tokio::select! {
        trials = run_checks(node, &inventory, task_folder) => Ok(trials),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("it was interrupted")),
    };
    monitor.abort();
    pods.stop_all().await?;
    fs::remove_dir_all(folder)?;
    trials
}

async fn run_checks(node: Arc<Node>, inventory: &Inventory, task_folder: PathBuf) -> Vec<Trial> {
    const DISCOVERY: &str = "discovery";
    let discover = async {
        let bench = Bench::new(node, choose_gpu(inventory)?, task_folder);
        let detail = bench.check_discovery(inventory).await?;
        anyhow::Ok((bench, detail))
    };
    let mut trials = Vec::new();
    match discover.await {
        Ok((bench, detail)) => {
            trials.push(Trial::finished(DISCOVERY, Ok(detail)));
            for check in Check::ALL {
                trials.push(run_check(&bench, inventory, check).await);
            }
        }
        Err(error) => {
            trials.push(Trial::finished(DISCOVERY, Err(error)));
            for check in Check::ALL {
                trials.push(Trial::skipped(check, "there is no GPU to try it on"));
            }
        }
    }
    trials
}

async fn run_check(bench: &Bench, inventory: &Inventory, check: Check) -> Trial {
    if let Some(lack) = inventory.lacks.iter().find(|lack| lack.code == check.name()) {
        return Trial::skipped(check, &format!("{}; {}", lack.message, lack.remedy));
    }
    if check != Check::Isolation && bench.is_mig() {
        return Trial::skipped(check, "only MIG devices are free");
    }
    Trial::finished(check.name(), bench.check(check).await)
}

/// Returns a free GPU, and a whole one if possible. The error says why none is free.
fn choose_gpu(inventory: &Inventory) -> anyhow::Result<Gpu> {
    let free = inventory.gpus.iter().filter(|gpu| gpu.withheld.is_none());
    if let Some(gpu) = free.min_by_key(|gpu| &gpu.mig_profile) {
        return Ok(gpu.clone());
    }
    if let Some(problem) = inventory.findings.iter().find(|found| found.code.starts_with("driver-"))
    {
        bail!("{}; see what nvidia-smi says", problem.message);
    }
    if let Some(reason) = inventory.gpus.iter().find_map(|gpu| gpu.withheld.as_ref()) {
        bail!("no GPU is free, since {}; drain the node first", reason.message);
    }
    bail!("the driver lists no GPU")
}
