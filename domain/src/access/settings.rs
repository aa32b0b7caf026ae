//! The account's settings: how long tokens, sessions and access keys last, and whether only a
//! workload's creator may change it.

use std::ops::RangeInclusive;

use allot_bus_schemas::{
    AccountSettings, ActionResult, Outcome, Refusal,
    change::Kind,
    units::{format_duration_exactly, parse_duration},
};

use crate::{State, Transaction, outcome::result};

const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 24 * 60 * MINUTE_MS;
const YEAR_MS: i64 = 365 * DAY_MS;
const MIN_TOKEN_MS: i64 = 5_000;

/// The parsed lifetimes, in milliseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lifetimes {
    /// How long a user's JWT lasts before it has to be renewed.
    pub token: i64,
    /// How long a user stays signed in.
    pub session: i64,
    /// The longest lifetime that a new access key may have.
    pub longest_access_key: i64,
}

const DEFAULTS: Lifetimes =
    Lifetimes { token: 15 * MINUTE_MS, session: 7 * DAY_MS, longest_access_key: YEAR_MS };

impl Lifetimes {
    pub fn of(state: &State) -> Self {
        // Settings are checked before they are stored, so reading them again does not fail.
        Self::read(&state.access.settings).unwrap_or(DEFAULTS)
    }

    pub(crate) fn read(settings: &AccountSettings) -> Result<Self, Refusal> {
        let token = read_duration(&settings.token_lifetime, DEFAULTS.token, MIN_TOKEN_MS..=DAY_MS)
            .map_err(|refusal| refusal.within("tokenLifetime"))?;
        let session = read_duration(&settings.session_lifetime, DEFAULTS.session, token..=YEAR_MS)
            .map_err(|refusal| refusal.within("sessionLifetime"))?;
        let longest_access_key = read_duration(
            &settings.longest_access_key,
            DEFAULTS.longest_access_key,
            MINUTE_MS..=10 * YEAR_MS,
        )
        .map_err(|refusal| refusal.within("longestAccessKey"))?;
        Ok(Self { token, session, longest_access_key })
    }
}

fn read_duration(
    text: &Option<String>,
    default_ms: i64,
    allowed_ms: RangeInclusive<i64>,
) -> Result<i64, Refusal> {
    let duration_ms = text.as_deref().map_or(Ok(default_ms), parse_duration)?;
    if !allowed_ms.contains(&duration_ms) {
        let min = format_duration_exactly(*allowed_ms.start());
        let max = format_duration_exactly(*allowed_ms.end());
        return Err(Refusal::invalid(format!("give a time from {min} to {max}")));
    }
    Ok(duration_ms)
}

pub(super) fn restricts_to_creator(settings: &AccountSettings) -> bool {
    settings.restrict_to_creator.unwrap_or(true)
}

/// Fills in the defaults for display. Specified durations keep the spelling they were given.
pub fn effective(settings: &AccountSettings) -> AccountSettings {
    let or_default = |text: &Option<String>, default| {
        text.clone().or_else(|| Some(format_duration_exactly(default)))
    };
    AccountSettings {
        restrict_to_creator: Some(restricts_to_creator(settings)),
        token_lifetime: or_default(&settings.token_lifetime, DEFAULTS.token),
        session_lifetime: or_default(&settings.session_lifetime, DEFAULTS.session),
        longest_access_key: or_default(&settings.longest_access_key, DEFAULTS.longest_access_key),
    }
}

/// Returns the current settings, with the fields that `given` specifies replaced.
pub(super) fn merged(state: &State, given: &AccountSettings) -> AccountSettings {
    let old = AccountSettings::clone(&state.access.settings);
    let given = given.clone();
    AccountSettings {
        restrict_to_creator: given.restrict_to_creator.or(old.restrict_to_creator),
        token_lifetime: given.token_lifetime.or(old.token_lifetime),
        session_lifetime: given.session_lifetime.or(old.session_lifetime),
        longest_access_key: given.longest_access_key.or(old.longest_access_key),
    }
}

pub(super) fn changes_lifetimes(state: &State, new: &AccountSettings) -> bool {
    Lifetimes::read(new).is_ok_and(|new| new != Lifetimes::of(state))
}

/// Changes the settings that `given` specifies, and keeps the others.
pub(crate) fn update(
    tx: &mut Transaction,
    given: &AccountSettings,
) -> Result<ActionResult, Refusal> {
    let new = merged(&tx.state, given);
    apply(tx, &new)
}

/// Replaces all the settings. Those that `new` leaves out return to their defaults.
pub(crate) fn apply(tx: &mut Transaction, new: &AccountSettings) -> Result<ActionResult, Refusal> {
    let lifetimes = Lifetimes::read(new)?;
    let before = Lifetimes::of(&tx.state);
    // Queries show the settings with the defaults filled in, so applying what a query showed must
    // count as no change.
    if effective(new) == effective(&tx.state.access.settings) {
        return Ok(result("Settings", "account", 0, Outcome::Unchanged));
    }
    tx.emit(Kind::SettingsUpdated(new.clone()))?;
    let mut result = result("Settings", "account", 0, Outcome::Updated);
    if lifetimes.longest_access_key < before.longest_access_key {
        let latest_expiry = tx.time + lifetimes.longest_access_key;
        let keys = tx.state.access.keys.values();
        let count = keys.filter(|stored| stored.key.expires_at > latest_expiry).count();
        if count > 0 {
            result.notes.push(format!(
                "access keys that outlast the new limit: {count}; they keep their dates until you \
                 delete them"
            ));
        }
    }
    if lifetimes.session < before.session {
        result.notes.push("sessions that have begun keep the end that they were given".into());
    }
    Ok(result)
}
