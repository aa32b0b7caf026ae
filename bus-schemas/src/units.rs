//! Converting between the integers that Allot counts in, and sizes, durations, times and decimals
//! as people write them.
//!
//! Quantities are floating-point numbers only at this boundary. All accounting is in integers.

use std::time::Duration;

use chrono::{DateTime, SecondsFormat};

use crate::Refusal;

/// GPUs are counted in millionths.
pub const GPU: u64 = 1_000_000;

/// CPU cores are counted in thousandths.
pub const CORE: u64 = 1_000;

/// The largest size that is accepted. It is low enough that sums cannot overflow.
pub const MAX_BYTES: u64 = 1 << 60;

/// Nothing runs in less memory than this, so a smaller size must have lost its unit, as when `32`
/// is written for `32Gi`.
pub const MIN_MEMORY_BYTES: u64 = 1_000_000;

/// The largest count of GPUs or cores, and the largest weight, that is accepted.
const MAX_UNITS: f64 = 1e9;

/// The longest duration that is accepted, which is ten years.
const MAX_DURATION: Duration = Duration::from_secs(10 * 366 * 86_400);

/// The prefixes of sizes. The first is for the first power of 1000 or 1024, and so on.
const PREFIXES: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// Converts a decimal to a whole number of `1 / per_unit`, so that 0.1 and 0.2 add up to 0.3.
pub fn from_decimal(number: f64, per_unit: u64) -> Result<u64, Refusal> {
    if !(0.0..=MAX_UNITS).contains(&number) {
        return Err(Refusal::invalid(format!(
            "{number} is out of range; give a number from 0 to {MAX_UNITS}"
        )));
    }
    let scaled = (number * per_unit as f64).round() as u64;
    if scaled == 0 && number > 0.0 {
        return Err(Refusal::invalid(format!(
            "{number} is too small; the least is {}",
            to_decimal(1_u64, per_unit)
        )));
    }
    Ok(scaled)
}

/// Undoes [`from_decimal`].
pub fn to_decimal(amount: impl Into<u128>, per_unit: u64) -> f64 {
    amount.into() as f64 / per_unit as f64
}

