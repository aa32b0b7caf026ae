//! Random policies, and damaged files. With `FUZZ_SECONDS`, each test goes on for that long, with a new seed each round.

use std::time::{Duration, Instant};

use allot_bus_schemas::{
    ErrorCode, WorkloadKind,
    fields::{Field, SPEC, Shape},
};
use allot_domain::{check_form, policies::effective_view, secrets::Unsealed};
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestCaseResult, TestRunner},
};
use serde_json::{Value, json};

use super::{
    Account,
    kubernetes::{JOB, PYTORCH_JOB},
};
use crate::scheduling::properties::config;

const SCOPES: [&str; 4] = ["account", "cluster/default", "department/d", "project/p"];
const POLICY: &str = include_str!("../../docs/examples/policy.yaml");
const MANIFESTS: &str = include_str!("../../docs/examples/teams.yaml");

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let seconds = std::env::var("FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(seconds);
    for seed in (0..).take_while(|seed| *seed == 0 || Instant::now() < deadline) {
        let mut runner =
            TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..config(cases) });
        runner
            .run(&strategy, &test)
            .unwrap_or_else(|failure| panic!("with the seed {seed}: {failure}"));
    }
}

#[test]
fn the_max_that_holds_is_the_nearest_or_for_compute_the_widest() {
    let layers =
        vec([option::of(0..4_u32), option::of(4..8), option::of(0..4), option::of(4..8)], 4);
    check(200, (layers, option::of(0..9_u32), option::of(0..9_u32)), |(layers, retries, gpus)| {
        let mut account = Account::new();
        for (scope, [usual_retries, most_retries, usual_gpus, most_gpus]) in
            SCOPES.iter().zip(&layers)
        {
            let policy = json!({
                "defaults": {"backoffLimit": usual_retries, "compute": {"gpuDevicesRequest": usual_gpus}},
                "rules": {"backoffLimit": {"max": most_retries}, "compute": {"gpuDevicesRequest": {"max": most_gpus}}},
            });
            account = account.with_policy(scope, &policy.to_string());
        }
        let stated = |part: usize| {
            SCOPES.iter().zip(&layers).filter_map(move |(scope, own)| Some((scope, own[part]?)))
        };
        let fields = format!(
            "backoffLimit: {}, compute: {{gpuDevicesRequest: {}}}",
            json!(retries),
            json!(gpus)
        );
        let [retries, gpus] = [(retries, 0), (gpus, 2)]
            .map(|(own, part)| own.or(stated(part).next_back().map(|own| own.1)).unwrap_or(0));
        let broken = |field: &str, value: u32, rule: Option<(&&str, u32)>| {
            rule.filter(|(_, most)| value > *most).map(|(scope, _)| format!("{field} max {scope}"))
        };
        let expected = [
            broken("backoffLimit", retries, stated(1).next_back()),
            broken("compute.gpuDevicesRequest", gpus, stated(3).next()),
        ];
        prop_assert_eq!(
            account.broken_by(&fields),
            expected.into_iter().flatten().collect::<Vec<_>>()
        );
        if let Ok(spec) = account.train(&fields) {
            let found = [&spec["backoffLimit"], &spec["compute"]["gpuDevicesRequest"]]
                .map(|own| own.as_u64().unwrap_or(0));
            prop_assert_eq!(found, [retries, gpus].map(u64::from));
        }
        Ok(())
    });
}

fn one_of(values: Value) -> BoxedStrategy<Value> {
    select(values.as_array().unwrap().clone()).boxed()
}

/// A few of the fields, each with what `inner` makes for it.
fn some_of(
    fields: &'static [Field],
    inner: fn(Shape) -> BoxedStrategy<Value>,
) -> BoxedStrategy<Value> {
    let is_nested = |field: &Field| !field.shape.fields().is_empty();
    let field = |own: &'static Field| {
        (1 + 2 * u32::from(is_nested(own)), (Just(own.name.to_owned()), inner(own.shape)))
    };
    let any = proptest::strategy::Union::new_weighted(fields.iter().map(field).collect());
    vec(any, 0..4).prop_map(Value::from_iter).boxed()
}

