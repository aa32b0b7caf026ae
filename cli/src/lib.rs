//! The `allot` command: arguments, output, a cluster on one machine, and the simulator.
//!
//! It holds no rule. The library target exists for the project's own tests and benchmarks, and is no public interface.

mod apply;
mod arguments;
mod bus;
mod demo;
mod exit;
mod history;
mod moments;
mod nodes;
mod objects;
mod output;
mod queues;
mod services;
mod session;
pub mod simulate;
mod status;
pub mod up;
mod workloads;

use std::process::ExitCode;

use allot_bus_schemas::{ClusterView, NodePoolView, TopologyView, action::Kind};
use arguments::{Arguments, Noun};
use clap::Parser;
use output::Output;
use session::Session;

pub fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => return exit::wrong_usage(&error),
    };
    let output = Output::new(arguments.output);
    run(arguments, output).unwrap_or_else(|error| exit::failure(&error, output))
}

fn run(arguments: Arguments, output: Output) -> anyhow::Result<ExitCode> {
    match arguments.noun {
        Noun::Service(service) => service.run().map(|()| ExitCode::SUCCESS),
        noun => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let outcome = runtime.block_on(dispatch(noun, &Session::new(arguments.command_id), output));
            // A download or a renewal that is still under way must not hold up the exit.
            runtime.shutdown_background();
            outcome
        }
    }
}

async fn dispatch(noun: Noun, session: &Session, output: Output) -> anyhow::Result<ExitCode> {
    match noun {
        Noun::Training(verb) => return verb.run(session, output).await,
        Noun::Replay(replay) => return replay.run(session, output).await,
        Noun::Workload(verb) => verb.run(session, output, None).await?,
        Noun::Up(up) => up.run(output).await?,
        Noun::Demo => demo::run(output).await?,
        Noun::Status => status::run(session, output).await?,
        Noun::Apply(apply) => apply.run(session, output).await?,
        Noun::Project(verb) => verb.run(session, output).await?,
        Noun::Department(verb) => verb.run(session, output).await?,
        Noun::Node(verb) => verb.run(session, output).await?,
        Noun::Nodepool(verb) => verb.run::<NodePoolView>(session, output, Kind::DeleteNodePool).await?,
        Noun::Topology(verb) => verb.run::<TopologyView>(session, output, Kind::DeleteTopology).await?,
        Noun::Cluster(verb) => verb.run::<ClusterView>(session, output).await?,
        Noun::History(history) => history.run(session, output).await?,
        Noun::Diff(diff) => diff.run(session, output).await?,
        Noun::Simulate(simulate) => simulate.run(session, output).await?,
        Noun::Bus(verb) => verb.run(session, output).await?,
        Noun::Service(_) => anyhow::bail!("a service makes its own runtime"),
    }
    Ok(ExitCode::SUCCESS)
}
