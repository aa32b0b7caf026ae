//! Tests that need a program which may not be installed.

use std::{env, fs, process::Command};

/// If one of these commands fails, says that the test is skipped. In CI that is a failure.
pub fn all_work(test: &str, commands: &[&str]) -> bool {
    let works = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        Command::new(words[0]).args(&words[1..]).output().is_ok_and(|done| done.status.success())
    };
    let Some(missing) = commands.iter().find(|line| !works(line)) else { return true };
    assert!(env::var_os("CI").is_none(), "CI must be able to run `{missing}`");
    // The test harness swallows what is printed.
    fs::write("/dev/stderr", format!("skipped {test}: `{missing}` does not work here\n")).ok();
    false
}
