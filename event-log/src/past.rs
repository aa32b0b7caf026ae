//! The state at any earlier moment: the nearest snapshot, and the commits from there.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use allot_bus_schemas::{Moment, Refusal, moment};
use allot_domain::{Head, State, Touched};
use allot_scheduler::Engine;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{Damage, Log, snapshots::Snapshots, verify};

/// Each rebuild holds a whole state in memory, so few run at once. Calls of [`Past::walk`] have a
/// separate limit of the same size, because they may be long and must not hold rebuilds up.
const REBUILDS_AT_ONCE: usize = 2;

/// Recently used states are cached, so that the later pages of a list need no rebuilding. A state
/// that was the present one shares nearly all of its memory with its successors, so many of those
/// can be kept. A rebuilt one may share nothing.
const MAX_KEPT: usize = 64;
const MAX_KEPT_REBUILT: usize = 4;

/// A scheduler's indexes are never shared, so only the most recently used states keep theirs.
const MAX_KEPT_WITH_ENGINE: usize = 16;

const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Present,
    Rebuilt,
}

/// A past state. Its scheduler indexes are built when they are first needed.
pub struct PastState {
    pub state: State,
    source: Source,
    engine: Mutex<Option<Engine>>,
}

impl PastState {
    pub fn with_engine<T>(&self, read: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = self.engine.lock().unwrap_or_else(PoisonError::into_inner);
        read(engine.get_or_insert_with(|| Engine::new(self.state.clone())))
    }

    /// Frees the scheduler's indexes, unless they are in use.
    pub fn drop_engine(&self) {
        if let Ok(mut engine) = self.engine.try_lock() {
            *engine = None;
        }
    }
}

pub struct Past {
    log: Log,
    snapshots: Snapshots,
    rebuilds: Semaphore,
    walks: Semaphore,
    kept: Mutex<VecDeque<(Arc<PastState>, Instant)>>,
}

/// The last commit to include, as a limit on both its position (its number) and its time.
#[derive(Clone, Copy)]
pub struct Cutoff {
    position: u64,
    time: i64,
}

impl Cutoff {
    /// `head` is the log's newest commit, which is also the cutoff if no moment is given.
    pub fn new(moment: Option<Moment>, head: &Head) -> Result<Self, Refusal> {
        match moment.and_then(|moment| moment.kind) {
            Some(moment::Kind::Position(position)) if position > head.position => {
                Err(Refusal::invalid(format!(
                    "there is no position {position} yet; the log ends at {}",
                    head.position
                )))
            }
            Some(moment::Kind::Position(position)) => Ok(Self { position, time: i64::MAX }),
            Some(moment::Kind::Time(time)) if time < head.time => {
                Ok(Self { position: head.position, time })
            }
            _ => Ok(Self { position: head.position, time: i64::MAX }),
        }
    }

    pub fn at(position: u64, head: &Head) -> Result<Self, Refusal> {
        Self::new(Some(moment::Kind::Position(position).into()), head)
    }

    pub fn includes(&self, head: &Head) -> bool {
        head.position <= self.position && head.time <= self.time
    }

    fn is_exactly(&self, head: &Head) -> bool {
        head.position == self.position && self.includes(head)
    }
}

impl Past {
    pub fn new(log: Log, snapshots: Snapshots) -> Self {
        let rebuilds = Semaphore::new(REBUILDS_AT_ONCE);
        let walks = Semaphore::new(REBUILDS_AT_ONCE);
        Self { log, snapshots, rebuilds, walks, kept: Mutex::default() }
    }

    pub async fn state_at(
        &self,
        cutoff: Cutoff,
        present: &State,
    ) -> Result<Arc<PastState>, Refusal> {
        let kept = self.kept().into_iter().filter(|frozen| cutoff.includes(&frozen.state.head));
        let nearest = kept.max_by_key(|frozen| frozen.state.head.position);
        if let Some(frozen) = &nearest
            && cutoff.is_exactly(&frozen.state.head)
        {
            return Ok(self.cache(frozen.state.clone(), frozen.source));
        }
        if cutoff.is_exactly(&present.head) {
            return Ok(self.keep(present.clone()));
        }
        let start = nearest.map(|frozen| frozen.state.clone()).unwrap_or_default();
        Ok(self.cache(self.rebuild(cutoff, start).await?, Source::Rebuilt))
    }

    /// Replays the log up to the cutoff. It starts from `cached`, unless a snapshot is nearer.
    pub async fn rebuild(&self, cutoff: Cutoff, cached: State) -> Result<State, Refusal> {
        let _permit = acquire(&self.rebuilds).await?;
        let better = |head: &Head| cutoff.includes(head) && head.position > cached.head.position;
        let saved = self.snapshots.nearest(&self.log, better).await?;
        let start = if saved.head.position > 0 { saved } else { cached };
        self.read_on(start, cutoff, |_, _| {}).await
    }

    /// Replays the log from `start`, and calls `each` with the state after every commit.
    pub async fn walk(
        &self,
        start: State,
        cutoff: Cutoff,
        each: impl FnMut(&State, &Touched),
    ) -> Result<State, Refusal> {
        let _permit = acquire(&self.walks).await?;
        self.read_on(start, cutoff, each).await
    }

    /// Caches a state that is, or lately was, the present one.
    pub fn keep(&self, state: State) -> Arc<PastState> {
        self.cache(state, Source::Present)
    }

    /// Puts the state first in the cache, and returns the cached copy.
    fn cache(&self, state: State, source: Source) -> Arc<PastState> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let known = kept
            .iter()
            .position(|(frozen, _)| frozen.state.head == state.head)
            .and_then(|index| kept.remove(index));
        let frozen = known.map_or_else(
            || Arc::new(PastState { state, source, engine: Mutex::new(None) }),
            |(frozen, _)| frozen,
        );
        kept.push_front((frozen.clone(), Instant::now()));
        let mut rebuilt_count = 0;
        kept.retain(|(other, _)| {
            rebuilt_count += usize::from(other.source == Source::Rebuilt);
            other.source == Source::Present || rebuilt_count <= MAX_KEPT_REBUILT
        });
        kept.truncate(MAX_KEPT);
        for (older, _) in kept.iter().skip(MAX_KEPT_WITH_ENGINE) {
            older.drop_engine();
        }
        frozen
    }

    /// Drops the cached states that have expired, and returns the rest.
    pub fn kept(&self) -> Vec<Arc<PastState>> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.retain(|(_, since)| since.elapsed() < KEPT_FOR);
        kept.iter().map(|(frozen, _)| frozen.clone()).collect()
    }

    async fn read_on(
        &self,
        mut state: State,
        cutoff: Cutoff,
        mut each: impl FnMut(&State, &Touched),
    ) -> Result<State, Refusal> {
        let mut reader = self.log.read_after(state.head.position);
        while state.head.position < cutoff.position {
            let (commit, hash) = verify(&state.head, &reader.next_soon().await?)?;
            if commit.time > cutoff.time {
                break;
            }
            let mut touched = Touched::default();
            let applied = state.apply_commit(&commit, hash, &mut touched);
            applied.map_err(|problem| Damage::inconsistent(commit.position, &problem))?;
            each(&state, &touched);
        }
        Ok(state)
    }
}

async fn acquire(semaphore: &Semaphore) -> Result<SemaphorePermit<'_>, Refusal> {
    semaphore
        .acquire()
        .await
        .map_err(|_| Refusal::unavailable("the service is stopping; try again"))
}
