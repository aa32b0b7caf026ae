//! One authenticated request, and the queries and commands that it sends in its caller's name.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::runai_fields::is_ignored;
use allot_bus_schemas::{
    ActionResult, Answer, ClusterView, Command, DryRun, EntityType, ErrorCode, List, Locate,
    Location, Moment, Named, Refusal, action, moment, question, units::parse_time,
};
use allot_client::{Client, new_command};
use allot_documents::Node;
use axum::body::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

use super::{listing::Listing, table::Outcome};
use crate::Gateway;

/// How many pages of one cluster's list a request may read. A page has at most 1 MiB.
pub const MAX_PAGES: usize = 64;

/// The query parameter with which a caller names the version of the object that they have read.
pub const EXPECTED_VERSION: &str = "expectedVersion";

/// The cluster to name when a query or a command concerns the whole account.
pub const NO_CLUSTER: &str = "";

/// The fields of a body whose contents are passed on untouched. In a policy a null has a meaning,
/// and a manifest is not in Run:ai's form.
const UNPRUNED_FIELDS: [&str; 3] = ["defaults", "rules", "manifest"];

#[derive(Clone)]
pub struct Call {
    pub gateway: Arc<Gateway>,
    pub client: Client,
    /// The `{id}` in the path, or 0 if the path has none.
    pub id: u64,
    /// The past moment as of which the caller wants the answer.
    pub at: Option<Moment>,
    pub listing: Listing,
    /// The parameters of the query, and those of the path other than `{id}`.
    parameters: BTreeMap<String, String>,
    body: Bytes,
}

pub struct ClusterAnswer {
    pub cluster: ClusterView,
    pub answer: Answer,
}

/// Where an object is, and the answer to a list query for that object alone.
pub struct Described {
    pub location: Location,
    pub answer: Answer,
}

// A placeholder for a part of a body that the route reads by itself, from `Call::body`.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Unread(#[schemars(with = "Map<String, Value>")] IgnoredAny);

