//! How a pool is divided, and who is served first.

use proptest::{collection::vec, prelude::*};

use super::{Case, nodes, properties::config};

fn project(case: Case, name: &str, department: &str, quota: &str) -> Case {
    case.object(&format!(
        "kind: Project, name: {name}, department: {department}, quota: {{default: {{{quota}}}}}"
    ))
}

#[test]
fn what_quotas_leave_is_split_by_weight_and_is_not_rounded() {
    let case =
        project(nodes("{gpus: 12}"), "a", "default", "gpu: {deserved: 2, overQuotaWeight: 3}")
            .project("b", 1.0);
    let mut end = case.many(0, 12, "a", 1, "").many(5, 12, "b", 1, "").run();
    assert_eq!((end.gpu_shares(["a", "b"]), end.held(["a", "b"])), ([8.75, 3.25], [9.0, 3.0]));
}

#[test]
fn a_higher_rank_gets_all_the_surplus_but_no_one_elses_quota() {
    let case =
        project(nodes("{}"), "a", "default", "rank: high, gpu: {deserved: 1}").project("b", 3.0);
    assert_eq!(
        case.many(0, 8, "b", 1, "").many(5, 8, "a", 1, "").run().held(["a", "b"]),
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
        case = project(case, name, department, "").many(at, 6, name, 1, "");
    }
    assert_eq!(case.run().held(["a", "b", "c", "d"]), [1.0, 1.0, 1.0, 3.0]);
}

#[test]
fn cpu_has_quotas_and_is_reclaimed_like_gpus() {
    let case = ["a", "b"].into_iter().fold(nodes("{gpus: 0, cpu: 8}"), |case, name| {
        project(case, name, "default", "cpu: {deserved: 4}")
    });
    let end = case
        .many(0, 4, "a", 0, "compute: {cpuCoreRequest: 2}")
        .many(5, 4, "b", 0, "compute: {cpuCoreRequest: 2}")
        .run();
    assert_eq!(end.running(), ["a0", "a1", "b0", "b1"]);
}

#[test]
fn a_departments_limit_caps_its_projects_together_and_they_share_it_fairly() {
    let case = nodes("{}")
        .object("kind: Department, name: d, quota: {default: {gpu: {deserved: 4, limit: 4}}}");
    let case =
        project(project(case, "a", "d", "gpu: {deserved: 2}"), "b", "d", "gpu: {deserved: 2}");
    assert_eq!(
        case.many(0, 8, "a", 1, "").many(5, 8, "b", 1, "").run().held(["a", "b"]),
        [2.0, 2.0]
    );
}

#[test]
fn what_can_never_run_is_no_demand() {
    let case = nodes("{gpus: 4}")
        .project("a", 2.0)
        .project("b", 2.0)
        .submit(0, "b/huge", 8, "")
        .submit(0, "b/protected", 3, "priorityClass: high");
    assert_eq!(case.many(0, 4, "a", 1, "").run().gpu_shares(["a", "b"]), [4.0, 0.0]);
}

#[test]
fn a_freed_gpu_goes_to_the_project_within_quota_and_there_to_the_highest_priority() {
    let case =
        nodes("{gpus: 1}").project("first", 1.0).project("borrower", 0.0).project("owner", 1.0);
    let end = (case.submit(0, "first/busy", 1, "priorityClass: high, runsFor: 10").submit(
        1,
        "borrower/early",
        1,
        "runsFor: 10",
    ))
    .submit(2, "owner/low", 1, "runsFor: 10")
    .submit(3, "owner/medium", 1, "priorityClass: medium, runsFor: 10")
    .run();
    assert_eq!(
        ["medium", "low", "early"].map(|name| end.started(name)),
        [Some(10), Some(20), Some(30)]
    );
}

#[test]
fn past_use_lowers_a_weight_but_never_a_quota_and_fades_with_a_half_life() {
    let share_of_early = |settings: &str, idle_hours: u32| {
        let case = nodes("{}")
            .pool(&format!("timeBasedFairshare: {{{settings}}}"))
            .project("early", 1.0)
            .project("late", 1.0);
        let case = case.submit(0, "early/day", 8, "runsFor: 86400").submit(
            86_400,
            "late/hour",
            8,
            "runsFor: 3600",
        );
        let at = 90_000 + 3_600 * idle_hours;
        case.many(at, 8, "early", 1, "").many(at, 8, "late", 1, "").run().gpu_shares(["early"])[0]
    };
    // It had 96% of the use, so its weight is 0.5 + (0.5 - 0.96), and the surplus is 6 GPUs.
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
    let end = case.submit(0, "a/x", 8, "").submit(0, "b/y", 8, "").until(86_400);
    assert!(
        ["x", "y"].iter().all(|name| (0.4..0.6).contains(&(end[name].waited_seconds / 86_400.0)))
    );
}

