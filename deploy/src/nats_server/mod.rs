//! Finds a supported `nats-server`, and downloads one if there is none.
//!
//! The search order is `ALLOT_NATS_SERVER`, `PATH`, Allot's Debian package, and the user's cache. A
//! download goes into the cache. It comes from Debian's archive on a Debian system, and from the
//! NATS project's releases otherwise. Both are verified, by apt's signatures or by a pinned digest.

mod debian;
mod program;
pub mod release;

use std::{
    env,
    fs::{self, File},
    path::{Path, PathBuf},
};

use allot_bus::service::{OLDEST_SERVER, SUPPORTED_SERVER};
use allot_client::folders::cache_folder;
use anyhow::{Context, ensure};
use program::PROGRAM;
pub use program::version_of;
use semver::Version;

use crate::progress::note;

/// The folder in which Allot's Debian package installs the server.
const PACKAGE_FOLDER: &str = "/usr/lib/allot";

/// Returns the path of a server. It is older than the supported version only if `ALLOT_NATS_SERVER`
/// names it, or if a supported one cannot be downloaded.
pub fn find() -> anyhow::Result<PathBuf> {
    if let Some(path) = env::var_os("ALLOT_NATS_SERVER").filter(|path| !path.is_empty()) {
        let server = PathBuf::from(path);
        check_version(&server, &OLDEST_SERVER)
            .context("ALLOT_NATS_SERVER is of no use; point it at a newer server, or unset it")?;
        return Ok(server);
    }
    if let Some(supported) = find_installed(&SUPPORTED_SERVER) {
        return Ok(supported);
    }

    let downloaded = download(&cache_folder()).with_context(|| {
        format!(
            "cannot fetch {PROGRAM}; install {SUPPORTED_SERVER} or later on PATH, or name one \
            in ALLOT_NATS_SERVER"
        )
    });
    // A cluster must still start after Allot was upgraded on a machine with no network.
    if let Err(error) = &downloaded
        && let Some(unsupported) = find_installed(&OLDEST_SERVER)
    {
        note(&format!("using the unsupported {}: {error:#}", unsupported.display()));
        return Ok(unsupported);
    }
    downloaded
}

fn find_installed(min_version: &Version) -> Option<PathBuf> {
    let mut folders = Vec::new();
    if let Some(path) = env::var_os("PATH") {
        folders.extend(env::split_paths(&path));
    }
    folders.extend([PACKAGE_FOLDER.into(), cache_folder()]);
    folders
        .iter()
        .map(|folder| folder.join(PROGRAM))
        .find(|server| check_version(server, min_version).is_ok())
}

fn check_version(server: &Path, min_version: &Version) -> anyhow::Result<()> {
    let version = version_of(server)?;
    ensure!(
        version >= *min_version,
        "{} is version {version}, and Allot needs {SUPPORTED_SERVER}",
        server.display()
    );
    Ok(())
}

/// Downloads a supported server into the cache, replacing any older one.
fn download(cache: &Path) -> anyhow::Result<PathBuf> {
    fs::create_dir_all(cache)?;
    let target = cache.join(PROGRAM);
    let lock = File::create(cache.join("lock"))?;
    lock.lock()?;
    // Another process may have downloaded it while this one waited for the lock.
    if check_version(&target, &SUPPORTED_SERVER).is_ok() {
        return Ok(target);
    }

    let scratch = tempfile::tempdir_in(cache)?;
    let announce =
        |source: &str| note(&format!("fetching {PROGRAM} from {source} into {}", cache.display()));
    let install = |downloaded: PathBuf| {
        check_version(&downloaded, &SUPPORTED_SERVER)?;
        fs::rename(downloaded, &target)?;
        anyhow::Ok(target.clone())
    };
    let releases_mirror = env::var("ALLOT_NATS_RELEASES").ok();
    if releases_mirror.is_none()
        && let Some(mirror) = debian::mirror()
    {
        announce("Debian's archive");
        match debian::download(&mirror, scratch.path()).and_then(install) {
            Ok(server) => return Ok(server),
            Err(error) => note(&format!("Debian's archive has no usable {PROGRAM}: {error:#}")),
        }
    }
    let releases_url = releases_mirror.as_deref().unwrap_or(release::OFFICIAL_RELEASES);
    announce(releases_url);
    install(release::Archive::for_this_machine()?.download(releases_url, scratch.path())?)
}
