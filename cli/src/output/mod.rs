//! Prints the answers of all commands as a table, JSON, YAML or CSV.
//!
//! Answers go to standard output. Everything else, such as progress and warnings, goes to standard
//! error through [`note`], so that an answer can be piped into another program.

mod cell;
mod printer;
mod results;
mod text;

use std::io::{self, Write};

pub use cell::{Cell, printable};
pub use printer::{Format, Output, exported};
pub use text::{Rows, custom_table, facts, in_brief, table, table_without_empty_columns};

/// Prints a line on standard output. Unlike `println!`, it does not panic on a closed pipe.
pub fn say(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Prints a line on standard error, with control characters escaped.
pub fn note(text: &str) {
    writeln!(io::stderr(), "{}", printable(text)).ok();
}
