//! `allot agent doctor`, `self-test` and `clear-faults`, which an operator runs on a node.

use std::{path::Path, process::ExitCode};

use allot_bus_schemas::{Finding, Inventory, Resource, Word, units::GPU};
use allot_client::{ConfigFile, fetch_credentials};
use allot_domain::format_amount;
use allot_node_agent::{Identity, Node, Settings, Trial, Verdict};
use anyhow::Context;
use clap::Subcommand;
use serde::Serialize;

use super::location::Location;
use crate::{
    nodes::findings_text,
    output::{self, Cell, Output, Rows},
};

#[derive(Subcommand)]
pub enum Tool {
    /// Check this machine as an agent with the same flags would, and say how to fix each problem
    Doctor {
        #[command(flatten)]
        location: Location,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Test GPU discovery, isolation, memory limits, time slicing and swap on a free GPU of this
    /// machine
    SelfTest {
        #[command(flatten)]
        location: Location,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Put this machine's faulty GPUs back in service, after you have reset them
    ClearFaults(Location),
}

impl Tool {
    pub async fn run(self, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Doctor { location, settings } => {
                doctor(*settings, location.into_identity()?, output).await
            }
            Self::SelfTest { location, settings } => {
                output::note("This takes about 20 s.");
                let trials =
                    allot_node_agent::self_test(*settings, location.into_identity()?).await?;
                output.list(&trials)?;
                let any_failed = trials.iter().any(|trial| trial.result == Verdict::Failed);
                Ok(if any_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
            }
            Self::ClearFaults(location) => {
                clear_faults(&location.into_identity()?.folder, output)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

async fn doctor(
    settings: Settings,
    identity: Identity,
    output: Output,
) -> anyhow::Result<ExitCode> {
    let identity_problem = check_identity(&identity.file).await;
    let mut report = NodeReport::new(Node::examine(settings, identity).await);
    report.findings.extend(identity_problem);
    if report.findings.is_empty() {
        output.one(&report, || report.to_text() + "\n\nNothing needs mending.")?;
        return Ok(ExitCode::SUCCESS);
    }
    output.one(&report, || report.to_text())?;
    Ok(ExitCode::FAILURE)
}

/// Returns a finding unless the cluster accepts the identity in `file`.
async fn check_identity(file: &Path) -> Option<Finding> {
    let how_to_join = "run the line that `allot node join-token` prints";
    if !file.exists() {
        let message = format!("there is no identity in {}", file.display());
        return Some(Finding::new("not-joined", message, how_to_join));
    }
    let sign_in = async { fetch_credentials(&ConfigFile::load(file)?.config).await };
    let refusal = sign_in.await.err()?;
    if refusal.is_transient() {
        let remedy = "check that the gateway is running, and that this machine can reach it";
        return Some(Finding::new("gateway-unreachable", refusal.message, remedy));
    }
    let remedy = format!("check this machine's clock, or else {how_to_join}");
    Some(Finding::new("identity-refused", refusal.message, remedy))
}

fn clear_faults(folder: &Path, output: Output) -> anyhow::Result<()> {
    let faults = allot_node_agent::clear_faults(folder).with_context(|| {
        format!("cannot use {}; give the agent's --dir, as its user", folder.display())
    })?;
    let cleared: Vec<_> =
        faults.into_iter().map(|(gpu, fault)| ClearedFault { gpu, fault }).collect();
    output::note(&format!(
        "{} cleared; a fault that the driver still reports will come back",
        cleared.len()
    ));
    output.list(&cleared)
}

/// What a node offers, and what is wrong with it.
#[derive(Serialize)]
pub struct NodeReport {
    inventory: Inventory,
    findings: Vec<Finding>,
}

impl NodeReport {
    pub fn new(mut inventory: Inventory) -> Self {
        Self { findings: std::mem::take(&mut inventory.findings), inventory }
    }

    pub fn to_text(&self) -> String {
        let inventory = &self.inventory;
        let amounts = [
            format_amount(Resource::Gpu, inventory.gpus.len() as u64 * GPU),
            format_amount(Resource::Cpu, inventory.cpu_millicores),
            format_amount(Resource::Memory, inventory.memory_bytes),
        ];
        let withheld = inventory
            .gpus
            .iter()
            .filter_map(|gpu| Some(format!("{} ({})", gpu.uuid, gpu.withheld.as_ref()?.message)));
        let lacks = inventory.lacks.iter().map(|lack| format!("{} ({})", lack.code, lack.message));
        let enforcement = match inventory.gpu_memory_enforcement {
            0 => Cell::Empty,
            _ => inventory.gpu_memory_enforcement().word().into(),
        };
        let facts = output::facts([
            ("Has", Cell::joined(amounts)),
            ("Withholds", Cell::joined(withheld)),
            ("GPU memory limits", enforcement),
            ("Networks", Cell::joined(&inventory.networks)),
            ("Storage classes", Cell::joined(inventory.storage_classes.keys())),
            ("Features", Cell::joined(&inventory.features)),
            ("Lacks", Cell::joined(lacks)),
            ("Allows", Cell::joined(&inventory.allow)),
        ]);
        format!("{facts}{}", findings_text(&self.findings))
    }
}

impl Rows for NodeReport {
    const COLUMNS: &[&str] = &["code", "message", "remedy"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let row = |finding: &Finding| {
            vec![(&finding.code).into(), (&finding.message).into(), (&finding.remedy).into()]
        };
        self.findings.iter().map(row).collect()
    }
}

#[derive(Serialize)]
struct ClearedFault {
    gpu: String,
    fault: String,
}

impl Rows for ClearedFault {
    const COLUMNS: &[&str] = &["gpu", "fault"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.gpu).into(), (&self.fault).into()]]
    }
}

impl Rows for Trial {
    const COLUMNS: &[&str] = &["check", "result", "detail"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        // The table shows the same word for the result as JSON does.
        let result = serde_json::json!(self.result);
        vec![vec![self.check.into(), result.as_str().into(), (&self.detail).into()]]
    }
}
