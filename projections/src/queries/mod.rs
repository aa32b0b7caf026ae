//! Answers queries. This file has what all of them share, and each submodule answers one kind.
//!
//! A query first waits until the state has reached the log's head (its newest commit), so it sees
//! every command that was acknowledged before it was sent. The caller is then authenticated and
//! authorized against that present state, even for a question about the past, so someone whose
//! access is revoked cannot read the past either. A forbidden query is reported to the leader (the
//! control service that writes the log), which records it in the history.

mod access;
mod agents;
mod assets;
mod consumption;
mod diff;
mod dry_run;
mod files;
mod history;
mod list;
mod locate;
mod network_map;
mod output;
mod paging;
mod replay;
mod routes;
mod runs;
mod status;
mod tunnels;
mod uploads;
mod usage;
mod workload_list;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use allot_bus::{
    clock::wall_clock,
    presence::Roster,
    readings::LatestReadings,
    requests::Incoming,
    service::{AUDIT_REPORTS, Bus},
    traffic::Traffic,
};
use allot_bus_schemas::{
    Answer, CheckAccess, CommandRefused, EntityType, ErrorCode, Event, GetUsage, List, Moment,
    Query, Refusal, change, question::Kind, readings::Timings, subjects::GATEWAY,
};
use allot_domain::{
    ClusterId, Head, State,
    access::{Grants, Noun, Sender, authenticate, authorize_question, settings},
    refusal_record,
};
use allot_event_log::{
    Log,
    past::{Cutoff, Past, PastState},
    uploads::Uploads,
};
use paging::Page;
use prost::Message;
use tokio::task::block_in_place;

use crate::{audit::Audit, live::Live, lock, usage::Usage, vault::RemoteVault, views};

/// How long a query waits for the leader to record an event. If the time runs out, a forbidden
/// query is still refused, but a tunnel is not granted without its record.
const RECORDING_TIMEOUT: Duration = Duration::from_millis(1_500);

/// Everything that queries are answered from.
pub struct Sources {
    pub bus: Bus,
    pub log: Log,
    pub live: Arc<Live>,
    pub past: Past,
    pub audit: Arc<Audit>,
    pub roster: Arc<Roster>,
    pub uploads: Uploads,
    pub usage: Usage,
    pub traffic: Mutex<Traffic>,
    pub readings: LatestReadings,
    pub query_timings: Timings,
    pub network_maps: network_map::NetworkMaps,
}

/// Who sent a query, with the state of the cluster when it arrived.
struct Caller {
    present: State,
    sender: Sender,
    grants: Grants,
    /// The names of the bus's servers that are up, with its leader first.
    servers: Vec<String>,
}

impl Sources {
    pub async fn answer(&self, request: &Incoming) -> Result<Answer, Refusal> {
        if request.login == GATEWAY {
            return self.answer_gateway(request.decode("Query")?).await;
        }
        let mut caller = self.caller(&request.login).await?;
        let query: Query = request.decode("Query")?;
        let question = query.question.as_ref().and_then(|question| question.kind.as_ref());
        let question = question
            .ok_or_else(|| Refusal::invalid("it is missing; ask something").within("question"))?;
        tracing::Span::current().record("question", question.word());
        let page = Page::new(&query.page, request.reply.format)?;
        let is_long_poll = match question {
            Kind::History(history) => history.follow,
            Kind::ReadOutput(read) => read.wait,
            _ => false,
        };
        loop {
            let answer = self.answer_for(&caller, &query.cluster, question, page).await;
            match &answer {
                Err(refusal) if refusal.code() == ErrorCode::Forbidden => {
                    let Caller { present, sender, .. } = &caller;
                    self.report_refusal(present, sender, &query.cluster, question, refusal).await;
                }
                // Access may have been revoked during the wait, and nothing that came after that
                // may reach the caller. So if access has changed, the question is asked again.
                Ok(_) if is_long_poll => {
                    let version_before = caller.present.access.version;
                    caller = self.caller(&request.login).await?;
                    if caller.present.access.version != version_before {
                        continue;
                    }
                }
                _ => {}
            }
            return answer;
        }
    }

    fn vault(&self) -> RemoteVault {
        RemoteVault(self.bus.internal.clone())
    }

