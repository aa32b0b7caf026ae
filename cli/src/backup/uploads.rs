//! A backup's uploads: a file for each, named `PROJECTID-SHA256`. None is ever removed, since a restore may stop early.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
};

use allot_bus_schemas::{ErrorCode, Refusal, limits::UPLOAD_PART_BYTES};
use allot_client::write_private;
use allot_domain::{ProjectId, State, workloads::check_upload};
use allot_event_log::{
    hash,
    uploads::{Uploads, named},
};
use anyhow::{Context, bail};

use super::{Folder, folder::sync_folder};

/// Of the uploads that a state's workloads name.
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

/// By the name of its file.
fn wanted(state: &State) -> BTreeMap<String, Wanted<'_>> {
    let mut all = BTreeMap::new();
    // The hash becomes part of a path.
    for (project, upload) in
        named(state).filter(|(_, upload)| check_upload(&upload.sha256, upload.parts).is_ok())
    {
        let new = Wanted { project, sha256: &upload.sha256, parts: 0 };
        let own = all.entry(format!("{}-{}", project.0, upload.sha256)).or_insert(new);
        own.parts = own.parts.max(upload.parts);
    }
    all
}

impl Wanted<'_> {
    fn is(&self, bytes: &[u8]) -> bool {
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

/// Anyone may name an upload that was never stored, so that cannot fail a backup.
pub async fn save(folder: &Folder, stream: &Uploads, state: &State) -> anyhow::Result<Census> {
    let mut census = Census::default();
    for (name, upload) in wanted(state) {
        if !read(folder, &name)?.is_some_and(|bytes| upload.is(&bytes)) {
            let mut bytes = Vec::new();
            for part in 0..upload.parts {
                let Some(more) = upload.part_in(stream, part).await? else { break };
                bytes.extend(more);
            }
            if !upload.is(&bytes) {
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

/// Only those of the backup's last position are sure to have been looked for.
pub fn verify(folder: &Folder, state: &State) -> anyhow::Result<Census> {
    let (mut census, manifest) = (Census::default(), &folder.manifest);
    for (name, upload) in wanted(state) {
        match read(folder, &name)? {
            Some(bytes) if upload.is(&bytes) => census.present += 1,
            _ if state.head.position < manifest.position
                || manifest.absent_uploads.contains(&name) =>
            {
                census.absent.insert(name);
            }
            _ => bail!(Refusal::conflict(format!(
                "{} is missing or damaged; back up again, take it from another copy, or do without it by adding its name \
                 to absentUploads in backup.json",
                folder.uploads().join(name).display()
            ))),
        }
    }
    Ok(census)
}

pub async fn restore(folder: &Folder, stream: &Uploads, state: &State) -> anyhow::Result<()> {
    for (name, upload) in wanted(state) {
        let Some(bytes) = read(folder, &name)?.filter(|bytes| upload.is(bytes)) else { continue };
        // Its sender may have cut it into more parts than it takes, and the workload says how many to read.
        let parts = bytes.chunks(UPLOAD_PART_BYTES).chain(std::iter::repeat(&[][..]));
        for (part, data) in (0..upload.parts).zip(parts) {
            if upload.part_in(stream, part).await?.as_deref() != Some(data) {
                stream.put(upload.project, upload.sha256, part, data.to_vec()).await?;
            }
        }
    }
    Ok(())
}
