//! Packing a folder for a workload to start in, and storing it in the cluster.

use std::{fs, path::Path};

use allot_bus_schemas::{
    Refusal, Upload, UploadPart,
    limits::{MIB, UPLOAD_BYTES, UPLOAD_PART_BYTES},
    question,
};
use anyhow::{Context, ensure};
use flate2::{Compression, write::GzEncoder};
use sha2::{Digest, Sha256};

use crate::session::Session;

pub struct Archive {
    bytes: Vec<u8>,
    sha256: String,
}

fn too_large(path: &Path) -> Refusal {
    Refusal::too_large(format!(
        "with {} the upload is over {} MiB; name data and checkpoints in .allotignore, and keep them on a volume",
        path.display(),
        UPLOAD_BYTES / MIB
    ))
}

impl Archive {
    /// The same files give the same bytes, so a folder that is uploaded again takes no more room.
    pub fn of(folder: &Path) -> anyhow::Result<Self> {
        ensure!(folder.is_dir(), "{} is no folder; give --upload one", folder.display());
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        builder.mode(tar::HeaderMode::Deterministic);
        builder.follow_symlinks(false);
        builder.sparse(false);
        let mut walk = ignore::WalkBuilder::new(folder);
        walk.hidden(false).require_git(false).ignore(false).add_custom_ignore_filename(".allotignore");
        for entry in walk.filter_entry(|entry| entry.file_name() != ".git").sort_by_file_name(Ord::cmp).build().skip(1)
        {
            let entry = entry?;
            let (path, found) = (entry.path(), fs::symlink_metadata(entry.path())?);
            if found.is_file() || found.is_dir() || found.is_symlink() {
                // A file that could hardly fit is not packed to find that out.
                let is_plausible = found.len() < 8 * UPLOAD_BYTES as u64;
                if is_plausible {
                    builder
                        .append_path_with_name(path, path.strip_prefix(folder)?)
                        .with_context(|| format!("cannot read {}", path.display()))?;
                }
                ensure!(is_plausible && builder.get_ref().get_ref().len() <= UPLOAD_BYTES, too_large(path));
            }
        }
        let bytes = builder.into_inner()?.finish()?;
        ensure!(bytes.len() <= UPLOAD_BYTES, too_large(folder));
        Ok(Self { sha256: hex::encode(Sha256::digest(&bytes)), bytes })
    }

    pub fn name(&self) -> Upload {
        Upload { sha256: self.sha256.clone(), parts: self.bytes.len().div_ceil(UPLOAD_PART_BYTES) as u32 }
    }

    pub async fn store(&self, session: &Session, project: &str) -> Result<(), Refusal> {
        for (part, data) in (0..).zip(self.bytes.chunks(UPLOAD_PART_BYTES)) {
            let part =
                UploadPart { project: project.to_owned(), sha256: self.sha256.clone(), part, data: data.to_vec() };
            session.ask(question::Kind::StoreUpload(part)).await?;
        }
        Ok(())
    }
}
