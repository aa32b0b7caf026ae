//! The consumption report.
//!
//! The report replays the period through a [`Ledger`], which gives exact allocations. It then adds
//! idle time from the usage history, which is only sampled, and costs at the caller's prices.

use std::collections::{BTreeMap, BTreeSet};

use allot_bus::clock::wall_clock;
use allot_bus_schemas::{
    Answer, Consumption, EntityType, GetConsumption, Measure, Moment, Refusal, Resource,
    UsageLevel, moment,
    units::{CORE, GPU},
};
use allot_domain::{
    ClusterId, State, Time,
    access::{Grants, Noun, Permission, Place, Verb},
};
use allot_event_log::past::Cutoff;
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::{
    ledger::{Holder, Ledger, Totals},
    usage::{Integrals, Key},
};

const HOUR_MS: f64 = 3_600_000.0;
const MAX_PRICE: f64 = 1e9;

/// What a row is about. A name is `None` if the report is not grouped by it.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    department: Option<String>,
    project: Option<String>,
    user: Option<String>,
    pool: Option<String>,
}

#[derive(Default)]
struct Row {
    totals: Totals,
    cost: f64,
    sampled_gpu_ms: f64,
    idle_gpu_ms: f64,
}

impl Sources {
    pub(super) async fn consumption(
        &self,
        present: &State,
        grants: &Grants,
        cluster: ClusterId,
        get: &GetConsumption,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        check_prices(get)?;
        // Later pages use the first page's commit and time, so that all cover the same period.
        let (last_position, now) = match page.cursor {
            Some(cursor) => (cursor.position, cursor.part.cast_signed()),
            None => (present.head.position, wall_clock()),
        };
        let last_commit = Cutoff::at(last_position, &present.head)?;
        let present = &self.past.state_at(last_commit, present).await?.state;

        let start_moment = Some(get.since.unwrap_or(moment::Kind::Position(0).into()));
        let start_cutoff = Cutoff::new(start_moment, &present.head)?;
        let start = self.past.state_at(start_cutoff, present).await?.state.clone();
        let since = time_of(start_moment, &start, now);
        let mut ledger = block_in_place(|| Ledger::open(&start, since));

        let end_cutoff = Cutoff::new(get.until, &present.head)?;
        let is_backwards = !end_cutoff.includes(&start.head) && start.head.position > 0;
        let follow = |state: &State, touched: &_| ledger.follow(state, touched);
        let end = self.past.walk(start, end_cutoff, follow).await?;
        let until = time_of(get.until, &end, now);
        if is_backwards || until < since {
            return Err(
                Refusal::invalid("it is before the period's start; swap them").within("until")
            );
        }
        ledger.close(until);

        let shown: Vec<_> = ledger
            .totals
            .iter()
            .filter(|(holder, _)| is_shown(holder, &ledger, grants, cluster, get))
            .collect();
        check_names(present, grants, cluster, get, &ledger, &shown)?;
        let projects: BTreeSet<_> = shown.iter().map(|(holder, _)| holder.project).collect();
        let projects = Vec::from_iter(projects);
        let is_holder_key = |key: &Key| key.level == UsageLevel::Unspecified;
        let samples = block_in_place(|| self.usage.read(&projects, since..until, &is_holder_key))?;
        let rows = group_into_rows(get, &ledger, &shown, &samples)?
            .into_iter()
            .map(|(key, row)| row.into_view(get, key, since, until));

        let mut answer = as_of(&end.head);
        if let Some(id) = page.fill_by_index(&mut answer.consumption, rows) {
            let cursor = Cursor { position: last_position, id, part: now.cast_unsigned() };
            answer.next_page = cursor.token();
        }
        Ok(answer)
    }
}

fn check_prices(get: &GetConsumption) -> Result<(), Refusal> {
    let mut figures = get.pool_prices.values().chain(&get.price).chain(&get.over_quota_factor);
    if figures.any(|figure| !(0.0..=MAX_PRICE).contains(figure)) {
        return Err(Refusal::invalid("give prices and factors from 0 to a billion").within("price"));
    }
    if get.over_quota_factor.is_some() && !is_priced(get) {
        return Err(
            Refusal::invalid("it multiplies a price; give one too").within("overQuotaFactor")
        );
    }
    Ok(())
}

/// Refuses a project, department or pool that is neither in the report nor in the present state.
fn check_names(
    present: &State,
    grants: &Grants,
    cluster: ClusterId,
    get: &GetConsumption,
    ledger: &Ledger,
    shown: &[(&Holder, &Totals)],
) -> Result<(), Refusal> {
    if shown.is_empty() && !get.project.is_empty() {
        grants.find(present, EntityType::Project, cluster.0, &get.project)?;
    }
    if shown.is_empty() && !get.department.is_empty() {
        grants.find(present, EntityType::Department, cluster.0, &get.department)?;
    }
    for pool in get.pool_prices.keys() {
        if !shown.iter().any(|(holder, _)| name_matches(ledger, pool, holder.pool)) {
            let found = present.find(EntityType::NodePool, cluster.0, pool);
            found.map_err(|refusal| refusal.within("price"))?;
        }
    }
    Ok(())
}

