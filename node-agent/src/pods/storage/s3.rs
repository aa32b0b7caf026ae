//! Mounting an S3 bucket with rclone, which uploads each file when the pod closes it.

use std::{
    fs, io::PipeWriter, os::unix::fs::MetadataExt, path::PathBuf, process::Stdio, time::Duration,
};

use allot_bus_schemas::S3;
use anyhow::ensure;
use nix::mount::{MntFlags, umount2};
use tokio::{
    process::{Child, Command},
    time::{Instant, sleep, timeout_at},
};

use super::{scratch_folder, tool_command};
use crate::{
    lock,
    machine::programs::output_of,
    pods::{mounts, secrets::credential_text, shim::Pod},
};

const MOUNT_TIMEOUT: Duration = Duration::from_secs(60);
const MOUNT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// How long the last uploads may take after the container has ended. The pod keeps its GPUs until
/// then.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);

pub struct MountedBucket {
    point: PathBuf,
    rclone: Child,
}

/// Returns an rclone command that has the bucket's keys in its environment. It never falls back on
/// the node's own keys.
fn rclone(pod: &Pod, s3: &S3) -> anyhow::Result<Command> {
    let mut rclone = tool_command(&pod.launch, "rclone")?;
    let provider = if s3.url.is_empty() { "AWS" } else { "Other" };
    rclone.args(["--config=/dev/null", "--s3-env-auth=false", "--s3-no-check-bucket"]);
    rclone.args(["--log-level=ERROR", "--log-format="]);
    rclone.envs([("RCLONE_S3_PROVIDER", provider), ("RCLONE_S3_ENDPOINT", &s3.url)]);
    if !s3.access_key_secret.is_empty() {
        for (variable, key) in
            ["RCLONE_S3_ACCESS_KEY_ID", "RCLONE_S3_SECRET_ACCESS_KEY"].into_iter().zip(s3.keys())
        {
            rclone.env(variable, credential_text(&pod.secrets, &s3.access_key_secret, key)?);
        }
    }
    Ok(rclone)
}

pub async fn mount(
    pod: &Pod,
    name: &str,
    s3: &S3,
    output_pipe: &PipeWriter,
) -> anyhow::Result<PathBuf> {
    let remote = format!(":s3:{}", s3.bucket);
    // A mount would succeed even with wrong keys or a missing bucket, so a listing tests them
    // first.
    let mut list = rclone(pod, s3)?;
    list.args(["lsf", "--dirs-only", "--retries=1", "--low-level-retries=2"]);
    list.args(["--log-level=NOTICE", "--", &remote]);
    output_of(&mut list, MOUNT_TIMEOUT, |_| true).await?;

    let point = mounts::new_point(&pod.launch, name)?;
    let device_before = fs::metadata(&point)?.dev();
    let mut rclone = rclone(pod, s3)?
        .args(["mount", "--allow-other", "--umask=0", "--file-perms=0777", "--dir-cache-time=10s"])
        .args(["--vfs-cache-mode=writes", "--vfs-write-back=0s", "--cache-dir"])
        .arg(scratch_folder(pod, name)?)
        .args(["--", &remote])
        .arg(&point)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(output_pipe.try_clone()?)
        .kill_on_drop(true)
        .spawn()?;
    let deadline = Instant::now() + MOUNT_TIMEOUT;
    while fs::metadata(&point)?.dev() == device_before {
        ensure!(
            rclone.try_wait()?.is_none() && Instant::now() < deadline,
            "rclone failed; the pod's output says why"
        );
        sleep(MOUNT_POLL_INTERVAL).await;
    }
    lock(&pod.buckets).push(MountedBucket { point: point.clone(), rclone });
    Ok(point)
}

/// Unmounts the buckets after the container has ended, and waits for their last uploads. Rclone
/// exits once it is unmounted and has stored its last file.
pub async fn finish_uploads(pod: &Pod) -> anyhow::Result<()> {
    let buckets = std::mem::take(&mut *lock(&pod.buckets));
    let deadline = Instant::now() + UPLOAD_TIMEOUT;
    for MountedBucket { point, mut rclone } in buckets {
        umount2(&point, MntFlags::MNT_DETACH).ok();
        ensure!(
            timeout_at(deadline, rclone.wait()).await.is_ok(),
            "its last files were not uploaded in time"
        );
    }
    Ok(())
}
