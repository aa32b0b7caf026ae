//! A backup's uploads: the folders that users uploaded for their workloads to start in. Each upload
//! is one file, named `PROJECTID-SHA256`.
//!
//! No file is ever removed, because a restore may stop at an earlier commit whose workloads need
//! it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
};

use allot_bus_schemas::{ErrorCode, Refusal, limits::UPLOAD_PART_BYTES};
use allot_client::write_private;
use allot_domain::{ProjectId, State, workloads::check_upload};
use anyhow::{Context, bail};

use super::{Folder, sync_folder};
use crate::{
    hash,
    uploads::{Uploads, named},
};

/// Which of the uploads that a state's workloads use are in the backup.
#[derive(Default)]
pub struct Census {
    pub present: u64,
    pub absent: BTreeSet<String>,
}

struct Wanted<'a> {
    project: ProjectId,
    sha256: &'a str,
    parts: u32,
}

/// Returns the uploads that workloads use, by file name.
fn wanted(state: &State) -> BTreeMap<String, Wanted<'_>> {
    let mut all = BTreeMap::new();
    // The hash becomes part of a path, so a malformed one is skipped.
    for (project, upload) in
        named(state).filter(|(_, upload)| check_upload(&upload.sha256, upload.parts).is_ok())
    {
        let new = Wanted { project, sha256: &upload.sha256, parts: 0 };
        let entry = all.entry(format!("{}-{}", project.0, upload.sha256)).or_insert(new);
        entry.parts = entry.parts.max(upload.parts);
    }
    all
}

impl Wanted<'_> {
    fn has_digest_of(&self, bytes: &[u8]) -> bool {
        hex::encode(hash(bytes)) == self.sha256
    }

    async fn part_in(&self, stream: &Uploads, part: u32) -> Result<Option<Vec<u8>>, Refusal> {
        match stream.read(self.project, self.sha256, part).await {
            Err(refusal) if refusal.code() == ErrorCode::NotFound => Ok(None),
            read => read.map(Some),
        }
    }
}

fn read(folder: &Folder, name: &str) -> anyhow::Result<Option<Vec<u8>>> {
    let path = folder.uploads().join(name);
    match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Copies the uploads that the backup lacks. Anyone can submit a workload whose upload was never
/// stored, so a missing one is only listed, and does not fail the backup.
pub async fn save(folder: &Folder, stream: &Uploads, state: &State) -> anyhow::Result<Census> {
    let mut census = Census::default();
    for (name, upload) in wanted(state) {
        if !read(folder, &name)?.is_some_and(|bytes| upload.has_digest_of(&bytes)) {
            let mut bytes = Vec::new();
            for part in 0..upload.parts {
                let Some(more) = upload.part_in(stream, part).await? else { break };
                bytes.extend(more);
            }
            if !upload.has_digest_of(&bytes) {
                census.absent.insert(name);
                continue;
            }
            let path = folder.uploads().join(&name);
            write_private(&path, &bytes)
                .with_context(|| format!("cannot write {}; make room", path.display()))?;
        }
        census.present += 1;
    }
    sync_folder(&folder.uploads())?;
    Ok(census)
}

/// Checks the uploads' digests. A missing one is an error only if `state` is at the backup's end,
/// because the uploads that earlier commits used may have been deleted before the backup was taken.
pub fn verify(folder: &Folder, state: &State) -> anyhow::Result<Census> {
    let mut census = Census::default();
    let manifest = &folder.manifest;
    for (name, upload) in wanted(state) {
        match read(folder, &name)? {
            Some(bytes) if upload.has_digest_of(&bytes) => census.present += 1,
            _ if state.head.position < manifest.position
                || manifest.absent_uploads.contains(&name) =>
            {
                census.absent.insert(name);
            }
            _ => bail!(Refusal::conflict(format!(
                "{} is missing or damaged; back up again, take it from another copy, or do \
                 without it by adding its name to absentUploads in backup.json",
                folder.uploads().join(name).display()
            ))),
        }
    }
    Ok(census)
}

pub async fn restore(folder: &Folder, stream: &Uploads, state: &State) -> anyhow::Result<()> {
    for (name, upload) in wanted(state) {
        let Some(bytes) = read(folder, &name)?.filter(|bytes| upload.has_digest_of(bytes)) else {
            continue;
        };
        // The sender may have used more parts than necessary. The workload says how many to read,
        // so empty parts make up the number.
        let parts = bytes.chunks(UPLOAD_PART_BYTES).chain(std::iter::repeat(&[][..]));
        for (part, data) in (0..upload.parts).zip(parts) {
            if upload.part_in(stream, part).await?.as_deref() != Some(data) {
                stream.put(upload.project, upload.sha256, part, data.to_vec()).await?;
            }
        }
    }
    Ok(())
}
