//! Mounting a pod's kept files into its container: its working directory, its upload and its home.
//!
//! A mount would hide what the image has at its path, such as the code in an image's `WORKDIR`. So the first attempt
//! fills the folder with a copy of that, as the engines do for a new named volume.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::{Component, Path, PathBuf},
    process::Stdio,
};

use allot_bus_schemas::{WorkloadKind, WorkloadSpec};
use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::{
    files::{
        FilesFolder, Mounts, Part,
        worker::{self, Job, Task},
    },
    machine::engine::Engine,
    pods::{environment, shim::Pod, starter, upload},
};

/// The home of a container with `createHomeDir`, or of a workspace whose user has none in the image.
pub const HOME: &str = "/home/allot";

/// The working directory of a container whose image names none. Nothing can be mounted at `/`.
pub const DEFAULT_WORKING_DIR: &str = "/allot/work";

/// The engine and the kernel provide these.
const UNMOUNTABLE: [&str; 4] = ["/dev", "/proc", "/sys", starter::IN_CONTAINER];

pub struct Kept {
    pub working_dir: String,
    /// Each folder of the node, with its path in the container.
    pub mounts: Vec<(PathBuf, String)>,
    /// The container's `HOME` must be set to [`HOME`].
    pub sets_home: bool,
    /// The path of the repository or empty folder that holds the working directory, and so is kept.
    pub scratch_mount: Option<String>,
}

fn working_dir(spec: &WorkloadSpec, image: &Value) -> String {
    let of_image = normalise(image["Config"]["WorkingDir"].as_str().unwrap_or_default());
    if !spec.working_dir.is_empty() {
        normalise(&spec.working_dir)
    } else if spec.upload.is_some() {
        upload::IN_CONTAINER.into()
    } else if of_image == "/" {
        DEFAULT_WORKING_DIR.into()
    } else {
        of_image
    }
}

/// An absolute path without `.`, `..` or repeated slashes.
fn normalise(path: &str) -> String {
    let mut normal = PathBuf::from("/");
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal.to_string_lossy().into_owned()
}

pub async fn prepare(pod: &Pod, engine: &Engine, image: &Value) -> anyhow::Result<Kept> {
    let spec = pod.launch.spec();
    let folder = pod.launch.files_folder(&pod.folder);
    let recorded = folder.mounts();
    let mut plan = Plan {
        pod,
        engine,
        image_id: image["Id"].as_str().context("the image has no id")?,
        mounts: Mounts { working_dir: working_dir(&spec, image), ..Mounts::default() },
        has_container: false,
        folder,
        spec,
    };
    let mut kept = Kept {
        working_dir: plan.mounts.working_dir.clone(),
        mounts: Vec::new(),
        sets_home: plan.spec.create_home_dir(),
        scratch_mount: None,
    };
    if plan.spec.upload.is_some() {
        plan.mounts
            .paths
            .insert(Part::of_upload(&plan.spec).name().into(), upload::IN_CONTAINER.into());
    }
    if kept.sets_home && !pod.launch.keeps_home() {
        let home = pod.launch.home_folder(&pod.folder);
        fs::create_dir(&home)
            .and_then(|()| fs::set_permissions(&home, PermissionsExt::from_mode(0o777)))?;
        kept.mounts.push((home, HOME.into()));
    }

    match plan.spec.mount_holding(&kept.working_dir) {
        Some(mount)
            if mount.source.is_scratch() && !plan.mounts.paths.contains_key(Part::Work.name()) =>
        {
            plan.mounts.paths.insert(Part::Work.name().into(), mount.path.into());
            kept.scratch_mount = Some(mount.path.into());
        }
        _ if kept.sets_home && Path::new(&kept.working_dir).starts_with(HOME) => {}
        _ => plan.keep(Part::Work, &kept.working_dir).await?,
    }
    if pod.launch.keeps_home() {
        let is_workspace = pod
            .launch
            .assignment
            .files
            .as_ref()
            .is_some_and(|files| files.kind() == WorkloadKind::Workspace);
        let home = match recorded.as_ref().filter(|recorded| !recorded.home.is_empty()) {
            Some(recorded) => normalise(&recorded.home),
            None if is_workspace && !kept.sets_home => {
                plan.home_in_image(image).await?.unwrap_or_else(|| HOME.into())
            }
            None => HOME.into(),
        };
        plan.keep(Part::Home, &home).await?;
        kept.sets_home |= home == HOME;
        plan.mounts.home = home;
    }
    if plan.has_container {
        super::remove(&pod.launch, engine).await?;
    }

    for part in Part::ALL {
        if let Some(path) = plan
            .mounts
            .paths
            .get(part.name())
            .filter(|path| Some(*path) != kept.scratch_mount.as_ref())
        {
            kept.mounts.push((plan.folder.part(part), path.clone()));
        }
    }
    if recorded.as_ref() != Some(&plan.mounts) {
        plan.folder.record_mounts(&plan.mounts)?;
    }
    Ok(kept)
}

struct Plan<'a> {
    pod: &'a Pod,
    engine: &'a Engine,
    image_id: &'a str,
    spec: WorkloadSpec,
    folder: FilesFolder,
    mounts: Mounts,
    /// A container has been created for reading the image's files. It never runs.
    has_container: bool,
}

