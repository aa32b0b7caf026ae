//! Random policies and damaged files.
//!
//! Each test runs one round with a fixed seed. If `FUZZ_SECONDS` is set, it goes on for that long,
//! with a new seed for each round.

use std::time::{Duration, Instant};

use allot_bus_schemas::{
    ErrorCode,
    fields::{Field, SPEC, Shape},
};
use allot_domain::check_form;
use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::{Index, select},
    strategy::Union,
    test_runner::{Config, RngSeed, TestCaseResult, TestRunner},
};
use serde_json::{Value, json};

use super::{
    Account,
    kubernetes::{JOB, PYTORCH_JOB},
};
use crate::scheduling::properties::config;

/// The scopes that contain the project `p`, from the widest to the nearest.
const SCOPES: [&str; 4] = ["account", "cluster/default", "department/d", "project/p"];
const POLICY: &str = include_str!("../../docs/examples/policy.yaml");
const MANIFESTS: &str = include_str!("../../docs/examples/teams.yaml");

/// Runs a property on `cases` inputs in each round.
fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value) -> TestCaseResult) {
    let seconds = std::env::var("FUZZ_SECONDS").map_or(0, |seconds| seconds.parse().unwrap());
    let deadline = Instant::now() + Duration::from_secs(seconds);
    for seed in 0.. {
        let mut runner =
            TestRunner::new(Config { rng_seed: RngSeed::Fixed(seed), ..config(cases) });
        if let Err(failure) = runner.run(&strategy, &test) {
            panic!("with the seed {seed}: {failure}");
        }
        if Instant::now() >= deadline {
            break;
        }
    }
}

/// What one scope's policy says of retries, an ordinary field, and of GPUs, a compute field.
#[derive(Debug)]
struct Layer {
    default_retries: Option<u32>,
    max_retries: Option<u32>,
    default_gpus: Option<u32>,
    max_gpus: Option<u32>,
}

/// Draws a layer. Every default is below every maximum, so no policy contradicts itself.
fn layer() -> impl Strategy<Value = Layer> {
    [option::of(0..4_u32), option::of(4..8), option::of(0..4), option::of(4..8)].prop_map(
        |[default_retries, max_retries, default_gpus, max_gpus]| Layer {
            default_retries,
            max_retries,
            default_gpus,
            max_gpus,
        },
    )
}

#[test]
fn the_nearest_scopes_max_applies_except_for_compute_where_the_widest_does() {
    let inputs = (vec(layer(), 4), option::of(0..9_u32), option::of(0..9_u32));
    check(200, inputs, |(layers, retries, gpus)| {
        let mut account = Account::new();
        for (scope, layer) in SCOPES.iter().zip(&layers) {
            let policy = json!({
                "defaults": {
                    "backoffLimit": layer.default_retries,
                    "compute": {"gpuDevicesRequest": layer.default_gpus},
                },
                "rules": {
                    "backoffLimit": {"max": layer.max_retries},
                    "compute": {"gpuDevicesRequest": {"max": layer.max_gpus}},
                },
            });
            account = account.with_policy(scope, &policy.to_string());
        }
        let fields = format!(
            "backoffLimit: {}, compute: {{gpuDevicesRequest: {}}}",
            json!(retries),
            json!(gpus)
        );

        // A field that the workload leaves out gets the nearest default.
        let default_retries = layers.iter().rev().find_map(|layer| layer.default_retries);
        let default_gpus = layers.iter().rev().find_map(|layer| layer.default_gpus);
        let retries = retries.or(default_retries).unwrap_or(0);
        let gpus = gpus.or(default_gpus).unwrap_or(0);

        let scoped = || SCOPES.iter().zip(&layers);
        let nearest_max_retries =
            scoped().rev().find_map(|(scope, layer)| Some((scope, layer.max_retries?)));
        let widest_max_gpus = scoped().find_map(|(scope, layer)| Some((scope, layer.max_gpus?)));
        let mut expected = Vec::new();
        if let Some((scope, max)) = nearest_max_retries
            && retries > max
        {
            expected.push(format!("backoffLimit max {scope}"));
        }
        if let Some((scope, max)) = widest_max_gpus
            && gpus > max
        {
            expected.push(format!("compute.gpuDevicesRequest max {scope}"));
        }
        prop_assert_eq!(account.rules_broken_by(&fields), expected);

        if let Ok(spec) = account.submit_training(&fields) {
            let number = |field: &Value| field.as_u64().unwrap_or(0);
            prop_assert_eq!(number(&spec["backoffLimit"]), u64::from(retries));
            prop_assert_eq!(number(&spec["compute"]["gpuDevicesRequest"]), u64::from(gpus));
        }
        Ok(())
    });
}

