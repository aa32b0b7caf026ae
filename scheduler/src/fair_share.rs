//! Fair share: how much of a pool each department and project is entitled to.
//!
//! Each resource is divided separately, in two levels: the pool's ready nodes among the
//! departments, and then each department's share among its projects. At both levels a queue (a
//! department or project in one pool) first gets its quota, or its demand if that is less. The
//! surplus goes to the queues of the highest rank (a setting of each queue) that want it, and is
//! split within a rank by weighted max-min fairness: in proportion to the weights, with what one
//! queue does not need going to the others. Under time-based fair share, a queue that has used more
//! than its part lately has its weight lowered.
//!
//! A share starts and stops nothing by itself. It decides the order in which queues are served, and
//! who may reclaim capacity from whom. All arithmetic is fixed-point, so that it is reproducible.

use std::{cmp::Reverse, collections::BTreeSet, mem};

use allot_bus_schemas::Resource;
use allot_domain::{
    Amounts, DepartmentId, ProjectId, RESOURCES, State, Time,
    organization::{TimeFairness, priority_value},
    usage::Usage,
};

use crate::index::{Pool, Queue};

/// Amounts are multiplied by this while they are divided, and rounded once at the end, so that a
/// third of three is exactly one.
const PRECISION: u128 = 1 << 16;

/// The fixed-point 1, for weights and past use as fractions of their siblings' total.
const ONE: u128 = 1 << 32;

/// Weights that add up to more than this are normalized, to keep them small enough to multiply.
const MAX_TOTAL_WEIGHT: u128 = ONE * ONE / PRECISION;

/// Past use changes slowly, so it is read only once in each interval of this length.
const PAST_USE_INTERVAL_MS: i64 = 10_000;

/// Exponential decay is approximated by a staircase with this many steps in each half-life.
const STEPS_PER_HALF_LIFE: i64 = 4;

/// Use that is older than this many half-lives weighs less than a millionth, and is left out.
const MAX_HALF_LIVES: i64 = 20;

/// `ONE * 2^(-1 / STEPS_PER_HALF_LIFE)`.
const DECAY_PER_STEP: u128 = 3_611_622_603;

/// What a queue's share was last computed from, so that only what has changed is computed again.
#[derive(Clone, Default)]
pub struct ShareInputs {
    /// A project's demand, or the sum of the demands of a department's projects.
    demand: Amounts,
    /// The GPUs that a department's projects demand, counting each only up to its quota. Projects
    /// with an unlimited quota are left out.
    guaranteed_gpu: u128,
    /// What a department last divided among its projects, multiplied by [`PRECISION`].
    divided: Amounts,
}

/// Recomputes the shares in the pool that may have changed.
pub fn update(pool: &mut Pool, state: &State, now: Time) {
    let interval_start = now - now.rem_euclid(PAST_USE_INTERVAL_MS);
    if let Some(fairness) = pool.rules.time_fairness
        && pool.past_use_read_at != Some(interval_start)
    {
        read_past_use(pool, state, fairness, interval_start);
    }
    let mut stale = read_demands(pool);
    if stale.is_empty() {
        return;
    }
    for resource in RESOURCES {
        divide_pool(pool, resource, &mut stale);
    }
    for divisions in Vec::from_iter(stale).chunk_by(|(a, _), (b, _)| a == b) {
        let resources = divisions.iter().map(|(_, resource)| *resource);
        divide_department(pool, divisions[0].0, resources);
    }
}

/// The resources that each department must divide among its projects again.
type StaleDivisions = BTreeSet<(DepartmentId, Resource)>;

