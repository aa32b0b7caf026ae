//! Removing a folder that a pod has written in.

use std::{path::Path, process::Stdio};

use tokio::process::Command;

/// Removes a folder recursively, and logs a failure.
///
/// It runs `rm`, because a pod can nest folders deeply enough to overflow the stack of the standard
/// library's `remove_dir_all`.
pub async fn remove_tree(path: &Path) {
    if path.exists() {
        let mut removal = Command::new("rm");
        removal
            .env("PATH", crate::PATH)
            .args(["-rf", "--"])
            .arg(path)
            .stdin(Stdio::null())
            .stderr(Stdio::null());
        if !removal.status().await.is_ok_and(|status| status.success()) {
            tracing::warn!("cannot remove {}", path.display());
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::{
        fcntl::{OFlag, open, openat},
        sys::stat::{Mode, mkdirat},
    };

    use super::*;

    #[tokio::test]
    async fn a_folder_is_removed_however_deep_it_goes() {
        let root = tempfile::tempdir().unwrap();
        let mut parent = open(root.path(), OFlag::O_RDONLY, Mode::empty()).unwrap();
        for _ in 0..19_000 {
            mkdirat(&parent, "a", Mode::S_IRWXU).unwrap();
            parent = openat(&parent, "a", OFlag::O_RDONLY, Mode::empty()).unwrap();
        }

        drop(parent);
        remove_tree(&root.path().join("a")).await;
        assert!(!root.path().join("a").exists());
    }
}
