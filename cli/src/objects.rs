//! The `list`, `describe` and `delete` subcommands, which most kinds of object share.
//!
//! Node pools and topologies have no other subcommands, so their tables are here too.

use allot_bus_schemas::{
    Answer, EntityType, List, Moment, Named, NodePoolView, Refusal, TopologyView, Word, action,
    question,
};
use clap::{Args, Subcommand};

use crate::{
    moments,
    output::{Cell, Output, Rows},
    parsers::non_empty,
    session::Session,
};

/// A type of object that the cluster can list, in the form in which queries return it.
pub trait Object: Rows + Sized {
    const TYPE: EntityType;

    /// Takes the objects of this type out of an answer.
    fn from_answer(answer: Answer) -> Vec<Self>;

    /// Returns what `describe` prints in the table format. By default that is YAML.
    fn describe(&self) -> String {
        // Views hold only plain data, which always serializes.
        allot_documents::to_yaml(self).unwrap_or_default().trim_end().to_owned()
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct At {
    /// Show the state at this log position or time, such as 1200, 2026-03-01T12:00:00Z, 2026-03-01,
    /// or 2h for two hours ago [default: now]
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    pub at: Option<Moment>,
}

#[derive(Subcommand)]
pub enum ReadVerb {
    /// List all that you are allowed to see
    #[command(alias = "ls")]
    List(At),
    /// Show the details of one
    Describe {
        /// The name, or the id, that `list` shows
        #[arg(value_parser = non_empty())]
        name: String,
        #[command(flatten)]
        at: At,
    },
}

#[derive(Subcommand)]
pub enum Verb {
    #[command(flatten)]
    Read(ReadVerb),
    /// Delete one, unless something depends on it
    Delete {
        /// The name, or the id, that `list` shows
        name: String,
    },
}

pub async fn list<T: Object>(session: &Session, filter: List) -> Result<Vec<T>, Refusal> {
    let question = question::Kind::List(List { r#type: T::TYPE.into(), ..filter });
    Ok(T::from_answer(session.ask(question).await?))
}

/// Fetches the one object that `filter` names.
pub async fn describe<T: Object>(session: &Session, filter: List) -> Result<T, Refusal> {
    let not_found = Refusal::not_found(format!("there is no {} {:?}", T::TYPE.word(), filter.name));
    list(session, filter).await?.pop().ok_or(not_found)
}

impl ReadVerb {
    pub async fn run<T: Object>(self, session: &Session, output: Output) -> anyhow::Result<()> {
        self.run_filtered::<T>(session, output, List::default()).await
    }

    pub async fn run_filtered<T: Object>(
        self,
        session: &Session,
        output: Output,
        filter: List,
    ) -> anyhow::Result<()> {
        match self {
            Self::List(At { at }) => output.list(&list::<T>(session, List { at, ..filter }).await?),
            Self::Describe { name, at: At { at } } => {
                let object: T = describe(session, List { name, at, ..filter }).await?;
                output.one(&object, || object.describe())
            }
        }
    }
}

impl Verb {
    pub async fn run<T: Object>(
        self,
        session: &Session,
        output: Output,
        delete: fn(Named) -> action::Kind,
    ) -> anyhow::Result<()> {
        match self {
            Self::Read(verb) => verb.run::<T>(session, output).await,
            Self::Delete { name } => output.result(&session.send([delete(Named { name })]).await?),
        }
    }
}

impl Object for NodePoolView {
    const TYPE: EntityType = EntityType::NodePool;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.node_pools
    }
}

impl Rows for NodePoolView {
    const COLUMNS: &[&str] =
        &["name", "label", "nodes", "readyNodes", "gpus", "gpusHeld", "topology"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        let settings = self.settings.clone().unwrap_or_default();
        vec![vec![
            (&self.name).into(),
            settings.label.map(|label| format!("{}={}", label.key, label.value)).into(),
            self.nodes.into(),
            self.ready_nodes.into(),
            self.gpus.into(),
            self.gpus_held.into(),
            settings.topology.into(),
        ]]
    }
}

impl Object for TopologyView {
    const TYPE: EntityType = EntityType::Topology;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.topologies
    }
}

impl Rows for TopologyView {
    const COLUMNS: &[&str] = &["name", "levels", "nodePools"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.levels.join(", ").into(),
            self.node_pools.join(", ").into(),
        ]]
    }
}
