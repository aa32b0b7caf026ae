//! Tells the user about slow or unexpected steps.

use std::io::{self, Write};

use allot_bus_schemas::text::printable;

/// Prints a line on standard error, with control characters escaped.
pub fn note(text: &str) {
    writeln!(io::stderr(), "{}", printable(text)).ok();
}
