//! Converts roles, users, service accounts and access rules.

use allot_bus_schemas::{PredefinedRole, Refusal, Word};
use serde_json::{Value, json};

use super::{
    importer::{Conversion, Converted, Importer, manifest},
    json::{into_items, read, text},
    object::{ObjectKind, RunaiObject, normalize_name},
    report::Status,
};
use crate::access::SubjectType;

/// The custom role that replaces those legacy roles which no predefined role resembles.
const ASSET_ADMINISTRATOR: &str = "asset-administrator";
const ASSET_PERMISSION_SETS: [&str; 3] =
    ["templatesEditAccess", "dataAndStorageReadAccess", "workloadReadAccess"];

const NEEDS_PROVIDER: &str = "users and groups of single sign-on need an identity provider; \
    add one as docs/operators/single-sign-on.md says";

/// The role that the holders of one of Run:ai's legacy roles get instead.
struct Replacement {
    role: &'static str,
    /// What the new role allows that the legacy one did not. It is empty if there is nothing.
    gains: &'static str,
}

fn replacement_for(legacy_role: &str) -> Option<Replacement> {
    let (role, gains) = match legacy_role {
        "l1-researcher" => ("ai-practitioner", "running inference"),
        "l2-researcher" => ("ai-practitioner", "running inference and changing assets"),
        "ml-engineer" => {
            ("ai-practitioner", "running trainings and workspaces, and changing assets")
        }
        "research-manager" => {
            ("project-administrator", "running inference, and changing policies and credentials")
        }
        "data-source-administrator" => ("data-and-storage-administrator", "changing volumes"),
        "data-volume-administrator" => ("data-and-storage-administrator", "changing data sources"),
        "department-administrator-legacy" => ("department-administrator", ""),
        "compute-resource-administrator"
        | "credentials-administrator"
        | "environment-administrator"
        | "template-administrator" => (
            ASSET_ADMINISTRATOR,
            "changing environments, compute resources, templates and credentials alike",
        ),
        _ => return None,
    };
    Some(Replacement { role, gains })
}

/// Finds Allot's role for one of Run:ai's built-in roles, and returns an object with its `name`.
/// For a legacy role, the object also has `legacyName` and `gains`.
fn predefined_role(runai_name: &str) -> Result<Value, Refusal> {
    let name = normalize_name(&runai_name.replace('&', " and "));
    let replacement =
        replacement_for(&name).or_else(|| replacement_for(name.trim_end_matches("-legacy")));
    if let Some(Replacement { role, gains }) = replacement {
        return Ok(json!({"name": role, "legacyName": runai_name, "gains": gains}));
    }
    match PredefinedRole::from_word(&name) {
        // Run:ai has no built-in auditor, so a role of that name is a custom one.
        Ok(role) if role != PredefinedRole::Auditor => Ok(json!({"name": role.word()})),
        _ => Err(Refusal::not_found(format!(
            "Allot has no role like {runai_name:?}; save /api/v2/authorization/roles if it is a \
             custom one"
        ))),
    }
}

pub fn role(_: &mut Importer, object: &mut RunaiObject) -> Conversion {
    if object.body["custom"] != true {
        object.body = json!({});
        return predefined_role(&object.reported_as.name).map(Converted::ReferenceOnly);
    }
    // A role's permissions follow from its permission sets.
    object.take("permissions");
    let sets = into_items(object.take("permissionSets"));
    let set_names: Vec<_> = sets.iter().map(|set| text(&set["name"])).collect();
    if set_names.is_empty() {
        return Err(Refusal::invalid(
            "it was saved without its permission sets; save /api/v2/authorization/roles",
        ));
    }
    let role = json!({
        "name": object.allot_name(),
        "description": object.take("description"),
        "permissionSets": set_names,
        "disabled": take_disabled(object),
    });
    Ok(Converted::Manifest(manifest(ObjectKind::Role, None, &role)))
}

/// Returns `None` rather than `Some(false)` for an enabled object. Applying the manifest again
/// then does not enable what an operator has disabled in the meantime.
fn take_disabled(object: &mut RunaiObject) -> Option<bool> {
    if object.take_text("enabled") == "false" { Some(true) } else { None }
}

