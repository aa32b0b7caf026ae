//! Reading files from a pod's image before the pod starts.
//!
//! The engines copy files only out of containers. So the first read creates a container that never
//! runs. It has the same name as the pod's real container, so that the pod's usual cleanup removes
//! it after a crash.

use std::{path::Path, process::Stdio};

use anyhow::{Context, ensure};
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStdout},
};

use super::Image;
use crate::{
    files::worker::{self, Job, Task},
    machine::engine::Engine,
    pods::shim::Pod,
};

/// This is far more than any real list of users. A limit is needed because the image's author
/// chooses the file's size.
const MAX_PASSWD_BYTES: u64 = 1 << 20;

/// How the engines say that a path does not exist, in lower case.
const NOT_FOUND_PHRASES: [&str; 3] = ["no such", "could not find", "could not be found"];

pub struct ImageFiles<'a> {
    pod: &'a Pod,
    engine: &'a Engine,
    image_id: &'a str,
    has_container: bool,
}

impl<'a> ImageFiles<'a> {
    pub fn new(pod: &'a Pod, engine: &'a Engine, image: &'a Image) -> anyhow::Result<Self> {
        Ok(Self { pod, engine, image_id: image.id()?, has_container: false })
    }

    /// Copies the contents of a folder of the image. If the image has nothing at the path, the
    /// destination stays empty.
    pub async fn copy_folder(&mut self, path: &str, destination: &Path) -> anyhow::Result<()> {
        let (exporter, archive) = self.export(&format!("{path}/.")).await?;
        let receiver = Job::new(destination, Task::Receive).spawn(archive.try_into()?)?;
        let (exported, received) =
            tokio::join!(exporter.wait_with_output(), worker::finish(receiver));
        received?;
        let exported = exported?;
        let errors = String::from_utf8_lossy(&exported.stderr).to_lowercase();
        let is_absent = errors.contains(&path.to_lowercase())
            && NOT_FOUND_PHRASES.iter().any(|phrase| errors.contains(phrase));
        ensure!(exported.status.success() || is_absent, "{}", errors.trim());
        Ok(())
    }

    /// Looks up the home of a user, given by name or by UID, in the image's `/etc/passwd`.
    pub async fn home_of(&mut self, user: &str) -> anyhow::Result<Option<String>> {
        for line in self.read_passwd().await?.lines() {
            if let [name, _, uid, _, _, home, ..] = line.split(':').collect::<Vec<_>>()[..]
                && (name == user || uid == user)
            {
                return Ok(Some(home.to_owned()));
            }
        }
        Ok(None)
    }

    /// Removes the container, if one was created, to free its name.
    pub async fn close(self) -> anyhow::Result<()> {
        if self.has_container {
            super::remove(&self.pod.launch, self.engine).await?;
        }
        Ok(())
    }

    /// Returns an empty string if the image has no such file, or one that is not text.
    async fn read_passwd(&mut self) -> anyhow::Result<String> {
        let (mut exporter, archive) = self.export("/etc/passwd").await?;
        let mut bytes = Vec::new();
        archive.take(MAX_PASSWD_BYTES).read_to_end(&mut bytes).await?;
        exporter.wait().await?;
        let mut archive = tar::Archive::new(bytes.as_slice());
        let file = archive.entries()?.flatten().next();
        Ok(file.and_then(|file| std::io::read_to_string(file).ok()).unwrap_or_default())
    }

    /// Starts an engine process that writes this path of the image as a tar archive. Returns the
    /// process and its output.
    async fn export(&mut self, path: &str) -> anyhow::Result<(Child, ChildStdout)> {
        let name = self.pod.launch.name();
        if !self.has_container {
            self.pod.update(|state| state.may_have_container = true)?;
            let name_option = format!("--name={name}");
            let create = [
                "create",
                &name_option,
                "--network=none",
                "--entrypoint=/none",
                "--",
                self.image_id,
            ];
            self.engine.ask(&create).await?;
            self.has_container = true;
        }
        let mut command = self.engine.command(&["cp", "--", &format!("{name}:{path}"), "-"]);
        let mut exporter = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let archive = exporter.stdout.take().context("the engine has no output")?;
        Ok((exporter, archive))
    }
}
