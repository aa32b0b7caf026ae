//! `allot cluster`.

use allot_bus_schemas::{Answer, ApplyCluster, ClusterView, EntityType, List, Word, action::Kind};
use anyhow::Context;
use clap::{Subcommand, builder::NonEmptyStringValueParser};

use crate::{
    objects::{self, Object},
    output::{Cell, Output, Rows, printable},
    session::Session,
};

#[derive(Subcommand)]
pub enum Verb {
    /// Create a cluster, with a `default` department and node pool. `apply` changes its settings
    Create {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Use this cluster from now on, wherever --cluster names no other
    Set {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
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
            Self::Create { name } => output.result(
                &session
                    .send([Kind::ApplyCluster(ApplyCluster {
                        name,
                        settings: None,
                        create_only: true,
                    })])
                    .await?,
            ),
            Self::Set { name } => {
                let cluster: ClusterView =
                    objects::describe(session, List { name, ..List::default() }).await?;
                let mut file = Session::config()?;
                // The chosen project was one of the other cluster's.
                if std::mem::replace(&mut file.config.cluster, cluster.name.clone()) != cluster.name
                {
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

    fn take(answer: Answer) -> Vec<Self> {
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
