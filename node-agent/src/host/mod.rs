//! Pods as processes of the host.

mod folder;
mod output;
pub mod shepherd;
mod tree;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    time::{Duration, SystemTime},
};

use allot_bus_schemas::{Assignment, EndCause, Output, OutputRequest, PodEnd, Refusal};
use anyhow::Context;
use folder::{Exit, Folder, Launch};
use nix::sys::signal::{Signal, kill};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    sync::oneshot,
    time::{Instant, sleep},
};

use crate::reconcile::RunKey;

/// A shepherd that the agent did not start is no child of it, so its end is polled for.
const POLL_ADOPTED: Duration = Duration::from_millis(100);
const POLL_BRIEFLY: Duration = Duration::from_millis(10);
const OUTPUT_PATIENCE: Duration = Duration::from_secs(1);

/// How long, and for how many runs, the folders of finished runs are kept with their output.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3_600);
const MOST_KEPT: usize = 20_000;
const SWEEP_EVERY: Duration = Duration::from_secs(600);

pub enum Progress {
    Started,
    Ended(PodEnd),
}

/// The node's record of its runs: one folder for each.
#[derive(Clone)]
pub struct Pods {
    root: PathBuf,
    _lock: Arc<File>,
}

impl Pods {
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let root = std::path::absolute(folder)?.join("pods");
        fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
        let lock = File::create(folder.join("lock"))?;
        lock.try_lock()
            .with_context(|| format!("another agent uses {}; give each its own folder", folder.display()))?;
        Ok(Self { root, _lock: Arc::new(lock) })
    }

    pub(crate) fn unfinished(&self) -> io::Result<Vec<RunKey>> {
        Ok(Folder::all(&self.root)?.filter(|(_, folder)| folder.ended_at().is_none()).map(|(key, _)| key).collect())
    }

    /// Stops every run, each with its grace period. The next agent reports them as interrupted.
    pub async fn stop_all(&self) -> io::Result<()> {
        let stop = |key| {
            let (stop, stopped) = oneshot::channel();
            stop.send(()).ok();
            self.run(key, None, stopped, drop)
        };
        futures_util::future::join_all(self.unfinished()?.into_iter().map(stop)).await;
        Ok(())
    }

    /// Sees one run through: from its record if it has one, and else from its start.
    pub(crate) async fn run(
        &self,
        key: RunKey,
        assignment: Option<Assignment>,
        stop: oneshot::Receiver<()>,
        tell: impl Fn(Progress),
    ) {
        let folder = Folder::of(&self.root, key);
        let launch = assignment.filter(|assignment| !(folder.exists() || assignment.stop || assignment.started));
        let shepherd = match launch.map(|assignment| self.spawn(&folder, assignment)).transpose() {
            Ok(shepherd) => shepherd,
            Err(error) => {
                let exit = Exit::not_started(&format!("the node cannot start it: {error}"), &error);
                folder.record_exit(&exit).ok();
                return tell(Progress::Ended(exit.end));
            }
        };
        let watched = shepherd.is_some() || folder.is_tended();
        tokio::select! {
            () = outlive(&folder, shepherd, &tell) => {}
            () = relay_stop(&folder, stop) => {}
        }
        let exit = match folder.exit() {
            Some(exit) => exit,
            None => clean_up_after_shepherd(&folder, watched).await,
        };
        if exit.started {
            tell(Progress::Started);
        }
        tell(Progress::Ended(exit.end));
    }

    /// The shepherd's standard input is the folder's lock, so the lock is held from before it exists until it is gone.
    fn spawn(&self, folder: &Folder, assignment: Assignment) -> io::Result<Child> {
        let lock = folder.create(&Launch { assignment, token: uuid::Uuid::new_v4().to_string() })?;
        // Unlike its path, this is still the running program after an upgrade has replaced the file.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("allot").arg(shepherd::SUBCOMMAND).arg(folder.path()).env_clear().current_dir("/");
        command.stdin(lock).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()
    }

    pub(crate) async fn read_output(&self, request: &OutputRequest) -> Output {
        let folder = Folder::of(&self.root, (request.placed_at, request.run.unwrap_or_default()));
        let deadline = Instant::now() + OUTPUT_PATIENCE;
        let mut pause = POLL_BRIEFLY / 4;
        loop {
            // In this order, or output written between the two looks would be missed.
            let ended = folder.ended_at().is_some();
            let (offset, data) = match output::read(folder.path(), request.offset) {
                Ok(found) => found,
                Err(error) => {
                    let refusal =
                        Refusal::not_found(format!("the node cannot read the output ({error}); look at its disk"));
                    return Output { refusal: Some(refusal), ..Output::default() };
                }
            };
            if ended || !data.is_empty() || !request.wait || Instant::now() >= deadline {
                return Output { offset, complete: ended && data.is_empty(), data, ..Output::default() };
            }
            sleep(pause).await;
            pause = (pause * 2).min(POLL_ADOPTED);
        }
    }

    /// Removes the folders of long-finished runs, now and for as long as it is polled.
    pub async fn keep_tidy(self) {
        loop {
            let root = self.root.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || sweep(&root, SystemTime::now())).await {
                tracing::warn!("cannot remove old output: {error}");
            }
            sleep(SWEEP_EVERY).await;
        }
    }
}

