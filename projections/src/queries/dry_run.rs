//! What a command would do: the real rules and scheduler, run on a copy of the state.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    ActionResult, Answer, Command, DryRun, Event, Outcome, Preview, Refusal, change::Kind,
};
use allot_domain::{
    Context, KnownVersions, NodeId, PoolId, WorkloadId,
    access::Grants,
    workloads::{Stage, Workload},
};
use allot_scheduler::Explainer;
use tokio::task::block_in_place;

use super::{
    Caller, Sources, as_of,
    paging::{Cursor, Page},
};
use crate::views;

const MAX_LISTED: usize = 100;

/// Far more decisions than one request leads to.
const BUDGET: usize = 100_000;

impl Sources {
    /// Each further page runs it all again, on the same state.
    pub(super) async fn dry_run(
        &self,
        caller: &Caller,
        cluster: &str,
        dry_run: &DryRun,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let Caller { present, sender, grants, .. } = caller;
        if ![0, dry_run.actions.len()].contains(&dry_run.clusters.len()) {
            return Err(Refusal::invalid("give one for each action, or none").within("clusters"));
        }
        let mut engine = match page.cursor {
            Some(_) => {
                let frozen = self.state_for(present, None, page).await?;
                // The actions are authorized by the state that they run on, which must therefore have today's rules.
                if frozen.state.access.version != present.access.version {
                    return Err(Refusal::conflict(
                        "the organization or its access has changed since the first page; ask again",
                    ));
                }
                block_in_place(|| frozen.with_engine(|engine| engine.clone()))
            }
            None => block_in_place(|| self.live.with_engine(|engine| engine.clone())),
        };
        block_in_place(|| {
            let start = engine.state().clone();
            let time = page
                .cursor
                .map_or(wall_clock(), |cursor| cursor.part as i64)
                .clamp(start.head.time, wall_clock().max(start.head.time));
            let (mut results, known_versions) =
                (Vec::new(), KnownVersions::of(self.roster.log_versions()));
            for (index, action) in (0..).zip(&dry_run.actions) {
                let cluster =
                    dry_run.clusters.get(index as usize).map_or(cluster, String::as_str).to_owned();
                let command =
                    Command { cluster, actions: vec![action.clone()], ..Command::default() };
                let outcome = engine.execute(
                    &command,
                    Context {
                        time,
                        sender: sender.clone(),
                        vault: Arc::new(self.vault()),
                        known_versions: known_versions.clone(),
                    },
                );
                results.extend(
                    outcome.map_err(|refusal| Refusal { action: Some(index), ..refusal })?.1,
                );
            }
            let victims = victims_by_taker(&engine.schedule(time, BUDGET)?);
            let explainer = engine.explainer(time);
            let wanted = (0..).zip(results).skip(page.start().id as usize);
            let mut answer = as_of(&start.head);
            if let Some(id) = page.fill(
                &mut answer.previews,
                wanted
                    .map(|(place, result)| (place, preview(&explainer, grants, result, &victims))),
            ) {
                answer.next_page =
                    Cursor { position: answer.position, id, part: time.unsigned_abs() }.token();
                self.past.keep(start);
            }
            Ok(answer)
        })
    }
}

fn victims_by_taker(events: &[Event]) -> BTreeMap<u64, BTreeSet<WorkloadId>> {
    let mut victims: BTreeMap<u64, BTreeSet<WorkloadId>> = BTreeMap::new();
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
    victims: &BTreeMap<u64, BTreeSet<WorkloadId>>,
) -> Preview {
    let state = explainer.state();
    let workload = state.workloads.get(&WorkloadId(result.id));
    let parts = || workload.into_iter().flat_map(|workload| state.parts(workload));
    let victims: BTreeSet<_> =
        parts().filter_map(|part| victims.get(&part.id().0)).flatten().copied().collect();
    // The id that it would have may go to something else.
    if result.result() == Outcome::Created {
        result.id = 0;
    }
    let Some(workload) = workload else {
        return Preview { result: Some(result), ..Preview::default() };
    };
    result.spec.clone_from(&workload.submitted.spec);
    result.master_spec.clone_from(&workload.submitted.master_spec);
    result.leader_spec.clone_from(&workload.submitted.leader_spec);

    let place_of = |part: &Workload| match &part.room {
        Some(room) => Some((
            PoolId(room.pool_id),
            room.pods.iter().map(|pod| NodeId(pod.node_id)).collect::<Vec<_>>(),
        )),
        None => Some((
            part.pool.filter(|_| part.stage == Stage::Placed)?,
            part.pods.iter().map(|pod| pod.node).collect(),
        )),
    };
    let places: Vec<_> = parts().filter_map(place_of).collect();
    let (pool, nodes): (_, BTreeSet<_>) = (
        places.first().map(|(pool, _)| *pool),
        places.into_iter().flat_map(|(_, nodes)| nodes).collect(),
    );
    let seen = victims
        .iter()
        .filter_map(|id| state.workloads.get(id))
        .filter(|victim| grants.sees_workload(state, victim));
    let evictions = seen.filter_map(|victim| views::last_eviction(state, Some(grants), victim));
    Preview {
        result: Some(result),
        node_pool: pool.map(|pool| state.pool_name(pool).to_owned()),
        nodes: nodes
            .iter()
            .filter_map(|id| Some(state.nodes.get(id)?.name.to_string()))
            .take(MAX_LISTED)
            .collect(),
        reason: pool.is_none().then(|| views::reason(explainer, Some(grants), workload)).flatten(),
        evictions: evictions.take(MAX_LISTED).collect(),
        eviction_count: victims.len() as u64,
    }
}
