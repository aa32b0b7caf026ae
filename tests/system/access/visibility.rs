//! No answer or refusal reveals an object that is outside the caller's scope.

use serde_json::{Value, json};

use crate::system::cluster::{Cluster, column, text};

/// Starts a cluster with the project `ours`, and with objects that its members may not see. The
/// names of those all start with `hidden-`. The workload `hidden-work` has evicted `ours/mine`.
fn start_with_two_teams() -> Cluster {
    let cluster = Cluster::start("--nodes 1 --gpus 2 --hollow");
    cluster.apply(
        "[{kind: Cluster, name: hidden-cluster}, {kind: Department, name: near}, \
          {kind: Department, name: hidden-department},
          {kind: Project, name: ours, department: near},
          {kind: Project, name: hidden-project, department: hidden-department, \
           quota: {default: {gpu: {deserved: 2}}}},
          {kind: ServiceAccount, name: hidden-robot, scope: project/hidden-project},
          {kind: AccessRule, group: hidden-group, role: editor, scope: project/hidden-project},
          {kind: AccessRule, serviceAccount: hidden-robot, role: viewer, \
           scope: department/hidden-department}]",
    );
    cluster.submit("mine -p ours -g 2", "true");
    cluster.wait_for_phase("Running", "mine -p ours");
    cluster.submit("hidden-work -p hidden-project -g 2", "true");
    cluster.wait_for_phase("Running", "hidden-work -p hidden-project");
    // This gives the history a refusal that names hidden objects.
    cluster.refusal("training submit hidden-work -p hidden-project -- true");
    cluster
}

#[test]
fn no_answer_names_anything_outside_the_callers_scope() {
    let cluster = start_with_two_teams();
    let position = cluster.ask("status")["position"].clone();
    let nouns = "project department cluster nodepool node topology user service-account \
                 access-key access-rule role";
    let mut questions = Vec::new();
    for noun in nouns.split(' ') {
        questions.push(format!("{noun} list"));
        questions.push(format!("{noun} list --at {position}"));
    }
    let other_questions = [
        "workload list -A",
        "workload why mine -p ours",
        "department describe near",
        "history --events",
        "diff 1",
        "status",
        "whoami",
        "access who-can submit project/ours",
        "training submit next -p ours -g 1 --dry-run -- true",
    ];
    questions.extend(other_questions.map(str::to_owned));

    // A system administrator has every permission, so only the scope hides anything from them.
    for (role, scope) in
        [("system-administrator", "department/near"), ("ai-practitioner", "project/ours")]
    {
        let robot = cluster.service_account(role, role, scope);
        for question in &questions {
            let output = robot.run(question);
            let printed = text(&output.stdout) + &text(&output.stderr);
            assert!(!printed.contains("hidden-"), "{question}: {printed}");
            if !output.status.success() {
                assert!(printed.contains("lacks the permission"), "{question}: {printed}");
                assert_eq!(role, "ai-practitioner", "{question}: {printed}");
            }
        }
        let eviction = &robot.ask("workload why mine -p ours")["lastEviction"];
        assert!(eviction["by"].is_null());
        assert!(eviction["message"].as_str().unwrap().contains("another project's workload"));
        assert_eq!(column(&robot.ask("project list"), "name"), ["ours"]);
    }

    // The account's administrator does see which workload caused the eviction.
    assert_eq!(
        cluster.ask("workload why mine -p ours")["lastEviction"]["by"],
        "hidden-project/hidden-work"
    );
}

#[test]
fn a_refusal_names_the_permission_and_treats_hidden_objects_as_missing() {
    let cluster = start_with_two_teams();
    let robot = cluster.service_account("ci", "project-administrator", "project/ours");

    // A hidden object gets the same refusal as one that does not exist.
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
        let refusal_for = |name: &str| {
            let (code, message) = robot.refusal(&attempt.replace("NAME", name));
            (code, message.replace(name, "NAME"))
        };
        assert_eq!(refusal_for("hidden"), refusal_for("absent"), "{attempt}");
    }

    // A refusal that concerns a visible object says which permission is missing, and where.
    for (attempt, permission) in [
        ("node drain node-1", "nodes:drain in cluster/default"),
        ("project update ours --gpu-quota 9", "project:update in project/default/ours"),
        ("replay", "events-history:read in account"),
        ("simulate --from-history", "events-history:read in account"),
    ] {
        let (code, message) = robot.refusal(attempt);
        assert!(code == "forbidden" && message.contains(permission), "{attempt}: {message}");
    }

    // The recorded refusals do not reveal the ids of scopes either.
    let recorded_refusals = text(&robot.run("history --events --result failed").stdout);
    assert!(!recorded_refusals.contains("scopeId\":"));
}

#[test]
fn a_dry_run_counts_the_evictions_that_it_may_not_name() {
    let cluster = start_with_two_teams();
    // The quota moves to `ours`, so the hidden project's next workload only borrows its GPUs.
    cluster.apply(
        "[{kind: Project, name: hidden-project, department: hidden-department}, \
          {kind: Project, name: ours, department: near, quota: {default: {gpu: {deserved: 2}}}}]",
    );
    cluster.ask("workload delete mine -p ours");
    cluster.ask("workload delete hidden-work -p hidden-project");
    cluster.submit("hidden-guest -p hidden-project -g 2", "true");
    cluster.wait_for_phase("Running", "hidden-guest -p hidden-project");

    let robot = cluster.service_account("ci", "ai-practitioner", "project/ours");
    let preview = robot.ask("training submit w -p ours -g 1 --dry-run -- true");
    assert_eq!(preview["evictionCount"], json!(1));
    assert_eq!(preview["evictions"], json!([]));
}

#[test]
fn history_is_shown_by_the_current_rules_and_a_project_that_reuses_a_name_inherits_nothing() {
    let cluster = start_with_two_teams();

    // A new member sees the events from before the member was given access.
    let robot = cluster.service_account("ci", "viewer", "project/ours");
    let workload_events = || column(&robot.ask("history --entity-type workload"), "type");
    assert_eq!(workload_events()[..2], ["workload-submitted", "workload-placed"]);
    assert!(workload_events().contains(&"workload-evicted".to_owned()));
    let before_deletion = cluster.ask("status")["position"].clone();

    // A new project of the same name does not get the old one's access rules.
    cluster.ask("workload delete mine -p ours");
    assert_eq!(
        cluster.ask("project delete ours")["notes"],
        json!(["access rules deleted with it: 1"])
    );
    cluster.ask("project create ours");
    assert_eq!(robot.ask("whoami")["rules"], json!([]));

    // Access to the new project shows nothing of the old one's past.
    cluster.grant("--service-account ci", "viewer", "project/ours");
    assert_eq!(workload_events(), Vec::<String>::new());
    let past_workloads = robot.ask(&format!("workload list -A --at {before_deletion}"));
    assert_eq!(past_workloads, Value::Array(Vec::new()));
}
