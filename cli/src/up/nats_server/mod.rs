//! Finding a supported `nats-server`, and fetching one if there is none.

mod debian;
pub mod release;

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use allot_bus::service::{OLDEST_SERVER, SUPPORTED_SERVER};
use anyhow::{Context, ensure};
use semver::Version;
use serde::Serialize;

use crate::{
    folders::user_folder,
    output::{self, Cell, Output, Rows},
};

const PROGRAM: &str = "nats-server";

/// Where Allot's Debian package has one.
const PACKAGED: &str = "/usr/lib/allot";

#[derive(Serialize)]
struct Found {
    path: PathBuf,
}

impl Rows for Found {
    const COLUMNS: &[&str] = &["path"];

    fn rows(&self) -> Vec<Vec<Cell>> {
        vec![vec![self.path.display().to_string().into()]]
    }
}

pub(crate) fn show(output: Output) -> anyhow::Result<()> {
    let found = Found { path: find()? };
    output.one(&found, || found.path.display().to_string())
}

/// Returns an unsupported server only if the user has named it, or if no supported one can be fetched.
pub fn find() -> anyhow::Result<PathBuf> {
    if let Some(named) =
        env::var_os("ALLOT_NATS_SERVER").filter(|path| !path.is_empty()).map(PathBuf::from)
    {
        require(&named, &OLDEST_SERVER)
            .context("ALLOT_NATS_SERVER is of no use; point it at a newer server, or unset it")?;
        return Ok(named);
    }

    let cache = user_folder("XDG_CACHE_HOME", ".cache");
    let mut folders: Vec<_> = env::var_os("PATH").iter().flat_map(env::split_paths).collect();
    folders.extend([PACKAGED.into(), cache.clone()]);
    let first_since = |oldest: &Version| {
        folders
            .iter()
            .map(|folder| folder.join(PROGRAM))
            .find(|server| require(server, oldest).is_ok())
    };
    if let Some(supported) = first_since(&SUPPORTED_SERVER) {
        return Ok(supported);
    }

    let fetched = fetch(&cache).with_context(|| {
        format!("cannot fetch {PROGRAM}; install {SUPPORTED_SERVER} or later on PATH, or name one in ALLOT_NATS_SERVER")
    });
    // A cluster that was upgraded without a network must still start.
    if let Err(error) = &fetched
        && let Some(unsupported) = first_since(&OLDEST_SERVER)
    {
        output::note(&format!("using the unsupported {}: {error:#}", unsupported.display()));
        return Ok(unsupported);
    }
    fetched
}

pub fn version_of(server: &Path) -> anyhow::Result<Version> {
    let printed = run(Command::new(server).arg("--version"))?;
    let version =
        printed.trim().rsplit_once('v').and_then(|(_, version)| Version::parse(version).ok());
    version.with_context(|| format!("{} is not {PROGRAM}", server.display()))
}

fn require(server: &Path, oldest: &Version) -> anyhow::Result<()> {
    let version = version_of(server)?;
    ensure!(
        version >= *oldest,
        "{} is version {version}, and Allot needs {SUPPORTED_SERVER}",
        server.display()
    );
    Ok(())
}

/// Puts a supported server in the cache, in place of any older one.
fn fetch(cache: &Path) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(cache)?;
    let target = cache.join(PROGRAM);
    // Whoever waited here for another process finds its work done.
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    if require(&target, &SUPPORTED_SERVER).is_ok() {
        return Ok(target);
    }

    let work = tempfile::tempdir_in(cache)?;
    let announce = |source: &str| {
        output::note(&format!("fetching {PROGRAM} from {source} into {}", cache.display()))
    };
    let install = |fetched: PathBuf| {
        require(&fetched, &SUPPORTED_SERVER)?;
        fs::rename(fetched, &target)?;
        anyhow::Ok(target.clone())
    };
    let releases = env::var("ALLOT_NATS_RELEASES").ok();
    if releases.is_none()
        && let Some(mirror) = debian::mirror()
    {
        announce("Debian's archive");
        match debian::download(&mirror, work.path()).and_then(install) {
            Ok(server) => return Ok(server),
            Err(error) => output::note(&format!(
                "Debian's archive has no {PROGRAM} that is of use: {error:#}"
            )),
        }
    }
    let releases = releases.as_deref().unwrap_or(release::MAKERS_RELEASES);
    announce(releases);
    release::Archive::for_this_machine()?.download(releases, work.path()).and_then(install)
}

fn run(command: &mut Command) -> anyhow::Result<String> {
    let program = command.get_program().display().to_string();
    let done =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {program}"))?;
    ensure!(
        done.status.success(),
        "{program} failed: {}",
        String::from_utf8_lossy(&done.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&done.stdout).into_owned())
}
