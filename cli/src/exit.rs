//! How the command ends when it cannot do what was asked.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use allot_bus_schemas::{ErrorCode, Refusal, Violation, Word};
use serde_json::json;

use crate::output::{Format, Output, printable};

const REFUSED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NO_ANSWER: u8 = 3;

pub fn failure(error: &anyhow::Error, output: Output) -> ExitCode {
    // Whoever was reading, such as `head`, has had enough.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let refusal = error.downcast_ref::<Refusal>();
    let (code, violations) =
        refusal.map_or((ErrorCode::Invalid, &[][..]), |own| (own.code(), &own.violations));
    report(code, &format!("{error:#}"), violations, output.format == Format::Json);
    ExitCode::from(if code == ErrorCode::Unavailable { NO_ANSWER } else { REFUSED })
}

/// The arguments could not be parsed, so whether JSON was asked for is read from the raw ones.
pub fn wrong_usage(error: &clap::Error) -> ExitCode {
    let own = std::env::args_os()
        .take_while(|word| word != "--")
        .map(|word| word.to_string_lossy().to_lowercase());
    let own: Vec<_> = own.collect();
    let json =
        own.iter().any(|word| ["-ojson", "-o=json", "--output=json"].contains(&word.as_str()))
            || own.array_windows().any(|[flag, value]| {
                ["-o", "--output"].contains(&flag.as_str()) && value == "json"
            });
    if json && error.use_stderr() {
        report(
            ErrorCode::Invalid,
            error.render().to_string().trim().trim_start_matches("error: "),
            &[],
            true,
        );
    } else {
        error.print().ok();
    }
    if error.use_stderr() { ExitCode::from(WRONG_USAGE) } else { ExitCode::SUCCESS }
}

fn report(code: ErrorCode, message: &str, violations: &[Violation], as_json: bool) {
    let text = match violations {
        [] if as_json => json!({"code": code.word(), "message": message}).to_string(),
        _ if as_json => {
            json!({"code": code.word(), "message": message, "violations": violations}).to_string()
        }
        [first, _, ..] => {
            // The message lists them too, but on one line, and only as far as it has room.
            let lead =
                message.split_once(&format!(" {} ", first.field)).map_or(message, |(lead, _)| lead);
            let lines = violations.iter().map(|own| format!("\n  {}", printable(&own.to_string())));
            format!("error ({}): {}{}", code.word(), printable(lead), lines.collect::<String>())
        }
        _ => format!("error ({}): {}", code.word(), printable(message)),
    };
    writeln!(io::stderr(), "{text}").ok();
}
