//! The one program of Allot's that runs inside pods. `build.rs` compiles it alone, with nothing but the standard library.
//!
//! `starter start PIPE FOLDER PROGRAM…` is a container's first program, and does as the pod's user what the engine would do
//! as root. An engine that changed to the folder itself would carry the pod past folders that are closed to it. It adds
//! the variables that it reads from the pipe: each as `NAME=VALUE` and a NUL, and then one more NUL. An entry
//! without a name is the umask, in decimal.
//!
//! `starter start-with-links …` is for an image that would start in `/`, which cannot be kept. It first links to what the
//! image has put there, so that a relative path such as `./train.py` still leads to it.
//!
//! `starter exec …` is the same for a visitor's program, which gets SIGHUP if a further byte comes down the pipe. The
//! engines would leave it running. [`mpi`] has its other uses.

mod mpi;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::{ffi::OsStrExt, process::CommandExt},
    process::{self, Command, ExitCode},
};

const SIGHUP: i32 = 1;

/// What the root directory of any image has, and what the engines and Allot add to it.
const SYSTEM_FOLDERS: [&str; 23] = [
    "allot",
    "bin",
    "boot",
    "dev",
    "etc",
    "home",
    "lib",
    "lib32",
    "lib64",
    "libx32",
    "lost+found",
    "media",
    "mnt",
    "opt",
    "proc",
    "root",
    "run",
    "sbin",
    "srv",
    "sys",
    "tmp",
    "usr",
    "var",
];

// The standard library has none of these. They take only numbers and a null pointer, and there is one thread to fork.
#[allow(unsafe_code)]
unsafe extern "C" {
    safe fn fork() -> i32;
    safe fn wait(status: Option<&mut i32>) -> i32;
    safe fn setsid() -> i32;
    safe fn umask(mask: u32) -> u32;
    safe fn close(descriptor: i32) -> i32;
    safe fn kill(process: i32, signal: i32) -> i32;
}

fn main() -> ExitCode {
    let mut words = env::args_os();
    if words.next().is_some_and(|own| own.as_bytes().ends_with(b"/gang-shell")) {
        return mpi::launch(words)
            .unwrap_or_else(|error| complain("reach", "a worker".as_ref(), &error));
    }
    match words.next().unwrap_or_default().to_str() {
        Some("await-launcher") => {
            mpi::serve(words).unwrap_or_else(|error| complain("be", "a worker".as_ref(), &error))
        }
        mode => start(words, mode.unwrap_or_default()),
    }
}

fn start(mut words: impl Iterator<Item = OsString>, mode: &str) -> ExitCode {
    let [pipe, folder, program] = [(); 3].map(|()| words.next().unwrap_or_default());
    let mut command = Command::new(&program);
    match File::open(&pipe).and_then(|pipe| read_variables(BufReader::new(pipe), &mut command)) {
        Ok(rest) if mode == "exec" => await_hang_up(rest),
        Ok(_) => {}
        Err(error) => return complain("read", &pipe, &error),
    }
    if let Err(error) = fs::create_dir_all(&folder).and_then(|()| env::set_current_dir(&folder)) {
        return complain("work in", &folder, &error);
    }
    if mode == "start-with-links" {
        link_to_root();
    }
    complain("start", &program, &command.args(words).exec())
}

fn link_to_root() {
    for entry in fs::read_dir("/").into_iter().flatten().flatten() {
        let name = entry.file_name();
        if !name.as_bytes().starts_with(b".")
            && !SYSTEM_FOLDERS.iter().any(|folder| name == *folder)
        {
            // It fails if an earlier attempt has left something of that name, which then stays.
            std::os::unix::fs::symlink(entry.path(), name).ok();
        }
    }
}

fn read_variables<R: BufRead>(mut pipe: R, command: &mut Command) -> io::Result<R> {
    loop {
        let mut entry = Vec::new();
        pipe.read_until(0, &mut entry)?;
        entry.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
        let Some(place) = entry.iter().position(|byte| *byte == b'=') else { return Ok(pipe) };
        let value = OsStr::from_bytes(&entry[place + 1..]);
        if place > 0 {
            command.env(OsStr::from_bytes(&entry[..place]), value);
        } else if let Ok(mask) = value.to_string_lossy().parse() {
            umask(mask);
        }
    }
}

/// In a grandchild, so that the program has no child that it did not start.
fn await_hang_up(mut pipe: impl Read) {
    let program = process::id().cast_signed();
    if fork() != 0 {
        wait(None);
        return;
    }
    if fork() == 0 {
        setsid();
        for descriptor in 0..=2 {
            close(descriptor);
        }
        if pipe.read_exact(&mut [0]).is_ok() && kill(-program, SIGHUP) != 0 {
            kill(program, SIGHUP);
        }
    }
    process::exit(0);
}

/// With the statuses that a shell gives.
fn complain(attempt: &str, name: &OsStr, error: &io::Error) -> ExitCode {
    eprintln!("allot: cannot {attempt} {}: {error}", name.display());
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
