//! Hearing the hook library in each pod, and carrying out what is decided about leases and swap.

use std::{
    collections::BTreeMap,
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
        Caller,
        checkpoint::{self, Direction},
        counts::{Counts, add_value},
        leases::Leases,
        residence::{Effect, Residence, Slice},
        wire::{Frame, Message},
    },
};

const MAX_CALLERS_OF_A_POD: usize = 256;

const TICK_FOR_LEASES: Duration = Duration::from_millis(5);
const TICK_FOR_SWAP: Duration = Duration::from_millis(100);

/// For the pods of an earlier agent to say what they hold.
const SETTLING: Duration = Duration::from_secs(1);

/// The driver frees a dead process's memory a little after its socket has closed.
const FREEING: Duration = Duration::from_millis(500);

pub struct Arbiter {
    state: Mutex<State>,
    changed: Notify,
    began: Instant,
    swap_timeout: Duration,
    counts: Arc<Counts>,
}

struct State {
    leases: Leases<RunKey>,
    residence: Residence<RunKey>,
    members: BTreeMap<RunKey, Member>,
    /// Each with its run and its process.
    callers: BTreeMap<Caller, (RunKey, i32, OwnedWriteHalf)>,
    last_caller: Caller,
}

struct Member {
    run: Arc<Run>,
    listener: AbortHandle,
    /// When it was last sampled, and how long it had had leases by then.
    sampled: (Duration, f64),
}

impl Run {
    /// It lists the processes, one on each line, from before they are moved out until they are back.
    fn swap_record(&self) -> PathBuf {
        self.folder.path().join("swapped")
    }
}