fn one_of(values: Value) -> BoxedStrategy<Value> {
    select(values.as_array().unwrap().clone()).boxed()
}

/// Draws an object with up to three of the fields. `contents` draws what each field holds.
fn some_of(
    fields: &'static [Field],
    contents: fn(Shape) -> BoxedStrategy<Value>,
) -> BoxedStrategy<Value> {
    let mut choices = Vec::new();
    for field in fields {
        let is_nested = !field.shape.fields().is_empty();
        let weight = if is_nested { 3 } else { 1 };
        choices.push((weight, (Just(field.name.to_owned()), contents(field.shape))));
    }
    vec(Union::new_weighted(choices), 0..4).prop_map(Value::from_iter).boxed()
}

/// Draws a value for a field of this shape.
fn value(shape: Shape) -> BoxedStrategy<Value> {
    match shape {
        Shape::Flag => one_of(json!([true, false])),
        Shape::Integer => one_of(json!([0, 1, 2, 8, u32::MAX])),
        Shape::Number => one_of(json!([0, 0.5, 1, 3, 1e9])),
        Shape::Quantity => one_of(json!(["0", "1", "1G", "2Gi", "1000Pi"])),
        Shape::Text => one_of(json!(["a", "b", "/a", "/b"])),
        Shape::Word(spell) => {
            // The message that refuses an unknown word lists the valid ones.
            let message = spell("?").unwrap_err();
            let words = message
                .split([' ', ',', ';'])
                .filter(|word| !word.is_empty() && spell(word).is_ok());
            one_of(words.collect())
        }
        Shape::Words | Shape::List => one_of(json!([["a"], ["CHOWN", "KILL"], ["default"]])),
        Shape::Group(fields) => some_of(fields, value),
        Shape::Records(fields) | Shape::Items(fields) => {
            vec(some_of(fields, value), 0..3).prop_map(Value::from).boxed()
        }
    }
}

/// Draws a policy's rules for a field of this shape.
fn rule(shape: Shape) -> BoxedStrategy<Value> {
    let flag = (select(&["canEdit", "required", "blocked"]), any::<bool>())
        .prop_map(|(rule, is_on)| json!({rule: is_on}));
    let with_value = |rules: &'static [&str]| {
        (select(rules), value(shape)).prop_map(|(rule, operand)| json!({rule: operand}))
    };
    match shape {
        Shape::Group(fields) => prop_oneof![4 => some_of(fields, rule), 1 => flag].boxed(),
        Shape::Items(fields) => {
            let instances =
                one_of(json!([{"canAdd": false}, {"canAdd": true}, {"locked": ["a", "/a"]}, {}]));
            (some_of(fields, rule), instances)
                .prop_map(|(attributes, instances)| {
                    json!({
                        "attributes": attributes,
                        "instances": instances,
                    })
                })
                .boxed()
        }
        Shape::Integer | Shape::Number | Shape::Quantity => {
            let default_from = value(Shape::Number).prop_map(|factor| {
                json!({
                    "defaultFrom": {"field": "compute.cpuCoreLimit", "factor": factor},
                })
            });
            let bound = with_value(&["min", "max", "step", "options"]);
            prop_oneof![2 => flag, 3 => bound, 1 => default_from].boxed()
        }
        Shape::Text | Shape::Word(_) => prop_oneof![flag, with_value(&["options"])].boxed(),
        _ => flag.boxed(),
    }
}

