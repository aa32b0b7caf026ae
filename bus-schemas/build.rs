//! Compiles the `.proto` files, and derives from them each message's JSON form, and the table of a spec's fields.

use std::{env, error::Error, fmt::Write, fs, path::PathBuf};

use heck::{ToKebabCase, ToShoutySnakeCase};
use prost_reflect::{
    DescriptorPool, DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor, Value,
};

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

/// The scheduler groups equal requests in ordered maps.
const ORDERED: [&str; 8] = [
    "Needs",
    "PodNeeds",
    "NodeSelectorTerm",
    "MatchExpression",
    "Toleration",
    "NetworkAttachment",
    "PodRun",
    "Generation",
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(FILES.map(|name| format!("allot/v1/{name}.proto")))?;
    let pool = compiler.descriptor_pool();

    let mut config = prost_build::Config::new();
    config.btree_map(["."]);
    config.message_attribute(".allot", "#[derive(serde::Serialize, serde::Deserialize)]");
    for name in ORDERED {
        config.message_attribute(format!(".allot.v1.{name}"), "#[derive(PartialOrd, Ord)]");
    }
    for name in ["Needs", "PodNeeds", "NodeSelectorTerm"] {
        config.message_attribute(format!(".allot.v1.{name}"), "#[derive(Eq)]");
    }
    // Boxing the rare large variants keeps every event and action small.
    for variant in [
        "Change.kind.workload_submitted",
        "Change.kind.workload_updated",
        "Action.kind.update_workload",
        "Change.kind.identity_provider_created",
        "Change.kind.identity_provider_updated",
        "Change.kind.asset_created",
        "Change.kind.asset_updated",
        "Action.kind.apply_asset",
        "Action.kind.set_channel",
        "Action.kind.submit_workload",
        "Action.kind.apply_identity_provider",
    ] {
        config.boxed(format!(".allot.v1.{variant}"));
    }

    config.boxed(".allot.v1.Event.origin");

    // Most workloads leave these empty, and each service holds every workload.
    for field in [
        "WorkloadSpec.security",
        "WorkloadSpec.storage",
        "WorkloadSpec.probes",
        "Needs.worker",
        "Needs.master",
        "Needs.leader",
    ] {
        config.boxed(format!(".allot.v1.{field}"));
    }

    // A spec is large, and most places for one are empty.
    let spec =
        pool.get_message_by_name("allot.v1.WorkloadSpec").ok_or("there is no WorkloadSpec")?;
    for message in pool.all_messages() {
        for field in message.fields().filter(|field| field.kind() == Kind::Message(spec.clone())) {
            config.boxed(format!(".{}", field.full_name()));
        }
    }

    let mut words = String::new();
    for message in
        pool.all_messages().filter(|m| m.package_name() == "allot.v1" && !m.is_map_entry())
    {
        describe_message(&pool, &message, &mut config, &mut words)?;
    }
    for enumeration in pool.all_enums().filter(|e| e.package_name() == "allot.v1") {
        list_words(&pool, &enumeration, &mut words)?;
    }
    list_log_versions(&pool, &mut words)?;
    fs::write(out.join("words.rs"), words)?;
    fs::write(out.join("fields.rs"), list_fields(&pool, &spec))?;
    fs::write(
        out.join("descriptors.bin"),
        compiler.include_source_info(false).encode_file_descriptor_set(),
    )?;
    config.compile_fds(compiler.include_source_info(true).file_descriptor_set())?;
    Ok(())
}

fn option(pool: &DescriptorPool, options: &DynamicMessage, name: &str) -> Option<Value> {
    let extension = pool.get_extension_by_name(&format!("allot.v1.{name}"))?;
    options.has_extension(&extension).then(|| options.get_extension(&extension).into_owned())
}

