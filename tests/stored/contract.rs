//! The `.proto` files may gain messages, fields and enum values, but may not lose or change any.
//!
//! `contract.txt` has a line for each of them. The line gives the name, and then everything about
//! it that a stored log or another program relies on.

use std::{collections::BTreeMap, env, fs, path::Path};

use allot_bus_schemas::DESCRIPTORS;
use prost::Message;
use prost_reflect::{
    DescriptorPool, DynamicMessage, FieldDescriptor, Kind,
    prost_types::{
        FieldDescriptorProto, FileDescriptorSet,
        field_descriptor_proto::{Label, Type},
    },
};

const PACKAGE: &str = "allot.v1.";

/// The annotations that decide how a value looks in JSON, or which log version it needs.
const BINDING_ANNOTATIONS: [&str; 5] = ["time", "words", "json", "word", "since_log_version"];

/// Maps the name of each message, field and enum value to what is promised about it.
type Contract = BTreeMap<String, String>;

fn annotations(options: &DynamicMessage) -> impl Iterator<Item = String> {
    options
        .extensions()
        .filter(|(extension, _)| BINDING_ANNOTATIONS.contains(&extension.name()))
        .map(|(extension, value)| format!("{}={value}", extension.name()))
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
        Kind::Enum(enumeration) => enumeration.name().to_owned(),
        scalar => format!("{scalar:?}"),
    }
}

fn contract(descriptors: &[u8]) -> Contract {
    let pool = DescriptorPool::decode(descriptors).unwrap();
    let mut contract = Contract::new();
    for message in pool.all_messages().filter(|message| !message.is_map_entry()) {
        let Some(name) = message.full_name().strip_prefix(PACKAGE) else { continue };
        contract.insert(name.to_owned(), "message".into());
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
            contract.insert(format!("{name}.{}", field.name()), terms.join(" "));
        }
    }
    for enumeration in pool.all_enums() {
        let Some(name) = enumeration.full_name().strip_prefix(PACKAGE) else { continue };
        for value in enumeration.values() {
            let mut terms = vec![value.number().to_string()];
            terms.extend(annotations(&value.options()));
            contract.insert(format!("{name}.{}", value.name()), terms.join(" "));
        }
    }
    contract
}

/// Describes each promise that the current contract does not keep.
fn breaches(promised: &Contract, current: &Contract) -> Vec<String> {
    let mut breaches = Vec::new();
    for (name, terms) in promised {
        match current.get(name) {
            None => breaches.push(format!("{name} is gone")),
            Some(now) if now != terms => {
                breaches.push(format!("{name} was `{terms}`, and is `{now}`"));
            }
            Some(_) => {}
        }
    }
    breaches
}

#[test]
fn the_proto_files_keep_all_that_they_have_promised() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/stored/contract.txt");
    let mut promised = Contract::new();
    for line in fs::read_to_string(&path).unwrap().lines() {
        let (name, terms) = line.split_once(' ').unwrap();
        promised.insert(name.to_owned(), terms.to_owned());
    }
    let current = contract(DESCRIPTORS);
    let breaches = breaches(&promised, &current);
    assert!(
        breaches.is_empty(),
        "this would break stored logs and other programs:\n{}",
        breaches.join("\n")
    );

    // The file is updated only after that check, so an update can add promises but never drop one.
    if env::var_os("UPDATE_CONTRACT").is_some() {
        let text: String =
            current.iter().map(|(name, terms)| format!("{name} {terms}\n")).collect();
        fs::write(path, text).unwrap();
        return;
    }
    let new: Vec<_> = current.keys().filter(|name| !promised.contains_key(*name)).collect();
    assert!(new.is_empty(), "to promise {new:?} for good, run this test with UPDATE_CONTRACT=1");
}

#[test]
fn each_kind_of_breaking_change_is_found_but_an_addition_is_allowed() {
    // Decoding the descriptors like this drops their annotations, so changes to annotations are
    // tested separately.
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap();
    let breaches_after = |change: &dyn Fn(&mut FileDescriptorSet)| {
        let mut changed = files.clone();
        change(&mut changed);
        breaches(&contract(&files.encode_to_vec()), &contract(&changed.encode_to_vec()))
    };

    // Change a message's field. `Receipt.login` is the field at index 1.
    let change_receipt = |change: fn(&mut Vec<FieldDescriptorProto>)| {
        breaches_after(&|files| {
            let mut messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
            let receipt = messages.find(|message| message.name() == "Receipt").unwrap();
            change(&mut receipt.field);
        })
    };
    let gone = ["Receipt.login is gone"];
    let changed_to =
        |terms: &str| [format!("Receipt.login was `2 string login`, and is `{terms}`")];
    let remove_field = |fields: &mut Vec<FieldDescriptorProto>| {
        fields.remove(1);
    };
    assert_eq!(change_receipt(remove_field), gone);
    assert_eq!(change_receipt(|fields| fields[1].name = Some("key".into())), gone);
    assert_eq!(change_receipt(|fields| fields[1].number = Some(99)), changed_to("99 string login"));
    assert_eq!(
        change_receipt(|fields| fields[1].set_type(Type::Bytes)),
        changed_to("2 bytes login")
    );
    assert_eq!(
        change_receipt(|fields| fields[1].set_label(Label::Repeated)),
        changed_to("2 repeated string login")
    );
    assert_eq!(
        change_receipt(|fields| fields[1].json_name = Some("key".into())),
        changed_to("2 string key")
    );
    let add_field = |fields: &mut Vec<FieldDescriptorProto>| {
        fields.push(FieldDescriptorProto {
            name: Some("more".into()),
            json_name: Some("more".into()),
            number: Some(99),
            ..fields[1].clone()
        });
    };
    assert_eq!(change_receipt(add_field), [""; 0]);

    // Change an enum's value.
    let change_outcome = |number: Option<i32>, name: &str| {
        breaches_after(&|files| {
            let mut enums = files.file.iter_mut().flat_map(|file| &mut file.enum_type);
            let outcome = enums.find(|enumeration| enumeration.name() == "Outcome").unwrap();
            outcome.value[1].number = number;
            outcome.value[1].name = Some(name.into());
        })
    };
    assert_eq!(change_outcome(Some(1), "OUTCOME_MADE"), ["Outcome.OUTCOME_CREATED is gone"]);
    assert_eq!(
        change_outcome(Some(99), "OUTCOME_CREATED"),
        ["Outcome.OUTCOME_CREATED was `1`, and is `99`"]
    );

    // Change an annotation, by overwriting its bytes with a word of the same length.
    let old_word = b"idle-gpu-limit";
    let mut reworded = DESCRIPTORS.to_vec();
    let offset = reworded.windows(old_word.len()).position(|bytes| bytes == old_word).unwrap();
    reworded[offset..][..old_word.len()].copy_from_slice(b"idle-gpu-bound");
    assert_eq!(
        breaches(&contract(DESCRIPTORS), &contract(&reworded)),
        [r#"Limit.LIMIT_IDLE_GPU was `2 word="idle-gpu-limit"`, and is `2 word="idle-gpu-bound"`"#]
    );
}