pub fn list_of(kind: EntityType) -> List {
    List { r#type: kind.into(), ..List::default() }
}

pub fn not_found() -> Refusal {
    Refusal::not_found("there is no such object; list them for their ids")
}

/// Returns the first item, or refuses with `not-found` if there is none.
pub fn first<T>(items: impl IntoIterator<Item = T>) -> Outcome<T> {
    items.into_iter().next().ok_or_else(not_found)
}

/// Reads an id. Allot's ids are numbers, but are sent as text where Run:ai has a UUID.
pub fn read_id(text: &str) -> Outcome<u64> {
    text.trim().parse().map_err(|_| {
        Refusal::not_found(
            "that is none of Allot's ids, which are numbers; list them for their ids",
        )
    })
}

pub fn id_text(id: Option<u64>) -> Option<String> {
    id.map(|id| id.to_string())
}

/// Reads a position in the log (a commit's number), or else a time.
fn read_moment(text: &str) -> Outcome<Moment> {
    let kind = match text.parse() {
        Ok(position) => moment::Kind::Position(position),
        Err(_) => moment::Kind::Time(parse_time(text)?),
    };
    Ok(kind.into())
}

impl Described {
    pub fn cluster_id(&self) -> u64 {
        self.location.lineage.and_then(|lineage| lineage.cluster_id).unwrap_or(0)
    }
}

// Reading the request.
impl Call {
    pub fn new(
        gateway: Arc<Gateway>,
        client: Client,
        id: u64,
        parameters: BTreeMap<String, String>,
        body: Bytes,
    ) -> Outcome<Self> {
        let at = match parameters.get("at") {
            Some(text) => Some(read_moment(text).map_err(|refusal| refusal.within("at"))?),
            None => None,
        };
        let listing = Listing::read(&parameters)?;
        Ok(Self { gateway, client, id, at, listing, parameters, body })
    }

    /// Parses the body, without the nulls and the defaults that Run:ai's clients send unasked.
    pub fn body(&self) -> Outcome<Node> {
        let body = allot_documents::parse_json(&self.body)
            .map_err(|problem| problem.in_file("the body"))?;
        if body.is_null() {
            return Err(Refusal::invalid("send one JSON object as the body"));
        }
        let is_unwanted = |field: &str, value: &Node| {
            value.is_null() || value.text().is_some_and(|text| is_ignored(field, text))
        };
        Ok(body.pruned(&is_unwanted, &UNPRUNED_FIELDS))
    }

    /// Returns a top-level field of the body, which its struct declares as [`Unread`].
    pub fn body_field(&self, field: &str) -> Outcome<Node> {
        self.body()?.get(field).cloned().ok_or_else(not_found)
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(String::as_str)
    }

    /// Reads a boolean parameter, which is false if it is absent.
    pub fn flag(&self, name: &str) -> Outcome<bool> {
        let Some(text) = self.parameter(name) else { return Ok(false) };
        text.parse().map_err(|_| Refusal::invalid("give true or false").within(name))
    }
}

// Queries.
impl Call {
    pub async fn ask(&self, cluster: &str, question: question::Kind) -> Outcome<Answer> {
        self.client.in_cluster(cluster).ask_within(question, MAX_PAGES).await
    }

    pub async fn list(&self, cluster: &str, list: List) -> Outcome<Answer> {
        self.ask(cluster, question::Kind::List(List { at: self.at, ..list })).await
    }

    /// Lists all objects of a kind that belongs to the account rather than to a cluster.
    pub async fn list_in_account(&self, kind: EntityType) -> Outcome<Answer> {
        self.list(NO_CLUSTER, list_of(kind)).await
    }

    pub async fn list_everywhere(&self, list: List) -> Outcome<Vec<ClusterAnswer>> {
        self.ask_everywhere(question::Kind::List(List { at: self.at, ..list })).await
    }

    /// Asks in every cluster, or in the one that a `clusterId` filter names. A cluster in which the
    /// caller may not ask is skipped, unless that leaves no answer at all.
    pub async fn ask_everywhere(&self, question: question::Kind) -> Outcome<Vec<ClusterAnswer>> {
        self.ask_each(self.clusters().await?, |_| question.clone()).await
    }

    /// Returns every cluster, or the one that a `clusterId` filter names.
    pub async fn clusters(&self) -> Outcome<Vec<ClusterView>> {
        let mut clusters = self.list_in_account(EntityType::Cluster).await?.clusters;
        if let Some(id) = self.listing.required_value("clusterId") {
            clusters.retain(|cluster| cluster.id.to_string() == id);
        }
        Ok(clusters)
    }

    /// Like [`Self::ask_everywhere`], for these clusters. `question` makes each cluster's question,
    /// given the answers so far.
    pub async fn ask_each(
        &self,
        clusters: Vec<ClusterView>,
        question: impl Fn(&[ClusterAnswer]) -> question::Kind,
    ) -> Outcome<Vec<ClusterAnswer>> {
        let mut answers = Vec::new();
        let mut forbidden = None;
        for cluster in clusters {
            match self.ask(&cluster.name, question(&answers)).await {
                Ok(answer) => answers.push(ClusterAnswer { cluster, answer }),
                Err(refusal) if refusal.code() == ErrorCode::Forbidden => forbidden = Some(refusal),
                Err(refusal) => return Err(refusal),
            }
        }
        match forbidden {
            Some(refusal) if answers.is_empty() => Err(refusal),
            _ => Ok(answers),
        }
    }

    /// Finds an object's name, cluster and scope by its id.
    pub async fn locate(&self, kind: EntityType, id: u64) -> Outcome<Location> {
        let locate = question::Kind::Locate(Locate { r#type: kind.into(), id, at: self.at });
        // An answer to this question always has a location.
        Ok(self.ask(NO_CLUSTER, locate).await?.location.unwrap_or_default())
    }

    /// Like [`Self::locate`], for an id that the request has in `field`, which a refusal names.
    pub async fn locate_field(&self, kind: EntityType, field: &str, id: &str) -> Outcome<Location> {
        let id = read_id(id).map_err(|refusal| refusal.within(field))?;
        self.locate(kind, id).await.map_err(|refusal| refusal.within(field))
    }

    /// Returns the name of the cluster with the request's `clusterId`.
    pub async fn cluster_name(&self, id: &str) -> Outcome<String> {
        Ok(self.locate_field(EntityType::Cluster, "clusterId", id).await?.name)
    }

    pub async fn describe(&self, kind: EntityType, id: u64) -> Outcome<Described> {
        let location = self.locate(kind, id).await?;
        let list = List {
            name: location.name.clone(),
            project: location.project.clone(),
            ..list_of(kind)
        };
        let answer = self.list(&location.cluster, list).await?;
        Ok(Described { location, answer })
    }

    /// Returns the result that an action would have, and changes nothing.
    pub async fn dry_run(&self, cluster: &str, action: action::Kind) -> Outcome<ActionResult> {
        let dry_run = DryRun { actions: vec![action.into()], clusters: Vec::new() };
        let previews = self.ask(cluster, question::Kind::DryRun(dry_run)).await?.previews;
        first(previews.into_iter().filter_map(|preview| preview.result))
    }
}

// Commands.
impl Call {
    pub async fn send(&self, cluster: &str, action: action::Kind) -> Outcome<ActionResult> {
        first(self.send_all(cluster, vec![action]).await?)
    }

    /// Sends actions as one command, so that all of them take effect or none does.
    pub async fn send_all(
        &self,
        cluster: &str,
        actions: Vec<action::Kind>,
    ) -> Outcome<Vec<ActionResult>> {
        self.send_expecting(cluster, actions, None).await
    }

    /// Sends an action that would create or replace an object, but lets it only create one. Returns
    /// the new object's id.
    pub async fn create(&self, cluster: &str, action: action::Kind) -> Outcome<u64> {
        // An object that does not exist has the version 0.
        match self.send_expecting(cluster, vec![action], Some(0)).await {
            Ok(results) => Ok(first(results)?.id),
            Err(refusal) if refusal.is_stale() => Err(Refusal { field: "name".into(), ..refusal }),
            Err(refusal) => Err(refusal),
        }
    }

    /// Sends actions that change an object, on condition that it still has the version that the
    /// caller names in `expectedVersion`, or else `read_version`. Without either, any version will
    /// do.
    pub async fn send_change(
        &self,
        cluster: &str,
        actions: Vec<action::Kind>,
        read_version: Option<u64>,
    ) -> Outcome<Vec<ActionResult>> {
        let version = match self.parameter(EXPECTED_VERSION).map(str::parse) {
            None => read_version,
            Some(Ok(version)) => Some(version),
            Some(Err(_)) => {
                let refusal = Refusal::invalid("give the `version` of the object as you read it");
                return Err(refusal.within(EXPECTED_VERSION));
            }
        };
        self.send_expecting(cluster, actions, version).await
    }

    /// `expected_version` is the version that the first action's object must have.
    async fn send_expecting(
        &self,
        cluster: &str,
        actions: Vec<action::Kind>,
        expected_version: Option<u64>,
    ) -> Outcome<Vec<ActionResult>> {
        let mut command = Command { cluster: cluster.to_owned(), ..new_command(actions) };
        if let Some(version) = expected_version {
            command.expected_versions.insert(0, version);
        }
        match self.client.send(&command).await {
            Ok(reply) => Ok(reply.results),
            Err(mut refusal) => {
                if refusal.code() == ErrorCode::Unavailable {
                    refusal.message += ". The outcome is unknown, so look before you repeat it";
                }
                Err(refusal)
            }
        }
    }

    /// Deletes the object whose id is in the path.
    pub async fn delete(self, kind: EntityType, action: fn(Named) -> action::Kind) -> Outcome<()> {
        let Location { name, cluster, .. } = self.locate(kind, self.id).await?;
        self.send(&cluster, action(Named { name })).await?;
        Ok(())
    }
}
