//! `allot node`.

use std::path::PathBuf;

use allot_bus_schemas::{
    Answer, EnrollNode, EntityType, Finding, GpuView, LabelNode, Named, NodeView, Taint,
    TaintEffect, TaintNode, Word, action::Kind, units,
};
use allot_client::{Config, ConfigFile};
use anyhow::Context;
use clap::Subcommand;

use crate::{
    arguments::key_value,
    join,
    objects::{self, Object},
    output::{self, Cell, Output, Rows, printable},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    #[command(flatten)]
    Common(objects::Verb),
    /// Print the command with which a machine joins the cluster
    #[command(after_help = "Example:\n  allot node join-token --uses 16 --label rack=a")]
    JoinToken(join::NewToken),
    /// Give a node an identity, in a file for `allot agent --config`. Its earlier one is revoked
    Enroll {
        name: String,
        /// Where to write it. If the file exists, its key is used
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Place no new work on a node
    Cordon { name: String },
    /// Place work on a node again
    Uncordon { name: String },
    /// Cordon a node, and queue all its work again
    Drain { name: String },
    /// Set labels, or remove them
    #[command(after_help = "Example:\n  allot node label node-1 rack=a old-label-")]
    Label {
        name: String,
        #[arg(required = true, value_name = "KEY=VALUE|KEY-", value_parser = |text: &str| edit(text, key_value))]
        labels: Vec<Edit<(String, String)>>,
    },
    /// Keep off a node the work that does not tolerate a taint, or remove one
    #[command(after_help = "Example:\n  allot node taint node-1 team=vision:NoSchedule")]
    Taint {
        name: String,
        #[arg(required = true, value_name = "KEY[=VALUE]:EFFECT|KEY-", value_parser = |text: &str| edit(text, taint))]
        taints: Vec<Edit<Taint>>,
    },
}

#[derive(Clone)]
pub enum Edit<T> {
    Set(T),
    Remove(String),
}

fn edit<T>(text: &str, set: fn(&str) -> Result<T, String>) -> Result<Edit<T>, String> {
    match text.strip_suffix('-').filter(|key| !key.contains(['=', ':'])) {
        Some(key) => Ok(Edit::Remove(key.to_owned())),
        None => set(text).map(Edit::Set),
    }
}

pub fn taint(text: &str) -> Result<Taint, String> {
    let (label, effect) =
        text.rsplit_once(':').ok_or("write it as KEY=VALUE:EFFECT, or KEY- to remove it")?;
    let (key, value) = label.split_once('=').unwrap_or((label, ""));
    Ok(Taint {
        key: key.to_owned(),
        value: value.to_owned(),
        effect: TaintEffect::from_word(effect)?.into(),
    })
}

fn partition<T, Set: Default + Extend<T>>(edits: Vec<Edit<T>>) -> (Set, Vec<String>) {
    let (mut set, mut remove) = (Set::default(), Vec::new());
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
            Self::Enroll { name, config } => {
                Kind::EnrollNode(EnrollNode { name, login: identity(config)?.login()? })
            }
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

/// The key is saved before the cluster hears of it, so that repeating the command enrolls the same one.
fn identity(path: PathBuf) -> anyhow::Result<Config> {
    if path.exists() {
        return Ok(ConfigFile::load(&path)?.config);
    }
    let own = Session::config()?.config;
    // An agent does not go through the gateway. It is told of the servers themselves when it first connects.
    let bus =
        own.bus.iter().filter(|server| **server != own.gateway_websocket()).cloned().collect();
    let file =
        ConfigFile { config: Config { bus, ..own.with_another_key() }, path: Some(path.clone()) };
    file.save().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(file.config)
}

impl Object for NodeView {
    const TYPE: EntityType = EntityType::Node;

    fn take(answer: Answer) -> Vec<Self> {
        answer.nodes
    }

    fn describe(&self) -> String {
        let joined = |items: Vec<String>| items.join(", ").into();
        let cores = [self.cpu_cores_allocated, self.cpu_cores].map(units::format_decimal);
        let memory = [self.memory_bytes_allocated, self.memory_bytes].map(units::format_bytes);
        let facts = output::facts([
            ("Node", (&self.name).into()),
            ("Status", status(self).into()),
            ("Simulated", self.simulated.then_some("yes").into()),
            ("Pool", (&self.pool).into()),
            ("Reserved for", self.reserved_for.as_ref().into()),
            ("Pods", self.pods.into()),
            ("Cores held", cores.join(" of ").into()),
            ("Memory held", memory.join(" of ").into()),
            (
                "Resources",
                joined(
                    self.extended_resources
                        .iter()
                        .map(|(name, amount)| format!("{name}={amount}"))
                        .collect(),
                ),
            ),
            (
                "Labels",
                joined(self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect()),
            ),
            (
                "Taints",
                joined(
                    self.taints
                        .iter()
                        .map(|t| format!("{}={}:{}", t.key, t.value, t.effect().word()))
                        .collect(),
                ),
            ),
            ("Networks", joined(self.networks.clone())),
            ("Storage classes", joined(self.storage_classes.clone())),
            ("Features", joined(self.features.clone())),
            ("Allows", joined(self.allow.clone())),
            (
                "GPU memory limits",
                (self.gpu_memory_enforcement != 0)
                    .then(|| self.gpu_memory_enforcement().word())
                    .into(),
            ),
        ]);
        format!("{facts}{}\n\n{}", findings_text(&self.findings), output::table(&self.gpus))
    }
}

fn status(node: &NodeView) -> String {
    let cordoned = if node.cordoned { ", cordoned" } else { "" };
    let moving =
        node.moving_to.as_ref().map(|pool| format!(", moving to {pool}")).unwrap_or_default();
    let withheld = match node.gpus.iter().filter(|gpu| gpu.withheld.is_some()).count() {
        0 => String::new(),
        count => format!(", {count} withheld"),
    };
    let unfit = if node.takes_no_work { ", unfit" } else { "" };
    format!("{}{cordoned}{unfit}{moving}{withheld}", if node.ready { "ready" } else { "not ready" })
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

/// Each as a paragraph, with an empty line before it.
pub fn findings_text(findings: &[Finding]) -> String {
    let paragraph = |own: &Finding| {
        format!(
            "\n\n{}: {}\n  To mend it: {}",
            own.code,
            printable(&own.message),
            printable(&own.remedy)
        )
    };
    findings.iter().map(paragraph).collect()
}
