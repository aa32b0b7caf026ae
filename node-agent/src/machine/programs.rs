//! Finds the machine's programs, and runs one to its end.

use std::{
    env,
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::process::Command;

/// Finds a program at the given path if that includes a folder, and otherwise on the `PATH`.
pub fn on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let program = program.as_ref();
    if program.components().count() > 1
        && let Ok(path) = std::path::absolute(program)
        && path.is_file()
    {
        return Some(path);
    }
    let search_path = env::var_os("PATH").unwrap_or(crate::PATH.into());
    env::split_paths(&search_path).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// Whether one of the system's own folders has this program, whatever the agent's `PATH` is.
pub fn is_system_program(name: &str) -> bool {
    crate::PATH.split(':').any(|folder| Path::new(folder).join(name).exists())
}

/// Runs one of the system's programs with a script on its standard input. This blocks the thread.
pub fn run_script(program: &str, arguments: &[&str], script: &str) -> anyhow::Result<()> {
    let mut child = std::process::Command::new(program)
        .env("PATH", crate::PATH)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    if let Some(mut input) = child.stdin.take() {
        // A program that has stopped reading says why on its standard error.
        input.write_all(script.as_bytes()).ok();
    }
    let output = child.wait_with_output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program}: {}", errors.lines().next().unwrap_or_default());
    Ok(())
}

/// Runs a command, and returns its standard output. If it fails, the error is the last line of its
/// standard error that `explains_failure` accepts, or else its exit status.
pub async fn output_of(
    command: &mut Command,
    timeout: Duration,
    explains_failure: impl Fn(&str) -> bool,
) -> anyhow::Result<String> {
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(timeout, running).await.context("it took too long")??;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    match errors.lines().rfind(|line| !line.trim().is_empty() && explains_failure(line)) {
        Some(line) => bail!("{}", line.trim_start_matches("Error: ")),
        None => bail!("{}", output.status),
    }
}
