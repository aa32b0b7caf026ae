//! `allot agent`, and its tools.

use std::{
    env,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

use allot_bus_schemas::{Finding, Inventory, Resource, Word, units::GPU};
use allot_client::{ConfigFile, fetch_credentials};
use allot_domain::format_amount;
use allot_node_agent::{Identity, Node, Pods, Runtime, Settings, Trial, Verdict};
use anyhow::Context;
use clap::{Args, Subcommand};
use serde::Serialize;

use crate::{
    folders::user_folder,
    join::TOKEN_FLAG,
    joining::{Joining, TOKEN_VARIABLE},
    nodes::findings_text,
    output::{self, Cell, Output, Rows},
};

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Agent {
    #[command(subcommand)]
    pub tool: Option<Tool>,
    #[command(flatten)]
    joining: Joining,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    settings: Box<Settings>,
}

#[derive(Subcommand)]
pub enum Tool {
    /// Check this machine as an agent with the same flags would see it, and say how to mend each finding
    Doctor {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Try discovery, isolation, limits, time slicing and swap on a free GPU of this machine, and say what works
    SelfTest {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        settings: Box<Settings>,
    },
    /// Put this machine's faulty GPUs back in service, once they have been reset
    ClearFaults(Place),
}

#[derive(Args)]
pub struct Place {
    /// For its identity, its record of runs and their output [default: /var/lib/allot/agent for root, else
    /// ~/.local/state/allot/agent]
    #[arg(long, env = "ALLOT_AGENT_DIR")]
    dir: Option<PathBuf>,
    /// The node's identity, from `allot node enroll` or from joining [default: DIR/identity.json]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Place {
    /// Without its login, which is in the file.
    fn identity(self) -> std::io::Result<Identity> {
        let usual = || match nix::unistd::geteuid().is_root() {
            true => Path::new("/var/lib/allot/agent").to_owned(),
            false => user_folder("XDG_STATE_HOME", ".local/state").join("agent"),
        };
        let folder = std::path::absolute(self.dir.unwrap_or_else(usual))?;
        Ok(Identity {
            file: self.config.unwrap_or_else(|| folder.join("identity.json")),
            folder,
            login: String::new(),
        })
    }
}

impl Agent {
    /// Workloads can read a command line, but not the environment. So a token there moves, and this starts over.
    pub fn hide_token(&self) -> anyhow::Result<()> {
        let mut words: Vec<_> = env::args_os().collect();
        let place = words
            .iter()
            .position(|word| word.as_encoded_bytes().starts_with(TOKEN_FLAG.as_bytes()));
        let Some((place, token)) = place.zip(self.joining.token()) else { return Ok(()) };
        words.drain(place..=place + usize::from(words[place] == TOKEN_FLAG));
        let mut again = Command::new(env::current_exe()?);
        Err(again.arg0(&words[0]).args(&words[1..]).env(TOKEN_VARIABLE, token).exec())
            .context("cannot start over")
    }

    pub async fn run(mut self) -> anyhow::Result<()> {
        let identity = self.place.identity()?;
        // Before joining, so that a machine that cannot work does not use up its token.
        let pods = Pods::open(&identity.folder)?;
        let config = self.joining.identity(&identity.file).await?;
        self.settings.find_address(&config.config.bus);
        self.settings.open_gateway_to_pods(&config.config.url);
        let quiet = self.settings.is_personal();
        let node = Node::open(
            *self.settings,
            Identity { login: config.config.login()?, ..identity },
            pods,
        )
        .await?;
        if !quiet {
            eprintln!("{}", Report::of(node.inventory().borrow().clone()).to_text());
        }
        allot_node_agent::run(config, Runtime::Host(node)).await
    }
}

#[derive(Serialize)]
struct Report {
    inventory: Inventory,
    findings: Vec<Finding>,
}

impl Report {
    fn of(mut inventory: Inventory) -> Self {
        Self { findings: std::mem::take(&mut inventory.findings), inventory }
    }

    fn to_text(&self) -> String {
        let own = &self.inventory;
        let amounts = [
            (Resource::Gpu, own.gpus.len() as u64 * GPU),
            (Resource::Cpu, own.cpu_millicores),
            (Resource::Memory, own.memory_bytes),
        ];
        let withheld = own
            .gpus
            .iter()
            .filter_map(|gpu| Some(format!("{} ({})", gpu.uuid, gpu.withheld.as_ref()?.message)));
        let facts = output::facts([
            (
                "Has",
                amounts.map(|(resource, amount)| format_amount(resource, amount)).join(", ").into(),
            ),
            ("Withholds", withheld.collect::<Vec<_>>().join(", ").into()),
            (
                "GPU memory limits",
                Some(own.gpu_memory_enforcement().word())
                    .filter(|_| own.gpu_memory_enforcement != 0)
                    .into(),
            ),
            ("Networks", own.networks.join(", ").into()),
            (
                "Storage classes",
                own.storage_classes.keys().cloned().collect::<Vec<_>>().join(", ").into(),
            ),
            ("Features", own.features.join(", ").into()),
            (
                "Lacks",
                own.lacks
                    .iter()
                    .map(|lack| format!("{} ({})", lack.code, lack.message))
                    .collect::<Vec<_>>()
                    .join(", ")
                    .into(),
            ),
            ("Allows", own.allow.join(", ").into()),
        ]);
        format!("{facts}{}", findings_text(&self.findings))
    }
}

impl Rows for Report {
    const COLUMNS: &[&str] = &["code", "message", "remedy"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        self.findings
            .iter()
            .map(|own| vec![(&own.code).into(), (&own.message).into(), (&own.remedy).into()])
            .collect()
    }
}

#[derive(Serialize)]
struct Cleared {
    gpu: String,
    fault: String,
}

impl Rows for Cleared {
    const COLUMNS: &[&str] = &["gpu", "fault"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![(&self.gpu).into(), (&self.fault).into()]]
    }
}

impl Rows for Trial {
    const COLUMNS: &[&str] = &["check", "result", "detail"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            self.check.into(),
            serde_json::json!(self.result).as_str().into(),
            (&self.detail).into(),
        ]]
    }
}