/// The policies and the specs are drawn from all the fields that a spec has.
#[test]
fn any_policies_merge_and_a_refusal_names_only_rules_of_the_merged_policy() {
    let policy = (some_of(SPEC, value), some_of(SPEC, rule))
        .prop_map(|(defaults, rules)| json!({"defaults": defaults, "rules": rules}));
    check(400, (vec(policy, 4), vec(some_of(SPEC, value), 4)), |(policies, specs)| {
        let mut account = Account::new();
        for (scope, policy) in SCOPES.iter().zip(policies) {
            if let Err(refusal) =
                account.try_policy("admin", "Training", scope, &policy.to_string())
            {
                prop_assert!(refusal.code() == ErrorCode::Invalid, "{refusal:?}");
            }
        }

        let merged = account.effective_policy();
        for mut spec in specs {
            spec.as_object_mut().unwrap().entry("image").or_insert("a".into());
            let manifest = json!({"kind": "Training", "name": "w", "spec": spec});
            let Err(refusal) = account.submit(&manifest.to_string()) else {
                continue;
            };
            for violation in refusal.violations {
                let is_in_policy = merged.settings.iter().any(|setting| {
                    // A rule for a list's items is matched by the path of the list.
                    let field = format!("spec.{}", setting.field.split('[').next().unwrap());
                    setting.rule == violation.rule
                        && setting.source == violation.source
                        && violation.field.starts_with(&field)
                });
                prop_assert!(is_in_policy, "{violation:?}");
            }
        }
        Ok(())
    });
}

/// Pieces of YAML syntax, and values that are awkward to parse.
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

/// Draws one of the samples, damaged in one to three places.
fn damaged(samples: &'static [&'static str]) -> impl Strategy<Value = String> {
    let edit = (0..6_i32, any::<Index>(), any::<Index>(), select(&PIECES[..]));
    (select(samples), vec(edit, 1..4)).prop_map(|(sample, edits)| {
        let mut lines: Vec<_> = sample.lines().map(str::to_owned).collect();
        for (method, first, second, piece) in edits {
            damage(&mut lines, method, first, second, piece);
        }
        lines.join("\n")
    })
}

/// Damages the line that `first` picks. `second` picks another line, a replacement or a column.
fn damage(lines: &mut Vec<String>, method: i32, first: Index, second: Index, piece: &str) {
    let target = first.index(lines.len());
    let other = second.index(lines.len());
    let (key, value) = key_and_value(&lines[target]);
    let (other_key, other_value) = key_and_value(&lines[other]);
    let indent = &key[..key.len() - key.trim_start().len()];
    match method {
        0 => lines.swap(target, other),
        // The line gets the other line's value, or its key.
        1 => lines[target] = format!("{key}:{other_value}"),
        2 => lines[target] = format!("{indent}{}:{value}", other_key.trim()),
        // The line gets a value of another shape.
        3 => lines[target] = format!("{key}: {}", [piece, "[a]", "{a: b}", "[[]]"][other % 4]),
        // A value of another shape also replaces the lines that are nested under this one.
        4 => {
            let deeper = format!("{indent} ");
            let nested =
                lines[target + 1..].iter().take_while(|line| line.starts_with(&deeper)).count();
            let replacement = format!("{key}: {}", [piece, "a", "[a]", "[{}]"][other % 4]);
            lines.splice(target..=target + nested, [replacement]);
        }
        _ => {
            let line = &mut lines[target];
            let column = line.floor_char_boundary(second.index(line.len() + 1));
            line.insert_str(column, piece);
        }
    }
}

/// Splits a line at its first colon. Both parts are empty if it has none.
fn key_and_value(line: &str) -> (String, String) {
    let (key, value) = line.split_once(':').unwrap_or_default();
    (key.to_owned(), value.to_owned())
}

#[test]
fn a_damaged_workload_or_manifest_is_read_or_refused_with_a_reason() {
    const OTHERS: &str = include_str!("samples/others.yaml");
    let account = Account::new();
    check(1_000, damaged(&[JOB, PYTORCH_JOB, OTHERS, MANIFESTS]), |text| {
        // The reader may refuse the file, as long as it does not panic.
        let Ok(manifests) = allot_manifests::read(text.as_bytes()) else {
            return Ok(());
        };
        for manifest in manifests {
            let form = check_form(&manifest.action);
            match account.clone().send("admin", json!(manifest.action)) {
                Ok(_) => prop_assert!(form.is_ok(), "{form:?}"),
                Err(refusal) => prop_assert!(!manifest.locate(refusal).refusal.message.is_empty()),
            }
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
        let is_accepted = account.submit_training("compute: {gpuDevicesRequest: 5}").is_ok();
        prop_assert!(is_accepted || is_set, "a refused policy is in force");
        Ok(())
    });
}
