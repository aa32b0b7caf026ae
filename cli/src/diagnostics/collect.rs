//! Asking the cluster for each part. A part that cannot be had is noted, and the others go on.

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

const RECENT_COMMITS: u64 = 5_000;

/// For one part, with all its pages.
const TIMEOUT: Duration = Duration::from_secs(30);

struct Collector<'a> {
    /// Or why nothing more is asked.
    client: Result<&'a Client, String>,
    bundle: &'a mut Bundle,
}

pub async fn all(session: &Session, bundle: &mut Bundle) {
    // The refusal can quote the configuration, so only the caller sees it.
    let client = session.client().await.map_err(|refusal| {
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
    });
    let mut versions = Part::new("versions");
    versions.push(&json!({
        "allot": env!("CARGO_PKG_VERSION"),
        "rules": allot_domain::SOURCE_HASH,
        "architecture": std::env::consts::ARCH,
        "kernel": std::fs::read_to_string("/proc/sys/kernel/osrelease").ok().map(|own| own.trim().to_owned()),
        "natsServer": client.as_ref().ok().map(|client| client.nats().server_info().version),
        "cluster": client.as_ref().ok().map(|client| Some(client.cluster()).filter(|name| !name.is_empty()).unwrap_or(allot_bus_schemas::DEFAULT)),
    }));
    bundle.parts.push(versions);

    let (mut all, mut position) = (Collector { client, bundle }, 0);
    all.part("status", Kind::Status(GetStatus {}), |page| {
        position = page.status.as_ref().map_or(0, |status| status.position);
        kept(page.status, allowed::STATUS)
    })
    .await;
    all.part("readings", Kind::Readings(GetReadings {}), |page| {
        kept(page.readings, allowed::READINGS)
    })
    .await;
    all.part("clusters", list(EntityType::Cluster), |page| kept(page.clusters, allowed::CLUSTER))
        .await;
    all.part("nodes", list(EntityType::Node), |page| kept(page.nodes, allowed::NODE)).await;
    all.part("node-pools", list(EntityType::NodePool), |page| kept(page.node_pools, allowed::POOL))
        .await;
    all.part("topologies", list(EntityType::Topology), |page| {
        kept(page.topologies, allowed::TOPOLOGY)
    })
    .await;
    all.part("departments", list(EntityType::Department), |page| {
        kept(page.departments, allowed::QUEUE)
    })
    .await;
    all.part("projects", list(EntityType::Project), |page| kept(page.projects, allowed::QUEUE))
        .await;
    let mut last = 0;
    all.part("workloads", list(EntityType::Workload), |page| {
        // One with very many pods goes on at the top of the next page.
        let each_once =
            page.workloads.into_iter().filter(|own| std::mem::replace(&mut last, own.id) != own.id);
        each_once
            .filter(|own| !matches!(own.phase(), Phase::Completed | Phase::Failed))
            .map(allowed::workload)
            .collect()
    })
    .await;
    let since = position
        .checked_sub(RECENT_COMMITS)
        .map(|before| moment::Kind::Position(before + 1).into());
    let history = Kind::History(History { since, ..History::default() });
    all.part("history", history, |page| page.history.iter().map(allowed::entry).collect()).await;
}

fn list(kind: EntityType) -> Kind {
    Kind::List(List { r#type: kind.into(), ..List::default() })
}

fn kept(views: impl IntoIterator<Item = impl Serialize>, paths: &str) -> Vec<Value> {
    views.into_iter().map(|view| allowed::keep(&view, paths)).collect()
}

impl Collector<'_> {
    async fn part(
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
                        entries(page).iter().for_each(|entry| part.push(entry));
                    }
                    Ok::<_, Refusal>(())
                };
                part.problem = match timeout(TIMEOUT, reading).await {
                    Ok(Ok(())) => None,
                    Ok(Err(refusal)) => Some(self.explain(name, &refusal)),
                    Err(_) => Some(format!(
                        "it took over {}s, so it ends early; try again",
                        TIMEOUT.as_secs()
                    )),
                };
            }
        }
        self.bundle.parts.push(part);
    }

    fn explain(&mut self, part: &str, refusal: &Refusal) -> String {
        let problem = match refusal.code() {
            // A renewal that failed can quote the configuration's URL.
            code if refusal.message.contains("://") => {
                format!("{}: the sign-in was not renewed", code.word())
            }
            code => format!("{}: {refusal}", code.word()),
        };
        // Whoever cannot answer the first question would keep each of the others waiting as long.
        if part == "status" && refusal.code() == ErrorCode::Unavailable {
            self.client = Err(problem.clone());
        }
        problem
    }
}