fn value(shape: Shape) -> BoxedStrategy<Value> {
    match shape {
        Shape::Flag => one_of(json!([true, false])),
        Shape::Integer => one_of(json!([0, 1, 2, 8, u32::MAX])),
        Shape::Number => one_of(json!([0, 0.5, 1, 3, 1e9])),
        Shape::Quantity => one_of(json!(["0", "1", "1G", "2Gi", "1000Pi"])),
        Shape::Text => one_of(json!(["a", "b", "/a", "/b"])),
        Shape::Word(spell) => {
            let words = spell("?").unwrap_err();
            let words =
                words.split([' ', ',', ';']).filter(|word| !word.is_empty() && spell(word).is_ok());
            one_of(words.collect())
        }
        Shape::Words | Shape::List => one_of(json!([["a"], ["CHOWN", "KILL"], ["default"]])),
        Shape::Group(fields) => some_of(fields, value),
        Shape::Records(fields) | Shape::Items(fields) => {
            vec(some_of(fields, value), 0..3).prop_map(Value::from).boxed()
        }
    }
}

fn rule(shape: Shape) -> BoxedStrategy<Value> {
    let flag = (select(&["canEdit", "required", "blocked"]), any::<bool>())
        .prop_map(|(rule, is_on)| json!({rule: is_on}));
    let with_value = |rules: &'static [&str]| {
        (select(rules), value(shape)).prop_map(|(rule, own)| json!({rule: own}))
    };
    match shape {
        Shape::Group(fields) => prop_oneof![4 => some_of(fields, rule), 1 => flag].boxed(),
        Shape::Items(fields) => {
            let instances =
                one_of(json!([{"canAdd": false}, {"canAdd": true}, {"locked": ["a", "/a"]}, {}]));
            (some_of(fields, rule), instances)
                .prop_map(|(each, all)| json!({"attributes": each, "instances": all}))
                .boxed()
        }
        Shape::Integer | Shape::Number | Shape::Quantity => {
            let follows = value(Shape::Number)
                .prop_map(|factor| json!({"defaultFrom": {"field": "compute.cpuCoreLimit", "factor": factor}}));
            prop_oneof![2 => flag, 3 => with_value(&["min", "max", "step", "options"]), 1 => follows].boxed()
        }
        Shape::Text | Shape::Word(_) => prop_oneof![flag, with_value(&["options"])].boxed(),
        _ => flag.boxed(),
    }
}

/// Over every field of the table.
#[test]
fn any_policies_merge_and_what_they_refuse_names_a_rule_that_holds() {
    let policy = (some_of(SPEC, value), some_of(SPEC, rule))
        .prop_map(|(defaults, rules)| json!({"defaults": defaults, "rules": rules}));
    check(400, (vec(policy, 4), vec(some_of(SPEC, value), 4)), |(policies, specs)| {
        let mut account = Account::new();
        for (scope, policy) in SCOPES.iter().zip(policies) {
            let refusal = account.try_policy("admin", "Training", scope, &policy.to_string()).err();
            prop_assert!(
                refusal.as_ref().is_none_or(|own| own.code() == ErrorCode::Invalid),
                "{refusal:?}"
            );
        }
        let project = account.0.projects.values().find(|own| own.name == "p").unwrap().id;
        let view = effective_view(
            &account.0,
            &Unsealed,
            account.0.place_or_account(project),
            WorkloadKind::Training,
        )
        .unwrap();
        for mut spec in specs {
            spec.as_object_mut().unwrap().entry("image").or_insert("a".into());
            let outcome =
                account.submit(&json!({"kind": "Training", "name": "w", "spec": spec}).to_string());
            for broken in outcome.err().map(|refusal| refusal.violations).unwrap_or_default() {
                let holds = view.settings.iter().any(|own| {
                    let field = format!("spec.{}", own.field.split('[').next().unwrap());
                    own.rule == broken.rule
                        && own.source == broken.source
                        && broken.field.starts_with(&field)
                });
                prop_assert!(holds, "{broken:?}");
            }
        }
        Ok(())
    });
}

