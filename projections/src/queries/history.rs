//! A page of the audit history.

use std::time::Duration;

use allot_bus_schemas::{Answer, Commit, Event, History, HistoryEntry, Refusal};
use allot_domain::{State, access::Grants};
use allot_event_log::Damage;
use prost::Message;
use tokio::task::block_in_place;

use super::{
    Sources, as_of,
    paging::{Cursor, Page},
};
use crate::audit::{Record, just_before, redacted};

const MAX_ENTRIES: usize = 1_000;
/// How long a query with `follow` set waits for a new entry before it answers with none.
const FOLLOW_TIMEOUT: Duration = Duration::from_secs(1);

impl Sources {
    pub(super) async fn history(
        &self,
        state: &State,
        grants: &Grants,
        history: &History,
        mut page: Page,
    ) -> Result<Answer, Refusal> {
        let limit = match history.limit as usize {
            0 => MAX_ENTRIES,
            limit @ ..=MAX_ENTRIES => limit,
            _ => {
                return Err(Refusal::invalid(format!("ask for at most {MAX_ENTRIES} a page"))
                    .within("limit"));
            }
        };
        if history.follow && history.newest_first {
            return Err(Refusal::invalid("it cannot be combined with newest first; leave one out")
                .within("follow"));
        }
        let searched_to = page.cursor.map(|cursor| cursor.id);
        let index = self.audit.index_at(state.head.position).await?;
        let search = || {
            let visible_part = |record: Record| record.seen_by(grants);
            block_in_place(|| index.search(history, visible_part, searched_to, limit))
                .map_err(|error| self.audit.report_unreadable(&error))
        };
        let mut found = search()?;
        if history.follow && found.entries.is_empty() && !found.more {
            self.audit.progress.wait(state.head.position + 1, FOLLOW_TIMEOUT).await?;
            found = search()?;
        }

        let mut answer = as_of(&state.head);
        let mut commit = Commit::default();
        for mut entry in found.entries {
            if page.is_full() {
                found.searched_to = just_before(history, entry.id);
                found.more = true;
                break;
            }
            if history.with_events {
                entry.event = Some(redacted(self.event_of(&entry, &mut commit).await?, &entry));
            }
            answer.history.push(page.take(entry));
        }
        if found.more || history.follow {
            answer.next_page = Cursor { id: found.searched_to, ..Cursor::default() }.token();
        }
        Ok(answer)
    }

    /// Fetches an entry's event from the log, with its secrets still in it.
    ///
    /// `commit` caches the last commit that was fetched, since consecutive entries often share one.
    pub(super) async fn event_of(
        &self,
        entry: &HistoryEntry,
        commit: &mut Commit,
    ) -> Result<Event, Refusal> {
        let position = entry.position;
        if commit.position != position {
            let bytes = self.log.commit_at(position).await?.ok_or(Damage::Missing(position))?;
            *commit = Commit::decode(bytes).map_err(|_| Damage::Altered(position))?;
        }
        let index = commit
            .events
            .binary_search_by_key(&entry.id, |event| event.id)
            .map_err(|_| Damage::Altered(position))?;
        Ok(commit.events[index].clone())
    }
}
