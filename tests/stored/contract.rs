//! The `.proto` files may gain messages, fields and values, and may lose or change none.
//!
//! `contract.txt` has a line for each: its name, and then all about it that a stored log or another program relies on.

use std::{collections::BTreeMap, env, fs, path::Path};

use allot_bus_schemas::DESCRIPTORS;
use prost::Message;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind,
    prost_types::{
        DescriptorProto, FileDescriptorSet,
        field_descriptor_proto::{Label, Type},
    },
};

const PACKAGE: &str = "allot.v1.";

type Contract = BTreeMap<String, String>;

/// Those of the annotations that decide a form in JSON, or a version.
fn annotations(options: &DynamicMessage) -> impl Iterator<Item = String> {
    let binding = options.extensions().filter(|(own, _)| {
        ["time", "words", "json", "word", "since_log_version"].contains(&own.name())
    });
    binding.map(|(own, value)| format!("{}={value}", own.name()))
}

fn type_of(field: &FieldDescriptor) -> String {
    match field.kind() {
        Kind::Message(entry) if entry.is_map_entry() => {
            format!(
                "map<{},{}>",
                type_of(&entry.map_entry_key_field()),
                type_of(&entry.map_entry_value_field())
            )
        }
        Kind::Message(message) => message.name().to_owned(),
        Kind::Enum(words) => words.name().to_owned(),
        scalar => format!("{scalar:?}"),
    }
}

fn contract(descriptors: &[u8]) -> Contract {
    let (pool, mut all) = (DescriptorPool::decode(descriptors).unwrap(), Contract::new());
    for message in pool.all_messages().filter(|own| !own.is_map_entry()) {
        let Some(name) = message.full_name().strip_prefix(PACKAGE) else { continue };
        all.insert(name.to_owned(), "message".into());
        for field in message.fields() {
            let label = match field.containing_oneof() {
                Some(oneof) if oneof.is_synthetic() => "optional ",
                Some(_) => "oneof ",
                None if field.is_list() => "repeated ",
                None => "",
            };
            let mut terms = vec![format!(
                "{} {label}{} {}",
                field.number(),
                type_of(&field),
                field.json_name()
            )];
            terms.extend(annotations(&field.options()));
            all.insert(format!("{name}.{}", field.name()), terms.join(" "));
        }
    }
    for words in pool.all_enums() {
        let Some(name) = words.full_name().strip_prefix(PACKAGE) else { continue };
        for value in words.values() {
            let mut terms = vec![value.number().to_string()];
            terms.extend(annotations(&value.options()));
            all.insert(format!("{name}.{}", value.name()), terms.join(" "));
        }
    }
    all
}

fn breaches(promised: &Contract, present: &Contract) -> Vec<String> {
    let breach = |(name, terms): (&String, &String)| match present.get(name) {
        None => Some(format!("{name} is gone")),
        Some(now) => (now != terms).then(|| format!("{name} was `{terms}`, and is `{now}`")),
    };
    promised.iter().filter_map(breach).collect()
}

#[test]
fn the_proto_files_keep_all_that_they_have_promised() {
    let (path, present) = (
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/stored/contract.txt"),
        contract(DESCRIPTORS),
    );
    let text = fs::read_to_string(&path).unwrap();
    let lines = text.lines().map(|line| line.split_once(' ').unwrap());
    let promised: Contract =
        lines.map(|(name, terms)| (name.to_owned(), terms.to_owned())).collect();
    let breaches = breaches(&promised, &present);
    assert!(
        breaches.is_empty(),
        "this would break stored logs and other programs:\n{}",
        breaches.join("\n")
    );

    if env::var_os("UPDATE_CONTRACT").is_some() {
        return fs::write(
            path,
            present.iter().map(|(name, terms)| format!("{name} {terms}\n")).collect::<String>(),
        )
        .unwrap();
    }
    let new: Vec<_> = present.keys().filter(|name| !promised.contains_key(*name)).collect();
    assert!(new.is_empty(), "to promise {new:?} for good, run this test with UPDATE_CONTRACT=1");
}

#[test]
fn each_kind_of_breaking_change_is_found_and_an_addition_is_none() {
    // Annotations do not survive this form, so they are tried in the bytes below.
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap();
    let after = |change: &dyn Fn(&mut FileDescriptorSet)| {
        let mut changed = files.clone();
        change(&mut changed);
        breaches(&contract(&files.encode_to_vec()), &contract(&changed.encode_to_vec()))
    };
    let in_receipt = |change: fn(&mut DescriptorProto)| {
        after(&|files| {
            let mut messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
            change(messages.find(|own| own.name() == "Receipt").unwrap());
        })
    };
    let changed_to =
        |terms: &str| [format!("Receipt.login was `2 string login`, and is `{terms}`")];
    assert_eq!(in_receipt(|own| drop(own.field.remove(1))), ["Receipt.login is gone"]);
    assert_eq!(in_receipt(|own| own.field[1].name = Some("key".into())), ["Receipt.login is gone"]);
    assert_eq!(in_receipt(|own| own.field[1].number = Some(99)), changed_to("99 string login"));
    assert_eq!(in_receipt(|own| own.field[1].set_type(Type::Bytes)), changed_to("2 bytes login"));
    assert_eq!(
        in_receipt(|own| own.field[1].set_label(Label::Repeated)),
        changed_to("2 repeated string login")
    );
    assert_eq!(
        in_receipt(|own| own.field[1].json_name = Some("key".into())),
        changed_to("2 string key")
    );
    let add = |own: &mut DescriptorProto| {
        let mut field = own.field[1].clone();
        (field.name, field.json_name, field.number) =
            (Some("more".into()), Some("more".into()), Some(99));
        own.field.push(field);
    };
    assert_eq!(in_receipt(add), [""; 0]);

    let in_outcome = |number: Option<i32>, name: &str| {
        after(&|files| {
            let mut enums = files.file.iter_mut().flat_map(|file| &mut file.enum_type);
            let value = &mut enums.find(|own| own.name() == "Outcome").unwrap().value[1];
            (value.number, value.name) = (number, Some(name.into()));
        })
    };
    assert_eq!(in_outcome(Some(1), "OUTCOME_MADE"), ["Outcome.OUTCOME_CREATED is gone"]);
    assert_eq!(
        in_outcome(Some(99), "OUTCOME_CREATED"),
        ["Outcome.OUTCOME_CREATED was `1`, and is `99`"]
    );

    let mut reworded = DESCRIPTORS.to_vec();
    let place = reworded.windows(14).position(|own| own == b"idle-gpu-limit").unwrap();
    reworded[place..][..14].copy_from_slice(b"idle-gpu-bound");
    assert_eq!(
        breaches(&contract(DESCRIPTORS), &contract(&reworded)),
        [r#"Limit.LIMIT_IDLE_GPU was `2 word="idle-gpu-limit"`, and is `2 word="idle-gpu-bound"`"#]
    );
}
