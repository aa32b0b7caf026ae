//! `allot workload submit`: workloads from a file, in Allot's form or in Kubernetes's.

use std::{path::PathBuf, process::ExitCode};

use allot_bus_schemas::{Preemptibility, Priority, Refusal, action::Kind};
use clap::Args;

use super::submit::Sending;
use crate::{apply, arguments::word, output::Output, session::Session};

#[derive(Args)]
#[command(
    after_help = "The flags override what the file says.\n\nExample:\n  allot workload submit -f pytorchjob.yaml -p vision"
)]
pub struct FromFile {
    /// A Pod, Job, Deployment, PyTorchJob, TFJob, MPIJob, XGBoostJob, JAXJob, LeaderWorkerSet or manifest; - for standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,
    /// Its project
    #[arg(short, long)]
    project: Option<String>,
    /// Which work goes first, and may preempt which
    #[arg(long, value_parser = word::<Priority>)]
    priority: Option<Priority>,
    /// Whether it may borrow beyond the quota, and be preempted
    #[arg(long, value_parser = word::<Preemptibility>)]
    preemptibility: Option<Preemptibility>,
    /// The pools to try, in order
    #[arg(long, value_name = "POOLS", value_delimiter = ',')]
    node_pools: Vec<String>,
    #[command(flatten)]
    sending: Sending,
}

impl FromFile {
    pub async fn run(self, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
        let mut all = apply::read_file(&self.file)?;
        let [item] = all.as_mut_slice() else {
            return Err(Refusal::invalid(
                "give a file with one workload; `allot apply` takes several",
            )
            .into());
        };
        let Some(Kind::SubmitWorkload(mut submit)) = item.action.kind.take() else {
            return Err(
                Refusal::invalid("this is no workload; `allot apply` takes every kind").into()
            );
        };
        if let Some(prefix) = item.name_prefix() {
            submit.name = allot_manifests::prefixed_name(prefix, session.first_id());
        }
        let spec = submit.spec.get_or_insert_default();
        spec.priority_class = self.priority.map_or(spec.priority_class, Into::into);
        spec.preemptibility = self.preemptibility.map_or(spec.preemptibility, Into::into);
        if !self.node_pools.is_empty() {
            spec.node_pools = self.node_pools;
        }
        let of_file = Some(submit.project).filter(|name| !name.is_empty());
        (submit.project, submit.if_absent) =
            (self.project.or(of_file).unwrap_or_else(Session::usual_project), false);
        if !item.cluster.is_empty() && item.cluster != session.client().await?.cluster() {
            return Err(Refusal::invalid(format!(
                "the file names the cluster {0}; add --cluster {0}",
                item.cluster
            ))
            .into());
        }
        self.sending.send(session, output, *submit, |refusal| apply::locate(&all, refusal)).await
    }
}
