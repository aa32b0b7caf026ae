//! The agent's end of a tunnel to stored files: `allot cp`, or another node that fetches a pod's
//! files.

use std::{
    io,
    path::{Component, Path, PathBuf},
    process::Stdio,
};

use allot_bus_schemas::{Chunk, Open, PosixUser, Purpose, Refusal, Tunnel, TunnelReply};
use allot_client::tunnel::{Stream, read_message, write_message};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    process::{Child, ChildStdin},
};

use super::{
    FilesFolder, Part, Store,
    worker::{Job, Task},
};
use crate::machine::storage_classes;

const CHUNK_BYTES: usize = 128 * 1024;

/// The files that one tunnel leads to.
#[derive(Clone)]
pub struct Source {
    purpose: Purpose,
    user: Option<PosixUser>,
    volume: Option<PathBuf>,
    folder: Option<FilesFolder>,
    /// The working directory of a host process whose spec names one.
    working_dir: Option<PathBuf>,
}

impl Source {
    /// Finds the files that the tunnel asks for. If `switches_user` is false, the pod ran as the
    /// agent's user, so the copy is made as that user too.
    pub fn find(store: &Store, tunnel: &Tunnel, switches_user: bool) -> Result<Self, Refusal> {
        let files = tunnel.files.clone().unwrap_or_default();
        let mut source = Self {
            purpose: tunnel.passage.as_ref().map(|passage| passage.purpose()).unwrap_or_default(),
            user: if switches_user { files.user } else { None },
            volume: None,
            folder: None,
            working_dir: if files.working_dir.is_empty() {
                None
            } else {
                Some(files.working_dir.into())
            },
        };
        if let Some(volume) = files.volume {
            let class = store.classes.get(&volume.file_system);
            let class = class
                .ok_or_else(|| Refusal::not_found("the node no longer has its storage class"))?;
            let path = storage_classes::folder_of(class, &volume);
            source.volume = Some(path.map_err(|error| Refusal::conflict(format!("{error:#}")))?);
            return Ok(source);
        }
        let found = store.find(&files.folder, (tunnel.placed_at, tunnel.run.unwrap_or_default()));
        source.folder = found
            .map_err(|error| Refusal::conflict(format!("the node cannot open them ({error})")))?;
        if source.folder.is_none() && source.working_dir.is_none() {
            return Err(Refusal::not_found("the node no longer has them"));
        }
        Ok(source)
    }

    pub async fn serve(self, mut stream: Stream) -> io::Result<()> {
        let open: Open = read_message(&mut stream).await?.unwrap_or_default();
        let source = self.clone();
        let job = tokio::task::spawn_blocking(move || source.job_for(&open)).await?;
        write_message(&mut stream, &TunnelReply { refusal: job.as_ref().err().cloned() }).await?;
        let Ok(job) = job else { return Ok(()) };

        let takes_input = matches!(job.task, Task::CopyIn { .. });
        let mut worker = job.spawn(if takes_input { Stdio::piped() } else { Stdio::null() })?;
        let (mut incoming, mut outgoing) = split(stream);
        let input = worker.stdin.take();
        let (input_result, has_succeeded) =
            tokio::join!(relay_input(&mut incoming, input), send_output(worker, &mut outgoing));
        // The other node confirms a move by ending its input.
        if self.purpose == Purpose::Move
            && let Some(folder) = self.folder
            && has_succeeded?
            && input_result.is_ok()
        {
            tokio::task::spawn_blocking(move || folder.mark_copied()).await??;
        }
        outgoing.shutdown().await
    }

    fn job_for(&self, open: &Open) -> Result<Job, Refusal> {
        if let (Purpose::Move, Some(folder)) = (self.purpose, &self.folder) {
            return Ok(Job::new(folder.path(), Task::Send { limit_bytes: open.limit_bytes }));
        }
        let (root, path) = self.resolve(&open.path)?;
        let task = match self.purpose {
            Purpose::CopyIn => {
                if let Some(folder) = &self.folder {
                    folder.forget_copy().map_err(|error| Refusal::conflict(error.to_string()))?;
                }
                Task::CopyIn { path, name: open.name.clone() }
            }
            _ => Task::CopyOut { path },
        };
        let is_users_path = self.working_dir.as_ref() == Some(&root);
        Ok(Job { root, user: self.user.clone(), is_users_path, task })
    }

