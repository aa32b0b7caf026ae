//! Answering a query: catch up with the log, authorize against the present, then look.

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

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use allot_bus::{
    clock::wall_clock,
    presence::Roster,
    readings::Heard,
    requests::Incoming,
    service::{Bus, WITNESSED},
    traffic::Traffic,
};
use allot_bus_schemas::{
    Answer, CheckAccess, CommandRefused, EntityType, ErrorCode, Event, GetUsage, List, Moment,
    Query, Refusal, change, question::Kind, readings::Timings, subjects::GATEWAY,
};
use allot_domain::{
    Head, State,
    access::{Grants, Noun, Sender, authenticate, authorize_question, settings},
    refusal_record,
};
use allot_event_log::{
    Log,
    past::{Cutoff, Frozen, Past},
    uploads::Uploads,
};
use paging::Page;
use prost::Message;
use tokio::task::block_in_place;

use crate::{audit::Audit, live::Live, usage::Usage, vault::RemoteVault, views};

/// A refusal is sent all the same if the leader has not recorded it by then. A tunnel is not.
const RECORDING_TIMEOUT: Duration = Duration::from_millis(1_500);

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
    pub readings: Heard,
    pub query_timings: Timings,
    pub network_maps: network_map::NetworkMaps,
}

/// Whoever asked, and the present in which they did.
struct Caller {
    present: State,
    sender: Sender,
    grants: Grants,
    /// Those of the bus that are up, with its leader first.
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
        let waits = matches!(question, Kind::History(own) if own.follow)
            || matches!(question, Kind::ReadOutput(own) if own.wait);
        loop {
            let answer = self.answer_for(&caller, &query.cluster, question, page).await;
            match &answer {
                Err(refusal) if refusal.code() == ErrorCode::Forbidden => {
                    self.report(&caller.present, &caller.sender, &query.cluster, question, refusal)
                        .await;
                }
                // Nothing that came after a revocation may reach its subject, even in an answer that was already waiting.
                Ok(_) if waits => {
                    let before = std::mem::replace(&mut caller, self.caller(&request.login).await?);
                    if before.present.access.version != caller.present.access.version {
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
        self.traffic.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// With the bus's servers.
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

    async fn answer_for(
        &self,
        caller: &Caller,
        cluster_name: &str,
        question: &Kind,
        page: Page,
    ) -> Result<Answer, Refusal> {
        let Caller { present, sender, grants, .. } = caller;
        let cluster = match (grants.find_cluster(present, cluster_name), question) {
            (Ok(cluster), _) => cluster,
            // The past of a cluster that has been deleted can still be asked about.
            (_, Kind::History(_)) if grants.reads(Noun::EventsHistory, present, 0) => {
                present.find_cluster("")?
            }
            (
                _,
                Kind::List(List { at: at @ Some(_), .. })
                | Kind::CheckAccess(CheckAccess { at: at @ Some(_), .. })
                | Kind::Usage(GetUsage { at: at @ Some(_), .. }),
            ) => grants
                .find_cluster(&self.state_for(present, *at, page).await?.state, cluster_name)?,
            (Err(missing), _) => return Err(missing),
        };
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
                let readings = self
                    .readings
                    .all()
                    .into_iter()
                    .chain([block_in_place(|| self.census())])
                    .collect();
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

    /// The state at the moment, or the one that the earlier pages were true of.
    async fn state_for(
        &self,
        present: &State,
        at: Option<Moment>,
        page: Page,
    ) -> Result<Arc<Frozen>, Refusal> {
        let cutoff = match page.cursor {
            Some(cursor) => Cutoff::at(cursor.position, &present.head)?,
            None => Cutoff::new(at, &present.head)?,
        };
        self.past.state_at(cutoff, present).await
    }

    async fn report(
        &self,
        present: &State,
        sender: &Sender,
        cluster: &str,
        question: &Kind,
        refusal: &Refusal,
    ) {
        let (kind, name, project) = match question {
            Kind::List(list) => (list.r#type(), list.name.as_str(), list.project.as_str()),
            Kind::ReadOutput(read) => {
                (EntityType::Workload, read.name.as_str(), read.project.as_str())
            }
            Kind::Connect(connect) if !connect.volume.is_empty() => {
                (EntityType::Project, connect.project.as_str(), "")
            }
            Kind::Connect(own) => (EntityType::Workload, own.name.as_str(), own.project.as_str()),
            Kind::Visit(own) => (EntityType::Workload, own.name.as_str(), own.project.as_str()),
            Kind::StoreUpload(own) => (EntityType::Project, own.project.as_str(), ""),
            _ => (EntityType::Account, "", ""),
        };
        let attempt = CommandRefused {
            action: match question {
                Kind::Connect(_) | Kind::Visit(_) | Kind::StoreUpload(_) => {
                    question.word().to_owned()
                }
                _ => format!("read-{}", question.word().trim_start_matches("read-")),
            },
            entity_type: kind.into(),
            entity_name: name.to_owned(),
            project: project.to_owned(),
            ..CommandRefused::default()
        };
        let refused = change::Kind::CommandRefused(refusal_record(
            present,
            cluster,
            attempt,
            refusal.clone(),
        ));
        self.record(sender, refused).await;
    }

    /// Has the leader write it in the history. Returns whether it has.
    async fn record(&self, sender: &Sender, kind: change::Kind) -> bool {
        let (actor, origin) = (Some(sender.actor), sender.origin().map(Box::new));
        let event = Event { actor, origin, change: Some(kind.into()), ..Event::default() };
        let recorded = self.bus.internal.request(WITNESSED, event.encode_to_vec().into());
        matches!(tokio::time::timeout(RECORDING_TIMEOUT, recorded).await, Ok(Ok(reply)) if reply.payload.is_empty())
    }
}

fn as_of(head: &Head) -> Answer {
    Answer { position: head.position, time: head.time, ..Answer::default() }
}

/// Says when it was that something did not exist.
fn missing_then(refusal: Refusal, then: &State) -> Refusal {
    if refusal.code() != ErrorCode::NotFound {
        return refusal;
    }
    let (cause, position) =
        (refusal.message.split(';').next().unwrap_or_default(), then.head.position);
    Refusal::not_found(format!(
        "at position {position} {cause}; `allot history` shows when it came and went"
    ))
}
