//! What `allot workload why` says.

use super::{End, nodes};

#[test]
fn each_reason_has_its_numbers_and_its_remedy() {
    let case = nodes("{count: 2, gpus: 4}")
        .object("kind: Project, name: a, quota: {default: {gpu: {deserved: 3, limit: 5}}}")
        .project("b", 5.0);
    let end = case
        .submit(0, "a/fixed", 3, "priorityClass: high")
        .submit(0, "b/other", 3, "priorityClass: high")
        .submit(1, "a/protected", 1, "priorityClass: high")
        .submit(1, "a/capped", 3, "")
        .submit(1, "a/borrower", 2, "")
        .submit(1, "b/entitled", 2, "")
        .submit(1, "b/huge", 5, "")
        .submit(1, "b/crowd", 4, "numWorkers: 3")
        .submit(1, "b/picky", 1, "nodeType: rare")
        .run();
    let explanations = ["protected", "capped", "borrower", "entitled", "huge", "crowd", "picky"]
        .map(|name| {
            let reason = end[name].reason.as_ref().unwrap();
            format!("{name}: {}\n  {}\n  {}", reason.code, reason.message, reason.remedy)
        });
    insta::assert_snapshot!(explanations.join("\n"));
}

#[test]
fn a_node_that_is_down_or_reserved_is_not_blamed_on_other_work() {
    let remedy = |end: End| end["w"].reason.as_ref().unwrap().remedy.clone();
    let case = || nodes("{}").project("a", 16.0);
    let down = case().step("nodeDown: n-1").submit(1, "a/w", 1, "");
    assert!(remedy(down.run()).starts_with("bring back"));

    let reserved = case().submit(0, "a/old", 1, "").submit(0, "a/big", 8, "").submit(
        700,
        "a/w",
        1,
        "preemptibility: non-preemptible",
    );
    assert!(remedy(reserved.run()).contains("backfill"));
}
