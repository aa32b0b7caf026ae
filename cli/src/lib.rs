//! The `allot` command: it parses arguments, calls the other crates, and prints their answers.
//!
//! Start with [`command_tree`], which lists every command and the module that implements it. This
//! crate holds no rules: the cluster checks everything that it is sent. The library target exists
//! for tests, and is not a public interface.
//!
//! Without the `server` feature, only the commands that talk to a cluster are built.

// What the commands share.
mod command_tree;
mod exit;
mod input;
mod manifest_files;
mod moments;
mod objects;
mod output;
mod parsers;
mod session;
mod signals;
mod switch;
mod traces;

// Commands that talk to a cluster.
mod access;
mod apply;
mod assets;
mod bus;
mod clusters;
mod console;
mod diagnostics;
mod history;
mod join_tokens;
mod log_version;
mod nodes;
mod quotas;
mod report;
mod status;
mod top;
mod workloads;

// Commands that run or contain parts of a cluster.
#[cfg(feature = "server")]
mod agent;
#[cfg(feature = "server")]
mod backup;
#[cfg(feature = "server")]
mod bench;
#[cfg(feature = "server")]
mod demo;
#[cfg(feature = "server")]
mod import;
#[cfg(feature = "server")]
mod init;
#[cfg(feature = "server")]
mod server_parsers;
#[cfg(feature = "server")]
mod services;
#[cfg(feature = "server")]
mod simulate;
#[cfg(feature = "server")]
mod up;

use std::process::ExitCode;

use allot_bus_schemas::{Export, action::Kind};
use clap::FromArgMatches;
use command_tree::{AdministratorCommand, Arguments, Command};
use output::Output;
use session::Session;
use traces::Traces;
use tracing::{Instrument, Span};

pub fn main() -> ExitCode {
    exit::exit_on_panic();
    // The agent starts this same binary under other names, as helpers for its pods.
    #[cfg(feature = "server")]
    if let Some(helper) = allot_node_agent::Helper::called() {
        return match helper.run() {
            Ok(()) => ExitCode::SUCCESS,
            Err(error) => exit::failure(&error, Output::new(Default::default())),
        };
    }
    let (arguments, command_name) = match parse_arguments() {
        Ok(parsed) => parsed,
        Err(error) => return exit::wrong_usage(&error),
    };
    let output = Output::new(arguments.output);
    run(arguments, &command_name, output).unwrap_or_else(|error| exit::failure(&error, output))
}

/// Returns the parsed arguments, and the command's full name, such as `training submit`.
fn parse_arguments() -> Result<(Arguments, String), clap::Error> {
    let matches = command_tree::build().try_get_matches()?;
    let mut words = Vec::new();
    let mut level = &matches;
    while let Some((word, inner)) = level.subcommand() {
        words.push(word);
        level = inner;
    }
    Ok((Arguments::from_arg_matches(&matches)?, words.join(" ")))
}

fn run(arguments: Arguments, command_name: &str, output: Output) -> anyhow::Result<ExitCode> {
    let Arguments { command, mut cluster, command_id, .. } = arguments;
    // A service sets up its own runtime and tracing.
    #[cfg(feature = "server")]
    if let Command::Service(service) = command {
        return service.run(output);
    }
    // `allot cluster` ignores the chosen cluster. That one may have been deleted, and this command
    // is how the user chooses another.
    if matches!(command, Command::Administrator(AdministratorCommand::Cluster(_))) {
        cluster = Some(String::new());
    }
    let session = Session::new(command_id, cluster);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _traces = Traces::for_command();
    let outcome =
        runtime.block_on(command.run(&session, output).instrument(command_span(command_name)));
    runtime.block_on(record_export(&session, command_name));
    runtime.block_on(session.close());
    // Do not wait for a download or a renewal of credentials that is still in progress.
    runtime.shutdown_background();
    outcome
}

/// Starts the trace of a command, as a child of `TRACEPARENT` if that is set.
fn command_span(command_name: &str) -> Span {
    // These run a whole cluster, and one trace of all that they do would be too large to be useful.
    if matches!(command_name, "up" | "bench") {
        return Span::none();
    }
    let span = tracing::info_span!(
        "command",
        otel.name = format!("allot {command_name}"),
        otel.kind = "client"
    );
    allot_client::trace::adopt(&span, std::env::var("TRACEPARENT").ok().as_deref());
    span
}

/// Records in the audit history that a read-only command exported data, by printing CSV or writing
/// a file. This happens after the export, so that an export of the history does not include its own
/// record.
async fn record_export(session: &Session, command_name: &str) {
    let Some(exported) = output::exported() else { return };
    if !session.has_only_read() {
        return;
    }
    let export = Export {
        what: command_name.to_owned(),
        format: exported.format.into(),
        rows: exported.rows,
    };
    if let Err(refusal) = session.send([Kind::RecordExport(export)]).await {
        output::note(&format!("this export may be missing from the history: {refusal}"));
    }
}
