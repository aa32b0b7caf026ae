//! The account's settings.

use allot_bus_schemas::{
    AccountSettings, ActionResult, Outcome, Refusal,
    change::Kind,
    units::{format_duration_exactly, parse_duration},
};

use crate::{State, Transaction, outcome::result};

const MINUTE_MS: i64 = 60_000;
const DAY_MS: i64 = 24 * 60 * MINUTE_MS;

/// In milliseconds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lifetimes {
    pub token: i64,
    pub session: i64,
    pub longest_access_key: i64,
}

const DEFAULTS: Lifetimes =
    Lifetimes { token: 15 * MINUTE_MS, session: 7 * DAY_MS, longest_access_key: 365 * DAY_MS };

impl Lifetimes {
    pub fn of(state: &State) -> Self {
        Self::read(&state.access.settings).unwrap_or(DEFAULTS)
    }

    pub(crate) fn read(settings: &AccountSettings) -> Result<Self, Refusal> {
        let read = |text: &Option<String>, field, default, least, most| {
            let time = text
                .as_deref()
                .map_or(Ok(default), parse_duration)
                .map_err(|refusal| refusal.within(field))?;
            if !(least..=most).contains(&time) {
                let [least, most] = [least, most].map(format_duration_exactly);
                return Err(
                    Refusal::invalid(format!("give a time from {least} to {most}")).within(field)
                );
            }
            Ok(time)
        };
        let token = read(&settings.token_lifetime, "tokenLifetime", DEFAULTS.token, 5_000, DAY_MS)?;
        let session = read(
            &settings.session_lifetime,
            "sessionLifetime",
            DEFAULTS.session,
            token,
            365 * DAY_MS,
        )?;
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

pub(super) fn restricts_to_creator(settings: &AccountSettings) -> bool {
    settings.restrict_to_creator.unwrap_or(true)
}

/// The stated settings, each as it was written, with the defaults filled in for the others.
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

/// What the settings become. What is not given keeps its value if `keep`, and otherwise returns to its default.
pub(super) fn after(state: &State, given: &AccountSettings, keep: bool) -> AccountSettings {
    let (old, given) = (
        if keep { AccountSettings::clone(&state.access.settings) } else { Default::default() },
        given.clone(),
    );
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

pub(crate) fn change(
    tx: &mut Transaction,
    given: &AccountSettings,
    keep: bool,
) -> Result<ActionResult, Refusal> {
    let new = after(&tx.state, given, keep);
    let lifetimes = Lifetimes::read(&new)?;
    let before = Lifetimes::of(&tx.state);
    // Views fill in the defaults, so what was shown must count as no change when it comes back.
    if effective(&new) == effective(&tx.state.access.settings) {
        return Ok(result("Settings", "account", 0, Outcome::Unchanged));
    }
    tx.emit(Kind::SettingsUpdated(new))?;
    let mut result = result("Settings", "account", 0, Outcome::Updated);
    if lifetimes.longest_access_key < before.longest_access_key {
        let latest = tx.time + lifetimes.longest_access_key;
        let longer =
            tx.state.access.keys.values().filter(|key| key.key.expires_at > latest).count();
        if longer > 0 {
            result.notes.push(format!(
                "access keys that outlast the new limit: {longer}; they keep their dates until you delete them"
            ));
        }
    }
    if lifetimes.session < before.session {
        result.notes.push("sessions that have begun keep the end that they were given".into());
    }
    Ok(result)
}