fn sweep(root: &Path, now: SystemTime) -> io::Result<()> {
    let mut finished: Vec<_> =
        Folder::all(root)?.filter_map(|(_, folder)| Some((folder.ended_at()?, folder))).collect();
    finished.sort_by_key(|(ended_at, _)| std::cmp::Reverse(*ended_at));
    let old =
        finished.iter().enumerate().filter(|(place, (ended_at, _))| *place >= MOST_KEPT || *ended_at + KEPT_FOR < now);
    // One folder that will not go must not keep the others.
    old.map(|(_, (_, folder))| fs::remove_dir_all(folder.path())).fold(Ok(()), Result::and)
}

/// Returns once the shepherd is gone.
async fn outlive(folder: &Folder, shepherd: Option<Child>, tell: &impl Fn(Progress)) {
    if let Some(mut shepherd) = shepherd {
        if let Some(mut said) = shepherd.stdout.take()
            && said.read_u8().await.is_ok()
        {
            tell(Progress::Started);
        }
        shepherd.wait().await.ok();
    }
    let mut told = false;
    while folder.is_tended() {
        if !told && folder.shepherd().is_some() {
            told = true;
            tell(Progress::Started);
        }
        sleep(POLL_ADOPTED).await;
    }
}

/// Never returns. The shepherd keeps the time of the grace period, so that it runs out even without an agent.
async fn relay_stop(folder: &Folder, stop: oneshot::Receiver<()>) {
    if stop.await.is_ok() {
        while folder.is_tended() {
            if let Some(shepherd) = folder.shepherd() {
                kill(shepherd, Signal::SIGTERM).ok();
                break;
            }
            sleep(POLL_BRIEFLY).await;
        }
    }
    std::future::pending().await
}

/// The shepherd was killed, the machine restarted, or the run never began. No process of it may keep a GPU.
///
/// The shepherd's id is that of the run's session, but unless it was `watched` until just now it may be another's by now.
async fn clean_up_after_shepherd(folder: &Folder, watched: bool) -> Exit {
    if let Ok(launch) = folder.launch() {
        while tree::kill_orphans(&launch.mark(), folder.shepherd().filter(|_| watched)) > 0 {
            sleep(POLL_BRIEFLY).await;
        }
    }
    let end = PodEnd { cause: EndCause::Interrupted.into(), ..PodEnd::default() };
    let exit = Exit { started: folder.shepherd().is_some(), end };
    folder.record_exit(&exit).ok();
    exit
}

#[cfg(test)]
mod tests {
    use allot_bus_schemas::PodRun;

    use super::*;

    #[test]
    fn old_output_is_swept_but_a_running_pod_is_not() {
        let root = tempfile::tempdir().unwrap();
        let [finished, running] =
            [1, 2].map(|workload_id| Folder::of(root.path(), (1, PodRun { workload_id, index: 0, attempt: 1 })));
        for folder in [&finished, &running] {
            folder.create(&Launch::default()).unwrap();
        }
        finished.record_exit(&Exit::default()).unwrap();
        sweep(root.path(), SystemTime::now()).unwrap();
        assert!(finished.exists());
        sweep(root.path(), SystemTime::now() + 2 * KEPT_FOR).unwrap();
        assert_eq!((finished.exists(), running.exists()), (false, true));
    }
}
