//! Escaping text that users control, so that terminals and spreadsheets do not act on it.

/// Escapes the characters that would control a terminal, or change the direction of its text.
pub fn printable(text: &str) -> String {
    let mut printable = String::with_capacity(text.len());
    for character in text.chars() {
        let is_bidi_control =
            matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if character.is_control() || is_bidi_control {
            printable.extend(character.escape_default());
        } else {
            printable.push(character);
        }
    }
    printable
}

/// Like [`printable`], but puts an apostrophe before text that a spreadsheet would run as a
/// formula.
pub fn for_spreadsheet(text: &str) -> String {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let prefix = if is_formula { "'" } else { "" };
    format!("{prefix}{}", printable(text))
}
