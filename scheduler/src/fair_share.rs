//! Dividing a pool among departments, and each department's share among its projects.

use std::{cmp::Reverse, collections::BTreeMap};

use allot_bus_schemas::Resource;
use allot_domain::{
    Amounts, DepartmentId, RESOURCES, State, Time, UNLIMITED,
    organization::{TimeFairness, priority_value},
    usage::Usage,
};

use crate::index::{Pool, Queue};

/// Shares are divided at this finer grain and rounded once at the end, so that a third of three is exactly one.
const FINE: u128 = 1 << 16;

/// One, where weights and use are fractions of their siblings' total.
const WHOLE: u128 = 1 << 32;

/// Past use moves slowly, so it is read as of the last multiple of this, and only once for each.
const PAST_USE_STEP_MS: i64 = 10_000;

/// Decay is a staircase with this many steps to each half-life.
const STEPS_PER_HALF_LIFE: i64 = 4;
const HALF_LIVES_COUNTED: i64 = 20;

/// `WHOLE * 2^(-1 / STEPS_PER_HALF_LIFE)`.
const DECAY_PER_STEP: u128 = 3_611_622_603;

pub fn update(pool: &mut Pool, state: &State, now: Time) {
    let fairness = pool.rules.time_fairness;
    let as_of = now - now.rem_euclid(PAST_USE_STEP_MS);
    if let Some(fairness) = fairness.filter(|_| pool.past_use_at != Some(as_of)) {
        read_past_use(pool, state, fairness, as_of);
    }
    if !std::mem::take(&mut pool.shares_are_stale) {
        return;
    }

    let mut members: BTreeMap<DepartmentId, Vec<&mut Queue>> = BTreeMap::new();
    for project in pool.projects.values_mut() {
        members.entry(project.department).or_default().push(project);
    }
    let demand = |queue: &Queue| (queue.held + queue.waiting).min(queue.terms.limit);
    let mut changed = false;
    let mut assign = |queue: &mut Queue, resource, fine: u128| {
        let share = (fine + FINE / 2) / FINE;
        // With unlimited CPU or memory the share just follows the demand, and decides nothing.
        let decides = resource == Resource::Gpu || queue.terms.quota[resource] != UNLIMITED;
        changed |= queue.share[resource] != share && decides;
        queue.share[resource] = share;
    };
    for resource in RESOURCES {
        let capacity = pool.capacity[resource] * FINE;
        let claim_of = |(id, department): (&DepartmentId, &Queue)| {
            let projects: Amounts =
                members.get(id).into_iter().flatten().map(|project| demand(project)).sum();
            let mut claim = Claim::new(department, resource, projects.min(department.terms.limit));
            if resource == Resource::Gpu && department.has_unlimited_gpus() {
                // It is still owed the quotas that its projects state.
                let stated = members
                    .get(id)
                    .into_iter()
                    .flatten()
                    .filter(|project| !project.has_unlimited_gpus());
                claim.quota = stated
                    .map(|project| project.terms.quota.min(demand(project)).gpu() * FINE)
                    .sum();
            }
            claim
        };
        let shares = divide(capacity, pool.departments.iter().map(claim_of).collect(), fairness);
        for ((id, department), share) in pool.departments.iter_mut().zip(shares) {
            assign(department, resource, share);
            let Some(projects) = members.get_mut(id) else { continue };
            let claims = projects
                .iter()
                .map(|project| Claim::new(project, resource, demand(project)))
                .collect();
            for (project, share) in
                projects.iter_mut().zip(divide(share.min(capacity), claims, fairness))
            {
                assign(project, resource, share);
            }
        }
    }
    pool.version += u64::from(changed);
}

/// One queue's claim on one resource. `quota` and `demand` are at the fine grain.
struct Claim {
    rank: u32,
    quota: u128,
    demand: u128,
    weight: u128,
    past_use: u128,
}

impl Claim {
    fn new(queue: &Queue, resource: Resource, demand: Amounts) -> Self {
        // An unlimited GPU quota gets what the stated quotas leave, before any rank does.
        let is_unlimited = resource == Resource::Gpu && queue.has_unlimited_gpus();
        Self {
            rank: if is_unlimited { u32::MAX } else { priority_value(queue.terms.rank) },
            quota: if is_unlimited { 0 } else { queue.terms.quota[resource].saturating_mul(FINE) },
            demand: demand[resource].saturating_mul(FINE),
            weight: queue.terms.weight[resource],
            past_use: queue.past_use[resource],
        }
    }
}

