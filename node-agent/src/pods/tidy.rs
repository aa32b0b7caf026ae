//! Removing what finished runs have left on the node's disk.

use std::{
    io,
    path::Path,
    process::Stdio,
    time::{Duration, SystemTime},
};

use tokio::process::Command;

use super::{folder::Folder, network};
use crate::machine::disk;

/// How long, and for how many runs, the folders of finished runs are kept with their output.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3_600);
const MOST_KEPT: usize = 20_000;

/// A pod can nest folders deeply enough to overflow the stack of the standard library's removal, but not that of `rm`.
pub async fn remove_tree(path: &Path) {
    if path.exists() {
        let mut removal = Command::new("rm");
        removal.env("PATH", crate::PATH).args(["-rf", "--"]).arg(path).stdin(Stdio::null()).stderr(Stdio::null());
        if !removal.status().await.is_ok_and(|status| status.success()) {
            tracing::warn!("cannot remove {}", path.display());
        }
    }
}

/// It also tries again the detachments that failed.
pub async fn sweep(root: &Path, now: SystemTime) -> io::Result<()> {
    let listing = root.to_owned();
    let finished = move || {
        let ended = |(_, folder): (_, Folder)| Some((folder.ended_at()?, network::is_attached(&folder), folder));
        Folder::all(&listing).map(|all| all.filter_map(ended).collect::<Vec<_>>())
    };
    let mut finished = tokio::task::spawn_blocking(finished).await??;
    finished.sort_by_key(|(ended_at, ..)| std::cmp::Reverse(*ended_at));
    for (_, _, folder) in finished.iter().filter(|(_, is_attached, _)| *is_attached) {
        let launch = folder.launch().unwrap_or_default();
        network::detach(folder, &launch).await.unwrap_or_else(|error| tracing::warn!("{error:#}"));
    }
    let young = finished.partition_point(|(ended_at, ..)| *ended_at + KEPT_FOR >= now);
    for (.., folder) in finished.drain(young.min(MOST_KEPT)..) {
        remove_tree(folder.path()).await;
    }
    for (.., folder) in finished.iter().rev().take_while(|_| disk::shortage(root).is_some()) {
        remove_tree(&folder.path().join("work")).await;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::PodRun;
    use nix::{
        fcntl::{OFlag, open, openat},
        sys::stat::{Mode, mkdirat},
    };

    use super::*;
    use crate::pods::{folder::Exit, launch::Launch};

    #[tokio::test]
    async fn old_output_is_swept_however_deep_it_goes_but_a_running_pod_is_not() {
        let root = tempfile::tempdir().unwrap();
        let [finished, running] =
            [1, 2].map(|workload_id| Folder::of(root.path(), (1, PodRun { workload_id, index: 0, attempt: 1 })));
        for folder in [&finished, &running] {
            folder.create(&Launch::default()).unwrap();
        }
        (0..19_000).fold(open(finished.path(), OFlag::O_RDONLY, Mode::empty()).unwrap(), |above, _| {
            mkdirat(&above, "a", Mode::S_IRWXU).unwrap();
            openat(&above, "a", OFlag::O_RDONLY, Mode::empty()).unwrap()
        });
        finished.record_exit(&Exit::default()).unwrap();
        sweep(root.path(), SystemTime::now()).await.unwrap();
        assert!(finished.exists());
        sweep(root.path(), SystemTime::now() + 2 * KEPT_FOR).await.unwrap();
        assert_eq!((finished.exists(), running.exists()), (false, true));
    }
}
