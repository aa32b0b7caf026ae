//! `allot workload submit`: submits a workload from an Allot manifest or from Kubernetes YAML.

use std::{path::PathBuf, process::ExitCode};

use allot_bus_schemas::{Preemptibility, Priority, Refusal, action::Kind};
use anyhow::bail;
use clap::Args;

use super::sending::Sending;
use crate::{manifest_files, output::Output, parsers::word, session::Session};

#[derive(Args)]
#[command(after_help = "The flags override what the file says.\n\nExample:\n  \
        allot workload submit -f pytorchjob.yaml -p vision")]
pub struct FromFile {
    /// A file with an Allot manifest, or with a Kubernetes Pod, Job, Deployment, PyTorchJob, TFJob,
    /// MPIJob, XGBoostJob, JAXJob or LeaderWorkerSet. Use `-` for standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// The project to submit to [default: the file's, or else the one from `allot project set`]
    #[arg(short, long)]
    project: Option<String>,
    /// The priority, which decides what starts first and what may preempt what: very-low, low,
    /// medium-low, medium, medium-high, high or very-high
    #[arg(long, value_parser = word::<Priority>)]
    priority: Option<Priority>,
    /// Whether the workload may borrow beyond its project's quota and be preempted: preemptible or
    /// non-preemptible
    #[arg(long, value_parser = word::<Preemptibility>)]
    preemptibility: Option<Preemptibility>,
    /// The node pools to try, in order, separated by commas
    #[arg(long, value_name = "POOLS", value_delimiter = ',')]
    node_pools: Vec<String>,
    #[command(flatten)]
    sending: Sending,
}

impl FromFile {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let mut items = manifest_files::read_file(&self.file)?;
        let [item] = items.as_mut_slice() else {
            bail!(Refusal::invalid("give a file with one workload; `allot apply` takes several"));
        };
        let Some(Kind::SubmitWorkload(mut submit)) = item.action.kind.take() else {
            bail!(Refusal::invalid("this is not a workload; `allot apply` takes every kind"));
        };
        if let Some(prefix) = item.name_prefix() {
            submit.name = allot_manifests::prefixed_name(prefix, session.first_command_id());
        }
        // Unlike `allot apply`, submitting fails if the name is taken.
        submit.if_absent = false;
        if let Some(project) = self.project {
            submit.project = project;
        } else if submit.project.is_empty() {
            submit.project = Session::default_project();
        }
        let spec = submit.spec.get_or_insert_default();
        if let Some(priority) = self.priority {
            spec.set_priority_class(priority);
        }
        if let Some(preemptibility) = self.preemptibility {
            spec.set_preemptibility(preemptibility);
        }
        if !self.node_pools.is_empty() {
            spec.node_pools = self.node_pools;
        }
        let cluster = &item.cluster;
        if !cluster.is_empty() && cluster != session.client().await?.cluster() {
            bail!(Refusal::invalid(format!(
                "the file names the cluster {cluster}; add --cluster {cluster}"
            )));
        }
        let add_location = |refusal| manifest_files::locate(&items, refusal);
        self.sending.send(session, output, *submit, add_location).await
    }
}
