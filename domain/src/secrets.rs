//! Secret values, which enter the log only in sealed (encrypted) form.
//!
//! This crate never holds the key. It is handed a [`Vault`], which seals (encrypts) values into a
//! *box*, a [`Sealed`], and opens (decrypts) such a box. The environment variables of a workload or
//! an asset are *concealed*: their values move out of the spec into one sealed box that is stored
//! beside it, and are *revealed* from there when needed. When the key changes, every secret in the
//! live state is resealed under the new key.

use std::sync::Arc;

use allot_bus_schemas::{
    Entity, EntityType, Refusal, Resealed, Sealed, Values, WorkloadSpec, WorkloadSubmitted,
    change::Kind,
};
use prost::Message;

use crate::{Corrupt, State, Transaction, WorkloadId, role};

/// This limit keeps one round of resealing within a commit or two.
const MAX_RESEALED_PER_ROUND: usize = 500;

pub trait Vault: Send + Sync {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal>;
    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal>;

    /// Generates a random secret. A vault whose state is never stored may return an empty one.
    fn new_secret(&self) -> Result<String, Refusal> {
        Ok(String::new())
    }
}

/// A vault that hides nothing. It is only for a state that is never stored, such as a simulation's
/// or a dry run's.
pub struct Unsealed;

impl Vault for Unsealed {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal> {
        Ok(Sealed { data: values.encode_to_vec(), ..Sealed::default() })
    }

    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal> {
        // A box whose field `sender` is set was sealed by a real vault.
        match Values::decode(sealed.data.as_slice()) {
            Ok(values) if sealed.sender.is_empty() => Ok(values),
            _ => Err(Refusal::conflict("a sealed value cannot be opened here")),
        }
    }
}

/// Seals the values, or returns `None` if there are none.
pub(crate) fn seal_any(vault: &dyn Vault, values: &Values) -> Result<Option<Sealed>, Refusal> {
    if values.values.is_empty() {
        return Ok(None);
    }
    vault.seal(values).map(Some)
}

/// Opens the box, or returns no values if there is no box.
pub fn open_any(vault: &dyn Vault, sealed: Option<&Sealed>) -> Result<Values, Refusal> {
    match sealed {
        Some(sealed) => vault.open(sealed),
        None => Ok(Values::default()),
    }
}

/// Returns the key under which a variable's value is sealed. `holder` is the field that holds the
/// variable's spec, such as `masterSpec`.
pub(crate) fn slot(holder: &str, variable: &str) -> String {
    format!("{holder}/{variable}")
}

/// Moves the values of the spec's environment variables into `values`.
pub(crate) fn conceal(holder: &str, spec: &mut WorkloadSpec, values: &mut Values) {
    for variable in &mut spec.environment_variables {
        if let Some(value) = variable.value.take() {
            variable.sealed = true;
            values.values.insert(slot(holder, &variable.name), value.into_bytes());
        }
    }
}

/// Reverses [`conceal`].
pub fn reveal(holder: &str, spec: &mut WorkloadSpec, values: &Values) {
    for variable in spec.environment_variables.iter_mut().filter(|variable| variable.sealed) {
        if let Some(value) = values.values.get(&slot(holder, &variable.name)) {
            variable.value = Some(String::from_utf8_lossy(value).into_owned());
            variable.sealed = false;
        }
    }
}

/// Returns a copy of a workload's event, with the variables of all its specs revealed.
pub(crate) fn reveal_all(submitted: &WorkloadSubmitted, values: &Values) -> WorkloadSubmitted {
    let mut revealed = submitted.clone();
    for (holder, spec) in specs_of(&mut revealed) {
        reveal(holder, spec, values);
    }
    revealed
}

/// Takes the workers', the master's and the leader's spec, in that order. Returns those that are
/// present, each with the name of the field that holds it.
pub fn holders(
    specs: [&mut Option<Box<WorkloadSpec>>; 3],
) -> impl Iterator<Item = (&'static str, &mut WorkloadSpec)> {
    role::specs_mut(specs).map(|(role, spec)| (role.holder(), spec))
}

pub(crate) fn specs_of(
    submitted: &mut WorkloadSubmitted,
) -> impl Iterator<Item = (&'static str, &mut WorkloadSpec)> {
    holders([&mut submitted.spec, &mut submitted.master_spec, &mut submitted.leader_spec])
}

/// Returns each sealed box in the state, as the type and id of the object that owns it, a login (a
/// session's public key), and the box. The login is empty unless the box holds that login's refresh
/// token.
pub fn live(state: &State) -> impl Iterator<Item = (EntityType, u64, &str, &Sealed)> {
    let provider = state.access.provider.iter();
    let provider_secret =
        provider.map(|provider| (EntityType::IdentityProvider, provider.id, "", &provider.secret));
    let refresh_tokens = state.access.logins.values().map(|login| {
        let user_id = login.actor.unwrap_or_default().id;
        (EntityType::User, user_id, login.login.as_str(), &login.refresh_token)
    });
    let assets = state.assets.values().map(|asset| (asset.r#type(), asset.id, "", &asset.sealed));
    let workloads = state
        .workloads
        .values()
        .map(|workload| (EntityType::Workload, workload.id().0, "", &workload.submitted.sealed));
    let all = provider_secret.chain(refresh_tokens).chain(assets).chain(workloads);
    all.filter_map(|(kind, id, login, sealed)| Some((kind, id, login, sealed.as_ref()?)))
}

/// Records one round of resealing. `reseal` returns a new box for each one that needs replacing.
/// The result says whether another round may be needed.
pub fn reseal_some(
    tx: &mut Transaction,
    reseal: impl Fn(&Sealed) -> Option<Sealed>,
) -> Result<bool, Corrupt> {
    let events: Vec<_> = live(&tx.state)
        .filter_map(|(kind, id, login, sealed)| {
            Some(Resealed {
                entity: Some(Entity { r#type: kind.into(), id }),
                sealed: Some(reseal(sealed)?),
                login: login.to_owned(),
            })
        })
        .take(MAX_RESEALED_PER_ROUND)
        .collect();
    let may_be_more = events.len() == MAX_RESEALED_PER_ROUND;
    for event in events {
        tx.emit(Kind::Resealed(event))?;
    }
    Ok(may_be_more)
}

pub(crate) fn apply_reseal(state: &mut State, resealed: &Resealed) -> Result<(), Corrupt> {
    let owner = resealed.entity.unwrap_or_default();
    let stored = stored_box(state, owner, &resealed.login)
        .ok_or(Corrupt::Missing("the holder of a secret", owner.id))?;
    stored.clone_from(&resealed.sealed);
    Ok(())
}

/// Finds where the state keeps one of the boxes that [`live`] lists.
fn stored_box<'a>(
    state: &'a mut State,
    owner: Entity,
    login: &str,
) -> Option<&'a mut Option<Sealed>> {
    Some(match owner.r#type() {
        EntityType::User => &mut Arc::make_mut(state.access.logins.get_mut(login)?).refresh_token,
        EntityType::IdentityProvider => &mut Arc::make_mut(state.access.provider.as_mut()?).secret,
        EntityType::Workload => {
            let workload = Arc::make_mut(state.workloads.get_mut(&WorkloadId(owner.id))?);
            &mut Arc::make_mut(&mut workload.submitted).sealed
        }
        _ => &mut Arc::make_mut(state.assets.get_mut(&owner.id)?).sealed,
    })
}