impl Tool {
    pub async fn run(self, output: Output) -> anyhow::Result<ExitCode> {
        match self {
            Self::Doctor { place, settings } => {
                let identity = place.identity()?;
                let unknown = check_identity(&identity.file).await;
                let mut report = Report::of(Node::examine(*settings, identity).await);
                report.findings.extend(unknown);
                let verdict =
                    if report.findings.is_empty() { "\n\nNothing needs mending." } else { "" };
                output.one(&report, || report.to_text() + verdict)?;
                Ok(if report.findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
            }
            Self::SelfTest { place, settings } => {
                output::note("This takes about 20 s.");
                let trials = allot_node_agent::self_test(*settings, place.identity()?).await?;
                output.list(&trials)?;
                Ok(ExitCode::from(u8::from(
                    trials.iter().any(|trial| trial.result == Verdict::Failed),
                )))
            }
            Self::ClearFaults(place) => {
                let folder = place.identity()?.folder;
                let faults = allot_node_agent::clear_faults(&folder);
                let faults = faults.with_context(|| {
                    format!("cannot use {}; give the agent's --dir, as its user", folder.display())
                })?;
                output::note(&format!(
                    "{} cleared; one that the driver still reports will come back",
                    faults.len()
                ));
                output.list(
                    &faults
                        .into_iter()
                        .map(|(gpu, fault)| Cleared { gpu, fault })
                        .collect::<Vec<_>>(),
                )?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

async fn check_identity(file: &Path) -> Option<Finding> {
    let join = "run the line that `allot node join-token` prints";
    if !file.exists() {
        return Some(Finding::new(
            "not-joined",
            format!("there is no identity in {}", file.display()),
            join,
        ));
    }
    let refusal = async { fetch_credentials(&ConfigFile::load(file)?.config).await }.await.err()?;
    Some(match refusal.is_transient() {
        true => Finding::new(
            "gateway-unreachable",
            refusal.message,
            "check the gateway, and this machine's way to it",
        ),
        false => Finding::new(
            "identity-refused",
            refusal.message,
            format!("check this machine's clock, or else {join}"),
        ),
    })
}
