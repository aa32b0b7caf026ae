//! Values that enter the log only sealed. The rules never hold the key: they are handed a [`Vault`].

use std::sync::Arc;

use allot_bus_schemas::{
    Entity, EntityType, Refusal, Resealed, Sealed, Values, WorkloadSpec, WorkloadSubmitted,
    change::Kind,
};
use prost::Message;

use crate::{Corrupt, State, Transaction, WorkloadId};

/// Keeps one round of resealing within a commit or two.
const RESEALED_AT_ONCE: usize = 500;

pub trait Vault: Send + Sync {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal>;
    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal>;

    /// Only the vault of a state that is stored need draw one.
    fn new_secret(&self) -> Result<String, Refusal> {
        Ok(String::new())
    }
}

/// It hides nothing, so it is only for a state that is never stored: a simulation's, or a dry run's.
pub struct Unsealed;

impl Vault for Unsealed {
    fn seal(&self, values: &Values) -> Result<Sealed, Refusal> {
        Ok(Sealed { data: values.encode_to_vec(), ..Sealed::default() })
    }

    fn open(&self, sealed: &Sealed) -> Result<Values, Refusal> {
        let values =
            Values::decode(sealed.data.as_slice()).ok().filter(|_| sealed.sender.is_empty());
        values.ok_or_else(|| Refusal::conflict("a sealed value cannot be opened here"))
    }
}

pub(crate) fn seal_any(vault: &dyn Vault, values: &Values) -> Result<Option<Sealed>, Refusal> {
    (!values.values.is_empty()).then(|| vault.seal(values)).transpose()
}

pub fn open_any(vault: &dyn Vault, sealed: Option<&Sealed>) -> Result<Values, Refusal> {
    sealed.map_or_else(|| Ok(Values::default()), |sealed| vault.open(sealed))
}

/// `holder` is the spec's field, such as `masterSpec`.
pub(crate) fn slot(holder: &str, variable: &str) -> String {
    format!("{holder}/{variable}")
}

/// Moves the values of its environment variables out.
pub(crate) fn conceal(holder: &str, spec: &mut WorkloadSpec, into: &mut Values) {
    for variable in &mut spec.environment_variables {
        if let Some(value) = variable.value.take() {
            variable.sealed = true;
            into.values.insert(slot(holder, &variable.name), value.into_bytes());
        }
    }
}

pub fn reveal(holder: &str, spec: &mut WorkloadSpec, values: &Values) {
    for variable in spec.environment_variables.iter_mut().filter(|variable| variable.sealed) {
        if let Some(value) = values.values.get(&slot(holder, &variable.name)) {
            (variable.value, variable.sealed) =
                (Some(String::from_utf8_lossy(value).into_owned()), false);
        }
    }
}

/// Each with its field's name.
pub fn holders(
    [spec, master, leader]: [&mut Option<Box<WorkloadSpec>>; 3],
) -> impl Iterator<Item = (&'static str, &mut WorkloadSpec)> {
    let all = [("spec", spec), ("masterSpec", master), ("leaderSpec", leader)];
    all.into_iter().filter_map(|(holder, spec)| Some((holder, spec.as_deref_mut()?)))
}

pub(crate) fn specs_of(
    own: &mut WorkloadSubmitted,
) -> impl Iterator<Item = (&'static str, &mut WorkloadSpec)> {
    holders([&mut own.spec, &mut own.master_spec, &mut own.leader_spec])
}

/// Each sealed value of the state, after its holder's type and id, and the login if it is a refresh token.
pub fn live(state: &State) -> impl Iterator<Item = (EntityType, u64, &str, &Sealed)> {
    let assets = state.assets.values().map(|own| (own.r#type(), own.id, "", &own.sealed));
    let workloads = state
        .workloads
        .values()
        .map(|own| (EntityType::Workload, own.id().0, "", &own.submitted.sealed));
    let provider = state
        .access
        .provider
        .iter()
        .map(|own| (EntityType::IdentityProvider, own.id, "", &own.secret));
    let logins = (state.access.logins.values()).map(|own| {
        (EntityType::User, own.actor.unwrap_or_default().id, own.login.as_str(), &own.refresh_token)
    });
    let all = provider.chain(logins).chain(assets).chain(workloads);
    all.filter_map(|(kind, id, login, sealed)| Some((kind, id, login, sealed.as_ref()?)))
}

/// Records some of the live secrets that `reseal` has a new box for. Returns whether there may be more.
pub fn reseal_some(
    tx: &mut Transaction,
    reseal: impl Fn(&Sealed) -> Option<Sealed>,
) -> Result<bool, Corrupt> {
    let event = |(kind, id, login, sealed): (EntityType, u64, &str, &Sealed)| {
        let (entity, sealed) = (Some(Entity { r#type: kind.into(), id }), Some(reseal(sealed)?));
        Some(Kind::Resealed(Resealed { entity, sealed, login: login.to_owned() }))
    };
    let due: Vec<_> = live(&tx.state).filter_map(event).take(RESEALED_AT_ONCE).collect();
    let may_be_more = due.len() == RESEALED_AT_ONCE;
    due.into_iter().try_for_each(|event| tx.emit(event)).map(|()| may_be_more)
}

pub(crate) fn apply_reseal(
    state: &mut State,
    Resealed { entity, sealed, login }: &Resealed,
) -> Result<(), Corrupt> {
    let entity = entity.unwrap_or_default();
    let place = match entity.r#type() {
        EntityType::User => {
            state.access.logins.get_mut(login).map(|own| &mut Arc::make_mut(own).refresh_token)
        }
        EntityType::IdentityProvider => {
            state.access.provider.as_mut().map(|own| &mut Arc::make_mut(own).secret)
        }
        EntityType::Workload => (state.workloads.get_mut(&WorkloadId(entity.id)))
            .map(|own| &mut Arc::make_mut(&mut Arc::make_mut(own).submitted).sealed),
        _ => state.assets.get_mut(&entity.id).map(|own| &mut Arc::make_mut(own).sealed),
    };
    place.ok_or(Corrupt::Missing("the holder of a secret", entity.id))?.clone_from(sealed);
    Ok(())
}
