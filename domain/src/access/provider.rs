//! The account's identity provider.

use std::sync::Arc;

use allot_bus_schemas::{
    ActionResult, EntityType, Id, IdentityProvider, IdentityProviderSettings, Outcome,
    ProviderSecretSet, Refusal, SetProviderSecret, SignInMethod, change::Kind, limits::KIB,
};
use prost::Message;

use super::{Grants, Noun, Permission, Place, Provider, Sender, Verb};
use crate::{
    State, SubjectId, Transaction,
    names::{check_name, check_text},
    outcome::{result, save},
};

const SETTINGS_BYTES: usize = 8 * KIB;
const SECRET_BYTES: usize = 4 * KIB;

/// Allot sets these itself, and the sign-in's safety rests on them.
const OWN_PARAMETERS: [&str; 9] = [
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
        (&self.settings.issuer, &self.settings.client_id) == (&other.issuer, &other.client_id)
    }
}

pub(crate) fn check_form(settings: &IdentityProviderSettings) -> Result<(), Refusal> {
    check_name(&settings.name)?;
    if settings.encoded_len() > SETTINGS_BYTES {
        return Err(Refusal::too_large(format!(
            "the settings are over {} KiB; shorten them",
            SETTINGS_BYTES / KIB
        )));
    }
    let issuer = url::Url::parse(&settings.issuer)
        .ok()
        .filter(|url| url.query().is_none() && url.username().is_empty());
    let is_safe = |url: &url::Url| match url.host() {
        _ if url.scheme() != "http" => url.scheme() == "https",
        Some(url::Host::Ipv4(address)) => address.is_loopback(),
        Some(url::Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(url::Host::Domain("localhost")),
    };
    if !issuer.as_ref().is_some_and(is_safe) || settings.issuer.contains("/.well-known/") {
        let problem = "give the issuer's https address, without /.well-known/…; http will do only on loopback";
        return Err(Refusal::invalid(problem).within("issuer"));
    }
    if settings.client_id.is_empty() {
        return Err(Refusal::invalid(
            "it is missing; give the id that the provider knows Allot by",
        )
        .within("clientId"));
    }
    check_text(&settings.client_id).map_err(|refusal| refusal.within("clientId"))?;
    match settings.parameters.keys().find(|name| OWN_PARAMETERS.contains(&name.as_str())) {
        Some(name) => Err(Refusal::invalid(format!("Allot sets {name} itself; leave it out"))
            .within("parameters")),
        None => Ok(()),
    }
}

/// Whoever chooses the provider can have it vouch for any user, group and UID.
fn require_all_that_it_gives(state: &State, grants: &Grants) -> Result<(), Refusal> {
    grants.require(Permission(Noun::Users, Verb::Update), Place::ACCOUNT)?;
    let is_vouched_for =
        |id| state.access.members.get(&SubjectId(id)).is_none_or(|member| member.subject.sso);
    if grants.cover(state.access.rules.values().filter(|rule| is_vouched_for(rule.subject_id))) {
        return Ok(());
    }
    Err(Refusal::forbidden(
        "groups or single sign-on users hold permissions that you do not, and the provider decides who they are; \
         ask a system administrator",
    ))
}

fn require_local(sender: &Sender) -> Result<(), Refusal> {
    match sender.login.as_ref().map(|login| login.method()) {
        Some(SignInMethod::Sso) => Err(Refusal::conflict(
            "that would end your own session with no way back; do it as a local user",
        )),
        _ => Ok(()),
    }
}

fn find(state: &State, name: &str) -> Result<Arc<Provider>, Refusal> {
    let id = state.find(EntityType::IdentityProvider, 0, name)?;
    Ok(state.access.provider.clone().ok_or(crate::Corrupt::Missing("identity provider", id))?)
}

pub(crate) fn apply(
    tx: &mut Transaction,
    sender: &Sender,
    grants: &Grants,
    settings: &IdentityProviderSettings,
) -> Result<ActionResult, Refusal> {
    check_form(settings)?;
    require_all_that_it_gives(&tx.state, grants)?;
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
        require_local(sender)?;
        notes.push(
            "with another issuer or client, its sessions have ended and its secret is gone"
                .to_owned(),
        );
    }
    let id = old.as_ref().map_or(tx.state.next_id(), |old| old.id);
    // A provider that is deleted and created again may have another client too.
    let forgets_subjects = has_new_client || old.is_none();
    let record = |settings: &IdentityProviderSettings| {
        Box::new(IdentityProvider { id, settings: Some(settings.clone()), forgets_subjects })
    };
    let old = old.map(|old| record(&old.settings));
    let outcome = save(
        tx,
        old.as_ref(),
        record(settings),
        Kind::IdentityProviderCreated,
        Kind::IdentityProviderUpdated,
    )?;
    if outcome != Outcome::Unchanged && find(&tx.state, &settings.name)?.secret.is_none() {
        notes.push(format!(
            "if its client has a secret, give it with `allot identity-provider set-secret {}`",
            settings.name
        ));
    }
    Ok(ActionResult { notes, ..result("IdentityProvider", &settings.name, id, outcome) })
}

pub(crate) fn set_secret(
    tx: &mut Transaction,
    set: &SetProviderSecret,
) -> Result<ActionResult, Refusal> {
    let id = find(&tx.state, &set.name)?.id;
    if set.secret.as_ref().map_or(0, Message::encoded_len) > SECRET_BYTES {
        return Err(Refusal::too_large(format!(
            "it is over {} KiB; check what was given",
            SECRET_BYTES / KIB
        ))
        .within("secret"));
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
    require_all_that_it_gives(&tx.state, grants)?;
    require_local(sender)?;
    tx.emit(Kind::IdentityProviderDeleted(Id { id }))?;
    let notes =
        vec!["its sessions have ended; its users, their access keys and the rules stay".to_owned()];
    Ok(ActionResult { notes, ..result("IdentityProvider", name, id, Outcome::Deleted) })
}
