//! Fetches the workloads for a list, passing on to the bus as much of the request as it can.
//!
//! The bus can filter by cluster, project, phase and name, and can cut a page out of the list in
//! order of age. A request that needs no more than that costs only its page. Any other request
//! fetches all that the bus's filters leave, and the gateway does the rest.

use allot_bus_schemas::{
    ClusterView, EntityType, ErrorCode, List, Phase, Window, Word, WorkloadView, question,
};

use super::{
    call::{Call, ClusterAnswer, list_of},
    listing::{DEFAULT_LIMIT, Fetched},
    table::Outcome,
};

/// The clusters to ask, and the question for each of them.
struct Source {
    clusters: Vec<ClusterView>,
    query: List,
}

/// Fetches the workloads of every cluster and project that the filters allow.
pub async fn fetch_all(call: &Call) -> Outcome<Vec<WorkloadView>> {
    Source::of(call).await?.fetch_all(call).await
}

pub async fn fetch_for_listing(call: &Call) -> Outcome<Fetched<WorkloadView>> {
    let listing = &call.listing;
    let mut source = Source::of(call).await?;
    let mut applied = vec!["clusterId", "projectId"];
    if let Some(word) = listing.required_value("phase")
        && let Ok(phase) = Phase::from_word(word)
        && phase.word().eq_ignore_ascii_case(word)
    {
        source.query.set_phase(phase);
        applied.push("phase");
    }
    if let Some(name) = listing.required_value("name")
        && !name.is_empty()
    {
        source.query.named = name.to_owned();
        applied.push("name");
    }

    // Without `sortBy`, the clusters' lists follow one another. Sorting would interleave them.
    let is_in_order_of_age = match listing.sort_by.as_deref() {
        None => true,
        Some(field) => ["id", "createdAt"].contains(&field) && source.clusters.len() == 1,
    };
    if is_in_order_of_age && listing.filters_only_by(&applied) {
        source.fetch_page(call).await
    } else {
        Ok(source.fetch_all(call).await?.into())
    }
}

impl Source {
    async fn of(call: &Call) -> Outcome<Self> {
        let query = List { at: call.at, ..list_of(EntityType::Workload) };
        let mut source = Self { clusters: call.clusters().await?, query };
        let Some(project_id) = call.listing.required_value("projectId") else { return Ok(source) };
        match call.locate_field(EntityType::Project, "filterBy", project_id).await {
            Ok(project) => {
                source.clusters.retain(|cluster| cluster.name == project.cluster);
                source.query.project = project.name;
            }
            Err(refusal) if refusal.code() == ErrorCode::NotFound => source.clusters.clear(),
            Err(refusal) => return Err(refusal),
        }
        Ok(source)
    }

    async fn fetch_all(self, call: &Call) -> Outcome<Vec<WorkloadView>> {
        let answers =
            call.ask_each(self.clusters, |_| question::Kind::List(self.query.clone())).await?;
        Ok(answers.into_iter().flat_map(|cluster| cluster.answer.workloads).collect())
    }

    /// Treats the clusters' lists as one list. It asks the clusters in turn, each for as many
    /// workloads as the page still lacks.
    async fn fetch_page(mut self, call: &Call) -> Outcome<Fetched<WorkloadView>> {
        let listing = &call.listing;
        let limit = listing.limit.unwrap_or(DEFAULT_LIMIT);
        if listing.descending {
            self.clusters.reverse();
        }
        let mut items = Vec::new();
        let mut total = 0;
        let question = |answers: &[ClusterAnswer]| {
            let earlier_total: u64 = answers.iter().map(|earlier| earlier.answer.total).sum();
            let taken: usize = answers.iter().map(|earlier| earlier.answer.workloads.len()).sum();
            let window = Window {
                offset: listing.offset.saturating_sub(earlier_total as usize) as u32,
                limit: Some((limit - taken) as u32),
                newest_first: listing.descending,
            };
            question::Kind::List(List { window: Some(window), ..self.query.clone() })
        };
        for cluster in call.ask_each(self.clusters, question).await? {
            total += cluster.answer.total as usize;
            items.extend(cluster.answer.workloads);
        }
        Ok(Fetched::Page { items, total })
    }
}