    pub fn traffic(&self) -> MutexGuard<'_, Traffic> {
        lock(&self.traffic)
    }

    /// Returns the state once it has reached the log's head, and the bus's servers that are up.
    pub async fn present(&self) -> Result<(State, Vec<String>), Refusal> {
        let (head, servers) = self.log.head_and_servers().await?;
        self.live.progress.reach(head.max(1)).await?;
        Ok((self.live.state(), servers))
    }

    async fn caller(&self, login: &str) -> Result<Caller, Refusal> {
        let (present, servers) = self.present().await?;
        let sender = authenticate(&present, login, wall_clock())?;
        Ok(Caller { grants: Grants::of(&present, &sender), present, sender, servers })
    }

    /// Finds the cluster that a question is about. The past of a deleted one can still be read.
    async fn find_cluster(
        &self,
        caller: &Caller,
        name: &str,
        question: &Kind,
        page: Page,
    ) -> Result<ClusterId, Refusal> {
        let Caller { present, grants, .. } = caller;
        let missing = match grants.find_cluster(present, name) {
            Ok(cluster) => return Ok(cluster),
            Err(missing) => missing,
        };
        match question {
            // The history filters by the cluster's name, so any cluster will do here.
            Kind::History(_) if grants.reads(Noun::EventsHistory, present, 0) => {
                present.find_cluster("")
            }
            Kind::List(List { at, .. })
            | Kind::CheckAccess(CheckAccess { at, .. })
            | Kind::Usage(GetUsage { at, .. })
                if at.is_some() =>
            {
                let then = self.state_for(present, *at, page).await?;
                grants.find_cluster(&then.state, name)
            }
            _ => Err(missing),
        }
    }

    async fn answer_for(
        &self,
        caller: &Caller,
        cluster_name: &str,
        question: &Kind,
        page: Page,
    ) -> Result<Answer, Refusal> {
        let Caller { present, sender, grants, .. } = caller;
        let cluster = self.find_cluster(caller, cluster_name, question, page).await?;
        authorize_question(present, grants, cluster, question)?;
        match question {
            Kind::List(list) => self.list(present, grants, cluster, list, page).await,
            Kind::Status(_) => Ok(self.status(caller)),
            Kind::History(history) => self.history(present, grants, history, page).await,
            Kind::Usage(get) => self.usage(present, grants, cluster, get, page).await,
            Kind::Consumption(get) => self.consumption(present, grants, cluster, get, page).await,
            Kind::Replay(replay) => self.replay(present, replay).await,
            Kind::Diff(diff) => self.diff(present, grants, cluster, *diff, page).await,
            Kind::DryRun(dry_run) => self.dry_run(caller, cluster_name, dry_run, page).await,
            Kind::ReadOutput(read) => self.read_output(present, cluster, read).await,
            Kind::FetchFiles(run) => self.fetch_files(present, sender, *run).await,
            Kind::NetworkMap(question) => self.network_maps.answer(present, sender, question),
            Kind::Retention(question) => files::retention(present, question),
            Kind::Assignments(_) => self.assignments(present, sender, page).await,
            Kind::PodSecrets(run) => self.pod_secrets(present, sender, *run),
            Kind::Connect(connect) => self.connect(caller, cluster, connect).await,
            Kind::CheckTunnel(tunnel) => {
                tunnels::check(present, sender, tunnel).map(|()| as_of(&present.head))
            }
            Kind::StoreUpload(part) => self.store_upload(present, cluster, part).await,
            Kind::ReadUpload(read) => self.read_upload(present, sender, *read).await,
            Kind::Visit(_) | Kind::Route(_) => {
                Err(Refusal::forbidden("that is only for the gateway"))
            }
            Kind::Identity(_) => Ok(Answer {
                identity: views::identity(present, sender, grants),
                ..as_of(&present.head)
            }),
            Kind::Permits(_) => {
                Ok(Answer { permits: Some(views::permits(grants)), ..as_of(&present.head) })
            }
            Kind::Readings(_) => {
                let mut readings = self.readings.all();
                readings.push(block_in_place(|| self.state_readings()));
                Ok(Answer { readings, ..as_of(&present.head) })
            }
            Kind::Locate(locate) => {
                let state = &self.state_for(present, locate.at, page).await?.state;
                Ok(Answer {
                    location: Some(locate::locate(state, grants, locate)?),
                    ..as_of(&state.head)
                })
            }
            Kind::Settings(get) => {
                let state = &self.state_for(present, get.at, page).await?.state;
                Ok(Answer {
                    settings: Some(settings::effective(&state.access.settings)),
                    ..as_of(&state.head)
                })
            }
            Kind::CheckAccess(check) => {
                let state = &self.state_for(present, check.at, page).await?.state;
                let answer = block_in_place(|| access::check(state, grants, cluster, check, page));
                answer.map_err(|refusal| {
                    if check.at.is_some() { missing_then(refusal, state) } else { refusal }
                })
            }
        }
    }

    /// Returns the state at the moment `at`. For a later page, it returns the first page's state.
    async fn state_for(
        &self,
        present: &State,
        at: Option<Moment>,
        page: Page,
    ) -> Result<Arc<PastState>, Refusal> {
        let cutoff = match page.cursor {
            Some(cursor) => Cutoff::at(cursor.position, &present.head)?,
            None => Cutoff::new(at, &present.head)?,
        };
        self.past.state_at(cutoff, present).await
    }

    /// Has the leader record that a question was forbidden.
    async fn report_refusal(
        &self,
        present: &State,
        sender: &Sender,
        cluster: &str,
        question: &Kind,
        refusal: &Refusal,
    ) {
        let attempt = describe_attempt(question);
        let refused = refusal_record(present, cluster, attempt, refusal.clone());
        self.record(sender, change::Kind::CommandRefused(refused)).await;
    }

    /// Asks the leader to write an event in the log, and returns whether it has.
    async fn record(&self, sender: &Sender, kind: change::Kind) -> bool {
        let event = Event {
            actor: Some(sender.actor),
            origin: sender.origin().map(Box::new),
            change: Some(kind.into()),
            ..Event::default()
        };
        let request = self.bus.internal.request(AUDIT_REPORTS, event.encode_to_vec().into());
        match tokio::time::timeout(RECORDING_TIMEOUT, request).await {
            // The leader's reply is empty if it has recorded the event.
            Ok(Ok(reply)) => reply.payload.is_empty(),
            _ => false,
        }
    }
}

