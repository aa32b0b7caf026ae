//! Importing exports that are partial, damaged, or cover several clusters.

use std::{env, fs, process::Output};

use serde_json::{Value, json};

use super::{EXPORT, import, notes_with_status};
use crate::system::{
    cluster::{Cluster, column, refusal_of, text},
    people::succeeded,
};

/// Imports an export that consists of one file, `saved.json`, with these contents.
fn import_file(contents: &[u8], flags: &[&str]) -> Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("saved.json"), contents).unwrap();
    import(folder.path(), &[&["saved.json"], flags].concat())
}

/// Returns the report of a dry run on these responses of Run:ai's API.
fn dry_run_report(responses: &Value) -> Value {
    succeeded(&import_file(responses.to_string().as_bytes(), &["--dry-run", "-o", "json"]))
}

/// Returns a department as Run:ai's API describes it.
fn department(id: &str, name: &str, cluster_id: &str, gpus: Value) -> Value {
    json!({
        "id": id,
        "name": name,
        "clusterId": cluster_id,
        "resources": [{"gpu": {"deserved": gpus}}],
    })
}

#[test]
fn an_invalid_object_is_skipped_along_with_only_what_refers_to_it() {
    let project = |name, parent_id| {
        json!({
            "id": name,
            "name": name,
            "clusterId": "c",
            "parentId": parent_id,
            "resources": [],
        })
    };
    let rule = |role, project| {
        json!({
            "subjectId": "team",
            "subjectType": "group",
            "roleName": role,
            "scopeType": "project",
            "scopeId": project,
        })
    };
    let good = department("1", "good", "c", 2.into());
    let invalid_quota = department("2", "bad", "c", "many".into());
    let clashing_name = department("3", "Good", "c", 9.into());

    // A response with `next` is one page of a longer list. The last two responses are an error,
    // and an object of a kind that is not imported.
    let report = dry_run_report(&json!([
        {"departments": [good, invalid_quota], "next": 2},
        [clashing_name, good],
        {
            "projects": [project("kept", "1"), project("orphan", "2"), project("misled", "3")],
            "next": 3,
        },
        [rule("Viewer", "kept"), rule("Auditor", "kept"), rule("Editor", "orphan")],
        {"code": 403, "message": "Forbidden"},
        {"name": "a-workload", "phase": "Running"},
    ]));

    assert_eq!(column(&report["objects"], "name"), ["good", "kept", "team as viewer"]);
    assert_eq!(
        notes_with_status(&report, "skipped"),
        [
            "File saved.json",
            "Object a-workload in saved.json",
            "File saved.json",
            "Department bad resources.gpu.deserved",
            "Department Good",
            "Project orphan",
            "Project misled",
            "AccessRule team as Auditor",
            "AccessRule team as Editor",
        ]
    );
    let reasons = column(&report["notes"], "reason").join("\n");
    assert!(reasons.contains("error 403"), "{reasons}");
    assert!(reasons.contains("goes on beyond what was saved"), "{reasons}");
}

#[test]
fn several_clusters_keep_their_names_and_a_single_one_takes_the_specified_name() {
    let clusters = json!([{"uuid": "e", "name": "east"}, {"uuid": "w", "name": "west"}]);
    let east_lab = department("1", "lab", "e", 2.into());
    let west_lab = department("2", "lab", "w", 3.into());
    let west_rule = json!({
        "subjectId": "ops",
        "subjectType": "group",
        "roleName": "Editor",
        "scopeType": "department",
        "scopeId": 2,
    });
    let both_clusters = json!([clusters, east_lab, west_lab, west_rule]).to_string();

    // Departments of the same name stay apart, each in its cluster.
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply(&text(&import_file(both_clusters.as_bytes(), &["--to", "-"]).stdout));
    let gpu_quota_in = |cluster_name| {
        let lab = cluster.ask(&format!("department describe lab --cluster {cluster_name}"));
        lab["quota"]["default"]["gpu"].clone()
    };
    assert_eq!(gpu_quota_in("east"), json!({"deserved": 2}));
    assert_eq!(gpu_quota_in("west"), json!({"deserved": 3}));
    assert_eq!(
        column(&cluster.ask("access-rule list"), "scope"),
        ["account", "department/west/lab"]
    );

    // `--cluster` names the target for an export of one cluster, and is refused for an export of
    // several.
    let east_as_west =
        import_file(east_lab.to_string().as_bytes(), &["--to", "-", "--cluster", "west"]);
    cluster.apply(&text(&east_as_west.stdout));
    assert_eq!(gpu_quota_in("west"), json!({"deserved": 2}));
    let both_as_west = import_file(both_clusters.as_bytes(), &["--cluster", "west", "-o", "json"]);
    let (_, message) = refusal_of(&both_as_west);
    assert!(message.contains("several clusters"), "{message}");
}

#[test]
fn responses_may_be_concatenated_in_one_utf_16_file_as_windows_saves_it() {
    let mut files: Vec<_> =
        fs::read_dir(EXPORT).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let concatenated: String =
        files.iter().map(|file| fs::read_to_string(file).unwrap().replace('\n', "\r\n")).collect();
    let utf_16_with_bom: Vec<_> =
        format!("\u{feff}{concatenated}").encode_utf16().flat_map(u16::to_le_bytes).collect();

    let expected = text(&import(&env::temp_dir(), &[EXPORT, "--to", "-"]).stdout);
    assert!(expected.contains("kind: Policy"));
    assert_eq!(text(&import_file(&utf_16_with_bom, &["--to", "-"]).stdout), expected);
}

#[test]
fn an_unreadable_export_is_refused_with_the_cause() {
    let deeply_nested = "[".repeat(10_000);
    let oversized = vec![b' '; (64 << 20) + 1];
    for (contents, expected) in [
        (&b"{\n\"projects\": [{\"name\": "[..], "saved.json, line 2: this is not valid JSON"),
        (b"<html>Sign in</html>", "not valid JSON"),
        (b"\x80\x81", "not UTF-8"),
        (deeply_nested.as_bytes(), "recursion limit"),
        (&oversized, "over 64 MiB"),
    ] {
        let (_, message) = refusal_of(&import_file(contents, &["-o", "json"]));
        assert!(message.contains(expected), "{message}");
    }

    let empty_folder = tempfile::tempdir().unwrap();
    assert!(text(&import(empty_folder.path(), &["."]).stderr).contains("has no .json file"));
    assert!(text(&import(empty_folder.path(), &["absent"]).stderr).contains("cannot open absent"));

    let empty_file = import_file(b"", &[]);
    assert!(!empty_file.status.success());
    assert!(text(&empty_file.stderr).contains("it is empty"));
}
