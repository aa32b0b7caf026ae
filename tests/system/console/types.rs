//! Generates `tests/console/bus.d.ts` from the bus's protobuf descriptors, and checks that the file
//! is up to date.
//!
//! The file declares the JSON form of every message in TypeScript, so that the console's scripts
//! can be type-checked against the messages.

use std::{fs, path::Path, sync::LazyLock};

use allot_bus_schemas::DESCRIPTORS;
use prost_reflect::{DescriptorPool, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor};

/// The file's first line. It is also the test's failure message, since it says how to update the
/// file.
const HEADER: &str = "// The JSON form of the bus's messages. \
                      `UPDATE_TYPES=1 cargo test console::types` writes this file.\n";

static POOL: LazyLock<DescriptorPool> =
    LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).unwrap());

/// Returns whether a field's or a file's options include the option `name` from `options.proto`.
fn has_option(options: DynamicMessage, name: &str) -> bool {
    let extension = POOL.get_extension_by_name(&format!("allot.v1.{name}")).unwrap();
    options.has_extension(&extension)
}

/// Returns the TypeScript type of the field's value, or of one element if the field is repeated.
fn element_type(field: &FieldDescriptor) -> String {
    if has_option(field.options(), "json") {
        return "unknown".to_owned();
    }
    if has_option(field.options(), "time") {
        return "string".to_owned();
    }
    match field.kind() {
        Kind::Message(message) => message.name().to_owned(),
        Kind::String | Kind::Bytes | Kind::Enum(_) => "string".to_owned(),
        Kind::Bool => "boolean".to_owned(),
        _ => "number".to_owned(),
    }
}

/// Returns the TypeScript type of the whole field, which may be a map or a list.
fn field_type(field: &FieldDescriptor) -> String {
    if let Kind::Message(entry) = field.kind()
        && field.is_map()
    {
        format!("Record<string, {}>", element_type(&entry.map_entry_value_field()))
    } else if has_option(field.options(), "words") {
        "string[] | string".to_owned()
    } else if field.is_list() {
        format!("{}[]", element_type(field))
    } else {
        element_type(field)
    }
}

/// Returns the field's declaration, with a space before it.
fn declare_field(field: FieldDescriptor) -> String {
    let name = field.json_name();
    let type_name = field_type(&field);
    // Protobuf wraps each `optional` field in a synthetic oneof, which does not count here.
    let is_in_oneof = field.containing_oneof().is_some_and(|oneof| !oneof.is_synthetic());
    // In a file with `print_defaults`, JSON has every field that is not in a oneof, as null if it
    // is unset.
    let is_always_printed =
        has_option(field.parent_file().options(), "print_defaults") && !is_in_oneof;
    if !is_always_printed {
        format!(" {name}?: {type_name};")
    } else if field.supports_presence() {
        format!(" {name}: {type_name} | null;")
    } else {
        format!(" {name}: {type_name};")
    }
}

fn declare_message(message: MessageDescriptor) -> String {
    let fields: String = message.fields().map(declare_field).collect();
    format!("  interface {} {{{fields} }}\n", message.name())
}

/// Returns what `bus.d.ts` should contain.
fn declarations() -> String {
    let interfaces: String = POOL
        .all_messages()
        .filter(|message| message.package_name() == "allot.v1" && !message.is_map_entry())
        .map(declare_message)
        .collect();
    format!("{HEADER}declare namespace Bus {{\n{interfaces}}}\n")
}

#[test]
fn the_typescript_declarations_match_the_messages() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/console/bus.d.ts");
    if std::env::var_os("UPDATE_TYPES").is_some() {
        fs::write(&path, declarations()).unwrap();
    }
    // `assert_eq!` would print both versions of the whole file.
    assert!(fs::read_to_string(path).unwrap() == declarations(), "{HEADER}");
}
