//! Tunnels to stored files, and how long nodes keep those files.
//!
//! `allot cp` uses such a tunnel for a volume, or for a pod that is not running. An agent uses one
//! to fetch the files that a pod's previous attempt left on another node.

use std::sync::Arc;

use allot_bus_schemas::{
    Answer, Connect, ErrorCode, GetRetention, Passage, PodEntered, PodRun, Purpose, Refusal,
    ResultsDeleted, Retention, StoredFiles, Tunnel, VolumeOpened, WorkloadName, change::Kind,
    limits::RETENTION_RUNS,
};
use allot_domain::{
    ClusterId, Corrupt, State,
    access::{Sender, authorize_entry, authorize_volume_copy},
    nodes::Node,
    workloads::{PastRun, Workload, posix_user_in},
};

use super::{Caller, Sources, agents::about_to_start, as_of, runs::Found, tunnels::login_of};

/// Each node that does not answer costs seconds, so asking more could outlast the caller's timeout.
const MAX_NODES_ASKED: usize = 2;

impl Sources {
    pub(super) async fn connect_to_files(
        &self,
        caller: &Caller,
        cluster: ClusterId,
        connect: &Connect,
    ) -> Result<Answer, Refusal> {
        let Caller { present: state, sender, grants, .. } = caller;
        let name = WorkloadName { project: connect.project.clone(), name: connect.name.clone() };
        let named = self.find_workload_ever(state, cluster, &name, connect.workload_id).await?;
        authorize_entry(state, grants, &named.workload)?;
        let (part, index) = self.find_part(state, &named, connect.pod).await?;
        let workload = &part.workload;
        let name = workload.name();

        let run = self.run_to_copy_from(state, &part, index, connect.attempt).await?;
        let mut tunnel = tunnel_to(workload, index, &run, connect.passage.clone());
        tunnel.granted_for = Some(connect.clone());
        if let Some(files) = &mut tunnel.files
            && let Some(spec) = workload.spec_of(index)
        {
            let is_host_process = spec.image.is_empty();
            if is_host_process {
                files.user.clone_from(&workload.submitted.user);
                files.working_dir.clone_from(&spec.working_dir);
            } else if !workload.keeps_files(index) {
                return Err(Refusal::conflict(format!(
                    "{name} worked in {}, which Allot does not keep; for a volume, copy from \
                     volume/NAME:PATH",
                    spec.working_dir
                )));
            }
        }
        let entered = PodEntered { run: tunnel.run, passage: tunnel.passage.clone() };
        tunnel.login = login_of(sender).to_owned();
        let answer = self.offer_to_file_holder(state, &run, tunnel).await.map_err(|refusal| {
            let attempt = run.attempt;
            let remedy = match refusal.code() {
                ErrorCode::NotFound => "`allot history` says if they were deleted early",
                _ => "try again when that has changed",
            };
            Refusal::new(
                refusal.code(),
                format!("the files of attempt {attempt} cannot be reached: {refusal}; {remedy}"),
            )
        })?;
        self.record_access(sender, Kind::PodEntered(entered)).await?;
        Ok(answer)
    }

    /// Finds the pod's run (one attempt of one pod) for `attempt`, or else its last run that
    /// started.
    async fn run_to_copy_from(
        &self,
        state: &State,
        part: &Found,
        index: u32,
        attempt: Option<u32>,
    ) -> Result<PastRun, Refusal> {
        let name = part.workload.name();
        let latest = part.recent_runs(index).next_back();
        let run = match (attempt, latest) {
            (Some(attempt), _) => {
                self.find_run(state, part, index, attempt).await?.map(|run| run.past)
            }
            (None, Some(latest)) if latest.may_have_started => {
                if latest.is_live {
                    return Err(Refusal::busy(format!(
                        "workload {name} has just started; try again"
                    )));
                }
                Some(latest.past)
            }
            (None, _) => part.workload.last_started_run(index),
        };
        run.ok_or_else(|| {
            Refusal::conflict(format!(
                "that pod of {name} has not run, so it has no files; `allot workload why {name}` \
                 says why"
            ))
        })
    }

    pub(super) async fn connect_to_volume(
        &self,
        caller: &Caller,
        cluster: ClusterId,
        connect: &Connect,
    ) -> Result<Answer, Refusal> {
        let Caller { present: state, sender, grants, .. } = caller;
        let (project, asset) = authorize_volume_copy(state, grants, cluster, connect)?;
        let volume = asset.volume.clone().unwrap_or_default();
        let has_volume = |node: &&Arc<Node>| {
            node.ready && node.cluster == cluster && has_file_system(node, &volume.file_system)
        };
        let nodes: Vec<_> = state.nodes.values().filter(has_volume).take(MAX_NODES_ASKED).collect();
        let mut refusal = Refusal::unavailable(format!(
            "no node that has the volume {} is ready; `allot volume describe` names those that \
             have it",
            asset.name
        ));
        if nodes.is_empty() {
            return Err(refusal);
        }
        let to_write =
            connect.passage.as_ref().is_some_and(|passage| passage.purpose() == Purpose::CopyIn);
        let opened = Kind::VolumeOpened(VolumeOpened { volume_id: asset.id, to_write });
        let needed = opened.since_log_version();
        if needed > state.log_version {
            let current = state.log_version;
            return Err(Corrupt::TooNew { kind: opened.word(), needed, current }.into());
        }
        let user = Some(posix_user_in(state, project, sender.actor));
        let tunnel = Tunnel {
            login: login_of(sender).to_owned(),
            passage: connect.passage.clone(),
            files: Some(StoredFiles {
                volume: Some(volume),
                user,
                user_name: state.name_of(sender.actor).to_string(),
                ..StoredFiles::default()
            }),
            granted_for: Some(connect.clone()),
            ..Tunnel::default()
        };
        for node in nodes {
            match self.offer_tunnel(state, node, tunnel.clone()).await {
                Ok(answer) => {
                    self.record_access(sender, opened).await?;
                    return Ok(answer);
                }
                Err(latest) => refusal = latest,
            }
        }
        Err(refusal)
    }

