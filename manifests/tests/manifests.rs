//! A manifest reads the same however it was saved, and a bad one says where it is wrong.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

use std::io::{self, Read};

use allot_bus_schemas::{Action, ErrorCode};
use proptest::{
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};

const PLAIN: &str = "\
kind: Project
name: team-a
quota: {default: {rank: medium-low, gpu: {deserved: 2}}}
---
kind: Training
name: '2026'
project: team-a
spec:
  command: python 'my train.py' --rate 1e-3 é😀
  compute: {gpuDevicesRequest: 2, gpuPortionRequest: 0.5}
";

const AS_JSON: &str = r#"{"kind": "Project", "name": "team-a",
	"quota": {"default": {"rank": "medium-low", "gpu": {"deserved": 2.0}}}},
	{"kind": "Training", "name": 2026, "project": "team-a", "spec": {"image": null,
	"command": ["python", "my train.py", "--rate", "1e-3", "\u00e9\ud83d\ude00"],
	"compute": {"gpuDevicesRequest": 2, "gpuPortionRequest": 0.5}}}"#;

fn read(bytes: impl AsRef<[u8]>) -> Vec<Action> {
    allot_manifests::read(bytes.as_ref())
        .unwrap()
        .into_iter()
        .map(|manifest| manifest.action)
        .collect()
}

fn problem(source: impl Read) -> (ErrorCode, String) {
    let refusal = allot_manifests::read(source).err().unwrap().in_file("f");
    (refusal.code(), refusal.message)
}

#[test]
fn every_way_of_saving_and_typing_it_reads_the_same() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    let marked = format!("\u{feff}{PLAIN}");
    let variants: [Vec<u8>; 11] = [
        marked.clone().into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        PLAIN.replace('\n', "\r\n").into(),
        format!("---\n# nothing\n---\n{PLAIN}---\n").into(),
        PLAIN.replace(": 2", ": \"2\"").replace("0.5", "'0.5'").into(),
        PLAIN
            .replace("Training", "training")
            .replace("Project", "PROJECT")
            .replace("medium-low", "Medium-Low")
            .into(),
        PLAIN
            .replace(
                "python 'my train.py' --rate 1e-3 é😀",
                "[python, my train.py, --rate, 1e-3, é😀]",
            )
            .into(),
        PLAIN
            .replace(
                "{gpuDevicesRequest: 2,",
                "{<<: &base {gpuDevicesRequest: 2, gpuPortionRequest: 1},",
            )
            .into(),
        format!("[{AS_JSON}]").into(),
        AS_JSON.replacen("},\n", "}\n", 1).into(),
    ];
    assert_eq!(read(PLAIN).len(), 2);
    for variant in variants {
        assert_eq!(read(&variant), read(PLAIN), "{}", String::from_utf8_lossy(&variant));
    }
}

#[test]
fn a_mistake_is_reported_with_its_line_its_field_and_the_remedy() {
    for (text, expected) in [
        (
            PLAIN.replace("command", "comand"),
            "f, line 9: spec: the field \"comand\" is not known; did you mean \"command\"?",
        ),
        (
            PLAIN.replace("0.5", "'0,5'"),
            "f, line 10: spec.compute.gpuPortionRequest: found \"0,5\"; \
             give a number, such as 2 or 0.5",
        ),
        (
            PLAIN.replace("Request: 2", "Request: 1.5"),
            "f, line 10: spec.compute.gpuDevicesRequest: found \"1.5\"; give a whole number",
        ),
        (
            PLAIN.replace("medium-low", "middling"),
            "f, line 3: quota.default.rank: \"middling\" is not known; use one of very-low, low",
        ),
        (
            PLAIN.replace("---\n", ""),
            "f, line 4: \"kind\" is given twice; keep one, or put --- between documents",
        ),
        (PLAIN.replace("Training", "Job"), "f, line 5: the kind \"Job\" is not known"),
        (PLAIN.replace("train.py'", "train.py"), "f, line 9: spec.command: a quote is not closed"),
        (
            PLAIN.replace("project: team-a", "ifAbsent: false"),
            "f, line 7: the field \"ifAbsent\" is not known",
        ),
        (
            PLAIN.replace("project: team-a", "project: !secret a"),
            "f, line 7: the tag !secret means nothing here",
        ),
        (PLAIN.replace("name: team-a", "name: a\0b"), "f, line 2: this is not UTF-8"),
        (
            format!("[{}]", AS_JSON.replace("compute", "computer")),
            "f, line 5: spec: the field \"computer\" is not known",
        ),
        (format!("[{AS_JSON}"), "f, line 1: this is not valid YAML or JSON"),
    ] {
        let (code, message) = problem(text.as_bytes());
        assert!(code == ErrorCode::Invalid && message.starts_with(expected), "{message}");
    }
}

#[test]
fn each_limit_is_refused_as_too_large() {
    let doubling: String =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1)).collect();
    for (text, expected) in [
        (format!("kind: Project\na0: &a0 x\n{doubling}"), "aliases expanded"),
        (format!("kind: Training\nspec: {{command: {}}}", "x".repeat(300_000)), "256 KiB"),
        ("[".repeat(100_000), "32 deep"),
        ("- ".repeat(100_000), "32 deep"),
    ] {
        let (code, message) = problem(text.as_bytes());
        assert!(code == ErrorCode::TooLarge && message.contains(expected), "{message}");
    }
    assert_eq!(
        problem(io::repeat(b' ')),
        (ErrorCode::TooLarge, "f: it is over 64 MiB; split it".into())
    );
}

/// Up to three characters, most of which mean something in YAML.
const INSERTED_TEXT: &str = "[\\]\\[{}:,&*!|>'\"#\n\t a1-]{0,3}";

proptest! {
    #![proptest_config(Config {
        cases: 2_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_garbled_file_is_read_or_refused_at_one_of_its_lines(
        json: bool,
        edits in prop::collection::vec((any::<Index>(), INSERTED_TEXT, 0..4_usize), 1..4),
    ) {
        let mut bytes = if json { format!("[{AS_JSON}]") } else { PLAIN.to_owned() }.into_bytes();
        for (place, text, cut) in edits {
            let place = place.index(bytes.len());
            bytes.splice(place..bytes.len().min(place + cut), text.bytes());
        }
        if let Err(problem) = allot_manifests::read(bytes.as_slice()) {
            let lines = bytes.split(|byte| *byte == b'\n').count() as u32 + 1;
            let is_in_file = problem.line.is_some_and(|line| (1..=lines).contains(&line));
            prop_assert!(is_in_file, "{problem:?}");
        }
    }
}
