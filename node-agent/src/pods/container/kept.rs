//! Mounts into a container the folders that are kept from one attempt of its pod to the next: the
//! working directory, the files from `--upload`, and the home. Each of the three is a [`Part`].
//!
//! A mount would hide what the image has at its path, such as the code in an image's `WORKDIR`. So
//! the first attempt fills the folder with a copy of the image's files, as Docker and Podman do for
//! a new named volume.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::{Component, Path, PathBuf},
};

use allot_bus_schemas::{WorkloadKind, WorkloadSpec};
use anyhow::{Context, ensure};

use super::{Image, image_files::ImageFiles};
use crate::{
    files::{FilesFolder, Mounts, Part},
    machine::engine::Engine,
    pods::{environment, shim::Pod, starter, upload},
};

/// The home of a container with `createHomeDir`, or of a workspace whose user has none in the
/// image.
pub const HOME: &str = "/home/allot";

/// The working directory of a container whose image names none. Nothing can be mounted at `/`.
pub const DEFAULT_WORKING_DIR: &str = "/allot/work";

/// The engine, the kernel and Allot provide these folders, so nothing is kept beneath them.
const UNMOUNTABLE: [&str; 4] = ["/dev", "/proc", "/sys", starter::IN_CONTAINER];

/// What the container needs in order to use its kept files.
pub struct Kept {
    pub working_dir: String,
    /// Each folder of the node, with its path in the container.
    pub mounts: Vec<(PathBuf, String)>,
    /// The container's `HOME` must be set to [`HOME`].
    pub sets_home: bool,
    /// The container path of the `--git-sync` or `--empty-dir-volume` mount that contains the
    /// working directory, if there is one. Such mounts normally last one attempt, but this one is
    /// kept.
    pub scratch_mount: Option<String>,
}

fn working_dir(spec: &WorkloadSpec, image: &Image) -> String {
    let of_image = normalise(image.working_dir());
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

/// Returns an absolute path without `.`, `..` or repeated slashes.
fn normalise(path: &str) -> String {
    let mut normal = PathBuf::from("/");
    for component in Path::new(path).components() {
        match component {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => {
                normal.pop();
            }
            _ => {}
        }
    }
    normal.to_string_lossy().into_owned()
}

/// Decides where each kept folder is mounted, and creates and fills those that do not exist yet.
pub async fn prepare(pod: &Pod, engine: &Engine, image: &Image) -> anyhow::Result<Kept> {
    let spec = pod.launch.spec();
    let folder = pod.launch.files_folder(&pod.folder);
    let recorded = folder.mounts();
    let mut kept = Kept {
        working_dir: working_dir(&spec, image),
        mounts: Vec::new(),
        sets_home: spec.create_home_dir(),
        scratch_mount: None,
    };
    let mut plan = Plan {
        pod,
        spec: &spec,
        folder: &folder,
        image_files: ImageFiles::new(pod, engine, image)?,
        mounts: Mounts { working_dir: kept.working_dir.clone(), ..Mounts::default() },
    };

    if spec.upload.is_some() {
        plan.mount_at(Part::of_upload(&spec), upload::IN_CONTAINER);
    }
    if kept.sets_home && !pod.launch.keeps_home() {
        let temporary_home = pod.launch.home_folder(&pod.folder);
        fs::create_dir(&temporary_home)?;
        fs::set_permissions(&temporary_home, PermissionsExt::from_mode(0o777))?;
        kept.mounts.push((temporary_home, HOME.into()));
    }

    let works_in_upload = plan.mounts.paths.contains_key(Part::Work.name());
    let works_in_home = kept.sets_home && Path::new(&kept.working_dir).starts_with(HOME);
    if let Some(mount) = spec.mount_holding(&kept.working_dir)
        && mount.source.is_scratch()
        && !works_in_upload
    {
        plan.mount_at(Part::Work, mount.path);
        kept.scratch_mount = Some(mount.path.into());
    } else if !works_in_home {
        plan.keep(Part::Work, &kept.working_dir).await?;
    }

    if pod.launch.keeps_home() {
        let home = match &recorded {
            Some(recorded) if !recorded.home.is_empty() => normalise(&recorded.home),
            _ => plan.choose_home(image).await?,
        };
        plan.keep(Part::Home, &home).await?;
        kept.sets_home |= home == HOME;
        plan.mounts.home = home;
    }
    plan.image_files.close().await?;

    for part in Part::ALL {
        // The scratch mount is mounted along with the spec's other mounts.
        if let Some(path) = plan.mounts.paths.get(part.name())
            && Some(path) != kept.scratch_mount.as_ref()
        {
            kept.mounts.push((folder.part(part), path.clone()));
        }
    }
    if recorded.as_ref() != Some(&plan.mounts) {
        folder.record_mounts(&plan.mounts)?;
    }
    Ok(kept)
}

/// The mounts that have been decided so far.
struct Plan<'a> {
    pod: &'a Pod,
    spec: &'a WorkloadSpec,
    folder: &'a FilesFolder,
    image_files: ImageFiles<'a>,
    mounts: Mounts,
}

impl Plan<'_> {
    fn mount_at(&mut self, part: Part, path: &str) {
        self.mounts.paths.insert(part.name().into(), path.into());
    }

    /// Mounts the part at this path, unless another mount already covers the path, or the path is
    /// read-only or cannot be a mount point.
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
        self.mount_at(part, path);
        if self.folder.part(part).exists() {
            return Ok(());
        }
        let staging = self.folder.stage(part).await?;
        if is_from_image {
            self.image_files
                .copy_folder(path, &staging)
                .await
                .with_context(|| format!("cannot copy {path} from its image"))?;
        }
        // The folder is writable by everyone, because the image may choose the pod's user and its
        // UID is then unknown here. The parent folder's mode keeps the node's other users out.
        fs::set_permissions(&staging, PermissionsExt::from_mode(0o777))?;
        if nix::unistd::geteuid().is_root() {
            chown(&staging, self.pod.launch.user().uid, self.pod.launch.user().gid)?;
        }
        Ok(fs::rename(staging, self.folder.part(part))?)
    }

    /// Chooses the home for a pod's first attempt. A workspace gets the one that the engine would
    /// give its user, and any other pod gets [`HOME`].
    async fn choose_home(&mut self, image: &Image) -> anyhow::Result<String> {
        let files = self.pod.launch.assignment.files.as_ref();
        let is_workspace = files.is_some_and(|files| files.kind() == WorkloadKind::Workspace);
        if !is_workspace || self.spec.create_home_dir() {
            return Ok(HOME.into());
        }
        let home = self.home_from_engine(image).await?.map(|home| normalise(&home));
        Ok(home.filter(|home| home != "/").unwrap_or_else(|| HOME.into()))
    }

    async fn home_from_engine(&mut self, image: &Image) -> anyhow::Result<Option<String>> {
        if let Some(home) = environment::of(self.pod)?.get("HOME") {
            return Ok(Some(String::from_utf8_lossy(home).into_owned()));
        }
        if let Some(home) = image.variable("HOME") {
            return Ok(Some(home.to_owned()));
        }
        let user = match self.pod.launch.user().uid {
            Some(uid) => uid.to_string(),
            None if image.user().is_empty() => "0".to_owned(),
            None => image.user().to_owned(),
        };
        self.image_files.home_of(&user).await
    }
}
