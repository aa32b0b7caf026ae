//! Helpers for tests that need root, or a program that may not be installed.

use std::{
    env, fs,
    io::{self, Write},
    panic,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

/// Returns whether all of these commands succeed on this machine.
///
/// If one fails, this prints a notice that `test` is skipped, and the caller should return. In CI
/// it fails the test instead, so that no test is left out there unnoticed.
pub fn can_run(test: &str, commands: &[&str]) -> bool {
    let Some(failed) = commands.iter().find(|line| !succeeds(line)) else { return true };
    assert!(env::var_os("CI").is_none(), "CI must be able to run `{failed}`");
    // The test harness captures `eprintln!`, but not what is written to the stream itself.
    let notice = format!("skipped {test}: `{failed}` does not work here\n");
    io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}

fn succeeds(line: &str) -> bool {
    let words: Vec<_> = line.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).output();
    output.is_ok_and(|output| output.status.success())
}

/// Installs Python packages into a folder of this name under `target`, and returns that folder for
/// use as `PYTHONPATH`. Later calls reuse the folder unless `pip_arguments` have changed.
pub fn python_packages(name: &str, pip_arguments: &[&str]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let record = folder.join("installed");
    let wanted = pip_arguments.join(" ");
    let is_installed = fs::read_to_string(&record).is_ok_and(|installed| installed == wanted);
    if !is_installed {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--upgrade", "--target"]);
        pip.arg(&folder).args(pip_arguments);
        assert!(pip.status().unwrap().success());
        fs::write(record, wanted).unwrap();
    }
    folder
}

/// Runs a test in new mount and network namespaces, whose only interface is loopback. The test can
/// therefore use fixed ports and change mounts without affecting other tests.
///
/// The test is skipped without root, or if one of `required_commands` fails.
pub fn in_namespaces(required_commands: &[&str], test: impl FnOnce() + Send) {
    let test_name = thread::current().name().unwrap_or("a test").to_owned();
    let mut commands = vec!["unshare --mount --net ip link set lo up"];
    commands.extend(required_commands);
    if !can_run(&test_name, &commands) {
        return;
    }
    // This downloads the NATS server if necessary, which would be impossible inside the namespace.
    allot_deploy::nats_server::find().unwrap();

    let run_inside = || {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).unwrap();
        make_mounts_private();
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        test();
    };
    // `unshare` moves only the calling thread and what it starts, so the test gets its own thread.
    let result = thread::scope(|scope| {
        thread::Builder::new().name(test_name).spawn_scoped(scope, run_inside).unwrap().join()
    });
    if let Err(payload) = result {
        panic::resume_unwind(payload);
    }
}

/// Keeps what is mounted in this thread's new mount namespace from propagating to the host.
pub fn make_mounts_private() {
    let flags = MsFlags::MS_REC | MsFlags::MS_PRIVATE;
    mount(None::<&str>, "/", None::<&str>, flags, None::<&str>).unwrap();
}