impl Plan<'_> {
    /// Mounts the part at this path, unless what is written there lasts already or nothing can be written there.
    async fn keep(&mut self, part: Part, path: &str) -> anyhow::Result<()> {
        let lies_in = |folder: &str| Path::new(path).starts_with(folder);
        let is_covered = self.mounts.paths.values().any(|folder| lies_in(folder))
            || self.spec.mount_holding(path).is_some();
        let is_from_image = ![HOME, DEFAULT_WORKING_DIR].contains(&path);
        let is_read_only = is_from_image && self.pod.launch.security().read_only_root_filesystem();
        if is_covered || is_read_only || path == "/" || UNMOUNTABLE.into_iter().any(lies_in) {
            return Ok(());
        }
        ensure!(
            !path.contains(':'),
            "{path} cannot be kept, since it has a colon; work in another folder"
        );
        self.mounts.paths.insert(part.name().into(), path.into());
        if self.folder.part(part).exists() {
            return Ok(());
        }
        let staging = self.folder.stage(part).await?;
        if is_from_image {
            self.copy_from_image(path, &staging)
                .await
                .with_context(|| format!("cannot copy {path} from its image"))?;
        }
        // The pod's user may be the image's, and so unknown. The folder above keeps the node's users out.
        fs::set_permissions(&staging, PermissionsExt::from_mode(0o777))?;
        if nix::unistd::geteuid().is_root() {
            chown(&staging, self.pod.launch.user().uid, self.pod.launch.user().gid)?;
        }
        Ok(fs::rename(staging, self.folder.part(part))?)
    }

    /// The engine's command that writes this path of the image to its output, as a tar archive.
    async fn export(&mut self, path: &str) -> anyhow::Result<tokio::process::Command> {
        let name = self.pod.launch.name();
        if !self.has_container {
            self.pod.update(|state| state.may_have_container = true)?;
            let name_flag = format!("--name={name}");
            self.engine
                .ask(&[
                    "create",
                    &name_flag,
                    "--network=none",
                    "--entrypoint=/none",
                    "--",
                    self.image_id,
                ])
                .await?;
            self.has_container = true;
        }
        let mut command = self.engine.command(&["cp", "--", &format!("{name}:{path}"), "-"]);
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    /// An image that has nothing at the path leaves the folder empty.
    async fn copy_from_image(&mut self, path: &str, folder: &Path) -> anyhow::Result<()> {
        let mut exporter = self.export(&format!("{path}/.")).await?.spawn()?;
        let archive = exporter.stdout.take().context("the engine has no output")?;
        let receiver = Job::new(folder, Task::Receive).spawn(archive.try_into()?)?;
        let (exported, received) =
            tokio::join!(exporter.wait_with_output(), worker::finish(receiver));
        received?;
        let exported = exported?;
        let complaint = String::from_utf8_lossy(&exported.stderr).to_lowercase();
        let is_absent = complaint.contains(&path.to_lowercase())
            && ["no such", "could not find", "could not be found"]
                .iter()
                .any(|words| complaint.contains(words));
        if !exported.status.success() && !is_absent {
            bail!("{}", complaint.trim());
        }
        Ok(())
    }

    /// Where the engine would put the home of the pod's user.
    async fn home_in_image(&mut self, image: &Value) -> anyhow::Result<Option<String>> {
        let mut of_image =
            image["Config"]["Env"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let mut home = match environment::of(self.pod)?.get("HOME") {
            Some(home) => Some(String::from_utf8_lossy(home).into_owned()),
            None => of_image.find_map(|variable| variable.strip_prefix("HOME=")).map(str::to_owned),
        };
        if home.is_none() {
            let user_of_image =
                image["Config"]["User"].as_str().and_then(|user| user.split(':').next());
            let user = match self.pod.launch.user().uid {
                Some(uid) => uid.to_string(),
                None => user_of_image.filter(|user| !user.is_empty()).unwrap_or("0").to_owned(),
            };
            home = home_in_passwd(&self.read_passwd().await?, &user);
        }
        Ok(home.map(|home| normalise(&home)).filter(|home| home != "/"))
    }

    /// Empty if the image has none.
    async fn read_passwd(&mut self) -> anyhow::Result<String> {
        use tokio::io::AsyncReadExt;
        /// Far more than any real list of users. The image's maker chooses its size.
        const MAX_BYTES: u64 = 1 << 20;
        let mut exporter = self.export("/etc/passwd").await?.spawn()?;
        let mut bytes = Vec::new();
        exporter
            .stdout
            .take()
            .context("the engine has no output")?
            .take(MAX_BYTES)
            .read_to_end(&mut bytes)
            .await?;
        exporter.wait().await?;
        let mut archive = tar::Archive::new(bytes.as_slice());
        let file = archive.entries()?.flatten().next();
        Ok(file.and_then(|file| std::io::read_to_string(file).ok()).unwrap_or_default())
    }
}

/// `user` is a name or a UID.
fn home_in_passwd(passwd: &str, user: &str) -> Option<String> {
    passwd.lines().find_map(|line| match line.split(':').collect::<Vec<_>>().as_slice() {
        [name, _, uid, _, _, home, ..] if *name == user || *uid == user => Some((*home).to_owned()),
        _ => None,
    })
}
