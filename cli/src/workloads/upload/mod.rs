//! Packs the folder that `--upload` names, and stores the archive in the cluster.

mod selection;

use std::path::Path;

use allot_bus_schemas::{
    Refusal, Upload, UploadPart,
    limits::{UPLOAD_BYTES, UPLOAD_ENTRIES, UPLOAD_PART_BYTES, UPLOAD_UNPACKED_BYTES},
    question,
    units::format_bytes,
};
use anyhow::{Context, ensure};
use flate2::{Compression, write::GzEncoder};
use sha2::{Digest, Sha256};

use crate::session::Session;

/// A file that is this many times larger than `UPLOAD_BYTES` is very unlikely to compress enough,
/// so it is refused without spending the time to pack it.
const MAX_COMPRESSION_RATIO: u64 = 8;

pub struct Archive {
    bytes: Vec<u8>,
    sha256: String,
    file_count: usize,
    unpacked_bytes: u64,
}

fn too_large(path: &Path, limit: &str) -> Refusal {
    Refusal::too_large(format!(
        "with {} the upload is over {limit}; name data and checkpoints in .allotignore, and keep \
         them on a volume",
        path.display()
    ))
}

impl Archive {
    /// Packs a folder. The same files always give the same bytes, and the cluster stores archives
    /// by their hash, so uploading a folder again takes no extra space.
    pub fn pack(folder: &Path) -> anyhow::Result<Self> {
        ensure!(folder.is_dir(), "{} is not a folder; give --upload one", folder.display());
        let mut builder = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
        builder.mode(tar::HeaderMode::Deterministic);
        builder.follow_symlinks(false);
        builder.sparse(false);
        let compressed_limit = format!("{}, compressed", format_bytes(UPLOAD_BYTES as u64));
        let unpacked_limit =
            format!("{} or {UPLOAD_ENTRIES} files, unpacked", format_bytes(UPLOAD_UNPACKED_BYTES));
        let mut entry_count = 0;
        let mut file_count = 0;
        let mut unpacked_bytes = 0;
        selection::for_each_entry(folder, &mut |name, metadata| {
            let path = folder.join(name);
            entry_count += 1;
            file_count += usize::from(!metadata.is_dir());
            unpacked_bytes += if metadata.is_file() { metadata.len() } else { 0 };
            ensure!(
                metadata.len() < MAX_COMPRESSION_RATIO * UPLOAD_BYTES as u64,
                too_large(&path, &compressed_limit)
            );
            ensure!(
                entry_count <= UPLOAD_ENTRIES && unpacked_bytes <= UPLOAD_UNPACKED_BYTES,
                too_large(&path, &unpacked_limit)
            );
            builder
                .append_path_with_name(&path, name)
                .with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                builder.get_ref().get_ref().len() <= UPLOAD_BYTES,
                too_large(&path, &compressed_limit)
            );
            Ok(())
        })?;
        ensure!(
            file_count > 0,
            "{} has no file to upload: it is empty, or git or .allotignore ignores all that is in \
             it; \
             `git check-ignore -v FILE` names the rule",
            folder.display()
        );
        let bytes = builder.into_inner()?.finish()?;
        ensure!(bytes.len() <= UPLOAD_BYTES, too_large(folder, &compressed_limit));
        Ok(Self { sha256: hex::encode(Sha256::digest(&bytes)), bytes, file_count, unpacked_bytes })
    }

    /// Returns the value by which a workload's spec refers to this archive.
    pub fn reference(&self) -> Upload {
        Upload {
            sha256: self.sha256.clone(),
            parts: self.bytes.len().div_ceil(UPLOAD_PART_BYTES) as u32,
        }
    }

    /// Describes the archive's size for the user.
    pub fn summary(&self) -> String {
        let files = if self.file_count == 1 { "file" } else { "files" };
        let compressed = format_bytes(self.bytes.len() as u64);
        format!(
            "the upload has {} {files} and {} bytes ({compressed} compressed)",
            self.file_count, self.unpacked_bytes
        )
    }

    pub async fn store(&self, session: &Session, project: &str) -> Result<(), Refusal> {
        for (part, data) in (0..).zip(self.bytes.chunks(UPLOAD_PART_BYTES)) {
            let part = UploadPart {
                project: project.to_owned(),
                sha256: self.sha256.clone(),
                part,
                data: data.to_vec(),
            };
            session.ask(question::Kind::StoreUpload(part)).await?;
        }
        Ok(())
    }
}
