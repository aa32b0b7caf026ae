//! The consumption report: the ledger of a period, with the samples' idle time and the asker's prices.

use std::collections::BTreeMap;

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
const HIGHEST_PRICE: f64 = 1e9;

#[derive(Default)]
struct Row {
    totals: Totals,
    cost: f64,
    /// In GPU-milliseconds.
    sampled: f64,
    idle: f64,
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
        let figures = get.pool_prices.values().chain(&get.price).chain(&get.over_quota_factor);
        if figures.into_iter().any(|figure| !(0.0..=HIGHEST_PRICE).contains(figure)) {
            return Err(
                Refusal::invalid("give prices and factors from 0 to a billion").within("price")
            );
        }
        if get.over_quota_factor.is_some() && !is_priced(get) {
            return Err(
                Refusal::invalid("it multiplies a price; give one too").within("overQuotaFactor")
            );
        }
        // Further pages are of the same commit and the same end.
        let (last, now) = page.cursor.map_or((present.head.position, wall_clock()), |own| {
            (own.position, own.part.cast_signed())
        });
        let present = &self.past.state_at(Cutoff::at(last, &present.head)?, present).await?.state;
        let since = get.since.unwrap_or(moment::Kind::Position(0).into());
        let start = self
            .past
            .state_at(Cutoff::new(Some(since), &present.head)?, present)
            .await?
            .state
            .clone();
        let since = time_of(Some(since), &start, now);
        let mut ledger = block_in_place(|| Ledger::open(&start, since));
        let cutoff = Cutoff::new(get.until, &present.head)?;
        let is_backwards = !cutoff.includes(&start.head) && start.head.position > 0;
        let end =
            self.past.walk(start, cutoff, |state, touched| ledger.follow(state, touched)).await?;
        let until = time_of(get.until, &end, now);
        if is_backwards || until < since {
            return Err(
                Refusal::invalid("it is before the period's start; swap them").within("until")
            );
        }
        ledger.close(until);

        let is = |wanted: &str, id: u64| {
            wanted.is_empty() || ledger.names.get(&id).is_some_and(|name| name == wanted)
        };
        let is_shown = |holder: &Holder| {
            let then = Place {
                cluster: ledger.clusters.get(&holder.project).copied().unwrap_or(0),
                department: holder.department,
                project: holder.project,
            };
            let may_see = grants.allows(
                Permission(Noun::Workloads, Verb::Read),
                grants.place_today(holder.project).unwrap_or(then),
            );
            then.cluster == cluster.0
                && may_see
                && is(&get.project, holder.project)
                && is(&get.department, holder.department)
        };
        let shown: Vec<_> = ledger.totals.iter().filter(|(holder, _)| is_shown(holder)).collect();
        if shown.is_empty() {
            let names =
                [(EntityType::Project, &get.project), (EntityType::Department, &get.department)];
            names.iter().filter(|(_, name)| !name.is_empty()).try_for_each(|(kind, name)| {
                grants.find(present, *kind, cluster.0, name).map(drop)
            })?;
        }
        for pool in get
            .pool_prices
            .keys()
            .filter(|pool| !shown.iter().any(|(holder, _)| is(pool, holder.pool)))
        {
            present
                .find(EntityType::NodePool, cluster.0, pool)
                .map_err(|refusal| refusal.within("price"))?;
        }
        let mut projects: Vec<_> = shown.iter().map(|(holder, _)| holder.project).collect();
        projects.sort_unstable();
        projects.dedup();
        let samples = block_in_place(|| {
            self.usage.read(&projects, since..until, &|key| key.level == UsageLevel::Unspecified)
        })?;
        let rows = rows(get, &ledger, &shown, &samples)?
            .into_iter()
            .map(|(names, row)| row.finish(get, names, since, until));

        let mut answer = as_of(&end.head);
        let next =
            page.fill(&mut answer.consumption, (0..).zip(rows).skip(page.start().id as usize));
        answer.next_page = next
            .map(|id| Cursor { position: last, id, part: now.cast_unsigned() }.token())
            .unwrap_or_default();
        Ok(answer)
    }
}

