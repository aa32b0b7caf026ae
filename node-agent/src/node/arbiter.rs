//! The I/O around time slicing and swap. The arbiter listens to the hook library in each pod's
//! processes, passes what it hears to [`Leases`] and [`Swapper`], and carries out their decisions.
//! The hook library intercepts calls to the GPU driver. A lease is a pod's time slice on a GPU.
//!
//! Each pod that takes part gets a socket of its own, and only the pod's own processes may connect
//! to it. The arbiter stores nothing but the list of each pod's swapped-out processes. After a
//! restart of the agent, the processes connect again and say what they hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Finding, GpuShare, Measure, NodeSample, Sharing, codes};
use anyhow::Context;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::AsyncReadExt,
    net::{UnixListener, UnixStream, unix::OwnedWriteHalf},
    sync::Notify,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};

use super::Run;
use crate::{
    lock,
    pods::hook,
    reconcile::RunKey,
    sharing::{
        ConnectionId,
        checkpoint::{self, Direction},
        counters::{Counters, add_value},
        leases::Leases,
        swap::{Effect, Slice, Swapper},
        wire::{Frame, Message},
    },
};

const MAX_CONNECTIONS_PER_POD: usize = 256;

/// The pause after a connection that failed or was refused, so that a pod cannot spin the agent.
const ACCEPT_PAUSE: Duration = Duration::from_millis(5);

/// How often decisions are made again while some pod holds or awaits a lease.
const LEASE_TICK: Duration = Duration::from_millis(5);

/// How often decisions are made again while some pod is swapped out or awaits memory.
const SWAP_TICK: Duration = Duration::from_millis(100);

/// How long the pods of an earlier agent get to connect again and say what they hold.
const RECONNECT_WAIT: Duration = Duration::from_secs(1);

/// The driver frees a dead process's memory a little after its socket has closed.
const FREE_DELAY: Duration = Duration::from_millis(500);

pub struct Arbiter {
    state: Mutex<State>,
    state_changed: Notify,
    started_at: Instant,
    swap_timeout: Duration,
    counters: Arc<Counters>,
}

struct State {
    leases: Leases<RunKey>,
    swapper: Swapper<RunKey>,
    members: BTreeMap<RunKey, Member>,
    connections: BTreeMap<ConnectionId, Connection>,
    last_connection_id: ConnectionId,
}

/// A run (one attempt of a pod) that takes part in time slicing or swap.
struct Member {
    run: Arc<Run>,
    listener: AbortHandle,
    last_sample_at: Duration,
    /// How long the run had held leases in all, at the last sample.
    last_sample_lease_seconds: f64,
}

struct Connection {
    run: RunKey,
    pid: i32,
    writer: OwnedWriteHalf,
}

impl State {
    fn connected_pids(&self, key: RunKey) -> Vec<i32> {
        let connections = self.connections.values().filter(|connection| connection.run == key);
        connections.map(|connection| connection.pid).collect()
    }
}

impl Run {
    /// This file lists the run's swapped-out processes, one on each line. It exists from before
    /// they are moved out until they are back.
    fn swap_record(&self) -> PathBuf {
        self.folder.path().join("swapped")
    }

    fn gpu_memory_bytes(&self, share: &GpuShare) -> u64 {
        self.launch.gpu_bytes.get(&share.uuid).copied().unwrap_or(0)
    }
}

impl Arbiter {
    pub fn new(swap_timeout: Duration, counters: Arc<Counters>) -> Self {
        let state = State {
            leases: Leases::new(),
            swapper: Swapper::new(),
            members: BTreeMap::new(),
            connections: BTreeMap::new(),
            last_connection_id: 0,
        };
        Self {
            state: Mutex::new(state),
            state_changed: Notify::new(),
            started_at: Instant::now(),
            swap_timeout,
            counters,
        }
    }

    fn now(&self) -> Duration {
        self.started_at.elapsed()
    }

