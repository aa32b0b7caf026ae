//! Rebuilding the state from the log alone, and comparing it with the projection's.

use allot_bus_schemas::{Answer, Refusal, Replay, ReplayResult};
use allot_domain::{Head, State};
use allot_event_log::{Checkpoint, past::Cutoff, snapshots::digest};
use tokio::task::block_in_place;

use super::{Sources, as_of};

impl Sources {
    pub(super) async fn replay(&self, present: &State, replay: &Replay) -> Result<Answer, Refusal> {
        let mut witness = replay
            .head
            .as_ref()
            .map(Checkpoint::new)
            .transpose()
            .map_err(|own| own.within("head"))?;
        let see =
            |state: &State, _: &_| witness.iter_mut().for_each(|witness| witness.see(&state.head));
        let rebuilt =
            self.past.walk(State::default(), Cutoff::new(replay.to, &present.head)?, see).await?;
        let Head { position, hash, .. } = rebuilt.head;
        witness.map(|witness| witness.verdict(position)).transpose()?;
        let projected = self.past.state_at(Cutoff::at(position, &present.head)?, present).await?;
        let (digest, projected) = block_in_place(|| (digest(&rebuilt), digest(&projected.state)));
        // The walk read from one replica, and says nothing of the others.
        let unchecked = self.log.scrub(|_| true).await.err();
        let mut warnings = self.log.replica_warnings();
        warnings.extend(
            unchecked.map(|refusal| format!("not every replica could be checked: {refusal}")),
        );
        let result = ReplayResult {
            position,
            matches_live: digest == projected,
            digest,
            commit_hash: hex::encode(hash),
            warnings,
            last_recovery: rebuilt.last_recovery,
        };
        Ok(Answer { replay: Some(result), ..as_of(&rebuilt.head) })
    }
}
