//! Access that is declared in a repository.

use std::fs;

use crate::system::cluster::{Cluster, column, refusal_of};

#[test]
fn a_folder_applies_in_any_order_and_again_without_change_and_prunes_its_rules() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    fs::create_dir_all(cluster.path("repo/.git")).unwrap();
    fs::write(cluster.path("repo/.git/not-a-manifest.json"), "{").unwrap();
    fs::write(cluster.path("repo/README.md"), "Not a manifest.").unwrap();
    fs::write(cluster.path("repo/access.yaml"), include_str!("../../../docs/examples/access.yaml"))
        .unwrap();
    fs::write(cluster.path("repo/teams.yaml"), include_str!("../../../docs/examples/teams.yaml"))
        .unwrap();
    let results = |flags: &str| column(&cluster.ask(&format!("apply -f repo {flags}")), "result");
    assert!(results("--dry-run").contains(&"created".to_owned()));
    assert!(!results("").contains(&"unchanged".to_owned()));
    let declared = results("");
    assert!(declared.iter().all(|result| result == "unchanged"));

    let stray = cluster.grant("--group stray", "viewer", "project/vision");
    cluster.grant("--group outside", "viewer", "project/default");
    for flags in ["--dry-run", ""] {
        let pruned =
            cluster.ask(&format!("apply -f repo --prune-rules department/research {flags}"));
        assert_eq!(
            (column(&pruned, "result")[declared.len()..].to_vec(), &pruned[declared.len()]["id"]),
            (vec!["deleted".to_owned()], &stray)
        );
    }
    assert!(
        cluster
            .refusal("apply -f repo --prune-rules account")
            .1
            .contains("no local system administrator")
    );
    assert_eq!(cluster.ask("access-rule list --group outside").as_array().unwrap().len(), 1);
}

#[test]
fn a_manifest_takes_no_secret_and_its_mistakes_are_found_before_anything_is_sent() {
    let cluster = Cluster::start("--nodes 1 --hollow");
    for (document, cause) in [
        ("{kind: User, name: u, password: x}", "\"password\" is not known"),
        (
            "{kind: IdentityProvider, name: i, issuer: 'https://a.example', clientId: c, clientSecret: x}",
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
        let (code, message) = refusal_of(
            &cluster.try_apply(&format!("{{kind: Project, name: first}}\n---\n{document}")),
        );
        assert!(
            code == "invalid" && message.contains(cause) && message.contains("line 3"),
            "{message}"
        );
    }
    assert_eq!(cluster.ask("history --result failed"), serde_json::json!([]));
}
