//! Parses the ways in which people name a point in the log: by its position, or by a time.

use allot_bus_schemas::{LogHead, Moment, moment::Kind, units};
use chrono::{Local, NaiveDate, NaiveDateTime, NaiveTime};

/// The placeholder that `--help` shows for a value that [`parse`] reads.
pub const VALUE_NAME: &str = "POSITION|TIME";

/// The placeholder that `--help` shows for a value that [`parse_head`] reads.
pub const HEAD_NAME: &str = "POSITION:HASH";

/// Parses a log position, a time, a date, an age such as `2h`, or `now`.
///
/// A time without a zone is local, because tables print local times. A date means its midnight.
pub fn parse(text: &str) -> Result<Moment, String> {
    let text = text.trim();
    if let Ok(position) = text.parse() {
        return Ok(Kind::Position(position).into());
    }
    let now_ms = Local::now().timestamp_millis();
    let time_ms = if text == "now" {
        now_ms
    } else if let Ok(time_ms) = units::parse_time(text) {
        time_ms
    } else if let Some(time_ms) = parse_local_time(text) {
        time_ms
    } else if let Ok(age_ms) = units::parse_duration(text.trim_end_matches("ago")) {
        now_ms - age_ms
    } else {
        return Err("give a position such as 1200, a time such as 2026-03-01T12:00:00Z, a date \
            such as 2026-03-01, or an age such as 2h"
            .into());
    };
    Ok(Kind::Time(time_ms).into())
}

/// Parses the position and hash of a commit, as `allot replay` and `allot backup` print them.
pub fn parse_head(text: &str) -> Result<LogHead, String> {
    let (position, hash) = text.trim().split_once(':').ok_or("write it as POSITION:HASH")?;
    // A position that is not a number becomes 0, which `hash` rejects with its own message.
    let head = LogHead { position: position.parse().unwrap_or(0), commit_hash: hash.to_owned() };
    head.hash().map_err(|refusal| refusal.message)?;
    Ok(head)
}

fn parse_local_time(text: &str) -> Option<i64> {
    let with_space = text.replacen('T', " ", 1);
    let time = NaiveDateTime::parse_from_str(&with_space, "%Y-%m-%d %H:%M:%S%.f")
        .or_else(|_| NaiveDateTime::parse_from_str(&with_space, "%Y-%m-%d %H:%M"))
        .or_else(|_| {
            NaiveDate::parse_from_str(text, "%Y-%m-%d").map(|date| date.and_time(NaiveTime::MIN))
        })
        .ok()?;
    Some(time.and_local_timezone(Local).earliest()?.timestamp_millis())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> i64 {
        match parse(text).unwrap().kind {
            Some(Kind::Time(time)) => time,
            other => panic!("{text} is {other:?}"),
        }
    }

    #[test]
    fn each_way_of_writing_a_moment_is_read() {
        assert_eq!(parse("12").unwrap().kind, Some(Kind::Position(12)));
        assert_eq!(time("1970-01-01T01:00:01+01:00"), 1_000);
        assert_eq!(time("2026-03-01"), time("2026-03-01 00:00"));
        assert_eq!(time("2026-03-01T12:00:30") - time("2026-03-01 12:00"), 30_000);
        for text in ["2h", "2h ago", "120m"] {
            assert_eq!((-time(text) + time("now")) / 60_000, 120, "{text}");
        }
    }

    #[test]
    fn an_ambiguous_date_is_refused() {
        assert!(["01/02/2026", "yesterday", "-5", ""].iter().all(|text| parse(text).is_err()));
    }
}