/// Brings the demands in [`ShareInputs`] up to date, and returns the divisions for which one has
/// changed. A workload that starts usually changes none.
fn read_demands(pool: &mut Pool) -> StaleDivisions {
    let mut stale = StaleDivisions::new();
    let mut projects = mem::take(&mut pool.projects_with_new_demand);
    if mem::take(&mut pool.shares_are_stale) {
        projects.extend(pool.projects.keys());
        for (id, queue) in &mut pool.departments {
            stale.extend(RESOURCES.map(|resource| (*id, resource)));
            queue.share_inputs = ShareInputs::default();
        }
        for queue in pool.projects.values_mut() {
            queue.share_inputs = ShareInputs::default();
        }
    }

    for id in projects {
        let Some(project) = pool.projects.get_mut(&id) else { continue };
        let after = demand(project);
        let before = mem::replace(&mut project.share_inputs.demand, after);
        if after != before
            && let Some(department) = pool.departments.get_mut(&project.department)
        {
            let changed =
                RESOURCES.into_iter().filter(|&resource| after[resource] != before[resource]);
            stale.extend(changed.map(|resource| (project.department, resource)));
            let sums = &mut department.share_inputs;
            sums.demand = sums.demand - before + after;
            if !project.has_unlimited_gpus() {
                sums.guaranteed_gpu -= project.terms.quota.min(before).gpu();
                sums.guaranteed_gpu += project.terms.quota.min(after).gpu();
            }
        }
    }
    stale
}

/// Divides one resource among the departments, and adds those whose share has changed to `stale`.
fn divide_pool(pool: &mut Pool, resource: Resource, stale: &mut StaleDivisions) {
    let capacity = pool.capacity[resource] * PRECISION;
    let claims = pool.departments.values().map(|queue| Claim::of_department(queue, resource));
    let shares = divide(capacity, claims.collect(), pool.rules.time_fairness);

    for ((id, department), share) in pool.departments.iter_mut().zip(shares) {
        if set_share(department, resource, share) {
            pool.version += 1;
        }
        let total = share.min(capacity);
        if total != mem::replace(&mut department.share_inputs.divided[resource], total) {
            stale.insert((*id, resource));
        }
    }
}

/// Divides the department's share of these resources among its projects.
fn divide_department(pool: &mut Pool, id: DepartmentId, resources: impl Iterator<Item = Resource>) {
    let Some(department) = pool.departments.get_mut(&id) else { return };
    let projects =
        Vec::from_iter(department.projects.iter().filter_map(|id| pool.projects.get(id)));
    let mut new_shares = Vec::new();
    for resource in resources {
        let claims =
            projects.iter().map(|queue| Claim::new(queue, resource, queue.share_inputs.demand));
        let total = department.share_inputs.divided[resource];
        let shares = divide(total, claims.collect(), pool.rules.time_fairness);
        for (project, share) in projects.iter().zip(shares) {
            if round(share) != project.share[resource] {
                new_shares.push((ProjectId(project.id), resource, share));
            }
        }
    }

    for (id, resource, share) in new_shares {
        let Some(project) = pool.projects.get_mut(&id) else { continue };
        let has_grown = round(share) > project.share[resource];
        if set_share(project, resource, share) {
            pool.version += 1;
            department.changed_at = pool.version;
            // A smaller share cannot help the project's waiting workloads. It can help those of
            // other projects, which notice the new version.
            if has_grown {
                pool.changed_projects.insert(id);
            }
        }
    }
}

fn round(precise_share: u128) -> u128 {
    (precise_share + PRECISION / 2) / PRECISION
}

fn demand(queue: &Queue) -> Amounts {
    (queue.held + queue.waiting).min(queue.terms.limit)
}

/// Rounds and stores a share. Returns whether it changed in a way that can affect a decision.
fn set_share(queue: &mut Queue, resource: Resource, precise_share: u128) -> bool {
    let share = round(precise_share);
    let previous = mem::replace(&mut queue.share[resource], share);
    previous != share && queue.is_share_binding(resource)
}

/// One queue's claim on one resource. `quota` and `demand` are multiplied by [`PRECISION`].
struct Claim {
    rank: u32,
    quota: u128,
    demand: u128,
    weight: u128,
    past_use: u128,
}

impl Claim {
    fn new(queue: &Queue, resource: Resource, demand: Amounts) -> Self {
        let claim = Self {
            rank: priority_value(queue.terms.rank),
            quota: queue.terms.quota[resource].saturating_mul(PRECISION),
            demand: demand[resource].saturating_mul(PRECISION),
            weight: queue.terms.weight[resource],
            past_use: queue.past_use[resource],
        };
        if resource == Resource::Gpu && queue.has_unlimited_gpus() {
            // An unlimited GPU quota gets what the finite quotas leave, before any rank does.
            return Self { rank: u32::MAX, quota: 0, ..claim };
        }
        claim
    }

