//! `starter FOLDER PROGRAM [ARGUMENT]…` is a container's first program, and does as the pod's user what the engine would
//! do as root. An engine that changed to the folder itself would carry the pod past folders that are closed to it.
//!
//! It adds the variables that it reads from a pipe beside it: each as `NAME=VALUE`, and then a NUL.
//!
//! `build.rs` compiles it alone, so it can use nothing but the standard library.

use std::{
    env,
    ffi::OsStr,
    fs, io,
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::{Command, ExitCode},
};

const PIPE: &str = "/.allot/environment";

fn main() -> ExitCode {
    let mut words = env::args_os().skip(1);
    let (folder, program) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    if let Err(error) = fs::create_dir_all(&folder).and_then(|()| env::set_current_dir(&folder)) {
        return complain("work in", &folder, &error);
    }
    let entries = match fs::read(PIPE) {
        Ok(entries) => entries,
        Err(error) => return complain("read", OsStr::new(PIPE), &error),
    };
    let variables = entries.split(|byte| *byte == 0).filter_map(|entry| {
        let mut parts = entry.splitn(2, |byte| *byte == b'=').map(OsStr::from_bytes);
        parts.next().zip(parts.next())
    });
    complain("start", &program, &Command::new(&program).args(words).envs(variables).exec())
}

/// With the statuses that a shell gives.
fn complain(attempt: &str, name: &OsStr, error: &io::Error) -> ExitCode {
    eprintln!("allot: cannot {attempt} {}: {error}", name.display());
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
