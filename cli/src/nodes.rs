//! `allot node`: adds, inspects and maintains nodes.

use std::path::PathBuf;

use allot_bus_schemas::{
    Answer, EnrollNode, EntityType, Finding, GpuView, LabelNode, Named, NodeView, Taint,
    TaintEffect, TaintNode, Word, action::Kind, units,
};
use allot_client::{Config, ConfigFile};
use anyhow::Context;
use clap::Subcommand;

use crate::{
    join_tokens::NewJoinToken,
    objects::{self, Object},
    output::{self, Cell, Output, Rows, printable},
    parsers::key_value,
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    #[command(flatten)]
    Common(objects::Verb),
    /// Create a join token, and print the command with which a machine joins the cluster
    #[command(after_help = "Example:\n  allot node join-token --uses 16 --label rack=a")]
    JoinToken(NewJoinToken),
    /// Create a node's identity, and write it to a file for `allot agent --config`. Any earlier
    /// identity of the node is revoked
    Enroll {
        /// The node's name
        name: String,
        /// The file to write. If it already exists, its key is enrolled instead of a new one
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Stop placing new workloads on a node. Those that are running continue
    Cordon {
        /// The node's name
        name: String,
    },
    /// Allow new workloads on a cordoned node again
    Uncordon {
        /// The node's name
        name: String,
    },
    /// Cordon a node, and put its workloads back in the queue
    Drain {
        /// The node's name
        name: String,
    },
    /// Set or remove a node's labels
    #[command(after_help = "Example:\n  allot node label node-1 rack=a old-label-")]
    Label {
        /// The node's name
        name: String,
        /// KEY=VALUE sets a label, and KEY- removes one
        #[arg(
            required = true,
            value_name = "KEY=VALUE|KEY-",
            value_parser = |text: &str| edit(text, key_value)
        )]
        labels: Vec<Edit<(String, String)>>,
    },
    /// Set or remove a node's taints, which keep away workloads that do not tolerate them
    #[command(after_help = "Example:\n  allot node taint node-1 team=vision:NoSchedule")]
    Taint {
        /// The node's name
        name: String,
        /// KEY=VALUE:EFFECT or KEY:EFFECT sets a taint, and KEY- removes one
        #[arg(
            required = true,
            value_name = "KEY[=VALUE]:EFFECT|KEY-",
            value_parser = |text: &str| edit(text, taint)
        )]
        taints: Vec<Edit<Taint>>,
    },
}

#[derive(Clone)]
pub enum Edit<T> {
    Set(T),
    Remove(String),
}

/// Parses `KEY-` as a removal, as kubectl does, and anything else with `parse_set`.
fn edit<T>(text: &str, parse_set: fn(&str) -> Result<T, String>) -> Result<Edit<T>, String> {
    match text.strip_suffix('-') {
        Some(key) if !key.contains(['=', ':']) => Ok(Edit::Remove(key.to_owned())),
        _ => parse_set(text).map(Edit::Set),
    }
}

fn taint(text: &str) -> Result<Taint, String> {
    let (label, effect) =
        text.rsplit_once(':').ok_or("write it as KEY=VALUE:EFFECT, or KEY- to remove it")?;
    let (key, value) = label.split_once('=').unwrap_or((label, ""));
    Ok(Taint {
        key: key.to_owned(),
        value: value.to_owned(),
        effect: TaintEffect::from_word(effect)?.into(),
    })
}

/// Splits edits into the items to set and the keys to remove.
fn partition<T, Set: Default + Extend<T>>(edits: Vec<Edit<T>>) -> (Set, Vec<String>) {
    let mut set = Set::default();
    let mut remove = Vec::new();
    for edit in edits {
        match edit {
            Edit::Set(item) => set.extend([item]),
            Edit::Remove(key) => remove.push(key),
        }
    }
    (set, remove)
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        let action = match self {
            Self::Common(verb) => {
                return verb.run::<NodeView>(session, output, Kind::DeleteNode).await;
            }
            Self::JoinToken(token) => return token.run(session, output).await,
            Self::Enroll { name, config } => Kind::EnrollNode(EnrollNode {
                name,
                login: load_or_create_identity(config)?.login()?,
            }),
            Self::Cordon { name } => Kind::CordonNode(Named { name }),
            Self::Uncordon { name } => Kind::UncordonNode(Named { name }),
            Self::Drain { name } => Kind::DrainNode(Named { name }),
            Self::Label { name, labels } => {
                let (set, remove) = partition(labels);
                Kind::LabelNode(LabelNode { name, set, remove })
            }
            Self::Taint { name, taints } => {
                let (set, remove) = partition(taints);
                Kind::TaintNode(TaintNode { name, set, remove })
            }
        };
        output.result(&session.send([action]).await?)
    }
}

