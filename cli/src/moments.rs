//! Positions and times as people type them.

use allot_bus_schemas::{LogHead, Moment, moment::Kind, units};
use chrono::{Local, NaiveDate, NaiveDateTime, NaiveTime};

pub const VALUE_NAME: &str = "POSITION|TIME";
pub const HEAD_NAME: &str = "POSITION:HASH";

/// A date or a time without a zone is local, as the tables print them. A date alone is its first moment.
pub fn parse(text: &str) -> Result<Moment, String> {
    let text = text.trim();
    if let Ok(position) = text.parse() {
        return Ok(Kind::Position(position).into());
    }
    let now = Local::now().timestamp_millis();
    let ago =
        || units::parse_duration(text.trim_end_matches("ago")).ok().map(|duration| now - duration);
    let time = if text == "now" {
        Some(now)
    } else {
        units::parse_time(text).ok().or_else(|| local(text)).or_else(ago)
    };
    time.map(|time| Kind::Time(time).into()).ok_or_else(|| {
        "give a position such as 1200, a time such as 2026-03-01T12:00:00Z, a date such as 2026-03-01, or an age such as 2h".into()
    })
}

pub fn parse_head(text: &str) -> Result<LogHead, String> {
    let (position, hash) = text.trim().split_once(':').ok_or("write it as POSITION:HASH")?;
    let head = LogHead { position: position.parse().unwrap_or(0), commit_hash: hash.to_owned() };
    head.hash().map(|_| head).map_err(|refusal| refusal.message)
}

fn local(text: &str) -> Option<i64> {
    let spaced = text.replacen('T', " ", 1);
    let timed = ["%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%d %H:%M"]
        .iter()
        .find_map(|form| NaiveDateTime::parse_from_str(&spaced, form).ok());
    let time = timed.or_else(|| {
        Some(NaiveDate::parse_from_str(text, "%Y-%m-%d").ok()?.and_time(NaiveTime::MIN))
    })?;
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
