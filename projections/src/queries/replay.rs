//! Rebuilding the state from the log alone, and comparing it with the state that this service uses.

use allot_bus_schemas::{Answer, Refusal, Replay, ReplayResult};
use allot_domain::{Head, State};
use allot_event_log::{Checkpoint, past::Cutoff, snapshots::digest};
use tokio::task::block_in_place;

use super::{Sources, as_of};

impl Sources {
    pub(super) async fn replay(&self, present: &State, replay: &Replay) -> Result<Answer, Refusal> {
        // The caller may give a commit that they saw earlier, to check that the log still has it.
        let mut checkpoint = match &replay.head {
            Some(head) => Some(Checkpoint::new(head).map_err(|refusal| refusal.within("head"))?),
            None => None,
        };
        let after_each_commit = |state: &State, _: &_| {
            if let Some(checkpoint) = &mut checkpoint {
                checkpoint.see(&state.head);
            }
        };
        let cutoff = Cutoff::new(replay.to, &present.head)?;
        let rebuilt = self.past.walk(State::default(), cutoff, after_each_commit).await?;
        let Head { position, hash, .. } = rebuilt.head;
        if let Some(checkpoint) = checkpoint {
            checkpoint.verdict(position)?;
        }
        let projected = self.past.state_at(Cutoff::at(position, &present.head)?, present).await?;
        let projected_digest = block_in_place(|| digest(&projected.state));
        let digest = block_in_place(|| digest(&rebuilt));

        // The replay read one NATS server's copy of the log, so the others are checked here.
        let scrubbed = self.log.scrub(|_| true).await;
        let mut warnings = self.log.replica_warnings();
        if let Err(refusal) = scrubbed {
            warnings.push(format!("not every replica could be checked: {refusal}"));
        }
        let result = ReplayResult {
            position,
            matches_live: digest == projected_digest,
            digest,
            commit_hash: hex::encode(hash),
            warnings,
            last_recovery: rebuilt.last_recovery,
        };
        Ok(Answer { replay: Some(result), ..as_of(&rebuilt.head) })
    }
}