/// A new key is saved before it is sent to the cluster, so repeating the command enrolls the same
/// key.
fn load_or_create_identity(path: PathBuf) -> anyhow::Result<Config> {
    if path.exists() {
        return Ok(ConfigFile::load(&path)?.config);
    }
    let caller = Session::config()?.config;
    let mut config = caller.with_another_key();
    // An agent connects to NATS directly, and not through the gateway. If removing the gateway
    // leaves no address, the agent asks the gateway for one when it starts.
    config.bus.retain(|server| *server != caller.gateway_websocket());
    let file = ConfigFile { config, path: Some(path.clone()) };
    file.save().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(file.config)
}

impl Object for NodeView {
    const TYPE: EntityType = EntityType::Node;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.nodes
    }

    fn describe(&self) -> String {
        let cores = [self.cpu_cores_allocated, self.cpu_cores].map(units::format_decimal);
        let memory = [self.memory_bytes_allocated, self.memory_bytes].map(units::format_bytes);
        let resources =
            self.extended_resources.iter().map(|(name, amount)| format!("{name}={amount}"));
        let labels = self.labels.iter().map(|(key, value)| format!("{key}={value}"));
        let taints = self
            .taints
            .iter()
            .map(|taint| format!("{}={}:{}", taint.key, taint.value, taint.effect().word()));
        let enforcement = match self.gpu_memory_enforcement {
            0 => Cell::Empty,
            _ => self.gpu_memory_enforcement().word().into(),
        };
        let facts = output::facts([
            ("Node", (&self.name).into()),
            ("Status", status(self).into()),
            ("Simulated", Cell::yes_or_empty(self.simulated)),
            ("Pool", (&self.pool).into()),
            ("Reserved for", self.reserved_for.as_ref().into()),
            ("Pods", self.pods.into()),
            ("Cores held", cores.join(" of ").into()),
            ("Memory held", memory.join(" of ").into()),
            ("Resources", Cell::joined(resources)),
            ("Labels", Cell::joined(labels)),
            ("Taints", Cell::joined(taints)),
            ("Networks", Cell::joined(&self.networks)),
            ("Storage classes", Cell::joined(&self.storage_classes)),
            ("Features", Cell::joined(&self.features)),
            ("Allows", Cell::joined(&self.allow)),
            ("GPU memory limits", enforcement),
        ]);
        format!("{facts}{}\n\n{}", findings_text(&self.findings), output::table(&self.gpus))
    }
}

fn status(node: &NodeView) -> String {
    let mut status = String::from(if node.ready { "ready" } else { "not ready" });
    if node.cordoned {
        status += ", cordoned";
    }
    if node.takes_no_work {
        status += ", unfit";
    }
    if let Some(pool) = &node.moving_to {
        status += &format!(", moving to {pool}");
    }
    let withheld_gpus = node.gpus.iter().filter(|gpu| gpu.withheld.is_some()).count();
    if withheld_gpus > 0 {
        status += &format!(", {withheld_gpus} withheld");
    }
    status
}

impl Rows for NodeView {
    const COLUMNS: &[&str] =
        &["name", "status", "pool", "gpus", "gpusHeld", "model", "pods", "simulated"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            status(self).into(),
            (&self.pool).into(),
            (self.gpus.len() as u64).into(),
            self.gpus.iter().fold(0.0, |held, gpu| held + gpu.allocated).into(),
            self.gpus.first().map(|gpu| &gpu.model).into(),
            self.pods.into(),
            Cell::yes_or_no(self.simulated),
        ]]
    }
}

impl Rows for GpuView {
    const COLUMNS: &[&str] = &["gpu", "model", "memory", "allocated", "numa", "withheld"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.uuid).into(),
            (&self.model).into(),
            units::format_bytes(self.memory_bytes).into(),
            self.allocated.into(),
            self.numa_node.into(),
            self.withheld
                .as_ref()
                .map(|why| format!("{}: {}", why.condition().word(), why.message))
                .into(),
        ]]
    }
}

/// Formats each finding as a paragraph that begins with a blank line, ready to append to other
/// text.
pub fn findings_text(findings: &[Finding]) -> String {
    let mut text = String::new();
    for finding in findings {
        let message = printable(&finding.message);
        let remedy = printable(&finding.remedy);
        text += &format!("\n\n{}: {message}\n  To mend it: {remedy}", finding.code);
    }
    text
}