/// Says what a question tried to do, and to which object, for the record of its refusal.
fn describe_attempt(question: &Kind) -> CommandRefused {
    let action = match question {
        Kind::Connect(_) | Kind::Visit(_) | Kind::StoreUpload(_) => question.word().to_owned(),
        _ => format!("read-{}", question.word().trim_start_matches("read-")),
    };
    let on = |kind: EntityType, name: &str, project: &str| CommandRefused {
        action,
        entity_type: kind.into(),
        entity_name: name.to_owned(),
        project: project.to_owned(),
        ..CommandRefused::default()
    };
    match question {
        Kind::List(list) => on(list.r#type(), &list.name, &list.project),
        Kind::ReadOutput(read) => on(EntityType::Workload, &read.name, &read.project),
        Kind::Connect(connect) if !connect.volume.is_empty() => {
            on(EntityType::Project, &connect.project, "")
        }
        Kind::Connect(connect) => on(EntityType::Workload, &connect.name, &connect.project),
        Kind::Visit(visit) => on(EntityType::Workload, &visit.name, &visit.project),
        Kind::StoreUpload(upload) => on(EntityType::Project, &upload.project, ""),
        _ => on(EntityType::Account, "", ""),
    }
}

/// Returns an empty answer that says which commit it reflects.
fn as_of(head: &Head) -> Answer {
    Answer { position: head.position, time: head.time, ..Answer::default() }
}

/// Rewords a "not found" about a past state, whose usual remedy would be about the present.
fn missing_then(refusal: Refusal, then: &State) -> Refusal {
    if refusal.code() != ErrorCode::NotFound {
        return refusal;
    }
    let cause = refusal.message.split(';').next().unwrap_or(&refusal.message);
    let position = then.head.position;
    Refusal::not_found(format!(
        "at position {position} {cause}; `allot history` shows when it came and went"
    ))
}
