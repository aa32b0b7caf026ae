//! Tests that need a program which may not be installed.

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};

/// If one of these commands fails, says that the test is skipped. In CI that is a failure.
pub fn all_work(test: &str, commands: &[&str]) -> bool {
    let works = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        Command::new(words[0]).args(&words[1..]).output().is_ok_and(|done| done.status.success())
    };
    let Some(missing) = commands.iter().find(|line| !works(line)) else { return true };
    assert!(env::var_os("CI").is_none(), "CI must be able to run `{missing}`");
    // The test harness captures `eprintln!`, but not what is written to the stream itself.
    let notice = format!("skipped {test}: `{missing}` does not work here\n");
    io::stderr().write_all(notice.as_bytes()).unwrap();
    false
}

/// The folder of this name, into which pip has once installed them.
pub fn python_packages(name: &str, arguments: &[&str]) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let (record, wanted) = (folder.join("installed"), arguments.join(" "));
    if fs::read_to_string(&record).ok().as_ref() != Some(&wanted) {
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--upgrade", "--target"])
            .arg(&folder)
            .args(arguments);
        assert!(pip.status().unwrap().success());
        fs::write(record, wanted).unwrap();
    }
    folder
}

/// Runs the test with mounts and a network of its own. It is skipped without root, or unless each of `needs` runs.
pub fn in_namespaces(needs: &[&str], test: impl FnOnce() + Send) {
    let name = thread::current().name().unwrap_or("a test").to_owned();
    if !all_work(&name, &[&["unshare --mount --net ip link set lo up"], needs].concat()) {
        return;
    }
    // There is no way out of the namespace to fetch it by.
    allot_deploy::nats_server::find().unwrap();
    let inside = || {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).unwrap();
        mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
            .unwrap();
        assert!(Command::new("ip").args(["link", "set", "lo", "up"]).status().unwrap().success());
        test();
    };
    thread::scope(|scope| {
        thread::Builder::new().name(name).spawn_scoped(scope, inside).unwrap().join()
    })
    .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}