const PIECES: [&str; 30] = [
    "",
    "\n",
    " ",
    "  ",
    "\t",
    "- ",
    ": ",
    "{",
    "}",
    "[",
    "]",
    ",",
    "'",
    "\"",
    "#",
    "&a ",
    "*a",
    "<<: ",
    "---\n",
    "? ",
    "|\n",
    "!!binary ",
    "null",
    "-1",
    "1e999",
    ".nan",
    "18446744073709551616",
    "é",
    "\0",
    "\u{feff}",
];

/// Bytes are replaced, lines are moved, and values take the place of others of any shape.
fn damaged(samples: &'static [&'static str]) -> impl Strategy<Value = String> {
    let harm = (0..6, any::<Index>(), any::<Index>(), select(&PIECES[..]));
    (select(samples), vec(harm, 1..4)).prop_map(|(sample, harms)| {
        let mut lines: Vec<_> = sample.lines().map(str::to_owned).collect();
        for (how, first, second, piece) in harms {
            let (at, other) = (first.index(lines.len()), second.index(lines.len()));
            let split = |line: &str| {
                line.split_once(':')
                    .map(|(key, own)| (key.to_owned(), own.to_owned()))
                    .unwrap_or_default()
            };
            let ((key, own), (other_key, theirs)) = (split(&lines[at]), split(&lines[other]));
            let indent = &key[..key.len() - key.trim_start().len()];
            match how {
                0 => lines.swap(at, other),
                1 => lines[at] = format!("{key}:{theirs}"),
                2 => lines[at] = format!("{indent}{}:{own}", other_key.trim()),
                3 => lines[at] = format!("{key}: {}", [piece, "[a]", "{a: b}", "[[]]"][other % 4]),
                4 => {
                    let inner = lines[at + 1..]
                        .iter()
                        .take_while(|line| line.starts_with(&format!("{indent} ")))
                        .count();
                    lines.splice(
                        at..=at + inner,
                        [format!("{key}: {}", [piece, "a", "[a]", "[{}]"][other % 4])],
                    );
                }
                _ => {
                    let place = lines[at].floor_char_boundary(second.index(lines[at].len() + 1));
                    lines[at].insert_str(place, piece);
                }
            }
        }
        lines.join("\n")
    })
}

#[test]
fn a_damaged_workload_or_manifest_is_read_or_refused_with_a_reason() {
    const OTHERS: &str = include_str!("samples/others.yaml");
    let account = Account::new();
    check(1_000, damaged(&[JOB, PYTORCH_JOB, OTHERS, MANIFESTS]), |text| {
        for manifest in allot_manifests::read(text.as_bytes()).unwrap_or_default() {
            let (form, decided) = (
                check_form(&manifest.action),
                account.clone().send("admin", json!(manifest.action)),
            );
            prop_assert!(form.is_ok() || decided.is_err(), "{form:?}");
            prop_assert!(
                decided.err().is_none_or(|refusal| !manifest
                    .locate(refusal)
                    .refusal
                    .message
                    .is_empty())
            );
        }
        Ok(())
    });
}

#[test]
fn a_damaged_policy_is_refused_and_changes_nothing_or_can_be_enforced() {
    let account = Account::new();
    check(1_000, damaged(&[POLICY]), |text| {
        let mut account = account.clone();
        let is_set = account.try_policy("admin", "Training", "account", &text).is_ok();
        prop_assert!(
            account.train("compute: {gpuDevicesRequest: 5}").is_ok() || is_set,
            "a refused policy holds"
        );
        Ok(())
    });
}
