//! Compiles the `.proto` files, and generates more code from their descriptors.
//!
//! The build writes four files to `OUT_DIR`:
//!
//! - `allot.v1.rs` has prost's types, with the serde attributes that give them their JSON form.
//! - `impls.rs` has each enum value's word (its name in JSON), and methods for the messages that
//!   consist of a `oneof`.
//! - `fields.rs` has the table of a workload spec's fields, which `src/fields.rs` includes.
//! - `descriptors.bin` has the descriptors themselves, without comments.
//!
//! The JSON form deliberately differs from protobuf's standard mapping: enum values are words, and
//! 64-bit integers are numbers. `proto/allot/v1/options.proto` lists the options that steer it.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

use heck::{ToKebabCase, ToShoutySnakeCase, ToSnakeCase, ToUpperCamelCase};
use prost_build::Config;
use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, OneofDescriptor,
    ReflectMessage, Value,
};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PACKAGE: &str = "allot.v1";

const FILES: [&str; 20] = [
    "pod",
    "storage",
    "notices",
    "assets",
    "asset_views",
    "serving",
    "workload",
    "files",
    "organization",
    "access",
    "commands",
    "sign_in",
    "tunnels",
    "events",
    "agent",
    "views",
    "access_views",
    "monitoring",
    "usage",
    "queries",
];

/// These messages derive `Ord`, so that they can be compared and used as keys in ordered maps. The
/// scheduler uses such maps to group equal requests.
const ORDERED_MESSAGES: [&str; 8] = [
    "Needs",
    "PodNeeds",
    "NodeSelectorTerm",
    "MatchExpression",
    "Toleration",
    "NetworkAttachment",
    "PodRun",
    "Generation",
];

/// `Ord` needs `Eq`, and these are the ordered messages for which prost does not derive it.
const MESSAGES_WITHOUT_EQ: [&str; 3] = ["Needs", "PodNeeds", "NodeSelectorTerm"];

const BOXED_FIELDS: [&str; 18] = [
    // Boxing what is large and rare keeps every event and action small.
    "Change.kind.workload_submitted",
    "Change.kind.workload_updated",
    "Change.kind.identity_provider_created",
    "Change.kind.identity_provider_updated",
    "Change.kind.asset_created",
    "Change.kind.asset_updated",
    "Action.kind.update_workload",
    "Action.kind.apply_asset",
    "Action.kind.set_channel",
    "Action.kind.submit_workload",
    "Action.kind.apply_identity_provider",
    "Event.origin",
    // Most workloads leave these empty, and each service holds every workload in memory.
    "WorkloadSpec.security",
    "WorkloadSpec.storage",
    "WorkloadSpec.probes",
    "Needs.worker",
    "Needs.master",
    "Needs.leader",
];

const DERIVE_SERDE: &str = "#[derive(serde::Serialize, serde::Deserialize)]";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=proto");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(FILES.map(|name| format!("allot/v1/{name}.proto")))?;
    let pool = compiler.descriptor_pool();
    let spec =
        pool.get_message_by_name("allot.v1.WorkloadSpec").ok_or("there is no WorkloadSpec")?;
    let change = pool.get_message_by_name("allot.v1.Change").ok_or("there is no Change")?;

    let mut config = base_config();
    let mut impls = String::new();
    for message in pool.all_messages().filter(|message| message.package_name() == PACKAGE) {
        for field in message.fields() {
            // A spec is large, and most fields that can hold one are empty.
            if field.kind().as_message() == Some(&spec) {
                config.boxed(format!(".{}", field.full_name()));
            }
            if message != change && since_log_version(&field).is_some() {
                let name = field.full_name();
                return Err(format!("{name} is not an event, so remove since_log_version").into());
            }
        }
        if message.is_map_entry() {
            continue;
        }
        add_serde_attributes(&mut config, &message);
        if let Some(oneof) = oneof_of(&message) {
            write_oneof_impls(&mut impls, &message, &oneof)?;
        }
    }
    for enumeration in pool.all_enums().filter(|found| found.package_name() == PACKAGE) {
        write_word_impl(&mut impls, &enumeration)?;
    }
    write_log_versions(&mut impls, &change)?;

    fs::write(out_dir.join("impls.rs"), impls)?;
    fs::write(out_dir.join("fields.rs"), field_table(&spec))?;
    let descriptors = compiler.include_source_info(false).encode_file_descriptor_set();
    fs::write(out_dir.join("descriptors.bin"), descriptors)?;
    // With source info, the comments of the `.proto` files become doc comments.
    config.compile_fds(compiler.include_source_info(true).file_descriptor_set())?;
    Ok(())
}

