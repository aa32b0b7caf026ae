//! Who may run an image that is on the node only because someone's pull secret fetched it.
//!
//! Before a repository is first pulled with a secret, the node creates a folder to record its
//! pulls. From then on, a pod may use a cached image of that repository only if the same image has
//! been pulled before, either with the pod's credentials or anonymously. Any other pod has to pull
//! it again, which lets the registry decide. Images that the operator has loaded have no folder,
//! and are for everyone.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde_json::Value;
use sha2::{Digest, Sha256};

pub struct ImageAccess {
    folder: PathBuf,
    /// The pod's pull secrets as text, or empty if it has none. The text is only hashed, so any
    /// format works as long as the same secrets always give the same text.
    credentials: String,
}

fn digest(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

impl ImageAccess {
    pub fn new(records: &Path, repository: &str, credentials: String) -> Self {
        Self { folder: records.join(digest(repository)), credentials }
    }

    /// Returns the file whose existence proves that these credentials have pulled this image.
    fn proof(&self, image: &Value, credentials: &str) -> PathBuf {
        self.folder.join(digest(&format!("{} {credentials}", image["Id"])))
    }

    /// Returns whether the pod may use this cached image without pulling it again.
    pub fn permits(&self, image: &Value) -> io::Result<bool> {
        let has_pulled = |credentials| self.proof(image, credentials).exists();
        Ok(!self.folder.try_exists()? || has_pulled("") || has_pulled(&self.credentials))
    }

    /// Restricts the repository if the pod has credentials. This comes before the pull, so that a
    /// private image is never on the node without a record.
    pub fn before_pull(&self) -> io::Result<()> {
        if self.credentials.is_empty() {
            return Ok(());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }

    pub fn record_pull(&self, image: &Value) -> io::Result<()> {
        self.before_pull()?;
        if self.folder.try_exists()? {
            fs::write(self.proof(image, &self.credentials), "")
        } else {
            Ok(())
        }
    }

    /// Undoes [`Self::before_pull`], since a secret that does not work must not close a repository
    /// to everyone else.
    pub fn record_failure(&self) {
        if !self.credentials.is_empty() {
            // The folder is not empty, and so stays, if any pull has succeeded.
            fs::remove_dir(&self.folder).ok();
        }
    }
}