/// A `oneof` is always its message's only content, so `{"variant": …}` is the message's whole JSON form.
fn describe_message(
    pool: &DescriptorPool,
    message: &MessageDescriptor,
    config: &mut prost_build::Config,
    words: &mut String,
) -> Result<(), Box<dyn Error>> {
    let path = format!(".{}", message.full_name());
    let oneof = message.oneofs().find(|oneof| !oneof.is_synthetic());
    if let Some(oneof) = &oneof {
        let derive =
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(rename_all = \"camelCase\")]";
        config.message_attribute(&path, "#[serde(transparent)]");
        config.enum_attribute(format!("{path}.{}", oneof.name()), derive);

        let module = heck::AsSnakeCase(message.name());
        writeln!(words, "impl {module}::Kind {{\n/// The variant's name in kebab case.")?;
        writeln!(words, "pub fn word(&self) -> &'static str {{ match self {{")?;
        for field in oneof.fields() {
            writeln!(
                words,
                "Self::{}(_) => {:?},",
                heck::AsUpperCamelCase(field.name()),
                field.name().to_kebab_case()
            )?;
        }
        writeln!(words, "}} }} }}")?;
        let name = message.name();
        writeln!(words, "impl From<{module}::Kind> for {name} {{")?;
        writeln!(
            words,
            "fn from(kind: {module}::Kind) -> Self {{ Self {{ kind: Some(kind) }} }} }}"
        )?;
    } else {
        config.message_attribute(
            &path,
            "#[serde(rename_all = \"camelCase\", default, deny_unknown_fields)]",
        );
    }

    let print_defaults = option(pool, &message.parent_file().options(), "print_defaults").is_some();
    for field in message.fields() {
        let inside = oneof.as_ref().map(|oneof| format!(".{}", oneof.name())).unwrap_or_default();
        let path = format!("{path}{inside}.{}", field.name());
        if let Some(adapter) = adapter(pool, &field, oneof.is_some()) {
            config.field_attribute(&path, format!("#[serde({adapter})]"));
        }
        if oneof.is_none() && !print_defaults {
            config.field_attribute(
                &path,
                "#[serde(skip_serializing_if = \"crate::json::is_default\")]",
            );
        }
    }
    Ok(())
}

fn adapter(pool: &DescriptorPool, field: &FieldDescriptor, in_oneof: bool) -> Option<String> {
    let marked = |name| option(pool, &field.options(), name).is_some();
    Some(match field.kind() {
        Kind::Enum(enumeration) => format!(
            "serialize_with = \"crate::json::write_word::<crate::{0}, _>\", \
             deserialize_with = \"crate::json::read_word::<crate::{0}, _>\"",
            enumeration.name()
        ),
        Kind::Message(entry)
            if entry.is_map_entry() && entry.map_entry_value_field().kind() == Kind::Bytes =>
        {
            "with = \"crate::json::bytes_by_key\"".into()
        }
        Kind::Message(entry)
            if entry.is_map_entry() && entry.map_entry_value_field().kind() == Kind::Double =>
        {
            "serialize_with = \"crate::json::write_numbers\"".into()
        }
        _ if marked("json") => "with = \"crate::json::inline\"".into(),
        Kind::Bytes => "with = \"crate::json::bytes\"".into(),
        Kind::Double => "serialize_with = \"crate::json::write_number\"".into(),
        _ if marked("time") && field.supports_presence() && !in_oneof => {
            "with = \"crate::json::optional_time\"".into()
        }
        _ if marked("time") => "with = \"crate::json::time\"".into(),
        _ if marked("words") => "deserialize_with = \"crate::json::read_words\"".into(),
        _ => return None,
    })
}

fn list_words(
    pool: &DescriptorPool,
    enumeration: &EnumDescriptor,
    words: &mut String,
) -> Result<(), Box<dyn Error>> {
    let prefix = format!("{}_", enumeration.name().to_shouty_snake_case());
    writeln!(
        words,
        "impl crate::Word for {} {{ const WORDS: &[(i32, &str)] = &[",
        enumeration.name()
    )?;
    for value in enumeration.values().filter(|value| value.number() != 0) {
        let stated = option(pool, &value.options(), "word")
            .and_then(|word| word.as_str().map(str::to_owned));
        let word =
            stated.unwrap_or_else(|| value.name().trim_start_matches(&prefix).to_kebab_case());
        writeln!(words, "({}, {word:?}),", value.number())?;
    }
    writeln!(words, "]; }}")?;
    Ok(())
}

fn list_log_versions(pool: &DescriptorPool, code: &mut String) -> Result<(), Box<dyn Error>> {
    writeln!(code, "impl change::Kind {{\n/// The oldest version of a log that may hold it.")?;
    writeln!(code, "pub fn since_log_version(&self) -> u32 {{ match self {{")?;
    for field in pool.all_messages().flat_map(|message| message.fields().collect::<Vec<_>>()) {
        let since =
            option(pool, &field.options(), "since_log_version").and_then(|own| own.as_u32());
        if field.parent_message().full_name() == "allot.v1.Change" {
            writeln!(
                code,
                "Self::{}(_) => {},",
                heck::AsUpperCamelCase(field.name()),
                since.unwrap_or(1)
            )?;
        } else if since.is_some() {
            return Err(format!(
                "{} is no kind of event, so it cannot have since_log_version",
                field.full_name()
            )
            .into());
        }
    }
    Ok(writeln!(code, "}} }} }}")?)
}

/// As an expression of the type `&[fields::Field]`.
fn list_fields(pool: &DescriptorPool, message: &MessageDescriptor) -> String {
    let marked = |field: &FieldDescriptor, name| option(pool, &field.options(), name).is_some();
    let entry = |field: FieldDescriptor| {
        let shape = match field.kind() {
            Kind::Message(inner) if !field.is_list() => {
                format!("Group({})", list_fields(pool, &inner))
            }
            Kind::Message(inner) if inner.fields().any(|own| marked(&own, "key")) => {
                format!("Items({})", list_fields(pool, &inner))
            }
            Kind::Message(inner) => format!("Records({})", list_fields(pool, &inner)),
            Kind::Enum(words) => format!("Word(spell::<crate::{}>)", words.name()),
            Kind::Bool => "Flag".into(),
            Kind::Double => "Number".into(),
            Kind::String if marked(&field, "words") => "Words".into(),
            Kind::String if marked(&field, "quantity") => "Quantity".into(),
            Kind::String => if field.is_list() { "List" } else { "Text" }.into(),
            _ => "Integer".into(),
        };
        let choice = option(pool, &field.options(), "choice")
            .and_then(|own| own.as_str().map(str::to_owned));
        format!(
            "Field {{ name: {:?}, shape: Shape::{shape}, is_key: {}, is_inherited: {}, describes_pod: {}, choice: {choice:?} }},\n",
            field.json_name(),
            marked(&field, "key"),
            marked(&field, "inherited"),
            !(20..100).contains(&field.number()),
        )
    };
    format!("&[{}]", message.fields().map(entry).collect::<String>())
}