    fn of_department(department: &Queue, resource: Resource) -> Self {
        let inputs = &department.share_inputs;
        let mut claim = Self::new(department, resource, inputs.demand.min(department.terms.limit));
        if resource == Resource::Gpu && department.has_unlimited_gpus() {
            // The department is still guaranteed the finite quotas of its projects.
            claim.quota = inputs.guaranteed_gpu * PRECISION;
        }
        claim
    }
}

/// Divides `total` among siblings, and returns their shares in the order of `claims`. Quotas are
/// always granted, so the shares add up to more than `total` if the quotas do.
fn divide(total: u128, mut claims: Vec<Claim>, fairness: Option<TimeFairness>) -> Vec<u128> {
    let mut shares: Vec<u128> = claims.iter().map(|claim| claim.quota.min(claim.demand)).collect();
    let mut surplus = total.saturating_sub(shares.iter().sum());
    let mut unsatisfied: Vec<usize> =
        (0..claims.len()).filter(|&i| claims[i].demand > shares[i]).collect();
    if surplus == 0 || unsatisfied.is_empty() {
        return shares;
    }
    adjust_weights(&mut claims, fairness);

    // Within a rank, the queues with a weight come first. Those of weight 0 split the rest equally.
    let tier = |i: &usize| (Reverse(claims[*i].rank), claims[*i].weight == 0);
    let weight = |i: usize| claims[i].weight.max(1);
    unsatisfied.sort_by_key(tier);
    for peers in unsatisfied.chunk_by_mut(|a, b| tier(a) == tier(b)) {
        // The queues that need least for their weight go first, so that a single pass splits what
        // they leave among the others.
        peers.sort_by_cached_key(|&i| mul_div(claims[i].demand - shares[i], ONE, weight(i)));
        let mut remaining_weight: u128 = peers.iter().map(|&i| weight(i)).sum();
        for &i in &*peers {
            let needed = claims[i].demand - shares[i];
            let granted = mul_div(surplus, weight(i), remaining_weight).min(needed);
            shares[i] += granted;
            surplus -= granted;
            remaining_weight -= weight(i);
        }
    }
    shares
}

/// Under time-based fair share, sets each weight to `max(0, n + k(n - u))`, where `n` is the
/// queue's fraction of its siblings' weights and `u` is its fraction of their past use. Otherwise
/// it only normalizes weights that are too large to multiply.
fn adjust_weights(claims: &mut [Claim], fairness: Option<TimeFairness>) {
    let total_weight: u128 = claims.iter().map(|claim| claim.weight).sum();
    let total_use: u128 = claims.iter().map(|claim| claim.past_use).sum();
    let siblings = claims.len() as u128;
    for claim in claims {
        let weight_fraction = match total_weight {
            0 => ONE / siblings,
            _ => mul_div(ONE, claim.weight, total_weight),
        };
        if let Some(fairness) = fairness {
            let k = u128::from(fairness.k_thousandths);
            let use_fraction = match total_use {
                0 => 0,
                _ => mul_div(ONE, claim.past_use, total_use),
            };
            claim.weight = ((1000 + k) * weight_fraction).saturating_sub(k * use_fraction) / 1000;
        } else if total_weight > MAX_TOTAL_WEIGHT && claim.weight > 0 {
            // A small weight must not round down to 0, which would put the queue behind all that
            // have a weight.
            claim.weight = weight_fraction.max(1);
        }
    }
}

/// Returns `amount * numerator / denominator`, giving up low bits rather than overflowing.
fn mul_div(amount: u128, numerator: u128, denominator: u128) -> u128 {
    let excess_bits = u128::BITS.saturating_sub(amount.leading_zeros() + numerator.leading_zeros());
    amount * (numerator >> excess_bits) / (denominator >> excess_bits).max(1)
}

fn read_past_use(pool: &mut Pool, state: &State, fairness: TimeFairness, now: Time) {
    for department in pool.departments.values_mut() {
        department.past_use = Amounts::ZERO;
    }
    for (id, project) in &mut pool.projects {
        let usage = state.usage.get(&(pool.id, *id));
        project.past_use = usage.map_or(Amounts::ZERO, |usage| past_use(usage, fairness, now));
        if let Some(department) = pool.departments.get_mut(&project.department) {
            department.past_use += project.past_use;
        }
    }
    pool.past_use_read_at = Some(now);
    pool.shares_are_stale = true;
}

