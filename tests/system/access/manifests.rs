//! Users, roles and access rules that are declared in a repository of manifests.

use std::fs;

use serde_json::json;

use crate::system::cluster::{Cluster, column, refusal_of};

#[test]
fn a_folder_applies_in_any_order_and_again_without_change_and_prunes_undeclared_rules() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    fs::create_dir_all(cluster.path("repo/.git")).unwrap();
    // `access.yaml` sorts before `teams.yaml`, which declares the projects that it refers to.
    for (file, content) in [
        ("repo/.git/not-a-manifest.json", "{"),
        ("repo/README.md", "Not a manifest."),
        ("repo/access.yaml", include_str!("../../../docs/examples/access.yaml")),
        ("repo/teams.yaml", include_str!("../../../docs/examples/teams.yaml")),
    ] {
        fs::write(cluster.path(file), content).unwrap();
    }

    // A dry run creates nothing, so the first real run changes every object and the second none.
    let apply = |flags: &str| column(&cluster.ask(&format!("apply -f repo {flags}")), "result");
    assert!(apply("--dry-run").contains(&"created".to_owned()));
    assert!(!apply("").contains(&"unchanged".to_owned()));
    let second_results = apply("");
    assert!(second_results.iter().all(|result| result == "unchanged"));
    let declared_count = second_results.len();

    // Pruning deletes the undeclared rule inside the department, and leaves the one outside it.
    let stray_rule_id = cluster.grant("--group stray", "viewer", "project/vision");
    cluster.grant("--group outside", "viewer", "project/default");
    for flags in ["--dry-run", ""] {
        let pruned =
            cluster.ask(&format!("apply -f repo --prune-rules department/research {flags}"));
        assert_eq!(column(&pruned, "result")[declared_count..], ["deleted"]);
        assert_eq!(pruned[declared_count]["id"], stray_rule_id);
    }

    // Pruning the whole account would delete the administrator's rule, so nothing is deleted.
    let (_, message) = cluster.refusal("apply -f repo --prune-rules account");
    assert!(message.contains("no local system administrator"));
    assert_eq!(cluster.ask("access-rule list --group outside").as_array().unwrap().len(), 1);
}

#[test]
fn a_manifest_cannot_hold_a_secret_and_its_mistakes_are_found_before_anything_is_sent() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for (document, cause) in [
        ("{kind: User, name: u, password: x}", "\"password\" is not known"),
        (
            "{kind: IdentityProvider, name: i, issuer: 'https://a.example', clientId: c, \
              clientSecret: x}",
            "not known",
        ),
        ("{kind: IdentityProvider, name: i, issuer: 'http://a.example', clientId: c}", "https"),
        ("{kind: User, name: u, uid: 0}", "root"),
        ("{kind: Role, name: r, permissionSets: [everything]}", "permission-sets"),
        ("{kind: Role, name: r, cluster: west, permissionSets: [nodesReadAccess]}", "not known"),
        ("{kind: AccessRule, user: u, group: g, role: viewer, scope: account}", "one subject"),
        ("{kind: AccessRule, group: g, role: viewer}", "not a scope"),
        ("{kind: Settings, tokenLifetime: 1s}", "from 5s"),
    ] {
        let manifest = format!("{{kind: Project, name: first}}\n---\n{document}");
        let (code, message) = refusal_of(&cluster.try_apply(&manifest));
        assert_eq!(code, "invalid", "{message}");
        assert!(message.contains(cause) && message.contains("line 3"), "{message}");
    }

    // The history records the control service's refusals, so this shows that nothing was sent.
    assert_eq!(cluster.ask("history --result failed"), json!([]));
}