fn is_shown(
    holder: &Holder,
    ledger: &Ledger,
    grants: &Grants,
    cluster: ClusterId,
    get: &GetConsumption,
) -> bool {
    let place_then = Place {
        cluster: ledger.clusters.get(&holder.project).copied().unwrap_or(0),
        department: holder.department,
        project: holder.project,
    };
    // Access goes by where the project is today, unless it has been deleted.
    let place = grants.place_today(holder.project).unwrap_or(place_then);
    place_then.cluster == cluster.0
        && grants.allows(Permission(Noun::Workloads, Verb::Read), place)
        && name_matches(ledger, &get.project, holder.project)
        && name_matches(ledger, &get.department, holder.department)
}

/// An empty name matches every id.
fn name_matches(ledger: &Ledger, wanted: &str, id: u64) -> bool {
    wanted.is_empty() || ledger.names.get(&id).is_some_and(|name| name == wanted)
}

/// Returns the time of a moment (a log position or a time), given the state at that moment.
fn time_of(moment: Option<Moment>, state: &State, now: Time) -> Time {
    match moment.and_then(|moment| moment.kind) {
        Some(moment::Kind::Position(_)) => state.head.time,
        Some(moment::Kind::Time(time)) => time.min(now).max(state.head.time),
        None => now.max(state.head.time),
    }
}

fn is_priced(get: &GetConsumption) -> bool {
    get.price.is_some() || !get.pool_prices.is_empty()
}

fn group_into_rows(
    get: &GetConsumption,
    ledger: &Ledger,
    shown: &[(&Holder, &Totals)],
    samples: &Integrals,
) -> Result<BTreeMap<RowKey, Row>, Refusal> {
    let mut rows = BTreeMap::new();
    // An ungrouped report has its one row even if nothing was used.
    if !(get.by_department || get.by_project || get.by_user || get.by_pool) {
        rows.insert(RowKey::default(), Row::default());
    }
    let name = |id: u64| ledger.names.get(&id).cloned().unwrap_or_default();
    let name_if = |is_grouped: bool, id: u64| if is_grouped { Some(name(id)) } else { None };
    for (holder, totals) in shown {
        let row_key = RowKey {
            department: name_if(get.by_department, holder.department),
            project: name_if(get.by_project, holder.project),
            user: name_if(get.by_user, holder.user),
            pool: name_if(get.by_pool, holder.pool),
        };
        let row = rows.entry(row_key).or_default();
        row.totals.add(totals);

        let key = Key::of_holder(holder.project, holder.department, holder.pool, holder.user);
        let held_gpu_ms = totals.held.gpu() as f64 / GPU as f64;
        let sampled_gpu_ms = samples.sum(&key, Measure::GpusSampled);
        // A sample stands for a few seconds, in some of which the GPU may not have been held.
        let scale = if sampled_gpu_ms > held_gpu_ms { held_gpu_ms / sampled_gpu_ms } else { 1.0 };
        row.sampled_gpu_ms += sampled_gpu_ms * scale;
        row.idle_gpu_ms += samples.sum(&key, Measure::GpusIdle) * scale;
        if is_priced(get) && held_gpu_ms > 0.0 {
            row.cost += cost(get, &name(holder.pool), totals)?;
        }
    }
    Ok(rows)
}

fn cost(get: &GetConsumption, pool: &str, totals: &Totals) -> Result<f64, Refusal> {
    let Some(price) = get.pool_prices.get(pool).or(get.price.as_ref()) else {
        let problem = format!("the pool {pool} has none; give it one, or one for all pools");
        return Err(Refusal::invalid(problem).within("price"));
    };
    let hours_within_quota = gpu_hours(totals.within_quota);
    let hours_over_quota = gpu_hours(totals.held.gpu() - totals.within_quota);
    Ok(price * (hours_within_quota + hours_over_quota * get.over_quota_factor.unwrap_or(1.0)))
}

fn gpu_hours(amount_ms: u128) -> f64 {
    amount_ms as f64 / GPU as f64 / HOUR_MS
}

impl Row {
    fn into_view(self, get: &GetConsumption, key: RowKey, since: Time, until: Time) -> Consumption {
        let Totals { held, within_quota, waiting_ms, starts, waited_ms, preemptions } = self.totals;
        let mut view = Consumption {
            department: key.department,
            project: key.project,
            user: key.user,
            pool: key.pool,
            since,
            until,
            gpu_hours: gpu_hours(held.gpu()),
            gpu_hours_within_quota: gpu_hours(within_quota),
            gpu_hours_over_quota: gpu_hours(held.gpu() - within_quota),
            cpu_core_hours: held[Resource::Cpu] as f64 / CORE as f64 / HOUR_MS,
            memory_gib_hours: held[Resource::Memory] as f64 / f64::from(1 << 30) / HOUR_MS,
            waiting_hours: waiting_ms as f64 / HOUR_MS,
            starts,
            preemptions,
            ..Consumption::default()
        };
        if starts > 0 {
            view.mean_wait_seconds = Some(waited_ms as f64 / 1000.0 / starts as f64);
        }
        if is_priced(get) {
            view.cost = Some(self.cost);
        }
        if self.sampled_gpu_ms > 0.0 {
            view.sampled_idle_gpu_hours = Some(self.idle_gpu_ms / HOUR_MS);
        }
        if held.gpu() > 0 {
            view.sampled_percent = Some(100.0 * self.sampled_gpu_ms / HOUR_MS / view.gpu_hours);
        }
        view
    }
}
