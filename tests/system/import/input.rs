//! Exports that are partial, damaged, or of several clusters.

use std::fs;

use serde_json::{Value, json};

use super::{EXPORT, import, noted};
use crate::system::{
    cluster::{Cluster, column, refusal_of, text},
    people::succeeded,
};

fn run(bytes: &[u8], flags: &[&str]) -> std::process::Output {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("saved.json"), bytes).unwrap();
    import(folder.path(), &[&["saved.json"], flags].concat())
}

fn report_on(answers: &Value) -> Value {
    succeeded(&run(answers.to_string().as_bytes(), &["--dry-run", "-o", "json"]))
}

fn department(id: &str, name: &str, cluster: &str, gpus: Value) -> Value {
    json!({"id": id, "name": name, "clusterId": cluster, "resources": [{"gpu": {"deserved": gpus}}]})
}

#[test]
fn a_bad_object_takes_with_it_only_what_refers_to_it() {
    let project = |name, parent| json!({"id": name, "name": name, "clusterId": "c", "parentId": parent, "resources": []});
    let rule = |role, project| json!({"subjectId": "team", "subjectType": "group", "roleName": role, "scopeType": "project", "scopeId": project});
    let report = report_on(&json!([
        {"departments": [department("1", "good", "c", 2.into()), department("2", "bad", "c", "many".into())], "next": 2},
        [department("3", "Good", "c", 9.into()), department("1", "good", "c", 2.into())],
        {"projects": [project("kept", "1"), project("orphan", "2"), project("misled", "3")], "next": 3},
        [rule("Viewer", "kept"), rule("Auditor", "kept"), rule("Editor", "orphan")],
        {"code": 403, "message": "Forbidden"},
        {"name": "a-workload", "phase": "Running"},
    ]));
    assert_eq!(column(&report["objects"], "name"), ["good", "kept", "team as viewer"]);
    assert_eq!(
        noted(&report, "skipped"),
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
    assert!(
        reasons.contains("error 403") && reasons.contains("goes on beyond what was saved"),
        "{reasons}"
    );
}

#[test]
fn several_clusters_keep_their_names_and_a_single_one_takes_the_stated_name() {
    let clusters = json!([{"uuid": "e", "name": "east"}, {"uuid": "w", "name": "west"}]);
    let (east, west) =
        (department("1", "lab", "e", 2.into()), department("2", "lab", "w", 3.into()));
    let rule = json!({"subjectId": "ops", "subjectType": "group", "roleName": "Editor", "scopeType": "department", "scopeId": 2});
    let both = json!([clusters, east, west, rule]).to_string();
    let cluster = Cluster::start("--nodes 1 --hollow");
    cluster.apply(&text(&run(both.as_bytes(), &["--to", "-"]).stdout));
    let quota = |name| {
        cluster.ask(&format!("department describe lab --cluster {name}"))["quota"]["default"]["gpu"]
            .clone()
    };
    assert_eq!([quota("east"), quota("west")], [json!({"deserved": 2}), json!({"deserved": 3})]);
    assert_eq!(
        column(&cluster.ask("access-rule list"), "scope"),
        ["account", "department/west/lab"]
    );

    cluster.apply(&text(
        &run(east.to_string().as_bytes(), &["--to", "-", "--cluster", "west"]).stdout,
    ));
    assert_eq!(quota("west"), json!({"deserved": 2}));
    assert!(
        refusal_of(&run(both.as_bytes(), &["--cluster", "west", "-o", "json"]))
            .1
            .contains("several clusters")
    );
}

#[test]
fn answers_may_follow_each_other_in_one_file_as_windows_saves_it() {
    let mut files: Vec<_> =
        fs::read_dir(EXPORT).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let all: String =
        files.iter().map(|file| fs::read_to_string(file).unwrap().replace('\n', "\r\n")).collect();
    let bytes: Vec<_> =
        format!("\u{feff}{all}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = text(&import(&std::env::temp_dir(), &[EXPORT, "--to", "-"]).stdout);
    assert!(expected.contains("kind: Policy"));
    assert_eq!(text(&run(&bytes, &["--to", "-"]).stdout), expected);
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let deep = "[".repeat(10_000);
    for (bytes, expected) in [
        (&b"{\n\"projects\": [{\"name\": "[..], "saved.json, line 2: this is not valid JSON"),
        (b"<html>Sign in</html>", "not valid JSON"),
        (b"\x80\x81", "not UTF-8"),
        (deep.as_bytes(), "recursion limit"),
        (&vec![b' '; (64 << 20) + 1], "over 64 MiB"),
    ] {
        let (_, message) = refusal_of(&run(bytes, &["-o", "json"]));
        assert!(message.contains(expected), "{message}");
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(text(&import(folder.path(), &["."]).stderr).contains("has no .json file"));
    assert!(text(&import(folder.path(), &["absent"]).stderr).contains("cannot open absent"));
    let empty = run(b"", &[]);
    assert!(!empty.status.success() && text(&empty.stderr).contains("it is empty"));
}