    /// Turns a path as the pod saw it into a folder on the node, and a relative path within that.
    fn resolve(&self, pod_path: &str) -> Result<(PathBuf, PathBuf), Refusal> {
        if Path::new(pod_path).components().any(|part| part == Component::ParentDir) {
            return Err(Refusal::invalid("write the path without `..`"));
        }
        let View { kept, working_dir, home } = self.view();
        let whole = match pod_path.strip_prefix("~/") {
            Some(rest) => home.join(rest),
            None => working_dir.join(pod_path),
        };
        // Where kept folders are nested, the innermost one holds the path.
        let holders = kept
            .iter()
            .filter_map(|(seen_as, root)| Some((root, whole.strip_prefix(seen_as).ok()?)));
        let Some((root, rest)) = holders.min_by_key(|(_, rest)| rest.as_os_str().len()) else {
            let kept: Vec<_> =
                kept.iter().map(|(seen_as, _)| seen_as.display().to_string()).collect();
            let kept = if kept.is_empty() {
                "none of its folders".to_owned()
            } else {
                format!("only {}", kept.join(" and "))
            };
            return Err(Refusal::not_found(format!(
                "{} was not kept when the pod ended, since {kept} can be; \
                 for a volume, copy from volume/NAME:PATH",
                whole.display()
            )));
        };
        // A last `.` asks for a folder's contents, and `Path` would drop it.
        let wants_contents = allot_client::tunnel::archive::name_of(Path::new(pod_path)).is_none();
        let relative = Path::new(".").join(rest);
        Ok((root.clone(), if wants_contents { relative.join(".") } else { relative }))
    }

    fn view(&self) -> View {
        if let Some(volume) = &self.volume {
            return View {
                kept: vec![("/".into(), volume.clone())],
                working_dir: "/".into(),
                home: "/~".into(),
            };
        }
        let mut view = View::default();
        if let Some(folder) = &self.folder {
            let mounts = folder.mounts();
            for part in Part::ALL.into_iter().filter(|part| folder.part(*part).is_dir()) {
                let seen_as = match &mounts {
                    Some(mounts) => mounts.paths.get(part.name()).map(PathBuf::from),
                    None => Some(folder.part(part)),
                };
                view.kept.extend(seen_as.map(|seen_as| (seen_as, folder.part(part))));
            }
            (view.working_dir, view.home) = match mounts {
                Some(mounts) => (mounts.working_dir.into(), mounts.home.into()),
                None => (folder.part(Part::Work), folder.part(Part::Home)),
            };
        }
        if let Some(working_dir) = &self.working_dir {
            view.kept.push((working_dir.clone(), working_dir.clone()));
            view.working_dir.clone_from(working_dir);
        }
        view
    }
}

/// The stored files, by the paths at which the pod saw them.
#[derive(Default)]
struct View {
    /// Each path in the pod, with its folder on the node.
    kept: Vec<(PathBuf, PathBuf)>,
    working_dir: PathBuf,
    home: PathBuf,
}

/// Passes chunks on to the worker, if it takes any. It succeeds once the other side says that its
/// input has ended.
async fn relay_input(
    incoming: &mut (impl AsyncRead + Unpin),
    mut input: Option<ChildStdin>,
) -> io::Result<()> {
    loop {
        let chunk: Chunk = read_message(incoming).await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        if let Some(input) = &mut input {
            input.write_all(&chunk.data).await?;
        }
        if chunk.input_ended {
            return Ok(());
        }
    }
}

/// Sends the worker's output, and then its errors and exit status. Returns whether it succeeded.
async fn send_output(
    mut worker: Child,
    outgoing: &mut (impl AsyncWrite + Unpin),
) -> io::Result<bool> {
    if let Some(mut output) = worker.stdout.take() {
        loop {
            let mut data = Vec::with_capacity(CHUNK_BYTES);
            if output.read_buf(&mut data).await? == 0 {
                break;
            }
            write_message(outgoing, &Chunk { data, ..Chunk::default() }).await?;
        }
    }
    let ended = worker.wait_with_output().await?;
    let exit_code = Some(ended.status.code().unwrap_or(1));
    write_message(outgoing, &Chunk { errors: ended.stderr, exit_code, ..Chunk::default() }).await?;
    Ok(ended.status.success())
}
