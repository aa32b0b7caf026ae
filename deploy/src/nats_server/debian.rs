//! Downloads `nats-server` from Debian's archive. Apt runs with its sources, lists and cache in a
//! scratch folder, so it needs no root and changes nothing on the system.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;

use super::program::{PROGRAM, run};

/// The oldest Debian release that packages a supported server. Its package also runs on Debian 12.
const SUITE: &str = "forky";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Returns the URL of the Debian mirror that this system uses, or `None` if this is not Debian.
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

/// Unpacks the package in `scratch`, and returns the server's path. Apt checks the archive's
/// signature.
pub fn download(mirror: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
    for folder in ["lists/partial", "cache/archives/partial", "download"] {
        fs::create_dir_all(scratch.join(folder))?;
    }
    let source = format!("deb [signed-by={KEYRING} target=Packages] {mirror} {SUITE} main\n");
    fs::write(scratch.join("sources.list"), source)?;
    let apt = |arguments: &[&str]| {
        let mut apt = Command::new("apt-get");
        for (option, path) in [
            ("Dir::Etc::sourcelist", "sources.list"),
            ("Dir::State::lists", "lists"),
            ("Dir::Cache", "cache"),
        ] {
            apt.arg("-o").arg(format!("{option}={}", scratch.join(path).display()));
        }
        run(apt
            .args(["-o", "Dir::Etc::sourceparts=-"])
            .args(arguments)
            .current_dir(scratch.join("download")))
    };
    apt(&["update"])?;
    apt(&["download", PROGRAM])?;
    let package =
        fs::read_dir(scratch.join("download"))?.next().context("apt downloaded nothing")??.path();
    run(Command::new("dpkg-deb").arg("--extract").arg(package).arg(scratch.join("unpacked")))?;
    Ok(scratch.join("unpacked/usr/sbin").join(PROGRAM))
}