fn divide(total: u128, mut claims: Vec<Claim>, fairness: Option<TimeFairness>) -> Vec<u128> {
    let mut shares: Vec<u128> = claims.iter().map(|claim| claim.quota.min(claim.demand)).collect();
    let mut rest = total.saturating_sub(shares.iter().sum());
    let mut unmet: Vec<usize> =
        (0..claims.len()).filter(|&place| claims[place].demand > shares[place]).collect();
    if rest == 0 || unmet.is_empty() {
        return shares;
    }
    normalise_weights(&mut claims, fairness);

    // Within a rank, the weighted queues come first, and those of weight 0 split what they leave equally.
    let class = |place: &usize| (Reverse(claims[*place].rank), claims[*place].weight == 0);
    let weight = |place: usize| claims[place].weight.max(1);
    unmet.sort_by_key(class);
    for peers in unmet.chunk_by_mut(|a, b| class(a) == class(b)) {
        // Those whose need is soonest met go first, so that what they leave is split among the others.
        peers.sort_by_cached_key(|&place| {
            scale(claims[place].demand - shares[place], WHOLE, weight(place))
        });
        let mut weights: u128 = peers.iter().map(|&place| weight(place)).sum();
        for &place in &*peers {
            let given =
                scale(rest, weight(place), weights).min(claims[place].demand - shares[place]);
            shares[place] += given;
            rest -= given;
            weights -= weight(place);
        }
    }
    shares
}

/// Keeps the weights small enough to multiply, and moves them by past use: `max(0, n + k(n - u))`.
fn normalise_weights(claims: &mut [Claim], fairness: Option<TimeFairness>) {
    let weights: u128 = claims.iter().map(|claim| claim.weight).sum();
    let used: u128 = claims.iter().map(|claim| claim.past_use).sum();
    let siblings = claims.len() as u128;
    for claim in claims {
        let part =
            if weights == 0 { WHOLE / siblings } else { scale(WHOLE, claim.weight, weights) };
        claim.weight = match fairness {
            Some(fairness) => {
                let k = u128::from(fairness.k_thousandths);
                let used = if used == 0 { 0 } else { scale(WHOLE, claim.past_use, used) };
                ((1000 + k) * part).saturating_sub(k * used) / 1000
            }
            None if weights <= WHOLE * WHOLE / FINE => claim.weight,
            None => part.max(u128::from(claim.weight > 0)),
        };
    }
}

/// `amount * part / whole`, giving up low bits rather than overflowing.
fn scale(amount: u128, part: u128, whole: u128) -> u128 {
    let surplus_bits = 128_u32.saturating_sub(amount.leading_zeros() + part.leading_zeros());
    amount * (part >> surplus_bits) / (whole >> surplus_bits).max(1)
}

fn read_past_use(pool: &mut Pool, state: &State, fairness: TimeFairness, now: Time) {
    pool.departments.values_mut().for_each(|department| department.past_use = Amounts::ZERO);
    for (id, project) in &mut pool.projects {
        project.past_use = state
            .usage
            .get(&(pool.id, *id))
            .map_or(Amounts::ZERO, |usage| past_use(usage, fairness, now));
        if let Some(department) = pool.departments.get_mut(&project.department) {
            department.past_use += project.past_use;
        }
    }
    pool.past_use_at = Some(now);
    pool.shares_are_stale = true;
}

fn past_use(usage: &Usage, fairness: TimeFairness, now: Time) -> Amounts {
    let between = |nearer: i64, farther: i64| {
        usage.until(now - nearer) - usage.until(now - farther.min(fairness.window))
    };
    let Some(half_life) = fairness.half_life else { return between(0, fairness.window) };
    let step = half_life / STEPS_PER_HALF_LIFE;
    let ages = (0..STEPS_PER_HALF_LIFE * HALF_LIVES_COUNTED).map(|steps| steps * step);
    let mut factor = WHOLE;
    let decayed = ages.take_while(|age| *age < fairness.window).map(|age| {
        let slice = between(age, age + step);
        let weighed = Amounts::from_fn(|resource| scale(slice[resource], factor, WHOLE));
        factor = factor * DECAY_PER_STEP / WHOLE;
        weighed
    });
    decayed.sum()
}
