//! Parsers for flag values that several commands share.

use allot_bus_schemas::{Word, units};
use clap::builder::NonEmptyStringValueParser;

/// Rejects an empty name, which the cluster would read as "no filter" or "the default".
pub fn non_empty() -> NonEmptyStringValueParser {
    NonEmptyStringValueParser::new()
}

/// Parses the name of an enum value, such as `very-high`.
pub fn word<W: Word>(text: &str) -> Result<W, String> {
    W::from_word(text)
}

pub fn key_value(text: &str) -> Result<(String, String), String> {
    match text.split_once('=') {
        Some((key, value)) => Ok((key.to_owned(), value.to_owned())),
        None => Err("write it as KEY=VALUE".into()),
    }
}

/// Parses a duration with a unit, such as `2m`, into seconds.
pub fn seconds(text: &str) -> Result<u32, String> {
    units::parse_seconds(text).map_err(|refusal| refusal.message)
}

/// Parses a plain number of seconds, or a duration with a unit. Use it only for flags whose name
/// ends in `-seconds`, where a plain number is not ambiguous.
pub fn seconds_or_duration(text: &str) -> Result<u32, String> {
    text.parse().or_else(|_| seconds(text))
}

/// Like [`seconds`], but rejects zero, which the cluster would read as "use the default".
pub fn positive_seconds(text: &str) -> Result<u32, String> {
    match seconds(text)? {
        0 => Err("give at least 1s".into()),
        seconds => Ok(seconds),
    }
}

/// Returns `None` if no flag changed `value` from its default, so that a group of fields that the
/// user did not mention is left out of the request.
pub fn if_specified<T: Default + PartialEq>(value: T) -> Option<T> {
    if value == T::default() { None } else { Some(value) }
}