impl Arbiter {
    pub fn new(swap_timeout: Duration, counts: Arc<Counts>) -> Self {
        let (members, callers, last_caller) = Default::default();
        let state = State {
            leases: Leases::new(),
            residence: Residence::new(),
            members,
            callers,
            last_caller,
        };
        Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            began: Instant::now(),
            swap_timeout,
            counts,
        }
    }

    pub(super) fn take_up(self: &Arc<Self>, key: RunKey, run: &Arc<Run>) -> anyhow::Result<()> {
        let (pod, now) = (&run.launch.assignment, self.began.elapsed());
        let Some(Sharing { leases, swap }) = pod.sharing.filter(|own| *own != Sharing::default())
        else {
            return Ok(());
        };
        let listener = hook::listen(&run.folder).context("cannot listen for its processes")?;
        let memory = |share: &GpuShare, kept| {
            run.launch.gpu_bytes.get(&share.uuid).map_or(0, |own| own.saturating_sub(kept))
        };
        let mut state = lock(&self.state);
        if let Some(terms) = leases {
            let share = pod
                .gpus
                .iter()
                .map(|own| own.request_bytes as f64 / memory(own, 0) as f64)
                .fold(1.0, f64::min);
            state.leases.join(
                key,
                pod.gpus.iter().map(|own| own.uuid.clone()).collect(),
                share,
                terms,
            );
        }
        if let Some(terms) = swap {
            let slice = |own: &GpuShare| Slice {
                uuid: own.uuid.clone(),
                request: own.request_bytes,
                capacity: memory(own, terms.reserved_gpu_bytes),
            };
            state.residence.join(
                key,
                pod.gpus.iter().map(slice).collect(),
                pod.priority,
                terms.host_bytes,
                now,
            );
        }
        let listener = tokio::spawn(self.clone().accept(key, run.clone(), listener)).abort_handle();
        state.members.insert(key, Member { run: run.clone(), listener, sampled: (now, 0.0) });
        Ok(())
    }

    pub fn pin(&self, key: RunKey) {
        self.change(|state| state.residence.pin(key));
    }

    pub fn let_go(&self, key: RunKey) {
        self.change(|state| {
            state.members.remove(&key).into_iter().for_each(|member| member.listener.abort());
            state.callers.retain(|_, (own, ..)| *own != key);
            state.leases.leave(key);
            state.residence.leave(key);
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut lock(&self.state));
        self.changed.notify_one();
    }

    async fn accept(self: Arc<Self>, key: RunKey, run: Arc<Run>, listener: UnixListener) {
        let mut callers = JoinSet::new();
        loop {
            let accepted = listener
                .accept()
                .await
                .ok()
                .and_then(|(stream, _)| Some((stream.peer_cred().ok()?.pid()?, stream)));
            while callers.try_join_next().is_some() {}
            match accepted
                .filter(|(pid, _)| callers.len() < MAX_CALLERS_OF_A_POD && run.has_process(*pid))
            {
                Some((pid, stream)) => drop(callers.spawn(self.clone().hear(key, pid, stream))),
                None => sleep(TICK_FOR_LEASES).await,
            }
        }
    }

    async fn hear(self: Arc<Self>, key: RunKey, pid: i32, stream: UnixStream) {
        // Until it has been found writable once, a write that does not wait would fail.
        stream.writable().await.ok();
        let ((mut reader, writer), mut caller, mut frame) =
            (stream.into_split(), 0, Frame::default());
        self.change(|state| {
            state.last_caller += 1;
            caller = state.last_caller;
            state.callers.insert(caller, (key, pid, writer));
        });
        while reader.read_exact(&mut frame).await.is_ok() {
            let Some(message) = Message::decode(frame) else { continue };
            self.change(|state| {
                state.leases.hear(key, caller, message);
                state.residence.hear(key, caller, message, self.began.elapsed());
            });
        }
        self.change(|state| {
            state.callers.remove(&caller);
            state.leases.hang_up(key, caller);
        });
        sleep(FREEING).await;
        self.change(|state| state.residence.hang_up(key, caller));
    }

    /// Never returns.
    pub async fn keep_order(self: Arc<Self>) {
        let adopted: Vec<_> = lock(&self.state)
            .members
            .iter()
            .map(|(key, member)| (*key, member.run.clone()))
            .collect();
        if adopted.iter().any(|(_, run)| run.launch.swap().is_some()) {
            sleep(SETTLING).await;
        }
        for (key, _) in adopted.iter().filter(|(_, run)| run.swap_record().exists()) {
            let state = &mut *lock(&self.state);
            state
                .residence
                .move_out(*key, self.began.elapsed())
                .into_iter()
                .for_each(|effect| self.carry_out(state, effect));
        }
        loop {
            timeout(self.advance(), self.changed.notified()).await.ok();
        }
    }

    /// Returns how long that holds if nothing is heard.
    fn advance(self: &Arc<Self>) -> Duration {
        let (state, now) = (&mut *lock(&self.state), self.began.elapsed());
        let turns = state
            .leases
            .advance(now)
            .into_iter()
            .map(|(caller, message)| Effect::Tell(caller, message));
        turns.chain(state.residence.advance(now)).for_each(|effect| self.carry_out(state, effect));
        match (state.leases.is_busy(), state.residence.is_busy()) {
            (true, _) => TICK_FOR_LEASES,
            (_, true) => TICK_FOR_SWAP,
            _ => Duration::MAX,
        }
    }

    fn carry_out(self: &Arc<Self>, state: &State, effect: Effect<RunKey>) {
        let pids = |key| {
            state
                .callers
                .values()
                .filter(|(own, ..)| *own == key)
                .map(|(_, pid, _)| *pid)
                .collect::<Vec<_>>()
        };
        match effect {
            // A process that does not read only holds itself up.
            Effect::Tell(caller, message) => drop(
                state.callers.get(&caller).map(|(.., writer)| writer.try_write(&message.encode())),
            ),
            Effect::Move(key, direction) => {
                let moving = state
                    .members
                    .get(&key)
                    .map(|member| self.clone().swap(key, member.run.clone(), direction, pids(key)));
                moving.map(tokio::spawn);
            }
            Effect::Requeue(key) => {
                let Some(Member { run, .. }) = state.members.get(&key) else { return };
                run.launch
                    .assignment
                    .gpus
                    .iter()
                    .take(1)
                    .for_each(|gpu| self.counts.add(key, &gpu.uuid, Measure::GpuReclaimKills, 1.0));
                requeue(
                    run,
                    &pids(key),
                    "the owner of GPU memory that it had borrowed needed it, and swap.cpuMemory is used up".into(),
                );
            }
        }
    }

    async fn swap(
        self: Arc<Self>,
        key: RunKey,
        run: Arc<Run>,
        direction: Direction,
        connected: Vec<i32>,
    ) {
        let record = run.swap_record();
        let moving = async {
            if direction == Direction::Out {
                let lines: String = connected.iter().map(|pid| format!("{pid}\n")).collect();
                File::options()
                    .append(true)
                    .create(true)
                    .open(&record)?
                    .write_all(lines.as_bytes())?;
            }
            let listed: std::collections::BTreeSet<_> =
                fs::read_to_string(&record)?.lines().filter_map(|line| line.parse().ok()).collect();
            let pids: Vec<_> = listed.into_iter().filter(|pid| run.has_process(*pid)).collect();
            checkpoint::move_memory(&record, direction, &pids, self.swap_timeout).await
        };
        let outcome = moving.await;
        match (&outcome, direction) {
            (Ok(()), Direction::Out) => {}
            (Ok(()), Direction::Back) => drop(fs::remove_file(&record)),
            (Err(error), _) => {
                let way = if direction == Direction::Out { "out" } else { "back" };
                requeue(
                    &run,
                    &connected,
                    format!("its GPU memory could not be swapped {way}: {error:#}"),
                );
            }
        }
        self.change(|state| {
            state.residence.moved(key, outcome.is_ok(), self.began.elapsed());
            for (uuid, bytes) in state.residence.swapped(key) {
                self.counts.add(key, uuid, Measure::GpuMemorySwappedTotalBytes, bytes as f64);
            }
        });
    }

    pub fn add_to(&self, sample: &mut NodeSample) {
        let (State { members, leases, residence, .. }, now) =
            (&mut *lock(&self.state), self.began.elapsed());
        for (key, Member { run, sampled, .. }) in members {
            let mut add = |uuid: &str, metric, amount| {
                [Some(*key), None].map(|whose| add_value(sample, whose, uuid, metric, amount))
            };
            for (uuid, bytes) in residence.swapped(*key) {
                add(uuid, Measure::GpuMemorySwappedBytes, bytes as f64);
            }
            if let Some(held) = leases.held(*key) {
                let (then, before) = std::mem::replace(sampled, (now, held));
                for gpu in &run.launch.assignment.gpus {
                    add(
                        &gpu.uuid,
                        Measure::GpuLeaseShare,
                        100.0 * (held - before) / (now - then).as_secs_f64(),
                    );
                }
            }
        }
    }
}

/// Its GPU processes may be stuck in the driver, so they get no grace period.
fn requeue(run: &Run, pids: &[i32], why: String) {
    tracing::warn!("{} is requeued: {why}", run.launch.pod_name());
    run.folder.record_kill(&Finding::new(codes::SWAP_FAILED, why, "")).ok();
    run.folder.shim().filter(|_| run.folder.is_tended()).map(|shim| kill(shim, Signal::SIGTERM));
    for pid in pids.iter().filter(|pid| run.has_process(**pid)) {
        kill(Pid::from_raw(*pid), Signal::SIGKILL).ok();
    }
}
