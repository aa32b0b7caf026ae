//! Roles, users, service accounts and access rules.

use allot_bus_schemas::{PredefinedRole, Refusal, Word};
use allot_gateway::bodies::SubjectType;
use serde_json::{Value, json};

use super::{
    draft::{Draft, items, plain_name, read, text},
    export::Sort,
    importer::{Importer, Made, Outcome, document},
    report::Status,
};

/// No predefined role follows these legacy ones, so their holders get a custom role of this name.
const ASSET_ADMINISTRATOR: &str = "asset-administrator";
const ASSET_PERMISSION_SETS: [&str; 3] =
    ["templatesEditAccess", "dataAndStorageReadAccess", "workloadReadAccess"];
const OTHER_ASSETS: &str =
    "changing environments, compute resources, templates and credentials alike";

/// Each with the role that takes its place, and what its holders gain by that.
const LEGACY_ROLES: [(&str, &str, &str); 11] = [
    ("l1-researcher", "ai-practitioner", "running inference"),
    ("l2-researcher", "ai-practitioner", "running inference and changing assets"),
    ("ml-engineer", "ai-practitioner", "running trainings and workspaces, and changing assets"),
    (
        "research-manager",
        "project-administrator",
        "running inference, and changing policies and credentials",
    ),
    ("data-source-administrator", "data-and-storage-administrator", "changing volumes"),
    ("data-volume-administrator", "data-and-storage-administrator", "changing data sources"),
    ("department-administrator-legacy", "department-administrator", ""),
    ("compute-resource-administrator", ASSET_ADMINISTRATOR, OTHER_ASSETS),
    ("credentials-administrator", ASSET_ADMINISTRATOR, OTHER_ASSETS),
    ("environment-administrator", ASSET_ADMINISTRATOR, OTHER_ASSETS),
    ("template-administrator", ASSET_ADMINISTRATOR, OTHER_ASSETS),
];

const NEEDS_PROVIDER: &str = "users and groups of single sign-on need an identity provider; add one as docs/operators/single-sign-on.md says";

/// One of Run:ai's own, by its name. A legacy role has `was` and `gains` too.
fn predefined(stated: &str) -> Result<Value, Refusal> {
    let name = plain_name(&stated.replace('&', " and "));
    let names = [name.as_str(), name.trim_end_matches("-legacy")];
    if let Some((_, name, gains)) = LEGACY_ROLES.iter().find(|(legacy, ..)| names.contains(legacy))
    {
        return Ok(json!({"name": name, "was": stated, "gains": gains}));
    }
    // Run:ai has no auditor, so a role of that name is a custom one.
    let role =
        PredefinedRole::from_word(&name).ok().filter(|role| *role != PredefinedRole::Auditor);
    let problem = || {
        format!(
            "Allot has no role like {stated:?}; save /api/v2/authorization/roles if it is a custom one"
        )
    };
    role.map(|role| json!({"name": role.word()})).ok_or_else(|| Refusal::not_found(problem()))
}

pub fn role(_: &mut Importer, draft: &mut Draft) -> Outcome {
    if draft.body["custom"] != true {
        draft.body = json!({});
        return predefined(&draft.object.name).map(Made::Known);
    }
    // They follow from its sets.
    draft.take("permissions");
    let sets: Vec<_> =
        items(draft.take("permissionSets")).iter().map(|set| text(&set["name"])).collect();
    if sets.is_empty() {
        return Err(Refusal::invalid(
            "it was saved without its permission sets; save /api/v2/authorization/roles",
        ));
    }
    let own = json!({
        "name": draft.name(),
        "description": draft.take("description"),
        "permissionSets": sets,
        "disabled": disabled(draft),
    });
    Ok(Made::Document(document(Sort::Role, None, &own)))
}

/// Unset otherwise, so that applying it again does not enable what has been disabled since.
fn disabled(draft: &mut Draft) -> Option<bool> {
    (draft.take_text("enabled") == "false").then_some(true)
}

pub fn user(_: &mut Importer, draft: &mut Draft) -> Outcome {
    let name = draft.take_text("username").to_lowercase();
    draft.aliases.push(name.clone());
    let sso = draft.take_text("isLocal") == "false";
    if sso {
        // It gives them again at each sign-in.
        draft.take("groups");
        draft.note(Status::ToDo, "", NEEDS_PROVIDER);
    } else {
        draft.note(
            Status::ToDo,
            "",
            "passwords are not carried over; run `allot user reset-password NAME`",
        );
    }
    Ok(Made::Document(document(
        Sort::User,
        None,
        &json!({"name": name, "sso": sso.then_some(true)}),
    )))
}

pub fn service_account(_: &mut Importer, draft: &mut Draft) -> Outcome {
    draft.aliases.extend([draft.object.name.clone(), text(&draft.body["clientId"])]);
    draft.note(
        Status::ToDo,
        "",
        "secrets are not carried over; run `allot service-account rotate-secret NAME`",
    );
    let own = json!({"name": draft.name(), "disabled": disabled(draft)});
    Ok(Made::Document(document(Sort::ServiceAccount, None, &own)))
}

pub fn rule(all: &mut Importer, draft: &mut Draft) -> Outcome {
    let (subject, role_id, role_name) =
        (draft.take("subjectId"), draft.take_text("roleId"), draft.take_text("roleName"));
    draft.object.name = format!(
        "{} as {}",
        text(&subject),
        if role_name.is_empty() { &role_id } else { &role_name }
    );
    let scope = all.scope_of(draft)?;
    let role = if all.has_seen(Sort::Role, &role_id) || role_name.is_empty() {
        all.find(Sort::Role, &role_id)?.clone()
    } else {
        predefined(&role_name)?
    };
    let subject_type =
        read(&draft.take("subjectType")).map_err(|refusal| refusal.within("subjectType"))?;
    let subject = match subject_type {
        SubjectType::App | SubjectType::ServiceAccount => {
            all.name_of(Sort::ServiceAccount, &subject)?
        }
        SubjectType::User => user_for(all, draft, &text(&subject).to_lowercase())?,
        SubjectType::Group => {
            draft.note(Status::ToDo, "", NEEDS_PROVIDER);
            text(&subject)
        }
    };
    let name = text(&role["name"]);
    if let Some((was, gains)) = role["was"].as_str().zip(role["gains"].as_str()) {
        if name == ASSET_ADMINISTRATOR {
            let own = json!({"name": name, "permissionSets": ASSET_PERMISSION_SETS});
            all.add_implied(Sort::Role, document(Sort::Role, None, &own), draft)?;
        }
        let remedy = match gains {
            "" => "nothing is needed".into(),
            gains => format!("that adds {gains}, so check who holds it"),
        };
        draft.note(Status::Changed, "", &format!("the legacy role {was} becomes {name}; {remedy}"));
    }
    Ok(Made::Document(document(
        Sort::AccessRule,
        None,
        &subject_type.rule(&subject, &name, &scope),
    )))
}

/// Run:ai lists a user of single sign-on only after their first sign-in.
fn user_for(all: &mut Importer, draft: &mut Draft, name: &str) -> Result<String, Refusal> {
    if name.contains('@') && !all.has_seen(Sort::User, name) {
        all.add_implied(
            Sort::User,
            document(Sort::User, None, &json!({"name": name, "sso": true})),
            draft,
        )?;
        let message = "its user is not in the export, and is made one of single sign-on; save /api/v1/users if they are local";
        draft.note(Status::Changed, "", message);
        draft.note(Status::ToDo, "", NEEDS_PROVIDER);
    }
    all.name_of(Sort::User, &name.into())
}