    /// Gives an agent a tunnel to the files of the previous attempt of a pod that it is to start.
    pub(super) async fn fetch_files(
        &self,
        state: &State,
        sender: &Sender,
        run: PodRun,
    ) -> Result<Answer, Refusal> {
        let workload = about_to_start(state, sender, run)?;
        let previous = workload.last_started_run(run.index);
        let previous = previous.ok_or_else(|| Refusal::not_found("that pod has not run before"))?;
        let passage = Passage { purpose: Purpose::Move.into(), ..Passage::default() };
        let mut tunnel = tunnel_to(workload, run.index, &previous, Some(passage));
        tunnel.login = login_of(sender).to_owned();
        self.offer_to_file_holder(state, &previous, tunnel).await.map_err(|refusal| {
            // The cluster has already given up on that node, so the agent need not wait for it too.
            let is_still_lost = previous.was_lost
                && state.nodes.get(&previous.node).is_some_and(|node| !node.ready);
            if is_still_lost {
                Refusal::not_found(format!("they are on {}, which is down", previous.node_name))
            } else {
                refusal
            }
        })
    }

    /// Offers the tunnel to the run's node if it is ready, or else to one that shares its storage.
    async fn offer_to_file_holder(
        &self,
        state: &State,
        run: &PastRun,
        tunnel: Tunnel,
    ) -> Result<Answer, Refusal> {
        let name = &run.node_name;
        let its_node = state.nodes.get(&run.node);
        let refusal = match its_node {
            Some(node) if node.ready => {
                match self.offer_tunnel(state, node, tunnel.clone()).await {
                    Err(refusal) if refusal.is_transient() => refusal,
                    Err(refusal) if refusal.code() == ErrorCode::NotFound => {
                        return Err(Refusal::not_found(format!("{name} no longer has them")));
                    }
                    outcome => return outcome,
                }
            }
            Some(_) => Refusal::unavailable(format!("they are on {name}, which is not ready")),
            None => Refusal::not_found(format!("they were on {name}, which is deleted")),
        };
        // A host process's working directory is not on shared storage, so no other node has it.
        if tunnel.files.as_ref().is_some_and(|files| !files.working_dir.is_empty()) {
            return Err(refusal);
        }
        let shares_storage = |other: &Node| match its_node {
            Some(node) => {
                node.inventory.storage_classes.values().any(|id| has_file_system(other, id))
            }
            None => !other.inventory.storage_classes.is_empty(),
        };
        let can_stand_in = |other: &&Arc<Node>| {
            other.ready
                && other.id != run.node
                // An agent that fetches files is not sent to itself.
                && *other.login != tunnel.login
                && shares_storage(other)
        };
        match state.nodes.values().find(can_stand_in) {
            Some(other) => self.offer_tunnel(state, other, tunnel).await.or(Err(refusal)),
            None => Err(refusal),
        }
    }
}

fn has_file_system(node: &Node, id: &str) -> bool {
    node.inventory.storage_classes.values().any(|offered| offered == id)
}

fn tunnel_to(workload: &Workload, index: u32, run: &PastRun, passage: Option<Passage>) -> Tunnel {
    Tunnel {
        run: Some(PodRun { workload_id: workload.id().0, index, attempt: run.attempt }),
        placed_at: run.placed_at,
        passage,
        files: Some(StoredFiles {
            folder: workload.files_folder(index),
            user_name: workload.creator_name.to_string(),
            ..StoredFiles::default()
        }),
        ..Tunnel::default()
    }
}

/// Tells an agent which of its runs' output and files are still wanted.
pub(super) fn retention(state: &State, question: &GetRetention) -> Result<Answer, Refusal> {
    if question.runs.len() > RETENTION_RUNS {
        return Err(Refusal::too_large(format!("ask about at most {RETENTION_RUNS} at a time"))
            .within("runs"));
    }
    let retention = Retention {
        runs: question.runs.iter().map(|run| state.retention_of(*run)).collect(),
        can_record_deletions: Kind::ResultsDeleted(ResultsDeleted::default()).since_log_version()
            <= state.log_version,
    };
    Ok(Answer { retention: Some(retention), ..as_of(&state.head) })
}
