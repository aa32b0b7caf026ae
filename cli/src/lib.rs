//! The `allot` command: arguments, output, a cluster on one machine, and the simulator.
//!
//! It holds no rule. The library target exists for the project's own tests and benchmarks, and is no public interface.

mod access;
#[cfg(feature = "server")]
mod agent;
mod apply;
mod arguments;
mod assets;
#[cfg(feature = "server")]
mod backup;
#[cfg(feature = "server")]
mod bench;
mod bus;
mod clusters;
mod console;
mod deferred;
#[cfg(feature = "server")]
mod demo;
#[cfg(feature = "server")]
mod deployment;
mod diagnostics;
mod exit;
mod folders;
mod history;
#[cfg(feature = "server")]
mod import;
#[cfg(feature = "server")]
mod init;
mod join;
#[cfg(feature = "server")]
mod joining;
mod log_version;
mod moments;
mod nodes;
mod objects;
mod output;
mod queues;
mod report;
#[cfg(feature = "server")]
mod services;
mod session;
mod signals;
#[cfg(feature = "server")]
pub mod simulate;
mod status;
mod top;
mod traces;
#[cfg(feature = "server")]
pub mod up;
mod workloads;

use std::{io::Write, mem::ManuallyDrop, process::ExitCode};

use allot_bus_schemas::{
    EntityType, Export, Framework, JoinTokenView, NodePoolView, TopologyView, action::Kind,
};
use arguments::{Arguments, Noun};
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use deferred::Deferred;
use output::Output;
use session::Session;
use traces::Traces;
use tracing::{Instrument, Span};

pub fn main() -> ExitCode {
    #[cfg(feature = "server")]
    if let Some(helper) = allot_node_agent::Helper::called() {
        return helper.run().map_or_else(
            |error| exit::failure(&error, Output::new(Default::default())),
            |()| ExitCode::SUCCESS,
        );
    }
    // Freeing the tree would only delay the command.
    let mut tree = ManuallyDrop::new(Arguments::command());
    let parsed = tree.try_get_matches_from_mut(std::env::args_os());
    let (arguments, matches) =
        match parsed.and_then(|matches| Ok((Arguments::from_arg_matches(&matches)?, matches))) {
            Ok(parsed) => parsed,
            Err(error) => return exit::wrong_usage(&error),
        };
    let output = Output::new(arguments.output);
    run(arguments, &matches, output).unwrap_or_else(|error| exit::failure(&error, output))
}

fn run(arguments: Arguments, matches: &ArgMatches, output: Output) -> anyhow::Result<ExitCode> {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match arguments.noun {
        #[cfg(feature = "server")]
        Noun::Service(services::Service::Agent(agent::Agent { tool: Some(tool), .. })) => {
            runtime()?.block_on(tool.run(output))
        }
        #[cfg(feature = "server")]
        Noun::Service(service) => service.run().map(|()| ExitCode::SUCCESS),
        noun => {
            // The cluster that was set may be gone, and `allot cluster` is the way to another.
            let cluster = if matches!(noun, Noun::Cluster(_)) {
                Some(String::new())
            } else {
                arguments.cluster
            };
            let session = &Session::new(arguments.command_id, cluster);
            let runtime = runtime()?;
            let _traces = Traces::start("allot", false);
            let span = if matches!(matches.subcommand_name(), Some("up" | "bench")) {
                Span::none()
            } else {
                trace_command(matches)
            };
            let outcome = runtime.block_on(dispatch(noun, session, output).instrument(span));
            runtime.block_on(record_export(session, matches));
            runtime.block_on(session.close());
            // A download or a renewal that is still under way must not hold up the exit.
            runtime.shutdown_background();
            outcome
        }
    }
}

/// Such as `training submit`, without its arguments.
fn command_words(matches: &ArgMatches) -> String {
    let words = std::iter::successors(matches.subcommand(), |(_, inner)| inner.subcommand())
        .map(|(word, _)| word);
    words.collect::<Vec<_>>().join(" ")
}

fn trace_command(matches: &ArgMatches) -> Span {
    let span = tracing::info_span!(
        "command",
        otel.name = format!("allot {}", command_words(matches)),
        otel.kind = "client"
    );
    allot_client::trace::adopt(&span, std::env::var("TRACEPARENT").ok().as_deref());
    span
}

/// Afterwards, so that an export of the history does not hold itself.
async fn record_export(session: &Session, matches: &ArgMatches) {
    let Some((format, rows)) = output::exported().filter(|_| session.has_only_read()) else {
        return;
    };
    let export = Export { what: command_words(matches), format: format.into(), rows };
    if let Err(refusal) = session.send([Kind::RecordExport(export)]).await {
        output::note(&format!("this export may be missing from the history: {refusal}"));
    }
}

