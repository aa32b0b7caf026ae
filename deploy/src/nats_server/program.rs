//! Runs `nats-server` and the tools that fetch it.

use std::{
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};
use semver::Version;

pub const PROGRAM: &str = "nats-server";

pub fn version_of(server: &Path) -> anyhow::Result<Version> {
    // The output looks like `nats-server: v2.15.1`.
    let printed = run(Command::new(server).arg("--version"))?;
    let version =
        printed.trim().rsplit_once('v').and_then(|(_, version)| Version::parse(version).ok());
    version.with_context(|| format!("{} is not {PROGRAM}", server.display()))
}

/// Runs a command, and returns its standard output if it succeeds.
pub fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