    /// Starts listening to a run, unless it has neither time slicing nor swap.
    pub(super) fn add_run(self: &Arc<Self>, key: RunKey, run: &Arc<Run>) -> anyhow::Result<()> {
        let pod = &run.launch.assignment;
        let Some(Sharing { leases, swap }) = pod.sharing else { return Ok(()) };
        if leases.is_none() && swap.is_none() {
            return Ok(());
        }
        let now = self.now();
        let listener = hook::listen(&run.folder).context("cannot listen for its processes")?;
        let mut state = lock(&self.state);
        if let Some(terms) = leases {
            // A pod's share of the time is the smallest share of memory that it has of any GPU.
            let memory_share =
                |gpu: &GpuShare| gpu.request_bytes as f64 / run.gpu_memory_bytes(gpu) as f64;
            let share = pod.gpus.iter().map(memory_share).fold(1.0, f64::min);
            let uuids = pod.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
            state.leases.join(key, uuids, share, terms);
        }
        if let Some(terms) = swap {
            let slice = |gpu: &GpuShare| Slice {
                uuid: gpu.uuid.clone(),
                request_bytes: gpu.request_bytes,
                capacity_bytes: run.gpu_memory_bytes(gpu).saturating_sub(terms.reserved_gpu_bytes),
            };
            let slices = pod.gpus.iter().map(slice).collect();
            state.swapper.join(key, slices, pod.priority, terms.host_bytes, now);
        }
        let accepting = tokio::spawn(self.clone().accept(key, run.clone(), listener));
        let member = Member {
            run: run.clone(),
            listener: accepting.abort_handle(),
            last_sample_at: now,
            last_sample_lease_seconds: 0.0,
        };
        state.members.insert(key, member);
        Ok(())
    }

    /// Marks a run as one that cannot be swapped out. See [`Swapper::pin`].
    pub fn pin(&self, key: RunKey) {
        self.update(|state| state.swapper.pin(key));
    }

    pub fn remove_run(&self, key: RunKey) {
        self.update(|state| {
            if let Some(member) = state.members.remove(&key) {
                member.listener.abort();
            }
            state.connections.retain(|_, connection| connection.run != key);
            state.leases.leave(key);
            state.swapper.leave(key);
        });
    }