/// Formats a number for display, with at most three decimals and no trailing zeros.
pub fn format_decimal(number: f64) -> String {
    format!("{number:.3}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// Reads `16G`, `16 GB` (decimal), `16Gi`, `16GiB` (binary) or a plain number of bytes.
pub fn parse_bytes(text: &str) -> Result<u64, Refusal> {
    let unreadable =
        || Refusal::invalid(format!("{text:?} is not a size; write it like 500M, 16G or 16Gi"));
    let trimmed = text.trim();
    let number = trimmed.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = &trimmed[number.len()..];
    // To Kubernetes `100m` is a tenth of a byte, and to Docker it is 100 MiB.
    if unit == "m" {
        return Err(Refusal::invalid(format!(
            "{text:?} is ambiguous; write {number}M or {number}Mi"
        )));
    }
    let unit = unit.to_ascii_uppercase();
    let unit = unit.strip_suffix('B').unwrap_or(&unit);
    let (base, prefix) = match unit.strip_suffix('I') {
        Some(prefix) => (1024_u64, prefix),
        None => (1000, unit),
    };
    let power = match PREFIXES.iter().position(|known| prefix == known.to_string()) {
        Some(index) => index as u32 + 1,
        None if unit.is_empty() => 0,
        None => return Err(unreadable()),
    };
    let number = number.trim_end();
    let multiplier = base.pow(power);
    // A whole number is not parsed as a float, which would lose the low digits of a large one.
    let bytes = if let Ok(whole) = number.parse::<u64>() {
        whole.saturating_mul(multiplier)
    } else if let Ok(decimal) = number.parse::<f64>()
        && decimal >= 0.0
    {
        (decimal * multiplier as f64).round() as u64
    } else {
        return Err(unreadable());
    };
    if bytes > MAX_BYTES {
        return Err(Refusal::invalid(format!("{text:?} is too large; the most is 1024Pi")));
    }
    Ok(bytes)
}

/// Like [`parse_bytes`], for an amount of memory that a user is setting. It refuses an amount below
/// [`MIN_MEMORY_BYTES`], except for zero.
pub fn parse_memory(text: &str) -> Result<u64, Refusal> {
    let bytes = parse_bytes(text)?;
    // A fraction of a byte has been rounded to zero, so only the text tells if zero was written.
    let is_zero = !text.contains(|digit| ('1'..='9').contains(&digit));
    if bytes < MIN_MEMORY_BYTES && !is_zero {
        return Err(Refusal::invalid(format!(
            "{:?} is less than a megabyte, which is too little to be meant; give a unit, as in \
             512Mi or 32Gi",
            text.trim()
        )));
    }
    Ok(bytes)
}

/// Formats a size in the largest unit that loses nothing, so that a setting reads back the same.
pub fn format_bytes_exactly(bytes: u64) -> String {
    for (power, prefix) in (1..PREFIXES.len() as u32 + 1).zip(PREFIXES).rev() {
        for (unit, suffix) in [(1024_u64.pow(power), "i"), (1000_u64.pow(power), "")] {
            if bytes > 0 && bytes.is_multiple_of(unit) {
                return format!("{}{prefix}{suffix}", bytes / unit);
            }
        }
    }
    bytes.to_string()
}

/// Formats a size for display, in the largest binary unit that leaves a number of at least 1.
pub fn format_bytes(bytes: impl Into<u128>) -> String {
    let bytes = bytes.into();
    let Some(power) = (1..=PREFIXES.len()).rev().find(|power| bytes >> (10 * power) > 0) else {
        return bytes.to_string();
    };
    let number = format_decimal(to_decimal(bytes, 1 << (10 * power)));
    format!("{number}{}i", PREFIXES[power - 1])
}

/// Reads `90s`, `10m`, `1h30m` or `7d` as milliseconds.
pub fn parse_duration(text: &str) -> Result<i64, Refusal> {
    let trimmed = text.trim();
    if trimmed.parse::<f64>().is_ok_and(|number| number > 0.0 && number.is_finite()) {
        return Err(Refusal::invalid(format!(
            "{trimmed} has no unit; write {trimmed}s, {trimmed}m, {trimmed}h or {trimmed}d"
        )));
    }
    // Without lowercasing, the parser would read `5M` as five months.
    match humantime::parse_duration(&trimmed.to_ascii_lowercase()) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration.as_millis() as i64),
        _ => Err(Refusal::invalid(format!(
            "{text:?} is not a duration of ten years or less; write it like 90s, 10m, 2h or 7d"
        ))),
    }
}

/// Like [`parse_duration`], for a value that is kept in whole seconds. It refuses a duration that
/// would have to be rounded.
pub fn parse_seconds(text: &str) -> Result<u32, Refusal> {
    let milliseconds = parse_duration(text)?;
    if milliseconds % 1000 != 0 {
        return Err(Refusal::invalid(format!(
            "{text:?} has a fraction of a second; give whole seconds"
        )));
    }
    // The maximum of ten years fits in 32 bits of seconds.
    Ok((milliseconds / 1000) as u32)
}

