//! Downloads the NATS project's release of `nats-server`.
//!
//! The expected digests are in this file instead of being downloaded with the archive, so neither a
//! mirror nor the network has to be trusted.

use std::{
    env,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use allot_client::http;
use allot_event_log::hash;
use anyhow::{Context, bail, ensure};
use flate2::read::GzDecoder;

use super::program::PROGRAM;

/// `ALLOT_NATS_RELEASES` can name a mirror to use instead.
pub const OFFICIAL_RELEASES: &str = "https://github.com/nats-io/nats-server/releases/download";

/// When changing the release, copy both digests from its `SHA256SUMS`.
const RELEASE: &str = "v2.15.1";
const AMD64_SHA256: &str = "bf5edc7b1ce98e885c368cb43a886eb148dc5d0551d99f3cf6141fb5e1954c70";
const ARM64_SHA256: &str = "e2fbab4cad7d3c76e3052eb959570393c9d73ba756b70bf8e9eea61e9ae6d49c";

/// More than twice the size of the uncompressed server.
const MAX_ARCHIVE_BYTES: u64 = 64 << 20;

/// Long enough to download the archive at a few tens of kilobytes per second.
const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(300);

/// The release's file for one architecture.
pub struct Archive {
    pub name: String,
    /// The file's expected digest, in hexadecimal.
    pub sha256: String,
}

impl Archive {
    pub fn for_this_machine() -> anyhow::Result<Self> {
        let (architecture, sha256) = match env::consts::ARCH {
            "x86_64" => ("amd64", AMD64_SHA256),
            "aarch64" => ("arm64", ARM64_SHA256),
            other => bail!("Allot knows no release for {other}"),
        };
        Ok(Self {
            name: format!("{PROGRAM}-{RELEASE}-linux-{architecture}.tar.gz"),
            sha256: sha256.to_owned(),
        })
    }

    /// Unpacks the server in `scratch`, and returns its path.
    pub fn download(&self, releases_url: &str, scratch: &Path) -> anyhow::Result<PathBuf> {
        let url = format!("{}/{RELEASE}/{}", releases_url.trim_end_matches('/'), self.name);
        let response = http::agent_for(&url, DOWNLOAD_TIMEOUT).get(&url).call();
        let bytes = response
            .and_then(|mut response| {
                response.body_mut().with_config().limit(MAX_ARCHIVE_BYTES).read_to_vec()
            })
            .with_context(|| url.clone())?;
        ensure!(
            hex::encode(hash(&bytes)) == self.sha256,
            "{url} is not the makers' file, whose SHA-256 is {}",
            self.sha256
        );

        for entry in tar::Archive::new(GzDecoder::new(bytes.as_slice())).entries()? {
            let mut entry = entry?;
            if entry.header().entry_type().is_file() && entry.path()?.ends_with(PROGRAM) {
                let server = scratch.join(PROGRAM);
                io::copy(&mut entry, &mut File::create(&server)?)?;
                fs::set_permissions(&server, Permissions::from_mode(0o755))?;
                return Ok(server);
            }
        }
        bail!("the release holds no {PROGRAM}")
    }
}
