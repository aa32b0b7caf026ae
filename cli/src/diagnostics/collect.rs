//! Asks the cluster for each part of a support bundle. A bundle is most needed when something is
//! broken, so a part that fails is noted in the manifest and collection continues.

use std::time::Duration;

use allot_bus_schemas::{
    Answer, EntityType, ErrorCode, GetReadings, GetStatus, History, List, Phase, Refusal, Word,
    moment, question::Kind,
};
use allot_client::Client;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    allowed,
    bundle::{Bundle, Part},
};
use crate::{output, session::Session};

/// The bundle includes the history of this many of the latest commits.
const RECENT_COMMITS: u64 = 5_000;

/// How long to wait for all pages of one part.
const PART_TIMEOUT: Duration = Duration::from_secs(30);

struct Collector<'a> {
    /// The connection, or the reason why no more questions will be asked.
    client: Result<&'a Client, String>,
    bundle: &'a mut Bundle,
}

pub async fn all(session: &Session, bundle: &mut Bundle) {
    let client = connect(session).await;
    bundle.parts.push(versions(client.as_ref().ok().copied()));

    let mut collector = Collector { client, bundle };
    let mut position = 0;
    let status = |page: Answer| {
        position = page.status.as_ref().map_or(0, |status| status.position);
        filtered(page.status, allowed::STATUS)
    };
    collector.collect("status", Kind::Status(GetStatus {}), status).await;
    let readings = |page: Answer| filtered(page.readings, allowed::READINGS);
    collector.collect("readings", Kind::Readings(GetReadings {}), readings).await;

    let clusters = |page: Answer| filtered(page.clusters, allowed::CLUSTER);
    collector.collect("clusters", list(EntityType::Cluster), clusters).await;
    let nodes = |page: Answer| filtered(page.nodes, allowed::NODE);
    collector.collect("nodes", list(EntityType::Node), nodes).await;
    let pools = |page: Answer| filtered(page.node_pools, allowed::POOL);
    collector.collect("node-pools", list(EntityType::NodePool), pools).await;
    let topologies = |page: Answer| filtered(page.topologies, allowed::TOPOLOGY);
    collector.collect("topologies", list(EntityType::Topology), topologies).await;
    let departments = |page: Answer| filtered(page.departments, allowed::QUEUE);
    collector.collect("departments", list(EntityType::Department), departments).await;
    let projects = |page: Answer| filtered(page.projects, allowed::QUEUE);
    collector.collect("projects", list(EntityType::Project), projects).await;

    let mut previous_id = 0;
    let unfinished_workloads = |page: Answer| {
        let mut entries = Vec::new();
        for workload in page.workloads {
            // A workload with very many pods continues at the top of the next page.
            let is_continuation = workload.id == previous_id;
            previous_id = workload.id;
            if !is_continuation && !matches!(workload.phase(), Phase::Completed | Phase::Failed) {
                entries.push(allowed::workload(workload));
            }
        }
        entries
    };
    collector.collect("workloads", list(EntityType::Workload), unfinished_workloads).await;

    let since = position
        .checked_sub(RECENT_COMMITS)
        .map(|before| moment::Kind::Position(before + 1).into());
    let history = |page: Answer| page.history.iter().map(allowed::entry).collect();
    collector
        .collect("history", Kind::History(History { since, ..History::default() }), history)
        .await;
}

/// Connects, or returns an explanation that is safe to put in the bundle.
async fn connect(session: &Session) -> Result<&Client, String> {
    session.client().await.map_err(|refusal| {
        // The refusal itself can quote the configuration, so it is printed but kept out of the
        // bundle.
        output::note(&format!("warning: {refusal}"));
        match refusal.code() {
            ErrorCode::Unavailable => {
                "unavailable: the bus cannot be reached; check that the cluster is up".into()
            }
            code => format!(
                "{}: the configuration is missing or was refused; sign in again",
                code.word()
            ),
        }
    })
}

fn versions(client: Option<&Client>) -> Part {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok();
    let cluster = client.map(|client| match client.cluster() {
        "" => allot_bus_schemas::DEFAULT,
        name => name,
    });
    let mut part = Part::new("versions");
    part.push(&json!({
        "allot": env!("CARGO_PKG_VERSION"),
        "rules": allot_domain::STATE_VERSION,
        "architecture": std::env::consts::ARCH,
        "kernel": kernel.as_deref().map(str::trim),
        "natsServer": client.map(|client| client.nats().server_info().version),
        "cluster": cluster,
    }));
    part
}

fn list(kind: EntityType) -> Kind {
    Kind::List(List { r#type: kind.into(), ..List::default() })
}

fn filtered(views: impl IntoIterator<Item = impl Serialize>, paths: &str) -> Vec<Value> {
    views.into_iter().map(|view| allowed::keep(&view, paths)).collect()
}

impl Collector<'_> {
    /// Adds a part to the bundle. `entries` turns each page of the answer into entries.
    async fn collect(
        &mut self,
        name: &'static str,
        question: Kind,
        mut entries: impl FnMut(Answer) -> Vec<Value>,
    ) {
        let mut part = Part::new(name);
        match self.client.clone() {
            Err(problem) => part.problem = Some(problem),
            Ok(client) => {
                let mut pages = client.pages(question);
                let reading = async {
                    while let Some(page) = pages.next().await? {
                        for entry in entries(page) {
                            part.push(&entry);
                        }
                    }
                    Ok::<_, Refusal>(())
                };
                part.problem = match timeout(PART_TIMEOUT, reading).await {
                    Ok(Ok(())) => None,
                    Ok(Err(refusal)) => Some(self.explain(name, &refusal)),
                    Err(_) => Some(format!(
                        "it took over {}s, so it ends early; try again",
                        PART_TIMEOUT.as_secs()
                    )),
                };
            }
        }
        self.bundle.parts.push(part);
    }

    fn explain(&mut self, part: &str, refusal: &Refusal) -> String {
        let problem = match refusal.code() {
            // A failure to renew credentials can quote the gateway's URL from the configuration.
            code if refusal.message.contains("://") => {
                format!("{}: the sign-in was not renewed", code.word())
            }
            code => format!("{}: {refusal}", code.word()),
        };
        // If the first question timed out, every other would take just as long to fail.
        if part == "status" && refusal.code() == ErrorCode::Unavailable {
            self.client = Err(problem.clone());
        }
        problem
    }
}
