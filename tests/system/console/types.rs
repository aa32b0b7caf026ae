//! The console's scripts are checked against the bus's messages, by declarations that are made from their descriptors.

use std::{fs, path::Path};

use allot_bus_schemas::DESCRIPTORS;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind};

const HEAD: &str = "// The JSON form of the bus's messages. `UPDATE_TYPES=1 cargo test console::types` writes this file.\n";

fn declarations() -> String {
    let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
    let has = |options: DynamicMessage, name: &str| {
        options.has_extension(&pool.get_extension_by_name(&format!("allot.v1.{name}")).unwrap())
    };
    let single = |field: &FieldDescriptor| match field.kind() {
        _ if has(field.options(), "json") => "unknown".to_owned(),
        _ if has(field.options(), "time") => "string".to_owned(),
        Kind::Message(message) => message.name().to_owned(),
        Kind::String | Kind::Bytes | Kind::Enum(_) => "string".to_owned(),
        Kind::Bool => "boolean".to_owned(),
        _ => "number".to_owned(),
    };
    let declare = |field: FieldDescriptor| {
        let kind = match field.kind() {
            Kind::Message(entry) if field.is_map() => {
                format!("Record<string, {}>", single(&entry.map_entry_value_field()))
            }
            _ if has(field.options(), "words") => "string[] | string".to_owned(),
            _ if field.is_list() => format!("{}[]", single(&field)),
            _ => single(&field),
        };
        let is_in_choice = field.containing_oneof().is_some_and(|own| !own.is_synthetic());
        match (
            has(field.parent_file().options(), "print_defaults") && !is_in_choice,
            field.supports_presence(),
        ) {
            (false, _) => format!(" {}?: {kind};", field.json_name()),
            (true, may_lack) => {
                format!(" {}: {kind}{};", field.json_name(), if may_lack { " | null" } else { "" })
            }
        }
    };
    let messages =
        pool.all_messages().filter(|own| own.package_name() == "allot.v1" && !own.is_map_entry());
    let lines: String = messages
        .map(|own| {
            format!(
                "  interface {} {{{} }}\n",
                own.name(),
                own.fields().map(declare).collect::<String>()
            )
        })
        .collect();
    format!("{HEAD}declare namespace Bus {{\n{lines}}}\n")
}

#[test]
fn the_declarations_are_those_of_the_messages() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/console/bus.d.ts");
    if std::env::var_os("UPDATE_TYPES").is_some() {
        fs::write(&path, declarations()).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == declarations(), "{HEAD}");
}
