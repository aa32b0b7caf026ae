//! How a pool is divided, and who is served first.

use proptest::{collection::vec, prelude::*};

use super::{Case, nodes, properties::config};

/// Adds a project to a department. `quota` has the fields of its quota in the default pool.
fn project(case: Case, name: &str, department: &str, quota: &str) -> Case {
    case.object(&format!(
        "kind: Project, name: {name}, department: {department}, quota: {{default: {{{quota}}}}}"
    ))
}

#[test]
fn capacity_beyond_the_quotas_is_split_by_weight_without_rounding() {
    let case =
        project(nodes("{gpus: 12}"), "a", "default", "gpu: {deserved: 2, overQuotaWeight: 3}");
    let mut end =
        case.project("b", 1.0).submit_many(0, 12, "a", 1, "").submit_many(5, 12, "b", 1, "").run();
    assert_eq!(end.gpu_shares(["a", "b"]), [8.75, 3.25]);
    assert_eq!(end.gpus_held(["a", "b"]), [9.0, 3.0]);
}

#[test]
fn a_higher_rank_gets_all_the_surplus_but_no_one_elses_quota() {
    let case =
        project(nodes("{}"), "a", "default", "rank: high, gpu: {deserved: 1}").project("b", 3.0);
    assert_eq!(
        case.submit_many(0, 8, "b", 1, "")
            .submit_many(5, 8, "a", 1, "")
            .run()
            .gpus_held(["a", "b"]),
        [5.0, 3.0]
    );
}

#[test]
fn a_department_is_one_claimant_however_many_projects_it_has() {
    let mut case = nodes("{gpus: 6}")
        .object("kind: Department, name: crowd")
        .object("kind: Department, name: lone");
    for (at, name, department) in
        [(0, "a", "crowd"), (1, "b", "crowd"), (2, "c", "crowd"), (3, "d", "lone")]
    {
        case = project(case, name, department, "").submit_many(at, 6, name, 1, "");
    }
    assert_eq!(case.run().gpus_held(["a", "b", "c", "d"]), [1.0, 1.0, 1.0, 3.0]);
}

#[test]
fn cpu_has_quotas_and_is_reclaimed_like_gpus() {
    let case = nodes("{gpus: 0, cpu: 8}");
    let case = project(case, "a", "default", "cpu: {deserved: 4}");
    let case = project(case, "b", "default", "cpu: {deserved: 4}");
    let two_cores = "compute: {cpuCoreRequest: 2}";
    let end = case.submit_many(0, 4, "a", 0, two_cores).submit_many(5, 4, "b", 0, two_cores).run();
    assert_eq!(end.running(), ["a0", "a1", "b0", "b1"]);
}

#[test]
fn a_departments_limit_caps_its_projects_together_and_they_share_it_fairly() {
    let case = nodes("{}")
        .object("kind: Department, name: d, quota: {default: {gpu: {deserved: 4, limit: 4}}}");
    let case = project(case, "a", "d", "gpu: {deserved: 2}");
    let case = project(case, "b", "d", "gpu: {deserved: 2}");
    assert_eq!(
        case.submit_many(0, 8, "a", 1, "")
            .submit_many(5, 8, "b", 1, "")
            .run()
            .gpus_held(["a", "b"]),
        [2.0, 2.0]
    );
}

#[test]
fn a_workload_that_can_never_run_does_not_count_as_demand() {
    let case = nodes("{gpus: 4}")
        .project("a", 2.0)
        .project("b", 2.0)
        .submit(0, "b/huge", 8, "")
        .submit(0, "b/protected", 3, "priorityClass: high");
    assert_eq!(case.submit_many(0, 4, "a", 1, "").run().gpu_shares(["a", "b"]), [4.0, 0.0]);
}

#[test]
fn a_freed_gpu_goes_to_the_project_within_quota_and_there_to_the_highest_priority() {
    let case =
        nodes("{gpus: 1}").project("first", 1.0).project("borrower", 0.0).project("owner", 1.0);
    let end = case
        .submit(0, "first/busy", 1, "priorityClass: high, runsFor: 10")
        .submit(1, "borrower/early", 1, "runsFor: 10")
        .submit(2, "owner/low", 1, "runsFor: 10")
        .submit(3, "owner/medium", 1, "priorityClass: medium, runsFor: 10")
        .run();
    assert_eq!(
        ["medium", "low", "early"].map(|name| end.started_at(name)),
        [Some(10), Some(20), Some(30)]
    );
}

