//! Configuring the account's OpenID Connect identity provider. An account has at most one.

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, EntityType, Id, IdentityProvider, IdentityProviderSettings, Outcome,
    ProviderSecretSet, Refusal, SetProviderSecret, SignInMethod, change::Kind, limits::KIB,
};
use prost::Message;
use url::{Host, Url};

use super::{Grants, Noun, Permission, Place, Provider, Sender, Verb};
use crate::{
    Corrupt, State, SubjectId, Transaction,
    names::{check_name, check_text},
    outcome::{result, save},
};

const MAX_SETTINGS_BYTES: usize = 8 * KIB;
const MAX_SECRET_BYTES: usize = 4 * KIB;

/// The parameters of the authorization request that Allot sets itself. The security of a sign-in
/// depends on them, so the settings cannot override them.
const RESERVED_PARAMETERS: [&str; 9] = [
    "client_id",
    "code_challenge",
    "code_challenge_method",
    "nonce",
    "redirect_uri",
    "response_mode",
    "response_type",
    "scope",
    "state",
];

impl Provider {
    pub fn is_same_client(&self, other: &IdentityProviderSettings) -> bool {
        self.settings.issuer == other.issuer && self.settings.client_id == other.client_id
    }
}

/// Makes the checks that need no state.
pub(crate) fn check_form(settings: &IdentityProviderSettings) -> Result<(), Refusal> {
    check_name(&settings.name)?;
    if settings.encoded_len() > MAX_SETTINGS_BYTES {
        return Err(Refusal::too_large(format!(
            "the settings are over {} KiB; shorten them",
            MAX_SETTINGS_BYTES / KIB
        )));
    }
    if !is_valid_issuer(&settings.issuer) {
        let problem = "give the issuer's https address, without /.well-known/…; http will do only \
                       on loopback";
        return Err(Refusal::invalid(problem).within("issuer"));
    }
    if settings.client_id.is_empty() {
        return Err(Refusal::invalid(
            "it is missing; give the id that the provider knows Allot by",
        )
        .within("clientId"));
    }
    check_text(&settings.client_id).map_err(|refusal| refusal.within("clientId"))?;
    for name in settings.parameters.keys() {
        if RESERVED_PARAMETERS.contains(&name.as_str()) {
            let problem = format!("Allot sets {name} itself; leave it out");
            return Err(Refusal::invalid(problem).within("parameters"));
        }
    }
    Ok(())
}

fn is_valid_issuer(issuer: &str) -> bool {
    let Ok(url) = Url::parse(issuer) else { return false };
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    };
    let is_secure = url.scheme() == "https" || (url.scheme() == "http" && is_loopback);
    is_secure
        && url.query().is_none()
        && url.username().is_empty()
        && !issuer.contains("/.well-known/")
}

/// Whoever chooses the provider can make it vouch for any single sign-on user, any group and any
/// UID. The caller must therefore already hold every permission that those identities could give.
fn require_permissions_of_sso(state: &State, grants: &Grants) -> Result<(), Refusal> {
    grants.require(Permission(Noun::Users, Verb::Update), Place::ACCOUNT)?;
    let sso_rules = state.access.rules.values().filter(|rule| {
        // A rule that names no member is a group's.
        let member = state.access.members.get(&SubjectId(rule.subject_id));
        member.is_none_or(|member| member.subject.sso)
    });
    if grants.cover(sso_rules) {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "groups or single sign-on users hold permissions that you do not, and the provider decides \
         who they are; ask a system administrator",
    ))
}

/// Refuses a sender who signed in through the provider, for a change that ends all such sessions.
fn require_local_login(sender: &Sender) -> Result<(), Refusal> {
    if sender.login.as_ref().is_some_and(|login| login.method() == SignInMethod::Sso) {
        return Err(Refusal::conflict(
            "that would end your own session with no way back; do it as a local user",
        ));
    }
    Ok(())
}

fn find(state: &State, name: &str) -> Result<Arc<Provider>, Refusal> {
    let id = state.find(EntityType::IdentityProvider, 0, name)?;
    Ok(state.access.provider.clone().ok_or(Corrupt::Missing("identity provider", id))?)
}

pub(crate) fn apply(
    tx: &mut Transaction,
    sender: &Sender,
    grants: &Grants,
    settings: &IdentityProviderSettings,
) -> Result<ActionResult, Refusal> {
    check_form(settings)?;
    require_permissions_of_sso(&tx.state, grants)?;
    let old = tx.state.access.provider.clone();
    if let Some(other) = old.as_ref().filter(|old| old.settings.name != settings.name) {
        let other = &other.settings.name;
        return Err(Refusal::conflict(format!(
            "an account has one identity provider; change {other}, or delete it first"
        )));
    }
    let mut notes = Vec::new();
    let has_new_client = old.as_ref().is_some_and(|old| !old.is_same_client(settings));
    if has_new_client {
        require_local_login(sender)?;
        notes.push(
            "with another issuer or client, its sessions have ended and its secret is gone"
                .to_owned(),
        );
    }
    let id = old.as_ref().map_or(tx.state.next_id(), |old| old.id);
    // A provider may give a user a different subject id for each client, so the stored ids are
    // forgotten when the client changes. They are also forgotten when a provider is created,
    // because it may replace a deleted one.
    let forgets_subjects = has_new_client || old.is_none();
    let record = |settings: &IdentityProviderSettings| {
        Box::new(IdentityProvider { id, settings: Some(settings.clone()), forgets_subjects })
    };
    let old = old.map(|old| record(&old.settings));
    let new = record(settings);
    let outcome =
        save(tx, old.as_ref(), new, Kind::IdentityProviderCreated, Kind::IdentityProviderUpdated)?;
    if outcome != Outcome::Unchanged && find(&tx.state, &settings.name)?.secret.is_none() {
        notes.push(format!(
            "if its client has a secret, give it with `allot identity-provider set-secret {}`",
            settings.name
        ));
    }
    Ok(ActionResult { notes, ..result("IdentityProvider", &settings.name, id, outcome) })
}

/// Stores the provider's client secret, which arrives already sealed (encrypted for the control
/// service).
pub(crate) fn set_secret(
    tx: &mut Transaction,
    set: &SetProviderSecret,
) -> Result<ActionResult, Refusal> {
    let id = find(&tx.state, &set.name)?.id;
    if set.secret.as_ref().map_or(0, Message::encoded_len) > MAX_SECRET_BYTES {
        let problem = format!("it is over {} KiB; check what was given", MAX_SECRET_BYTES / KIB);
        return Err(Refusal::too_large(problem).within("secret"));
    }
    tx.emit(Kind::ProviderSecretSet(ProviderSecretSet { id, secret: set.secret.clone() }))?;
    Ok(result("IdentityProvider", &set.name, id, Outcome::Updated))
}

pub(crate) fn delete(
    tx: &mut Transaction,
    sender: &Sender,
    grants: &Grants,
    name: &str,
) -> Result<ActionResult, Refusal> {
    let id = find(&tx.state, name)?.id;
    require_permissions_of_sso(&tx.state, grants)?;
    require_local_login(sender)?;
    tx.emit(Kind::IdentityProviderDeleted(Id { id }))?;
    let notes =
        vec!["its sessions have ended; its users, their access keys and the rules stay".to_owned()];
    Ok(ActionResult { notes, ..result("IdentityProvider", name, id, Outcome::Deleted) })
}
