//! Finding the machine's programs, and running one to its end.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use tokio::{process::Command, time::timeout};

pub fn on_path(program: impl AsRef<Path>) -> Option<PathBuf> {
    let folders: Vec<_> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or(crate::PATH.into())).collect();
    let stated = (program.as_ref().components().count() > 1).then(|| std::path::absolute(&program).ok()).flatten();
    stated.into_iter().chain(folders.into_iter().map(|folder| folder.join(&program))).find(|path| path.is_file())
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
        bail!("{}", last.map_or(done.status.to_string(), |line| line.trim_start_matches("Error: ").to_owned()));
    }
    Ok(String::from_utf8_lossy(&done.stdout).trim().to_owned())
}
