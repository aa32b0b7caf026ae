//! The node's cache of uploads, the archives that users send with `--upload`. Each is fetched once,
//! straight to disk, however many pods start from it.

use std::{
    collections::HashMap,
    fs::{self, DirBuilder, File},
    io::Write,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{PodRun, ReadUpload, Upload, question};
use allot_client::Client;
use anyhow::{Context, ensure};
use sha2::{Digest, Sha256};

use crate::{agent::persist, lock, node::PodFault, pods::folder::create_private};

/// How long an unused upload stays in the cache. The runs of a sweep may start hours apart.
pub const KEPT_UNUSED: Duration = Duration::from_secs(24 * 3_600);

/// How long an upload stays even when the disk is short. A pod unpacks its upload well within this
/// time of asking for it.
pub const KEPT_AT_LEAST: Duration = Duration::from_secs(60);

pub struct Uploads {
    root: PathBuf,
    /// A lock for each upload that a pod is waiting for.
    fetching: Mutex<HashMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>,
}

impl Uploads {
    pub fn new(home: &Path) -> Self {
        Self { root: home.join("uploads"), fetching: Mutex::default() }
    }

    /// Returns the path of the archive. Each project's uploads are cached separately, since knowing
    /// a digest gives no right to an upload.
    pub async fn fetch(
        &self,
        client: &Client,
        project: &str,
        run: PodRun,
        upload: &Upload,
    ) -> anyhow::Result<PathBuf> {
        let path = self.root.join(format!("{project}-{}", upload.sha256));
        let fetching = self.lock_for(&path);
        let _fetching = fetching.lock().await;
        // The modification time of a cached upload is when it was last used.
        if File::open(&path).and_then(|file| file.set_modified(SystemTime::now())).is_ok() {
            return Ok(path);
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
        let partial = path.with_added_extension("new");
        let mut file = create_private(&partial).context("cannot store its upload")?;
        let mut digest = Sha256::new();
        for part in 0..upload.parts {
            let read = question::Kind::ReadUpload(ReadUpload { run: Some(run), part });
            let answer = persist(|| client.ask_all(read.clone())).await.map_err(PodFault::from)?;
            let data = answer.upload.unwrap_or_default().data;
            digest.update(&data);
            file.write_all(&data).context("cannot store its upload")?;
        }
        ensure!(
            hex::encode(digest.finalize()) == upload.sha256,
            PodFault("its upload is damaged; submit it again with --upload".into())
        );
        // The digest is not checked again, so a power cut must not leave a short file under this
        // name.
        tokio::task::spawn_blocking(move || file.sync_all()).await??;
        fs::rename(partial, &path)?;
        Ok(path)
    }

    fn lock_for(&self, path: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut fetching = lock(&self.fetching);
        fetching.retain(|_, upload_lock| upload_lock.strong_count() > 0);
        if let Some(upload_lock) = fetching.get(path).and_then(Weak::upgrade) {
            return upload_lock;
        }
        let upload_lock = Arc::default();
        fetching.insert(path.to_owned(), Arc::downgrade(&upload_lock));
        upload_lock
    }

    /// Deletes the uploads that have been unused for this long. The cluster still has them, so
    /// nothing is lost.
    pub fn forget_unused(&self, unused_for: Duration) {
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let used_at = entry.metadata().and_then(|metadata| metadata.modified());
            if used_at.is_ok_and(|time| time.elapsed().unwrap_or_default() >= unused_for) {
                fs::remove_file(entry.path()).ok();
            }
        }
    }
}