#[test]
fn past_use_lowers_a_weight_but_never_a_quota_and_fades_with_a_half_life() {
    // `early` uses the whole pool for a day, and `late` for an hour. After some idle hours, both
    // ask for all of it.
    let share_of_early = |settings: &str, idle_hours: u32| {
        let at = 90_000 + 3_600 * idle_hours;
        let mut end = nodes("{}")
            .pool(&format!("timeBasedFairshare: {{{settings}}}"))
            .project("early", 1.0)
            .project("late", 1.0)
            .submit(0, "early/day", 8, "runsFor: 86400")
            .submit(86_400, "late/hour", 8, "runsFor: 3600")
            .submit_many(at, 8, "early", 1, "")
            .submit_many(at, 8, "late", 1, "")
            .run();
        end.gpu_shares(["early"])[0]
    };
    // `early` had 96% of the use, so its weight is 0.5 + (0.5 - 0.96). The surplus is 6 GPUs.
    assert_eq!(share_of_early("window: 7d", 0), 1.24);
    assert_eq!(share_of_early("window: 7d, k: 5", 0), 1.0);
    assert_eq!(share_of_early("window: 7d, k: 0", 0), 4.0);
    assert_eq!(share_of_early("window: 1h", 2), 4.0);
    assert!(share_of_early("window: 7d, halfLife: 5m", 0) > 6.99);
}

#[test]
fn two_endless_jobs_that_each_need_the_whole_pool_take_turns_under_time_based_fair_share() {
    let case = nodes("{}")
        .pool("timeBasedFairshare: {k: 10, window: 2h}, reserveAfter: never")
        .project("a", 0.0)
        .project("b", 0.0);
    let end = case.submit(0, "a/x", 8, "").submit(0, "b/y", 8, "").run_until(86_400);
    for name in ["x", "y"] {
        let fraction_waited = end[name].waited_seconds / 86_400.0;
        assert!((0.4..0.6).contains(&fraction_waited));
    }
}

/// Returns a cluster of 8 GPUs with two departments. `greedy` and its project `g` have these
/// quotas, of which one at least should be unlimited. The project `m` in `modest` has a quota of 4.
fn greedy_and_modest(department_quota: &str, project_quota: i32) -> Case {
    let case = nodes("{}")
        .object(&format!(
            "kind: Department, name: greedy, quota: {{default: {{{department_quota}}}}}"
        ))
        .object("kind: Department, name: modest");
    let case = project(case, "g", "greedy", &format!("gpu: {{deserved: {project_quota}}}"));
    project(case, "m", "modest", "gpu: {deserved: 4}")
}

#[test]
fn an_unlimited_quota_gets_what_others_leave_and_gives_back_what_they_are_owed() {
    for (department_quota, project_quota) in
        [("", -1), ("gpu: {deserved: -1}", -1), ("gpu: {deserved: -1}", 0)]
    {
        let case =
            || greedy_and_modest(department_quota, project_quota).submit_many(0, 20, "g", 1, "");
        assert_eq!(case().run().gpu_shares(["g"]), [8.0]);
        let mut end = case().submit_many(5, 6, "m", 1, "").run();
        assert_eq!(end.gpus_held(["g", "m"]), [4.0, 4.0]);
        assert_eq!(end.gpu_shares(["g", "m"]), [4.0, 4.0]);
    }
    let siblings = nodes("{}").project("g", -1.0).project("m", 4.0);
    assert_eq!(
        siblings
            .submit_many(0, 20, "g", 1, "")
            .submit_many(5, 6, "m", 1, "")
            .run()
            .gpus_held(["g", "m"]),
        [4.0, 4.0]
    );
}

#[test]
fn non_preemptible_work_under_an_unlimited_quota_leaves_room_for_the_other_quotas() {
    let protected = "preemptibility: non-preemptible";
    let end = greedy_and_modest("", -1)
        .submit_many(0, 8, "g", 1, protected)
        .submit_many(5, 4, "m", 1, "")
        .run();
    assert_eq!(end.gpus_held(["g", "m"]), [4.0, 4.0]);
    assert_eq!(end.reason("g7"), "over-quota");
    assert_eq!(
        nodes("{}").project("g", -1.0).submit_many(0, 8, "g", 1, protected).run().gpus_held(["g"]),
        [8.0]
    );
}

