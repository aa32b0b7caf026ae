//! The account's settings.

use allot_bus_schemas::{
    AccountSettings, ActionResult, Outcome, Refusal,
    change::Kind,
    units::{format_duration, parse_duration},
};

use crate::{State, Transaction, decide::result};

const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 24 * 60 * MINUTE_MS;

/// In milliseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lifetimes {
    pub token: i64,
    pub session: i64,
    pub longest_access_key: i64,
}

const DEFAULTS: Lifetimes = Lifetimes { token: 15 * MINUTE_MS, session: 7 * DAY_MS, longest_access_key: 365 * DAY_MS };

impl Lifetimes {
    pub fn of(state: &State) -> Self {
        Self::read(&state.access.settings).unwrap_or(DEFAULTS)
    }

    pub(crate) fn read(settings: &AccountSettings) -> Result<Self, Refusal> {
        let read = |text: &Option<String>, field, default, least, most| {
            let time = text.as_deref().map_or(Ok(default), parse_duration).map_err(|refusal| refusal.within(field))?;
            if !(least..=most).contains(&time) {
                let [least, most] = [least, most].map(format_duration);
                return Err(Refusal::invalid(format!("give a time from {least} to {most}")).within(field));
            }
            Ok(time)
        };
        let token = read(&settings.token_lifetime, "tokenLifetime", DEFAULTS.token, 5_000, DAY_MS)?;
        let session = read(&settings.session_lifetime, "sessionLifetime", DEFAULTS.session, token, 365 * DAY_MS)?;
        let longest_access_key = read(
            &settings.longest_access_key,
            "longestAccessKey",
            DEFAULTS.longest_access_key,
            MINUTE_MS,
            3_650 * DAY_MS,
        )?;
        Ok(Self { token, session, longest_access_key })
    }
}

/// With the defaults filled in.
pub fn effective(settings: &AccountSettings) -> AccountSettings {
    let lifetimes = Lifetimes::read(settings).unwrap_or(DEFAULTS);
    AccountSettings {
        restrict_to_creator: Some(settings.restrict_to_creator()),
        token_lifetime: Some(format_duration(lifetimes.token)),
        session_lifetime: Some(format_duration(lifetimes.session)),
        longest_access_key: Some(format_duration(lifetimes.longest_access_key)),
    }
}

/// What the settings become. What is not given keeps its value if `keep`, and otherwise returns to its default.
pub(super) fn after(state: &State, given: &AccountSettings, keep: bool) -> AccountSettings {
    let (old, given) =
        (if keep { AccountSettings::clone(&state.access.settings) } else { Default::default() }, given.clone());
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

pub(crate) fn change(tx: &mut Transaction, given: &AccountSettings, keep: bool) -> Result<ActionResult, Refusal> {
    let new = after(&tx.state, given, keep);
    Lifetimes::read(&new)?;
    let outcome = if new == *tx.state.access.settings { Outcome::Unchanged } else { Outcome::Updated };
    if outcome == Outcome::Updated {
        tx.emit(Kind::SettingsUpdated(new))?;
    }
    Ok(result("Settings", "account", 0, outcome))
}
