//! Previews a command by running the real rules and scheduler on a copy of the state.
//!
//! Nothing is kept between pages. The cursor has the first page's log position and time, and each
//! later page repeats the whole run from those, which gives the same results.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    ActionResult, Answer, Command, DryRun, Event, Outcome, Preview, Refusal, change::Kind,
};
use allot_domain::{
    Context, KnownVersions, NodeId, PoolId, Time, WorkloadId,
    access::Grants,
    workloads::{Stage, Workload},
};
use allot_scheduler::{Engine, Explainer};
use tokio::task::block_in_place;

use super::{
    Caller, Sources, as_of,
    paging::{Cursor, Page},
};
use crate::views;

/// A preview names at most this many nodes, and this many evictions.
const MAX_LISTED: usize = 100;

/// This is far more scheduling decisions than one request leads to.
const MAX_DECISIONS: usize = 100_000;

/// The evicted workloads, by the id of the workload that they were evicted for.
type Victims = BTreeMap<u64, BTreeSet<WorkloadId>>;

impl Sources {
    pub(super) async fn dry_run(
        &self,
        caller: &Caller,
        cluster: &str,
        dry_run: &DryRun,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        if !dry_run.clusters.is_empty() && dry_run.clusters.len() != dry_run.actions.len() {
            return Err(Refusal::invalid("give one for each action, or none").within("clusters"));
        }
        let mut engine = self.copy_engine(caller, page).await?;
        block_in_place(|| {
            let start = engine.state().clone();
            let now = wall_clock().max(start.head.time);
            let time = match page.cursor {
                // The cursor comes from the client, so its time is not trusted.
                Some(cursor) => cursor.part.cast_signed().clamp(start.head.time, now),
                None => now,
            };
            let results = self.execute_actions(&mut engine, caller, cluster, dry_run, time)?;
            let victims = victims_in(&schedule_fully(&mut engine, time)?);
            let explainer = engine.explainer(time);
            let previews =
                (0..).zip(results).skip(page.start().id as usize).map(|(index, result)| {
                    (index, preview(&explainer, &caller.grants, result, &victims))
                });
            let mut answer = as_of(&start.head);
            if let Some(id) = page.fill(&mut answer.previews, previews) {
                answer.next_page =
                    Cursor { position: answer.position, id, part: time.unsigned_abs() }.token();
                self.past.keep(start);
            }
            Ok(answer)
        })
    }

    async fn copy_engine(&self, caller: &Caller, page: Page) -> Result<Engine, Refusal> {
        if page.cursor.is_none() {
            return Ok(block_in_place(|| self.live.with_engine(|engine| engine.clone())));
        }
        let frozen = self.state_for(&caller.present, None, page).await?;
        // Actions are authorized by the state that they run on, so it must have today's rules.
        if frozen.state.access.version != caller.present.access.version {
            return Err(Refusal::conflict(
                "the organization or its access has changed since the first page; ask again",
            ));
        }
        Ok(block_in_place(|| frozen.with_engine(|engine| engine.clone())))
    }

    /// Runs each action as a command of its own, since each may be for a different cluster.
    fn execute_actions(
        &self,
        engine: &mut Engine,
        caller: &Caller,
        default_cluster: &str,
        dry_run: &DryRun,
        time: Time,
    ) -> Result<Vec<ActionResult>, Refusal> {
        let known_versions = KnownVersions::of(self.roster.log_versions());
        let mut all_results = Vec::new();
        for (index, action) in dry_run.actions.iter().enumerate() {
            let command = Command {
                cluster: dry_run.clusters.get(index).map_or(default_cluster, String::as_str).into(),
                actions: vec![action.clone()],
                ..Command::default()
            };
            let context = Context {
                time,
                sender: caller.sender.clone(),
                vault: Arc::new(self.vault()),
                known_versions: known_versions.clone(),
            };
            let (_events, results) = engine
                .execute(&command, context)
                .map_err(|refusal| Refusal { action: Some(index as u32), ..refusal })?;
            all_results.extend(results);
        }
        Ok(all_results)
    }
}

/// Runs as many passes as the writer would, because one pass may stop before it has tried every
/// workload.
fn schedule_fully(engine: &mut Engine, time: Time) -> Result<Vec<Event>, Refusal> {
    let mut events = engine.schedule(time, MAX_DECISIONS)?;
    while engine.has_more_to_do() && events.len() < MAX_DECISIONS {
        events.extend(engine.schedule(time, MAX_DECISIONS)?);
    }
    Ok(events)
}

fn victims_in(events: &[Event]) -> Victims {
    let mut victims = Victims::new();
    for kind in events.iter().filter_map(|event| event.change.as_ref()?.kind.as_ref()) {
        if let Kind::WorkloadEvicted(eviction) | Kind::WorkloadShrunk(eviction) = kind {
            victims
                .entry(eviction.for_workload_id)
                .or_default()
                .insert(WorkloadId(eviction.workload_id));
        }
    }
    victims
}

fn preview(
    explainer: &Explainer<'_>,
    grants: &Grants,
    mut result: ActionResult,
    all_victims: &Victims,
) -> Preview {
    let state = explainer.state();
    let workload = state.workloads.get(&WorkloadId(result.id));
    // A dry run does not reserve the new object's id, so another object may get it.
    if result.result() == Outcome::Created {
        result.id = 0;
    }
    let Some(workload) = workload else {
        return Preview { result: Some(result), ..Preview::default() };
    };
    result.spec.clone_from(&workload.submitted.spec);
    result.master_spec.clone_from(&workload.submitted.master_spec);
    result.leader_spec.clone_from(&workload.submitted.leader_spec);

    let mut pool = None;
    let mut nodes = BTreeSet::new();
    let mut victims: BTreeSet<WorkloadId> = BTreeSet::new();
    for part in state.parts(workload) {
        if let Some(destination) = Destination::of(part) {
            pool.get_or_insert(destination.pool);
            nodes.extend(destination.nodes);
        }
        if let Some(evicted) = all_victims.get(&part.id().0) {
            victims.extend(evicted);
        }
    }
    let evictions = victims
        .iter()
        .filter_map(|id| state.workloads.get(id))
        .filter(|victim| grants.sees_workload(state, victim))
        .filter_map(|victim| views::last_eviction(state, Some(grants), victim));
    let node_names = nodes.iter().filter_map(|id| Some(state.nodes.get(id)?.name.to_string()));
    Preview {
        result: Some(result),
        node_pool: pool.map(|pool| state.pool_name(pool).to_owned()),
        nodes: node_names.take(MAX_LISTED).collect(),
        reason: if pool.is_none() {
            views::reason(explainer, Some(grants), workload)
        } else {
            None
        },
        evictions: evictions.take(MAX_LISTED).collect(),
        eviction_count: victims.len() as u64,
    }
}

/// Where a workload is placed, or will be once the workloads that it preempts have stopped.
struct Destination {
    pool: PoolId,
    nodes: Vec<NodeId>,
}

impl Destination {
    fn of(workload: &Workload) -> Option<Self> {
        if let Some(held) = &workload.held_placement {
            let nodes = held.pods.iter().map(|pod| NodeId(pod.node_id)).collect();
            return Some(Self { pool: PoolId(held.pool_id), nodes });
        }
        if workload.stage != Stage::Placed {
            return None;
        }
        let nodes = workload.pods.iter().map(|pod| pod.node).collect();
        Some(Self { pool: workload.pool?, nodes })
    }
}