#[test]
fn unlimited_cpu_is_reclaimed_only_for_a_specified_cpu_quota() {
    let running = |quota: &str| {
        let case =
            nodes("{gpus: 0, cpu: 8}").object("kind: Department, name: other").project("a", 0.0);
        let cores = "compute: {cpuCoreRequest: 2}";
        project(case, "b", "other", quota)
            .submit_many(0, 4, "a", 0, cores)
            .submit_many(5, 4, "b", 0, cores)
            .run()
            .running()
            .join(" ")
    };
    assert_eq!([running("cpu: {deserved: 4}"), running("")], ["a0 a1 b0 b1", "a0 a1 a2 a3"]);
}

#[test]
fn no_fair_share_exceeds_its_pool() {
    let mut end = nodes("{}")
        .project("a", 56.0)
        .submit_many(0, 56, "a", 1, "compute: {cpuCoreRequest: 8}")
        .run();
    let explainer = end.simulation.engine.explainer(end.simulation.now);
    let state = explainer.state();
    let pool = *state.pools.keys().next().unwrap();
    let (capacity, _) = explainer.pool_totals(pool);
    let projects = state.projects.keys().map(|id| id.0);
    let departments = state.departments.keys().map(|id| id.0);
    for queue in projects.chain(departments) {
        let share = explainer.standing(pool, queue).unwrap().share;
        assert_eq!(share.gpu(), 8_000_000);
        assert_eq!(share.above(&capacity), None);
    }
}

/// One project's claim on a pool, in GPUs.
#[derive(Debug)]
struct Claim {
    quota: u32,
    weight: u32,
    has_high_rank: bool,
    demand: u32,
}

fn claim() -> impl Strategy<Value = Claim> {
    (0..6_u32, 0..4_u32, prop::bool::weighted(0.2), 0..10_u32).prop_map(
        |(quota, weight, has_high_rank, demand)| Claim { quota, weight, has_high_rank, demand },
    )
}

/// Computes fair shares in the simplest way. Each project first gets as much of its quota as it
/// wants. The rest is then handed out by weight, again and again, among those that still want more.
fn model(capacity: f64, claims: &[Claim]) -> Vec<f64> {
    let mut shares: Vec<f64> =
        claims.iter().map(|claim| f64::from(claim.quota.min(claim.demand))).collect();

    // The high rank is served first. Within a rank, a weight of 0 gets only what the others leave.
    for (has_high_rank, has_weight) in [(true, true), (true, false), (false, true), (false, false)]
    {
        // Each round either hands out everything or satisfies a claim, so this many are enough.
        for _ in 0..claims.len() {
            let surplus = (capacity - shares.iter().sum::<f64>()).max(0.0);
            let mut weights = Vec::new();
            for (claim, share) in claims.iter().zip(&shares) {
                let takes_part = claim.has_high_rank == has_high_rank
                    && (claim.weight > 0) == has_weight
                    && *share < f64::from(claim.demand);
                weights.push(if takes_part { f64::from(claim.weight.max(1)) } else { 0.0 });
            }
            let total_weight = weights.iter().sum::<f64>().max(1.0);
            for (index, claim) in claims.iter().enumerate() {
                let offered = shares[index] + surplus * weights[index] / total_weight;
                shares[index] = offered.min(claim.demand.into());
            }
        }
    }
    shares.into_iter().map(|share| share.min(capacity)).collect()
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn shares_match_a_plain_model_of_the_rule(gpus in 1..24_u32, claims in vec(claim(), 4)) {
        let names = ["a", "b", "c", "d"];
        let mut case = nodes(&format!("{{gpus: {gpus}}}"));
        for (name, claim) in names.into_iter().zip(&claims) {
            let Claim { quota, weight, has_high_rank, demand } = *claim;
            let rank = if has_high_rank { "high" } else { "low" };
            let terms =
                format!("rank: {rank}, gpu: {{deserved: {quota}, overQuotaWeight: {weight}}}");
            case = project(case, name, "default", &terms).submit_many(0, demand, name, 1, "");
        }
        let shares = case.run().gpu_shares(names);
        for (share, expected) in shares.into_iter().zip(model(gpus.into(), &claims)) {
            prop_assert!((share - expected).abs() < 1e-6, "{share} against {expected}");
        }
    }
}
