//! Finding the machine's programs, and running one to its end.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::{process::Command, time::timeout};

pub fn on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let folders: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or(crate::PATH.into())).collect();
    let stated = (program.as_ref().components().count() > 1)
        .then(|| std::path::absolute(&program).ok())
        .flatten();
    stated
        .into_iter()
        .chain(folders.into_iter().map(|folder| folder.join(&program)))
        .find(|path| path.is_file())
}

/// Whether one of the system's own folders has this program, whatever the agent's `PATH` is.
pub fn is_system_program(name: &str) -> bool {
    crate::PATH.split(':').any(|folder| Path::new(folder).join(name).exists())
}

/// Runs one of the system's programs on a script, which it reads from its standard input. It blocks.
pub fn run_script(program: &str, arguments: &[&str], script: &str) -> anyhow::Result<()> {
    let mut command = std::process::Command::new(program);
    command.env("PATH", crate::PATH).args(arguments).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut child =
        command.stderr(Stdio::piped()).spawn().with_context(|| format!("cannot run {program}"))?;
    if let Some(mut input) = child.stdin.take() {
        // A program that has stopped reading says why in its errors.
        input.write_all(script.as_bytes()).ok();
    }
    let done = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&done.stderr);
    ensure!(done.status.success(), "{program}: {}", complaint.lines().next().unwrap_or_default());
    Ok(())
}

/// What it prints, or else the last line of its complaint that `is_telling`.
pub async fn output_of(
    command: &mut Command,
    patience: Duration,
    is_telling: impl Fn(&str) -> bool,
) -> anyhow::Result<String> {
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let done = timeout(patience, running).await.context("it took too long")??;
    if !done.status.success() {
        let complaint = String::from_utf8_lossy(&done.stderr);
        let last = complaint.lines().rfind(|line| !line.trim().is_empty() && is_telling(line));
        bail!(
            "{}",
            last.map_or(done.status.to_string(), |line| line
                .trim_start_matches("Error: ")
                .to_owned())
        );
    }
    Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned())
}
