//! Prints the error of a failed command, and chooses its exit status.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use allot_bus_schemas::{ErrorCode, Refusal, Violation, Word};
use serde_json::json;

use crate::output::{Format, Output, printable};

// Scripts rely on these statuses, and `allot --help` lists them.
const REFUSED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const NO_ANSWER: u8 = 3;

pub fn failure(error: &anyhow::Error, output: Output) -> ExitCode {
    // The reader, such as `head`, closed the pipe because it had all that it wanted.
    if is_broken_pipe(error) {
        return ExitCode::SUCCESS;
    }
    let refusal = error.downcast_ref::<Refusal>();
    let code = refusal.map_or(ErrorCode::Invalid, Refusal::code);
    let violations = refusal.map_or(&[][..], |refusal| &refusal.violations);
    let message = format!("{error:#}");
    if output.format == Format::Json {
        print_json(code, &message, violations);
    } else {
        print_text(code, &message, violations);
    }
    ExitCode::from(if code == ErrorCode::Unavailable { NO_ANSWER } else { REFUSED })
}

pub fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Handles arguments that clap did not parse. Clap reports `--help` and `--version` this way too.
pub fn wrong_usage(error: &clap::Error) -> ExitCode {
    let is_help_or_version = !error.use_stderr();
    if is_help_or_version {
        error.print().ok();
        return ExitCode::SUCCESS;
    }
    if raw_arguments_ask_for_json() {
        let message = error.render().to_string();
        print_json(ErrorCode::Invalid, message.trim().trim_start_matches("error: "), &[]);
    } else {
        error.print().ok();
    }
    ExitCode::from(WRONG_USAGE)
}

fn raw_arguments_ask_for_json() -> bool {
    let arguments: Vec<_> = std::env::args_os()
        .take_while(|argument| argument != "--")
        .map(|argument| argument.to_string_lossy().to_lowercase())
        .collect();
    let as_one_word = arguments
        .iter()
        .any(|argument| matches!(argument.as_str(), "-ojson" | "-o=json" | "--output=json"));
    let as_two_words = arguments
        .array_windows()
        .any(|[flag, value]| matches!(flag.as_str(), "-o" | "--output") && value == "json");
    as_one_word || as_two_words
}

fn print_json(code: ErrorCode, message: &str, violations: &[Violation]) {
    let mut error = json!({"code": code.word(), "message": message});
    if !violations.is_empty() {
        error["violations"] = json!(violations);
    }
    writeln!(io::stderr(), "{error}").ok();
}

fn print_text(code: ErrorCode, message: &str, violations: &[Violation]) {
    let mut summary = message;
    let mut details = String::new();
    if let [first, _, ..] = violations {
        // The message lists the violations too, but on one line and possibly cut short. That list
        // is replaced with one line for each violation.
        if let Some((before_list, _)) = message.split_once(&format!(" {} ", first.field)) {
            summary = before_list;
        }
        for violation in violations {
            details += &format!("\n  {}", printable(&violation.to_string()));
        }
    }
    writeln!(io::stderr(), "error ({}): {}{details}", code.word(), printable(summary)).ok();
}

/// Makes a panic in any thread or task end the process, without a core dump that could hold
/// secrets. A service is then restarted. If it had only lost a task, it could keep answering from a
/// state that is no longer updated.
pub fn exit_on_panic() {
    /// Rust programs exit with this status after a panic in the main thread.
    const STATUS: i32 = 101;

    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::exit(STATUS);
    }));
}
