//! The starter: the one program of Allot's that runs inside pods. It is static and uses only the
//! standard library, so that it works in any image.
//!
//! `starter start PIPE FOLDER PROGRAM…` is a container's first program. It waits for the pod's
//! variables on the pipe, changes to the folder, and then replaces itself with the program. The
//! starter changes to the folder itself because the container engine would do so as root, which
//! would let the pod through parent folders that its user may not enter. On the pipe, each variable
//! is `NAME=VALUE` and a NUL, and one more NUL ends the list. An entry without a name is the umask,
//! in decimal.
//!
//! `starter start-with-links …` is for an image whose working directory is `/`. Allot keeps a
//! pod's working directory between attempts but cannot keep `/`, so the pod works in FOLDER
//! instead. The starter then also fills that folder with links to what the image has in `/`, so
//! that a relative path such as `./train.py` still works.
//!
//! `starter exec …` starts the program of an exec session in the same way. That program gets SIGHUP
//! if a further byte comes down the pipe, because the engines would leave it running after the
//! client has gone.
//!
//! [`mpi`] describes the starter's other uses.

mod mpi;

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    os::unix::{ffi::OsStrExt, fs::symlink, process::CommandExt},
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

// The standard library has none of these. They are safe here because they take only numbers and a
// null pointer, and because the process has only one thread when it forks.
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
    let mut args = env::args_os();
    let called_as = args.next().unwrap_or_default();
    if called_as.as_bytes().ends_with(b"/gang-shell") {
        return mpi::launch(args)
            .unwrap_or_else(|error| fail("reach", "a worker".as_ref(), &error));
    }
    let mode = args.next().unwrap_or_default();
    if mode == "await-launcher" {
        return mpi::serve(args).unwrap_or_else(|error| fail("be", "a worker".as_ref(), &error));
    }
    start(&mode, args)
}

/// Replaces this process with the pod's program, and so returns only on failure.
fn start(mode: &OsStr, mut args: impl Iterator<Item = OsString>) -> ExitCode {
    let pipe_path = args.next().unwrap_or_default();
    let folder = args.next().unwrap_or_default();
    let program = args.next().unwrap_or_default();

    let mut command = Command::new(&program);
    let pipe = File::open(&pipe_path).map(BufReader::new);
    match pipe.and_then(|pipe| read_variables(pipe, &mut command)) {
        Ok(pipe) if mode == "exec" => spawn_hang_up_watcher(pipe),
        Ok(_) => {}
        Err(error) => return fail("read", &pipe_path, &error),
    }
    if let Err(error) = fs::create_dir_all(&folder).and_then(|()| env::set_current_dir(&folder)) {
        return fail("work in", &folder, &error);
    }
    if mode == "start-with-links" {
        link_to_root_entries();
    }
    let error = command.args(args).exec();
    fail("start", &program, &error)
}

/// Links from the working directory to each entry that the image's author has put in `/`.
fn link_to_root_entries() {
    let Ok(entries) = fs::read_dir("/") else { return };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let is_hidden = name.as_bytes().starts_with(b".");
        let is_system = SYSTEM_FOLDERS.iter().any(|folder| name == *folder);
        if !is_hidden && !is_system {
            // This fails if an earlier attempt has left something of that name, which then stays.
            symlink(entry.path(), name).ok();
        }
    }
}

/// Adds the variables from the pipe to the command, sets the umask, and returns the pipe.
fn read_variables<R: BufRead>(mut pipe: R, command: &mut Command) -> io::Result<R> {
    loop {
        let mut entry = Vec::new();
        pipe.read_until(0, &mut entry)?;
        entry.pop().ok_or(io::ErrorKind::UnexpectedEof)?;
        let Some(equals) = entry.iter().position(|byte| *byte == b'=') else { return Ok(pipe) };
        let name = OsStr::from_bytes(&entry[..equals]);
        let value = OsStr::from_bytes(&entry[equals + 1..]);
        if !name.is_empty() {
            command.env(name, value);
        } else if let Ok(mask) = value.to_string_lossy().parse() {
            umask(mask);
        }
    }
}

/// Leaves behind a process that sends SIGHUP to this one when a byte comes down the pipe.
///
/// The watcher is a grandchild, so that the program has no child that it did not start.
fn spawn_hang_up_watcher(mut pipe: impl Read) {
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
        // The program's whole process group is signalled, if it leads one.
        if pipe.read_exact(&mut [0]).is_ok() && kill(-program, SIGHUP) != 0 {
            kill(program, SIGHUP);
        }
    }
    process::exit(0);
}

/// Prints the error, and returns the exit code that a shell would give for it.
fn fail(verb: &str, object: &OsStr, error: &io::Error) -> ExitCode {
    eprintln!("allot: cannot {verb} {}: {error}", object.display());
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
