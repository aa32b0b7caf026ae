//! The verbs that every kind of object has, and the kinds that have no others.

use allot_bus_schemas::{
    Answer, EntityType, List, Moment, Named, NodePoolView, Refusal, TopologyView, Word, action,
    question,
};
use clap::{Args, Subcommand};

use crate::{
    moments,
    output::{Cell, Output, Rows},
    session::Session,
};

pub trait Object: Rows + Sized {
    const TYPE: EntityType;

    fn take(answer: Answer) -> Vec<Self>;

    /// What `describe` prints for people.
    fn describe(&self) -> String {
        allot_documents::to_yaml(self).unwrap_or_default().trim_end().to_owned()
    }
}

#[derive(Args, Clone, Copy, Default)]
pub struct At {
    /// Answer as of this position or time: 1200, 2026-03-01T12:00:00Z, 2026-03-01, or 2h for two hours ago
    #[arg(long, value_name = moments::VALUE_NAME, value_parser = moments::parse)]
    pub at: Option<Moment>,
}

#[derive(Subcommand)]
pub enum ReadVerb {
    /// List them all
    #[command(alias = "ls")]
    List(At),
    /// Show one in full
    Describe {
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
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
    Delete { name: String },
}

pub async fn list<T: Object>(session: &Session, list: List) -> Result<Vec<T>, Refusal> {
    session.ask(question::Kind::List(List { r#type: T::TYPE.into(), ..list })).await.map(T::take)
}

pub async fn describe<T: Object>(session: &Session, named: List) -> Result<T, Refusal> {
    let missing = Refusal::not_found(format!("there is no {} {:?}", T::TYPE.word(), named.name));
    list(session, named).await?.pop().ok_or(missing)
}

impl ReadVerb {
    pub async fn run<T: Object>(self, session: &Session, output: Output) -> anyhow::Result<()> {
        self.run_with::<T>(session, output, List::default()).await
    }

    pub async fn run_with<T: Object>(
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

    fn take(answer: Answer) -> Vec<Self> {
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

    fn take(answer: Answer) -> Vec<Self> {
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