    /// Changes the state, and wakes the task that makes decisions.
    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.state_changed.notify_one();
        result
    }

    async fn accept(self: Arc<Self>, key: RunKey, run: Arc<Run>, listener: UnixListener) {
        let mut connections = JoinSet::new();
        loop {
            let accepted = listener.accept().await;
            while connections.try_join_next().is_some() {}
            if let Ok((stream, _)) = accepted
                && let Some(pid) = stream.peer_cred().ok().and_then(|peer| peer.pid())
                && connections.len() < MAX_CONNECTIONS_PER_POD
                && run.has_process(pid)
            {
                connections.spawn(self.clone().serve_connection(key, pid, stream));
                continue;
            }
            sleep(ACCEPT_PAUSE).await;
        }
    }

    async fn serve_connection(self: Arc<Self>, key: RunKey, pid: i32, stream: UnixStream) {
        // Until the socket has been found writable once, `try_write` on it would fail.
        stream.writable().await.ok();
        let (mut reader, writer) = stream.into_split();
        let id = self.update(|state| {
            state.last_connection_id += 1;
            let id = state.last_connection_id;
            state.connections.insert(id, Connection { run: key, pid, writer });
            id
        });
        let mut frame = Frame::default();
        while reader.read_exact(&mut frame).await.is_ok() {
            let Some(message) = Message::decode(frame) else { continue };
            self.update(|state| {
                state.leases.receive(key, id, message);
                state.swapper.receive(key, id, message, self.now());
            });
        }
        self.update(|state| {
            state.connections.remove(&id);
            state.leases.disconnect(key, id);
        });
        sleep(FREE_DELAY).await;
        self.update(|state| state.swapper.disconnect(key, id));
    }

    /// Makes and carries out decisions for as long as the agent runs.
    pub async fn run(self: Arc<Self>) {
        self.resume_swaps().await;
        loop {
            let next_tick = self.advance();
            timeout(next_tick, self.state_changed.notified()).await.ok();
        }
    }

    /// Swaps out again each pod that an earlier agent had swapped out or was moving. That puts the
    /// pod in a known state, from which it is brought back in the usual way.
    async fn resume_swaps(self: &Arc<Self>) {
        let adopted: Vec<_> = {
            let state = lock(&self.state);
            state.members.iter().map(|(key, member)| (*key, member.run.clone())).collect()
        };
        if adopted.iter().any(|(_, run)| run.launch.swap().is_some()) {
            sleep(RECONNECT_WAIT).await;
        }
        for (key, run) in adopted {
            if run.swap_record().exists() {
                let mut state = lock(&self.state);
                if let Some(effect) = state.swapper.move_out(key, self.now()) {
                    self.carry_out(&state, effect);
                }
            }
        }
    }

    /// Makes the decisions that are due, and returns how long to wait before deciding again if no
    /// message arrives.
    fn advance(self: &Arc<Self>) -> Duration {
        let mut state = lock(&self.state);
        let now = self.now();
        for (connection, message) in state.leases.advance(now) {
            self.carry_out(&state, Effect::Send(connection, message));
        }
        for effect in state.swapper.advance(now) {
            self.carry_out(&state, effect);
        }
        if state.leases.needs_ticks() {
            LEASE_TICK
        } else if state.swapper.needs_ticks() {
            SWAP_TICK
        } else {
            Duration::MAX
        }
    }

    fn carry_out(self: &Arc<Self>, state: &State, effect: Effect<RunKey>) {
        match effect {
            Effect::Send(id, message) => {
                if let Some(connection) = state.connections.get(&id) {
                    // A process that does not read its socket only holds itself up.
                    connection.writer.try_write(&message.encode()).ok();
                }
            }
            Effect::Move(key, direction) => {
                let Some(Member { run, .. }) = state.members.get(&key) else { return };
                let pids = state.connected_pids(key);
                tokio::spawn(self.clone().swap(key, run.clone(), direction, pids));
            }
            Effect::Requeue(key) => {
                let Some(Member { run, .. }) = state.members.get(&key) else { return };
                // The kill is counted once, however many GPUs the pod has.
                if let Some(gpu) = run.launch.assignment.gpus.first() {
                    self.counters.add(key, &gpu.uuid, Measure::GpuReclaimKills, 1.0);
                }
                let reason = "the owner of GPU memory that it had borrowed needed it, and \
                              swap.cpuMemory is used up";
                requeue(run, &state.connected_pids(key), reason.into());
            }
        }
    }

    /// Moves a run's GPU memory, and tells the swapper how that went.
    async fn swap(
        self: Arc<Self>,
        key: RunKey,
        run: Arc<Run>,
        direction: Direction,
        connected_pids: Vec<i32>,
    ) {
        let outcome = self.move_memory(&run, direction, &connected_pids).await;
        if let Err(error) = &outcome {
            let way = if direction == Direction::Out { "out" } else { "back" };
            let reason = format!("its GPU memory could not be swapped {way}: {error:#}");
            requeue(&run, &connected_pids, reason);
        }
        self.update(|state| {
            state.swapper.finish_move(key, outcome.is_ok(), self.now());
            for (uuid, bytes) in state.swapper.swapped_bytes(key) {
                self.counters.add(key, uuid, Measure::GpuMemorySwappedTotalBytes, bytes as f64);
            }
        });
    }

    async fn move_memory(
        &self,
        run: &Run,
        direction: Direction,
        connected_pids: &[i32],
    ) -> anyhow::Result<()> {
        let record = run.swap_record();
        if direction == Direction::Out {
            let lines: String = connected_pids.iter().map(|pid| format!("{pid}\n")).collect();
            let mut file = File::options().append(true).create(true).open(&record)?;
            file.write_all(lines.as_bytes())?;
        }
        let recorded: BTreeSet<i32> =
            fs::read_to_string(&record)?.lines().filter_map(|line| line.parse().ok()).collect();
        let pids: Vec<_> = recorded.into_iter().filter(|pid| run.has_process(*pid)).collect();
        checkpoint::move_memory(&record, direction, &pids, self.swap_timeout).await?;
        if direction == Direction::Back {
            // A record that stays behind only makes the next agent move the pod once more.
            fs::remove_file(&record).ok();
        }
        Ok(())
    }

    /// Adds to a sample how much memory each pod has swapped out, and its share of the leases.
    pub fn add_to(&self, sample: &mut NodeSample) {
        let State { members, leases, swapper, .. } = &mut *lock(&self.state);
        let now = self.now();
        for (key, member) in members {
            let mut add = |uuid: &str, measure, amount| {
                add_value(sample, Some(*key), uuid, measure, amount);
                add_value(sample, None, uuid, measure, amount);
            };
            for (uuid, bytes) in swapper.swapped_bytes(*key) {
                add(uuid, Measure::GpuMemorySwappedBytes, bytes as f64);
            }
            if let Some(lease_seconds) = leases.held_seconds(*key) {
                let elapsed_seconds = (now - member.last_sample_at).as_secs_f64();
                let held_seconds = lease_seconds - member.last_sample_lease_seconds;
                member.last_sample_at = now;
                member.last_sample_lease_seconds = lease_seconds;
                for gpu in &member.run.launch.assignment.gpus {
                    add(&gpu.uuid, Measure::GpuLeaseShare, 100.0 * held_seconds / elapsed_seconds);
                }
            }
        }
    }
}

/// Stops a run in such a way that it is requeued. Its GPU processes may be stuck in the driver, so
/// they get no grace period.
fn requeue(run: &Run, gpu_pids: &[i32], reason: String) {
    tracing::warn!("{} is requeued: {reason}", run.launch.pod_name());
    run.folder.record_kill(&Finding::new(codes::SWAP_FAILED, reason, "")).ok();
    if let Some(shim) = run.folder.shim()
        && run.folder.has_shim()
    {
        kill(shim, Signal::SIGTERM).ok();
    }
    for &pid in gpu_pids {
        if run.has_process(pid) {
            kill(Pid::from_raw(pid), Signal::SIGKILL).ok();
        }
    }
}
