//! `allot cluster`: the clusters of one account.

use allot_bus_schemas::{Answer, ApplyCluster, ClusterView, EntityType, List, Word, action::Kind};
use anyhow::Context;
use clap::Subcommand;

use crate::{
    objects::{self, Object},
    output::{Cell, Output, Rows, printable},
    parsers::non_empty,
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create a cluster with a department and a node pool that are both called `default`. `allot
    /// apply` changes its settings
    Create {
        /// The cluster's name
        #[arg(value_parser = non_empty())]
        name: String,
    },
    /// Choose the cluster that your commands use when --cluster is not given
    Set {
        /// The cluster's name
        #[arg(value_parser = non_empty())]
        name: String,
    },
    #[command(flatten)]
    Common(objects::Verb),
}

impl Verb {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<()> {
        match self {
            Self::Common(verb) => {
                verb.run::<ClusterView>(session, output, Kind::DeleteCluster).await
            }
            Self::Create { name } => {
                let cluster = ApplyCluster { name, settings: None, create_only: true };
                output.result(&session.send([Kind::ApplyCluster(cluster)]).await?)
            }
            Self::Set { name } => {
                let cluster: ClusterView =
                    objects::describe(session, List { name, ..List::default() }).await?;
                let mut file = Session::config()?;
                if file.config.cluster != cluster.name {
                    file.config.cluster.clone_from(&cluster.name);
                    // The default project belonged to the previous cluster.
                    file.config.project.clear();
                }
                file.save().context("cannot save the choice; set ALLOT_CLUSTER instead")?;
                output.one(&cluster, || {
                    printable(&format!("commands are now for cluster {}", cluster.name))
                })
            }
        }
    }
}

impl Object for ClusterView {
    const TYPE: EntityType = EntityType::Cluster;

    fn from_answer(answer: Answer) -> Vec<Self> {
        answer.clusters
    }
}

impl Rows for ClusterView {
    const COLUMNS: &[&str] = &["name", "status", "nodes", "readyNodes", "lastConnected", "created"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![
            (&self.name).into(),
            self.status().word().into(),
            self.nodes.into(),
            self.ready_nodes.into(),
            self.last_connected_at.map(Cell::Time).into(),
            Cell::Time(self.created_at),
        ]]
    }
}
