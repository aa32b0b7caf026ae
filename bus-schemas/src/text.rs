//! Keeping users' text as text.

/// Spells out the characters that would steer a terminal.
pub fn printable(text: &str) -> String {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().fold(String::with_capacity(text.len()), |mut printable, c| {
        if steers(c) {
            printable.extend(c.escape_default())
        } else {
            printable.push(c)
        }
        printable
    })
}

/// A spreadsheet would run text that starts like a formula, so that gets an apostrophe in front.
pub fn for_spreadsheet(text: &str) -> String {
    let mark = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{mark}{}", printable(text))
}