fn base_config() -> Config {
    let mut config = Config::new();
    // Ordered maps make a message encode to the same bytes every time.
    config.btree_map(["."]);
    config.message_attribute(".allot", DERIVE_SERDE);
    for name in ORDERED_MESSAGES {
        config.message_attribute(format!(".{PACKAGE}.{name}"), "#[derive(PartialOrd, Ord)]");
    }
    for name in MESSAGES_WITHOUT_EQ {
        config.message_attribute(format!(".{PACKAGE}.{name}"), "#[derive(Eq)]");
    }
    for field in BOXED_FIELDS {
        config.boxed(format!(".{PACKAGE}.{field}"));
    }
    config
}

/// Returns the value of an option from `options.proto`, if it is set.
fn option(options: &DynamicMessage, name: &str) -> Option<Value> {
    let descriptor = options.descriptor();
    let extension = descriptor.parent_pool().get_extension_by_name(&format!("{PACKAGE}.{name}"))?;
    if !options.has_extension(&extension) {
        return None;
    }
    Some(options.get_extension(&extension).into_owned())
}

fn text_option(options: &DynamicMessage, name: &str) -> Option<String> {
    option(options, name)?.as_str().map(str::to_owned)
}

fn has_option(field: &FieldDescriptor, name: &str) -> bool {
    option(&field.options(), name).is_some()
}

fn since_log_version(field: &FieldDescriptor) -> Option<u32> {
    option(&field.options(), "since_log_version")?.as_u32()
}

/// Returns the message's `oneof`, leaving out those that protobuf makes for `optional` fields.
fn oneof_of(message: &MessageDescriptor) -> Option<OneofDescriptor> {
    message.oneofs().find(|oneof| !oneof.is_synthetic())
}

/// Gives a message its JSON form. A message that has a `oneof` has nothing else, so its whole form
/// is `{"variant": …}`.
fn add_serde_attributes(config: &mut Config, message: &MessageDescriptor) {
    let oneof = oneof_of(message);
    let message_path = format!(".{}", message.full_name());
    let mut fields_path = message_path.clone();
    if let Some(oneof) = &oneof {
        fields_path = format!("{message_path}.{}", oneof.name());
        config.message_attribute(&message_path, "#[serde(transparent)]");
        let attributes = format!("{DERIVE_SERDE} #[serde(rename_all = \"camelCase\")]");
        config.enum_attribute(&fields_path, attributes);
    } else {
        let attribute = "#[serde(rename_all = \"camelCase\", default, deny_unknown_fields)]";
        config.message_attribute(&message_path, attribute);
    }

    let prints_defaults = option(&message.parent_file().options(), "print_defaults").is_some();
    for field in message.fields() {
        let path = format!("{fields_path}.{}", field.name());
        let is_optional = field.supports_presence() && oneof.is_none();
        if let Some(adapter) = serde_adapter(&field, is_optional) {
            config.field_attribute(&path, format!("#[serde({adapter})]"));
        }
        if oneof.is_none() && !prints_defaults {
            let attribute = "#[serde(skip_serializing_if = \"crate::json::is_default\")]";
            config.field_attribute(&path, attribute);
        }
    }
}

/// Returns the serde attribute that routes a field through `src/json.rs`, if its JSON form differs
/// from that of its Rust type. `is_optional` says whether that type is an `Option`.
fn serde_adapter(field: &FieldDescriptor, is_optional: bool) -> Option<String> {
    let is_map_of = |kind| {
        let Kind::Message(entry) = field.kind() else { return false };
        entry.is_map_entry() && entry.map_entry_value_field().kind() == kind
    };
    let adapter = match field.kind() {
        Kind::Enum(enumeration) => {
            let name = enumeration.name();
            return Some(format!(
                "serialize_with = \"crate::json::write_word::<crate::{name}, _>\", \
                 deserialize_with = \"crate::json::read_word::<crate::{name}, _>\""
            ));
        }
        _ if is_map_of(Kind::Bytes) => "with = \"crate::json::bytes_by_key\"",
        _ if is_map_of(Kind::Double) => "serialize_with = \"crate::json::write_numbers\"",
        _ if has_option(field, "json") => "with = \"crate::json::inline\"",
        Kind::Bytes => "with = \"crate::json::bytes\"",
        Kind::Double => "serialize_with = \"crate::json::write_number\"",
        _ if has_option(field, "time") && is_optional => "with = \"crate::json::optional_time\"",
        _ if has_option(field, "time") => "with = \"crate::json::time\"",
        _ if has_option(field, "words") => "deserialize_with = \"crate::json::read_words\"",
        _ => return None,
    };
    Some(adapter.to_owned())
}

