//! Removing a folder that a pod has written in.

use std::{path::Path, process::Stdio};

use tokio::process::Command;

/// A pod can nest folders deeply enough to overflow the stack of the standard library's removal, but not that of `rm`.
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
        (0..19_000).fold(open(root.path(), OFlag::O_RDONLY, Mode::empty()).unwrap(), |above, _| {
            mkdirat(&above, "a", Mode::S_IRWXU).unwrap();
            openat(&above, "a", OFlag::O_RDONLY, Mode::empty()).unwrap()
        });
        remove_tree(&root.path().join("a")).await;
        assert!(!root.path().join("a").exists());
    }
}