/// `state` is that of the moment.
fn time_of(moment: Option<Moment>, state: &State, now: Time) -> Time {
    match moment.and_then(|own| own.kind) {
        Some(moment::Kind::Position(_)) => state.head.time,
        Some(moment::Kind::Time(time)) => time.min(now).max(state.head.time),
        None => now.max(state.head.time),
    }
}

fn is_priced(get: &GetConsumption) -> bool {
    get.price.is_some() || !get.pool_prices.is_empty()
}

type Names = [Option<String>; 4];

fn rows(
    get: &GetConsumption,
    ledger: &Ledger,
    shown: &[(&Holder, &Totals)],
    samples: &Integrals,
) -> Result<BTreeMap<Names, Row>, Refusal> {
    let (by, mut rows) = (
        [get.by_department, get.by_project, get.by_user, get.by_pool],
        BTreeMap::<Names, Row>::new(),
    );
    if by == [false; 4] {
        rows.insert(Names::default(), Row::default());
    }
    let name = |id: u64| ledger.names.get(&id).cloned().unwrap_or_default();
    for (&Holder { department, project, user, pool }, totals) in shown.iter().copied() {
        let ids = [department, project, user, pool];
        let row = rows
            .entry(std::array::from_fn(|place| by[place].then(|| name(ids[place]))))
            .or_default();
        row.totals.add(totals);
        let (key, held) = (
            Key::of_holder(project, department, pool, user),
            totals.held.gpu() as f64 / GPU as f64,
        );
        // A sample stands for a few seconds, in some of which the GPU may not have been held.
        let sampled = samples.sum(&key, Measure::GpusSampled);
        let scale = if sampled > held { held / sampled } else { 1.0 };
        row.sampled += sampled * scale;
        row.idle += samples.sum(&key, Measure::GpusIdle) * scale;
        if is_priced(get) && held > 0.0 {
            let price =
                get.pool_prices.get(&name(pool)).or(get.price.as_ref()).ok_or_else(|| {
                    Refusal::invalid(format!(
                        "the pool {} has none; give it one, or one for all pools",
                        name(pool)
                    ))
                    .within("price")
                })?;
            let (within, over) = (
                gpu_hours(totals.within_quota),
                gpu_hours(totals.held.gpu() - totals.within_quota),
            );
            row.cost += price * (within + over * get.over_quota_factor.unwrap_or(1.0));
        }
    }
    Ok(rows)
}

fn gpu_hours(amount_ms: u128) -> f64 {
    amount_ms as f64 / GPU as f64 / HOUR_MS
}

impl Row {
    fn finish(
        self,
        get: &GetConsumption,
        [department, project, user, pool]: Names,
        since: Time,
        until: Time,
    ) -> Consumption {
        let Totals { held, within_quota, waiting_ms, starts, waited_ms, preemptions } = self.totals;
        Consumption {
            department,
            project,
            user,
            pool,
            since,
            until,
            gpu_hours: gpu_hours(held.gpu()),
            gpu_hours_within_quota: gpu_hours(within_quota),
            gpu_hours_over_quota: gpu_hours(held.gpu() - within_quota),
            cpu_core_hours: held[Resource::Cpu] as f64 / CORE as f64 / HOUR_MS,
            memory_gib_hours: held[Resource::Memory] as f64 / f64::from(1 << 30) / HOUR_MS,
            waiting_hours: waiting_ms as f64 / HOUR_MS,
            starts,
            mean_wait_seconds: (starts > 0).then(|| waited_ms as f64 / 1000.0 / starts as f64),
            preemptions,
            cost: is_priced(get).then_some(self.cost),
            sampled_idle_gpu_hours: (self.sampled > 0.0).then_some(self.idle / HOUR_MS),
            sampled_percent: (held.gpu() > 0)
                .then(|| 100.0 * self.sampled / HOUR_MS / gpu_hours(held.gpu())),
        }
    }
}
