//! Reads secrets and other answers from the environment or the terminal.
//!
//! Secrets are never flags, because other users and the shell's history can see a command line.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use allot_bus_schemas::Refusal;

pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
}

/// Returns the variable's value. An empty variable counts as unset.
pub fn from_env(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

/// Reads a secret from the variable, or else from the terminal without echoing it.
pub fn secret(variable: &str, label: &str) -> anyhow::Result<String> {
    match from_env(variable) {
        Some(value) => Ok(value),
        None if is_interactive() => Ok(rpassword::prompt_password(format!("{label}: "))?),
        None => Err(Refusal::invalid(format!(
            "there is no terminal to ask on; set {variable} to the {}",
            label.to_lowercase()
        ))
        .into()),
    }
}

/// Reads one line from standard input, which does not have to be a terminal.
pub fn line(label: &str) -> anyhow::Result<String> {
    if is_interactive() {
        write!(io::stderr(), "{label}: ")?;
    }
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    anyhow::ensure!(
        !line.trim().is_empty(),
        "no {} was given on standard input; try again",
        label.to_lowercase()
    );
    Ok(line.trim().to_owned())
}
