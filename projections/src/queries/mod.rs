//! Answering a query: catch up with the log, authorize against the present, then look.

mod agents;
mod diff;
mod dry_run;
mod history;
mod list;
mod paging;

use std::sync::Arc;

use allot_bus_schemas::{Answer, ComponentKind, Query, Refusal, Replay, ReplayResult, Status, question::Kind};
use allot_domain::{
    Head, State,
    access::{authenticate, authorize_question},
};
use paging::Page;
use tokio::task::block_in_place;

use crate::{
    audit::Audit,
    bus::Bus,
    live::Live,
    log::Log,
    past::{Cutoff, Past},
    presence::Roster,
    requests::Incoming,
    snapshots::digest,
    wall_clock,
};

pub struct Sources {
    pub bus: Bus,
    pub log: Log,
    pub live: Arc<Live>,
    pub past: Past,
    pub audit: Arc<Audit>,
    pub roster: Arc<Roster>,
}

impl Sources {
    pub async fn answer(&self, request: &Incoming) -> Result<Answer, Refusal> {
        let (head, bus_leader) = self.log.head_and_leader().await?;
        self.live.progress.reach(head.max(1)).await?;
        let state = self.live.state();
        let sender = authenticate(&state, &request.login, wall_clock())?;

        let query: Query = request.decode("Query")?;
        let question = query.question.and_then(|question| question.kind);
        let question = question.ok_or_else(|| Refusal::invalid("it is missing; ask something").within("question"))?;
        authorize_question(&state, sender, &question)?;
        let cluster = state.find_cluster(&query.cluster)?;
        let page = Page::new(&query.page, request.reply.format)?;
        match question {
            Kind::List(list) => self.list(&state, cluster, &list, page).await,
            Kind::Status(_) => Ok(self.status(&state, bus_leader)),
            Kind::History(history) => self.history(&state, &history, page).await,
            Kind::Replay(replay) => self.replay(&state, replay).await,
            Kind::Diff(diff) => self.diff(&state, cluster, diff, page).await,
            Kind::DryRun(dry_run) => self.dry_run(&state, sender, query.cluster, dry_run, page).await,
            Kind::ReadOutput(read) => self.read_output(&state, cluster, read).await,
            Kind::Assignments(_) => self.assignments(&state, sender, page).await,
        }
    }

    fn status(&self, state: &State, bus_leader: Option<String>) -> Answer {
        let bus_leader = bus_leader.unwrap_or_else(|| self.bus.internal.server_info().server_name);
        let mut components = self.roster.components();
        for server in components.iter_mut().filter(|component| component.kind() == ComponentKind::Bus) {
            server.leader = server.name == bus_leader;
        }
        let url = components.iter().find_map(|component| component.url.clone());
        Answer { status: Some(Status { position: state.head.position, url, components }), ..as_of(&state.head) }
    }

    async fn replay(&self, present: &State, replay: Replay) -> Result<Answer, Refusal> {
        let rebuilt = self.past.replay(Cutoff::new(replay.to, &present.head)?).await?;
        let Head { position, hash, .. } = rebuilt.head;
        let projected = self.past.state_at(Cutoff::at(position, &present.head)?, present).await?;
        let (digest, projected) = block_in_place(|| (digest(&rebuilt), digest(&projected.state)));
        let result =
            ReplayResult { position, matches_live: digest == projected, digest, commit_hash: hex::encode(hash) };
        Ok(Answer { replay: Some(result), ..as_of(&rebuilt.head) })
    }
}

fn as_of(head: &Head) -> Answer {
    Answer { position: head.position, time: head.time, ..Answer::default() }
}