/// Formats a duration with every unit that it needs, so that a setting reads back the same.
pub fn format_duration_exactly(milliseconds: i64) -> String {
    let mut text = String::new();
    let mut rest = milliseconds.max(0);
    for (unit_ms, unit) in
        [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")]
    {
        if rest >= unit_ms {
            text += &format!("{}{unit}", rest / unit_ms);
            rest %= unit_ms;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

/// Formats a duration for display, in its two largest units.
pub fn format_duration(milliseconds: i64) -> String {
    match milliseconds.max(0) / 1000 {
        seconds @ 86_400.. => two_units(seconds / 86_400, 'd', seconds % 86_400 / 3600, 'h'),
        seconds @ 3600.. => two_units(seconds / 3600, 'h', seconds % 3600 / 60, 'm'),
        seconds @ 60.. => two_units(seconds / 60, 'm', seconds % 60, 's'),
        seconds => format!("{seconds}s"),
    }
}

fn two_units(large: i64, large_unit: char, small: i64, small_unit: char) -> String {
    if small == 0 {
        format!("{large}{large_unit}")
    } else {
        format!("{large}{large_unit}{small}{small_unit}")
    }
}

/// Reads RFC 3339 as milliseconds since the Unix epoch.
pub fn parse_time(text: &str) -> Result<i64, Refusal> {
    DateTime::parse_from_rfc3339(text).map(|time| time.timestamp_millis()).map_err(|_| {
        Refusal::invalid(format!("{text:?} is not a time; write it like 2026-03-01T12:00:00Z"))
    })
}

/// Formats milliseconds since the Unix epoch as RFC 3339.
pub fn format_time(milliseconds: i64) -> String {
    // A time outside the calendar's range is shown as the epoch, so that the rest can be printed.
    DateTime::from_timestamp_millis(milliseconds)
        .unwrap_or_default()
        .to_rfc3339_opts(SecondsFormat::Millis, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_reads_the_same_however_it_is_spelled() {
        for text in ["16G", "16GB", "16 G", " 16 gb ", "16000M", "16000000000", "0.016T", "16e9"] {
            assert_eq!(parse_bytes(text), Ok(16_000_000_000), "{text}");
        }
        for text in ["16Gi", "16GiB", "16 gib", "16384Mi"] {
            assert_eq!(parse_bytes(text), Ok(16 << 30), "{text}");
        }
    }

    #[test]
    fn what_is_not_a_size_is_refused() {
        for text in
            ["", "G", "-1G", "1,5G", "16X", "16i", "100m", "NaN", "inf", "99999999999999999999P"]
        {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn decimals_add_up_exactly() {
        let [tenth, fifth, sum] = [0.1, 0.2, 0.3].map(|number| from_decimal(number, GPU).unwrap());
        assert_eq!(tenth + fifth, sum);
        for number in [-0.5, f64::NAN, f64::INFINITY, 1e-9] {
            assert!(from_decimal(number, GPU).is_err(), "{number}");
        }
    }

    #[test]
    fn a_capital_m_is_minutes() {
        assert_eq!(parse_duration("5M"), Ok(300_000));
        assert_eq!(format_duration(parse_duration("1h30m").unwrap()), "1h30m");
        assert!(parse_duration("300").is_err());
    }

    #[test]
    fn a_value_that_would_have_to_be_guessed_or_rounded_is_refused() {
        for text in ["32", "0.4", "512K", "999999"] {
            assert!(parse_memory(text).is_err(), "{text}");
        }
        assert_eq!(
            ["0", "0Mi", "1M", "2000000"].map(parse_memory),
            [0, 0, 1_000_000, 2_000_000].map(Ok)
        );
        assert!(["90", "1.5", "1500ms"].into_iter().all(|text| parse_seconds(text).is_err()));
        assert_eq!(["0s", "90s", "1h"].map(parse_seconds), [0, 90, 3600].map(Ok));
    }

    #[test]
    fn what_is_printed_exactly_reads_back_the_same() {
        for text in ["0s", "250ms", "1d30m", "3d4h5m6s7ms"] {
            assert_eq!(format_duration_exactly(parse_duration(text).unwrap()), text);
        }
        for text in ["0", "1500Gi", "16G", "1Ti", "1234567"] {
            assert_eq!(format_bytes_exactly(parse_bytes(text).unwrap()), text);
        }
    }

    #[test]
    fn amounts_print_briefly() {
        assert_eq!([0.0, 10.0, 0.25].map(format_decimal), ["0", "10", "0.25"]);
        assert_eq!([0_u64, 1536, 80 << 30].map(format_bytes), ["0", "1.5Ki", "80Gi"]);
    }
}
