//! Fetching `nats-server` from Debian's archive, without root and without changing the system.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use super::{PROGRAM, run};

/// The oldest Debian that packages a supported server. That package also runs on Debian 12.
const SUITE: &str = "forky";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The archive that this system uses, if it is Debian's.
pub fn mirror() -> Option<String> {
    let is_debian =
        fs::read_to_string("/etc/os-release").ok()?.lines().any(|line| line == "ID=debian");
    if !is_debian || !Path::new(KEYRING).exists() {
        return None;
    }
    let arguments = ["indextargets", "--no-release-info", "--format", "$(REPO_URI)"];
    let sources = run(Command::new("apt-get").args(arguments)).ok()?;
    sources.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian")).map(str::to_owned)
}

/// Unpacks the package in `work`, and returns the server's path. Apt checks the archive's signature.
pub fn download(mirror: &str, work: &Path) -> anyhow::Result<PathBuf> {
    for folder in ["lists/partial", "cache/archives/partial", "download"] {
        fs::create_dir_all(work.join(folder))?;
    }
    let source = format!("deb [signed-by={KEYRING} target=Packages] {mirror} {SUITE} main\n");
    fs::write(work.join("sources.list"), source)?;
    let apt = |words: &[&str]| {
        let mut apt = Command::new("apt-get");
        for (option, path) in [
            ("Dir::Etc::sourcelist", "sources.list"),
            ("Dir::State::lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            apt.arg("-o").arg(format!("{option}={}", work.join(path).display()));
        }
        run(apt
            .args(["-o", "Dir::Etc::sourceparts=-"])
            .args(words)
            .current_dir(work.join("download")))
    };
    apt(&["update"])?;
    apt(&["download", PROGRAM])?;
    let package =
        fs::read_dir(work.join("download"))?.next().context("apt downloaded nothing")??.path();
    run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(work.join("unpacked")))?;
    Ok(work.join("unpacked/usr/sbin").join(PROGRAM))
}
