//! Getting what must not stand on a command line, where other users and the shell's history would see it.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use allot_bus_schemas::Refusal;

pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
}

pub fn from_env(variable: &str) -> Option<String> {
    env::var(variable).ok().filter(|value| !value.is_empty())
}

/// From the variable, or else from the terminal without an echo.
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

/// From standard input, which need not be a terminal.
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
