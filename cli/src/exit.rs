//! How the command ends when it cannot do what was asked.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use allot_bus_schemas::{ErrorCode, Refusal, Word};
use serde_json::json;

use crate::output::{Format, Output, printable};

const REFUSED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NO_ANSWER: u8 = 3;

pub fn failure(error: &anyhow::Error, output: Output) -> ExitCode {
    // Whoever was reading, such as `head`, has had enough.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let code = error.downcast_ref::<Refusal>().map_or(ErrorCode::Invalid, Refusal::code);
    report(code, &format!("{error:#}"), output.format == Format::Json);
    ExitCode::from(if code == ErrorCode::Unavailable { NO_ANSWER } else { REFUSED })
}

/// The arguments could not be parsed, so whether JSON was asked for is read from the raw ones.
pub fn wrong_usage(error: &clap::Error) -> ExitCode {
    let own = std::env::args_os().take_while(|word| word != "--").map(|word| word.to_string_lossy().to_lowercase());
    let own: Vec<_> = own.collect();
    let json = own.iter().any(|word| ["-ojson", "-o=json", "--output=json"].contains(&word.as_str()))
        || own.array_windows().any(|[flag, value]| ["-o", "--output"].contains(&flag.as_str()) && value == "json");
    if json && error.use_stderr() {
        report(ErrorCode::Invalid, error.render().to_string().trim().trim_start_matches("error: "), true);
    } else {
        error.print().ok();
    }
    if error.use_stderr() { ExitCode::from(WRONG_USAGE) } else { ExitCode::SUCCESS }
}

fn report(code: ErrorCode, message: &str, as_json: bool) {
    let line = if as_json {
        json!({"code": code.word(), "message": message}).to_string()
    } else {
        format!("error ({}): {}", code.word(), printable(message))
    };
    writeln!(io::stderr(), "{line}").ok();
}
