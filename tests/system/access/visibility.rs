//! What is hidden from someone is hidden in every answer.

use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, text};

/// Every name that starts with `hidden` is beyond a member of `ours`. `hidden-work` has evicted `mine`.
fn two_teams() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.apply(
        "[{kind: Cluster, name: hidden-cluster}, {kind: Department, name: near}, {kind: Department, name: hidden-department},
          {kind: Project, name: ours, department: near},
          {kind: Project, name: hidden-project, department: hidden-department, quota: {default: {gpu: {deserved: 2}}}},
          {kind: ServiceAccount, name: hidden-robot, scope: project/hidden-project},
          {kind: AccessRule, group: hidden-group, role: editor, scope: project/hidden-project},
          {kind: AccessRule, serviceAccount: hidden-robot, role: viewer, scope: department/hidden-department}]",
    );
    cluster.submit("mine -p ours -g 2", "true");
    cluster.reach("Running", "mine -p ours");
    cluster.submit("hidden-work -p hidden-project -g 2", "true");
    cluster.reach("Running", "hidden-work -p hidden-project");
    cluster.refusal("training submit hidden-work -p hidden-project -- true");
    cluster
}

#[test]
fn no_answer_names_what_is_beyond_the_callers_scope() {
    let cluster = two_teams();
    let then = cluster.ask("status")["position"].clone();
    let nouns = "project department cluster nodepool node topology user service-account access-key access-rule role";
    let mut questions: Vec<_> = nouns
        .split(' ')
        .flat_map(|noun| [format!("{noun} list"), format!("{noun} list --at {then}")])
        .collect();
    questions.extend(
        [
            "workload list -A",
            "workload why mine -p ours",
            "department describe near",
            "history --events",
            "diff 1",
            "status",
            "whoami",
            "access who-can submit project/ours",
            "training submit next -p ours -g 1 --dry-run -- true",
        ]
        .map(str::to_owned),
    );
    // The first has every permission that there is, and so shows that the scope alone is enough.
    for (role, scope) in
        [("system-administrator", "department/near"), ("ai-practitioner", "project/ours")]
    {
        let robot = cluster.robot(role, role, scope);
        for question in &questions {
            let done = robot.run(question);
            let said = text(&done.stdout) + &text(&done.stderr);
            assert!(
                !said.contains("hidden-")
                    && (done.status.success() || said.contains("lacks the permission")),
                "{question}: {said}"
            );
            assert!(done.status.success() || role == "ai-practitioner", "{question}: {said}");
        }
        let eviction = &robot.ask("workload why mine -p ours")["lastEviction"];
        assert!(
            eviction["by"].is_null()
                && eviction["message"].as_str().unwrap().contains("another project's workload")
        );
        assert_eq!(column(&robot.ask("project list"), "name"), ["ours"]);
    }
    assert_eq!(
        cluster.ask("workload why mine -p ours")["lastEviction"]["by"],
        "hidden-project/hidden-work"
    );
}

#[test]
fn a_refusal_names_the_permission_and_treats_what_is_hidden_as_missing() {
    let cluster = two_teams();
    let robot = cluster.robot("ci", "project-administrator", "project/ours");
    for attempt in [
        "training submit x -p NAME-project -- true",
        "workload delete NAME-work -p NAME-project",
        "workload logs NAME-work -p NAME-project",
        "workload list -p NAME-project",
        "project describe NAME-project",
        "project delete NAME-project",
        "department describe NAME-department",
        "workload list -A --cluster NAME-cluster",
        "cluster describe NAME-cluster",
        "service-account describe NAME-robot",
        "access-rule create --group g --role viewer --scope project/NAME-project",
        "access-rule create --service-account NAME-robot --role viewer --scope project/ours",
        "access check ci read workload/NAME-project/NAME-work",
        "access check NAME-robot read project/ours",
    ] {
        let [hidden, absent] = ["hidden", "absent"].map(|name| {
            let (code, message) = robot.refusal(&attempt.replace("NAME", name));
            (code, message.replace(name, "NAME"))
        });
        assert_eq!(hidden, absent, "{attempt}");
    }
    for (attempt, permission) in [
        ("node drain node-1", "nodes:drain in cluster/default"),
        ("project update ours --gpu-quota 9", "project:update in project/default/ours"),
        ("replay", "events-history:read in account"),
        ("simulate --from-history", "events-history:read in account"),
    ] {
        let (code, message) = robot.refusal(attempt);
        assert!(code == "forbidden" && message.contains(permission), "{attempt}: {message}");
    }
    assert!(!text(&robot.run("history --events --result failed").stdout).contains("scopeId\":"));
}

#[test]
fn a_dry_run_counts_the_victims_that_it_may_not_name() {
    let cluster = two_teams();
    cluster.apply("[{kind: Project, name: hidden-project, department: hidden-department}, {kind: Project, name: ours, department: near, quota: {default: {gpu: {deserved: 2}}}}]");
    cluster.ask("workload delete mine -p ours");
    cluster.ask("workload delete hidden-work -p hidden-project");
    cluster.submit("hidden-guest -p hidden-project -g 2", "true");
    cluster.reach("Running", "hidden-guest -p hidden-project");
    let preview = cluster
        .robot("ci", "ai-practitioner", "project/ours")
        .ask("training submit w -p ours -g 1 --dry-run -- true");
    assert_eq!((&preview["evictionCount"], &preview["evictions"]), (&json!(1), &json!([])));
}

#[test]
fn members_see_their_workloads_history_by_todays_rules_and_a_namesake_inherits_nothing() {
    let cluster = two_teams();
    let robot = cluster.robot("ci", "viewer", "project/ours");
    let work = || -> Vec<String> { column(&robot.ask("history --entity-type workload"), "type") };
    assert_eq!(work()[..2], ["workload-submitted", "workload-placed"]);
    assert!(work().contains(&"workload-evicted".to_owned()));
    let then = cluster.ask("status")["position"].clone();

    cluster.ask("workload delete mine -p ours");
    assert_eq!(
        cluster.ask("project delete ours")["notes"],
        json!(["access rules deleted with it: 1"])
    );
    cluster.ask("project create ours");
    assert_eq!(robot.ask("whoami")["rules"], json!([]));
    cluster.grant("--service-account ci", "viewer", "project/ours");
    assert_eq!(work(), Vec::<String>::new());
    assert_eq!(robot.ask(&format!("workload list -A --at {then}")), Value::Array(Vec::new()));
}