/// The department `greedy` has an unlimited quota in one way or another, and `modest` a quota of 4 of the 8 GPUs.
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
        let case = || greedy_and_modest(department_quota, project_quota).many(0, 20, "g", 1, "");
        assert_eq!(case().run().gpu_shares(["g"]), [8.0]);
        let mut end = case().many(5, 6, "m", 1, "").run();
        assert_eq!((end.held(["g", "m"]), end.gpu_shares(["g", "m"])), ([4.0, 4.0], [4.0, 4.0]));
    }
    let siblings = nodes("{}").project("g", -1.0).project("m", 4.0);
    assert_eq!(
        siblings.many(0, 20, "g", 1, "").many(5, 6, "m", 1, "").run().held(["g", "m"]),
        [4.0, 4.0]
    );
}

#[test]
fn non_preemptible_work_under_an_unlimited_quota_leaves_room_for_the_other_quotas() {
    let protected = "preemptibility: non-preemptible";
    let end = greedy_and_modest("", -1).many(0, 8, "g", 1, protected).many(5, 4, "m", 1, "").run();
    assert_eq!((end.held(["g", "m"]), end.reason("g7")), ([4.0, 4.0], "over-quota"));
    assert_eq!(
        nodes("{}").project("g", -1.0).many(0, 8, "g", 1, protected).run().held(["g"]),
        [8.0]
    );
}

#[test]
fn unlimited_cpu_gives_way_to_a_stated_quota_and_to_nothing_else() {
    let running = |quota: &str| {
        let case =
            nodes("{gpus: 0, cpu: 8}").object("kind: Department, name: other").project("a", 0.0);
        let cores = "compute: {cpuCoreRequest: 2}";
        project(case, "b", "other", quota)
            .many(0, 4, "a", 0, cores)
            .many(5, 4, "b", 0, cores)
            .run()
            .running()
            .join(" ")
    };
    assert_eq!([running("cpu: {deserved: 4}"), running("")], ["a0 a1 b0 b1", "a0 a1 a2 a3"]);
}

#[test]
fn no_fair_share_exceeds_its_pool() {
    let mut end =
        nodes("{}").project("a", 56.0).many(0, 56, "a", 1, "compute: {cpuCoreRequest: 8}").run();
    let explainer = end.1.engine.explainer(end.1.now);
    let state = explainer.state();
    let pool = *state.pools.keys().next().unwrap();
    for queue in state.projects.keys().map(|id| id.0).chain(state.departments.keys().map(|id| id.0))
    {
        let share = explainer.standing(pool, queue).unwrap().share;
        assert_eq!((share.gpu(), share.above(&explainer.pool_totals(pool).0)), (8_000_000, None));
    }
}

/// The rule as it is stated: hand out the rest again and again, among those who still want some.
fn model(capacity: f64, claims: &[(u32, u32, bool, u32)]) -> Vec<f64> {
    let mut shares: Vec<f64> =
        claims.iter().map(|(quota, _, _, demand)| f64::from(*quota.min(demand))).collect();
    for (high_rank, weighted) in [(true, true), (true, false), (false, true), (false, false)] {
        for _ in claims {
            let rest = (capacity - shares.iter().sum::<f64>()).max(0.0);
            let weight = |place: usize| {
                let (_, weight, high, demand) = claims[place];
                let wants = high == high_rank
                    && (weight > 0) == weighted
                    && shares[place] < f64::from(demand);
                if wants { f64::from(weight.max(1)) } else { 0.0 }
            };
            let weights: Vec<_> = (0..claims.len()).map(weight).collect();
            let total = weights.iter().sum::<f64>().max(1.0);
            (0..claims.len()).for_each(|place| {
                shares[place] =
                    (shares[place] + rest * weights[place] / total).min(claims[place].3.into())
            });
        }
    }
    shares.into_iter().map(|share| share.min(capacity)).collect()
}

proptest! {
    #![proptest_config(config(100))]

    #[test]
    fn shares_match_a_plain_model_of_the_rule(gpus in 1..24_u32, claims in vec((0..6_u32, 0..4_u32, prop::bool::weighted(0.2), 0..10_u32), 4)) {
        let names = ["a", "b", "c", "d"];
        let case = names.into_iter().zip(&claims).fold(nodes(&format!("{{gpus: {gpus}}}")), |case, (name, (quota, weight, high, demand))| {
            let terms = format!("rank: {}, gpu: {{deserved: {quota}, overQuotaWeight: {weight}}}", if *high { "high" } else { "low" });
            project(case, name, "default", &terms).many(0, *demand, name, 1, "")
        });
        for (share, expected) in case.run().gpu_shares(names).into_iter().zip(model(gpus.into(), &claims)) {
            prop_assert!((share - expected).abs() < 1e-6, "{share} against {expected}");
        }
    }
}