/// Generates `Kind::word`, and the conversion from a `Kind` to its message.
fn write_oneof_impls(
    code: &mut String,
    message: &MessageDescriptor,
    oneof: &OneofDescriptor,
) -> Result<()> {
    let name = message.name();
    let kind = format!("{}::Kind", name.to_snake_case());

    writeln!(code, "impl {kind} {{\n/// Returns the variant's name in kebab case.")?;
    writeln!(code, "pub fn word(&self) -> &'static str {{ match self {{")?;
    for field in oneof.fields() {
        let variant = field.name().to_upper_camel_case();
        writeln!(code, "Self::{variant}(_) => {:?},", field.name().to_kebab_case())?;
    }
    writeln!(code, "}} }} }}")?;

    writeln!(code, "impl From<{kind}> for {name} {{")?;
    writeln!(code, "fn from(kind: {kind}) -> Self {{ Self {{ kind: Some(kind) }} }} }}")?;
    Ok(())
}

/// Generates an enum's `Word` implementation. The unspecified value, number 0, has no word.
fn write_word_impl(code: &mut String, enumeration: &EnumDescriptor) -> Result<()> {
    let name = enumeration.name();
    let prefix = format!("{}_", name.to_shouty_snake_case());
    writeln!(code, "impl crate::Word for {name} {{ const WORDS: &[(i32, &str)] = &[")?;
    for value in enumeration.values().filter(|value| value.number() != 0) {
        let word = text_option(&value.options(), "word")
            .unwrap_or_else(|| value.name().trim_start_matches(&prefix).to_kebab_case());
        writeln!(code, "({}, {word:?}),", value.number())?;
    }
    writeln!(code, "]; }}")?;
    Ok(())
}

/// Generates `change::Kind::since_log_version`.
fn write_log_versions(code: &mut String, change: &MessageDescriptor) -> Result<()> {
    writeln!(code, "impl change::Kind {{")?;
    writeln!(code, "/// Returns the oldest log version that may hold this kind of event.")?;
    writeln!(code, "pub fn since_log_version(&self) -> u32 {{ match self {{")?;
    for field in change.fields() {
        let variant = field.name().to_upper_camel_case();
        writeln!(code, "Self::{variant}(_) => {},", since_log_version(&field).unwrap_or(1))?;
    }
    writeln!(code, "}} }} }}")?;
    Ok(())
}

/// Returns a message's fields as a Rust expression of the type `&[fields::Field]`.
fn field_table(message: &MessageDescriptor) -> String {
    let entries = message.fields().map(|field| {
        format!(
            "Field {{ name: {:?}, shape: Shape::{}, is_key: {}, is_inherited: {}, \
             describes_pod: {}, choice: {:?} }},\n",
            field.json_name(),
            shape_of(&field),
            has_option(&field, "key"),
            has_option(&field, "inherited"),
            !has_option(&field, "whole_workload"),
            text_option(&field.options(), "choice"),
        )
    });
    format!("&[{}]", entries.collect::<String>())
}

/// Returns the variant of `fields::Shape` that describes a field, as Rust source.
fn shape_of(field: &FieldDescriptor) -> String {
    match field.kind() {
        Kind::Message(inner) if !field.is_list() => format!("Group({})", field_table(&inner)),
        Kind::Message(item) if item.fields().any(|field| has_option(&field, "key")) => {
            format!("Items({})", field_table(&item))
        }
        Kind::Message(record) => format!("Records({})", field_table(&record)),
        Kind::Enum(enumeration) => format!("Word(canonical_word::<crate::{}>)", enumeration.name()),
        Kind::Bool => "Flag".into(),
        Kind::Double => "Number".into(),
        Kind::String if has_option(field, "words") => "Words".into(),
        Kind::String if has_option(field, "quantity") => "Quantity".into(),
        Kind::String if field.is_list() => "List".into(),
        Kind::String => "Text".into(),
        _ => "Integer".into(),
    }
}