/// Adds up what a project held during the window. With a half-life, older use counts for less.
fn past_use(usage: &Usage, fairness: TimeFairness, now: Time) -> Amounts {
    let used_between = |min_age_ms: i64, max_age_ms: i64| {
        usage.until(now - min_age_ms) - usage.until(now - max_age_ms.min(fairness.window))
    };
    let Some(half_life_ms) = fairness.half_life else { return used_between(0, fairness.window) };

    let step_ms = half_life_ms / STEPS_PER_HALF_LIFE;
    let mut total = Amounts::ZERO;
    let mut factor = ONE;
    for step in 0..STEPS_PER_HALF_LIFE * MAX_HALF_LIVES {
        let age_ms = step * step_ms;
        if age_ms >= fairness.window {
            break;
        }
        let used = used_between(age_ms, age_ms + step_ms);
        total += Amounts::from_fn(|resource| mul_div(used[resource], factor, ONE));
        factor = factor * DECAY_PER_STEP / ONE;
    }
    total
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(quota: u128, demand: u128, weight: u128) -> Claim {
        Claim { rank: 0, quota, demand, weight, past_use: 0 }
    }

    #[test]
    fn quotas_come_first_and_the_surplus_is_split_by_weight() {
        let claims = vec![claim(200, 9_999, 3), claim(100, 9_999, 1)];
        assert_eq!(divide(1_200, claims, None), [875, 325]);
    }

    #[test]
    fn what_one_queue_does_not_need_goes_to_the_others() {
        let claims = vec![claim(0, 999, 1), claim(50, 10, 1), claim(0, 20, 1), claim(0, 999, 1)];
        assert_eq!(divide(100, claims, None), [35, 10, 20, 35]);
    }

    #[test]
    fn a_higher_rank_gets_the_surplus_first_but_not_a_quota() {
        let claims = vec![claim(30, 999, 100), Claim { rank: 1, ..claim(0, 999, 1) }];
        assert_eq!(divide(100, claims, None), [30, 70]);
    }

    #[test]
    fn queues_of_weight_zero_split_what_the_others_leave() {
        let claims = vec![claim(0, 999, 0), claim(0, 60, 1), claim(0, 999, 0)];
        assert_eq!(divide(100, claims, None), [20, 60, 20]);
    }

    #[test]
    fn past_use_lowers_a_weight() {
        let fairness = TimeFairness { k_thousandths: 1_000, window: 1, half_life: None };
        let with_use = |past_use| Claim { past_use, ..claim(0, 999, 1) };
        assert_eq!(divide(100, vec![with_use(3), with_use(1)], Some(fairness)), [25, 75]);
    }

    #[test]
    fn huge_weights_do_not_overflow() {
        let claims = vec![claim(0, u128::MAX, 3 << 100), claim(0, u128::MAX, 1 << 100)];
        assert_eq!(divide(1 << 90, claims, None), [3 << 88, 1 << 88]);
    }

    #[test]
    fn the_steps_of_one_half_life_halve_a_weight() {
        let factor = (0..STEPS_PER_HALF_LIFE).fold(ONE, |factor, _| factor * DECAY_PER_STEP / ONE);
        assert!(factor.abs_diff(ONE / 2) <= 4);
    }

    proptest! {
        #[test]
        fn each_share_is_between_quota_and_demand_and_the_surplus_is_not_overspent(
            total in 0..5_000_u128,
            queues in prop::collection::vec((0..500_u128, 0..2_000_u128, 0..5_u128), 1..8),
        ) {
            let claims = queues.iter().map(|&(quota, demand, weight)| claim(quota, demand, weight));
            let shares = divide(total, claims.collect(), None);
            let mut guaranteed = 0;
            for (&(quota, demand, _), share) in queues.iter().zip(&shares) {
                prop_assert!((quota.min(demand)..=demand).contains(share));
                guaranteed += quota.min(demand);
            }
            prop_assert!(shares.iter().sum::<u128>() <= total.max(guaranteed));
        }
    }
}