async fn dispatch(noun: Noun, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
    match noun {
        Noun::Training(Deferred(verb)) => return verb.run(session, output).await,
        Noun::Workspace(Deferred(verb)) => return verb.run(session, output).await,
        Noun::Pytorch(Deferred(verb)) => {
            return verb.run(session, output, Framework::Pytorch).await;
        }
        Noun::Mpi(Deferred(verb)) => return verb.run(session, output, Framework::Mpi).await,
        Noun::Inference(Deferred(verb)) => return verb.run(session, output).await,
        Noun::Cp(copy) => copy.run(session).await?,
        Noun::Completion { shell } => {
            // The generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "allot", &mut script);
            std::io::stdout().write_all(&script)?
        }
        Noun::Replay(replay) => return replay.run(session, output).await,
        Noun::Workload(Deferred(verb)) => return verb.run(session, output).await,
        Noun::Policy(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Environment(Deferred(verb)) => {
            verb.run(session, output, EntityType::Environment).await?
        }
        Noun::Compute(Deferred(verb)) => {
            verb.run(session, output, EntityType::ComputeResource).await?
        }
        Noun::Template(Deferred(verb)) => verb.run(session, output, EntityType::Template).await?,
        Noun::DataSource(Deferred(verb)) => {
            verb.run(session, output, EntityType::DataSource).await?
        }
        Noun::Credential(Deferred(verb)) => verb.run(session, output).await?,
        Noun::ConfigMap(Deferred(verb)) => verb.run(session, output, EntityType::ConfigMap).await?,
        Noun::Volume(Deferred(verb)) => verb.run(session, output, EntityType::Volume).await?,
        #[cfg(feature = "server")]
        Noun::Up(up) => up.run(output).await?,
        #[cfg(feature = "server")]
        Noun::Init(init) => init.run(output)?,
        #[cfg(feature = "server")]
        Noun::Demo => demo::run(output).await?,
        #[cfg(feature = "server")]
        Noun::Bench(bench) => bench.run(output).await?,
        Noun::Status => status::run(session, output).await?,
        Noun::Apply(apply) => apply.run(session, output).await?,
        #[cfg(feature = "server")]
        Noun::Import(Deferred(source)) => source.run(session, output).await?,
        Noun::Diagnostics(diagnostics) => diagnostics.run(session, output).await?,
        Noun::Project(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Department(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Node(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Nodepool(Deferred(verb)) => {
            verb.run::<NodePoolView>(session, output, Kind::DeleteNodePool).await?
        }
        Noun::Topology(Deferred(verb)) => {
            verb.run::<TopologyView>(session, output, Kind::DeleteTopology).await?
        }
        Noun::Cluster(Deferred(verb)) => verb.run(session, output).await?,
        Noun::JoinToken(Deferred(verb)) => {
            verb.run::<JoinTokenView>(session, output, Kind::DeleteJoinToken).await?
        }
        Noun::Login(login) => login.run(session, output).await?,
        Noun::Logout => access::login::logout(output).await?,
        Noun::Whoami => access::login::whoami(output).await?,
        Noun::Auth(Deferred(verb)) => verb.run(output).await?,
        Noun::User(Deferred(verb)) => verb.run(session, output).await?,
        Noun::ServiceAccount(Deferred(verb)) => verb.run(session, output).await?,
        Noun::AccessKey(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Role(Deferred(verb)) => verb.run(session, output).await?,
        Noun::AccessRule(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Access(Deferred(verb)) => verb.run(session, output).await?,
        Noun::IdentityProvider(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Settings(Deferred(verb)) => verb.run(session, output).await?,
        Noun::History(history) => history.run(session, output).await?,
        Noun::Console(console) => console.run(session, output).await?,
        Noun::Top(top) => top.run(session, output).await?,
        Noun::Report(Deferred(report)) => report.run(session, output).await?,
        Noun::Channel(Deferred(verb)) => verb.run(session, output).await?,
        Noun::Diff(diff) => diff.run(session, output).await?,
        #[cfg(feature = "server")]
        Noun::Backup(backup) => backup.run(output).await?,
        #[cfg(feature = "server")]
        Noun::Restore(restore) => restore.run(output).await?,
        Noun::LogVersion(Deferred(verb)) => verb.run(session, output).await?,
        #[cfg(feature = "server")]
        Noun::Simulate(simulate) => simulate.run(session, output).await?,
        Noun::Bus(Deferred(verb)) => verb.run(session, output).await?,
        #[cfg(feature = "server")]
        Noun::Service(_) => anyhow::bail!("a service makes its own runtime"),
    }
    Ok(ExitCode::SUCCESS)
}