pub fn user(_: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let name = object.take_text("username").to_lowercase();
    object.aliases.push(name.clone());
    let mut user = json!({"name": name});
    if object.take_text("isLocal") == "false" {
        user["sso"] = true.into();
        // The identity provider lists the user's groups again at each sign-in.
        object.take("groups");
        object.note(Status::ToDo, "", NEEDS_PROVIDER);
    } else {
        let message = "passwords are not carried over; run `allot user reset-password NAME`";
        object.note(Status::ToDo, "", message);
    }
    Ok(Converted::Manifest(manifest(ObjectKind::User, None, &user)))
}

pub fn service_account(_: &mut Importer, object: &mut RunaiObject) -> Conversion {
    object.aliases.push(object.reported_as.name.clone());
    object.aliases.push(text(&object.body["clientId"]));
    let message = "secrets are not carried over; run `allot service-account rotate-secret NAME`";
    object.note(Status::ToDo, "", message);
    let account = json!({"name": object.allot_name(), "disabled": take_disabled(object)});
    Ok(Converted::Manifest(manifest(ObjectKind::ServiceAccount, None, &account)))
}

pub fn rule(importer: &mut Importer, object: &mut RunaiObject) -> Conversion {
    let subject_id = object.take("subjectId");
    let role_id = object.take_text("roleId");
    let role_name = object.take_text("roleName");
    let shown_role = if role_name.is_empty() { &role_id } else { &role_name };
    object.reported_as.name = format!("{} as {shown_role}", text(&subject_id));

    let scope = importer.take_scope(object)?;
    // If the roles were not saved, a built-in role is still known by its name.
    let role = if importer.has_seen(ObjectKind::Role, &role_id) || role_name.is_empty() {
        importer.find(ObjectKind::Role, &role_id)?.clone()
    } else {
        predefined_role(&role_name)?
    };
    let subject_type =
        read(&object.take("subjectType")).map_err(|refusal| refusal.within("subjectType"))?;
    let subject = match subject_type {
        SubjectType::App | SubjectType::ServiceAccount => {
            importer.name_of(ObjectKind::ServiceAccount, &subject_id)?
        }
        SubjectType::User => find_or_add_user(importer, object, &text(&subject_id).to_lowercase())?,
        SubjectType::Group => {
            object.note(Status::ToDo, "", NEEDS_PROVIDER);
            text(&subject_id)
        }
    };

    let name = text(&role["name"]);
    if let Some(legacy_name) = role["legacyName"].as_str() {
        if name == ASSET_ADMINISTRATOR {
            let custom_role = json!({"name": name, "permissionSets": ASSET_PERMISSION_SETS});
            importer.write_dependency(ObjectKind::Role, &custom_role, object)?;
        }
        let remedy = match text(&role["gains"]).as_str() {
            "" => "nothing is needed".into(),
            gains => format!("that adds {gains}, so check who holds it"),
        };
        let message = format!("the legacy role {legacy_name} becomes {name}; {remedy}");
        object.note(Status::Changed, "", &message);
    }
    let rule = subject_type.rule(&subject, &name, &scope);
    Ok(Converted::Manifest(manifest(ObjectKind::AccessRule, None, &rule)))
}

/// Returns the name of a rule's user. Run:ai lists a single sign-on user only after their first
/// sign-in, so an email address that is not in the export is added as such a user.
fn find_or_add_user(
    importer: &mut Importer,
    rule: &mut RunaiObject,
    name: &str,
) -> Result<String, Refusal> {
    if name.contains('@') && !importer.has_seen(ObjectKind::User, name) {
        importer.write_dependency(ObjectKind::User, &json!({"name": name, "sso": true}), rule)?;
        let message = "its user is not in the export, and is made one of single sign-on; \
            save /api/v1/users if they are local";
        rule.note(Status::Changed, "", message);
        rule.note(Status::ToDo, "", NEEDS_PROVIDER);
    }
    importer.name_of(ObjectKind::User, &name.into())
}
