//! Mounting a bucket, by rclone. A file is uploaded when it is closed.

use std::{
    fs, io::PipeWriter, os::unix::fs::MetadataExt, path::PathBuf, process::Stdio, time::Duration,
};

use allot_bus_schemas::S3;
use anyhow::ensure;
use nix::mount::{MntFlags, umount2};
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout_at},
};

use super::{command, scratch};
use crate::{
    lock,
    machine::programs::output_of,
    pods::{mounts, secrets::credential_text, shim::Pod},
};

const TIMEOUT: Duration = Duration::from_secs(60);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(600);
const POLL: Duration = Duration::from_millis(20);

/// The keys are in its environment. It never falls back on those of the node.
fn rclone(pod: &Pod, s3: &S3) -> anyhow::Result<Command> {
    let mut rclone = command(&pod.launch, "rclone")?;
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

pub async fn mount(pod: &Pod, name: &str, s3: &S3, sink: &PipeWriter) -> anyhow::Result<PathBuf> {
    let remote = format!(":s3:{}", s3.bucket);
    // A mount would succeed whatever the keys and the bucket.
    let mut trial = rclone(pod, s3)?;
    trial.args([
        "lsf",
        "--dirs-only",
        "--retries=1",
        "--low-level-retries=2",
        "--log-level=NOTICE",
        "--",
        &remote,
    ]);
    output_of(&mut trial, TIMEOUT, |_| true).await?;

    let (point, mut mounting) = (mounts::new_point(&pod.launch, name)?, rclone(pod, s3)?);
    let unmounted = fs::metadata(&point)?.dev();
    mounting.args([
        "mount",
        "--allow-other",
        "--umask=0",
        "--file-perms=0777",
        "--dir-cache-time=10s",
    ]);
    mounting
        .args(["--vfs-cache-mode=writes", "--vfs-write-back=0s", "--cache-dir"])
        .arg(scratch(pod, name)?);
    mounting
        .args(["--", &remote])
        .arg(&point)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(sink.try_clone()?);
    let (mut rclone, deadline) = (mounting.kill_on_drop(true).spawn()?, Instant::now() + TIMEOUT);
    while fs::metadata(&point)?.dev() == unmounted {
        ensure!(
            rclone.try_wait()?.is_none() && Instant::now() < deadline,
            "rclone failed; the pod's output says why"
        );
        sleep(POLL).await;
    }
    lock(&pod.buckets).push((point.clone(), rclone));
    Ok(point)
}

/// Once the container has ended. Rclone leaves when it is unmounted and has stored the last file.
pub async fn finish_uploads(pod: &Pod) -> anyhow::Result<()> {
    let (buckets, deadline) =
        (std::mem::take(&mut *lock(&pod.buckets)), Instant::now() + UPLOAD_TIMEOUT);
    for (point, mut rclone) in buckets {
        umount2(&point, MntFlags::MNT_DETACH).ok();
        ensure!(
            timeout_at(deadline, rclone.wait()).await.is_ok(),
            "its last files were not uploaded in time"
        );
    }
    Ok(())
}
