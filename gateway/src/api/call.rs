//! One request, and the bus in its caller's name.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::{
    ActionResult, Answer, ClusterView, Command, DryRun, EntityType, ErrorCode, List, Locate,
    Location, Moment, Named, Refusal, action, limits::OBJECT_BYTES, moment, question,
    units::parse_time,
};
use allot_client::{Client, new_command};
use allot_documents::Node;
use axum::body::Bytes;

use super::{listing::Listing, scopes::read_id, table::Outcome};
use crate::Gateway;

/// Of a list from one cluster, each of at most 1 MiB.
pub const MAX_PAGES: usize = 64;

/// Run:ai's clients send these unasked. Each states how Allot is anyway, and any other value of it is refused.
const AS_IT_IS: [(&str, &str); 15] = [
    ("autoDelete", "false"),
    ("dataSharing", "false"),
    ("enforceRunaiScheduler", "true"),
    ("ephemeral", "false"),
    ("exposeExternally", "true"),
    ("gpuNetworkAccelerationDetection", "Auto"),
    ("nodeLevelSchedulerEnabled", "false"),
    ("notify", "false"),
    ("overProvisioningRatio", "1"),
    ("overrideUidGidInWorkspace", "false"),
    ("private", "false"),
    ("resetPassword", "true"),
    ("restartPolicy", "RecreateGroupOnPodRestart"),
    ("sshAuthMountPath", "/root/.ssh"),
    ("startupPolicy", "LeaderCreated"),
];

/// The query parameter with which a caller names the version of the object that they have read.
pub const EXPECTED_VERSION: &str = "expectedVersion";

#[derive(Clone)]
pub struct Call {
    pub gateway: Arc<Gateway>,
    pub client: Client,
    /// From the path.
    pub id: u64,
    pub at: Option<Moment>,
    pub listing: Listing,
    /// With the path's other parameters.
    query: BTreeMap<String, String>,
    body: Bytes,
}

pub fn list_of(kind: EntityType) -> List {
    List { r#type: kind.into(), ..List::default() }
}

/// Of a described object.
pub fn only<T>(items: impl IntoIterator<Item = T>) -> Outcome<T> {
    items
        .into_iter()
        .next()
        .ok_or_else(|| Refusal::not_found("there is no such object; list them for their ids"))
}

pub fn parse(bytes: &[u8]) -> Outcome<Node> {
    let documents = allot_documents::parse(bytes, 4 * OBJECT_BYTES)
        .map_err(|problem| problem.in_file("the body"))?;
    <[Node; 1]>::try_from(documents)
        .map(|[own]| own)
        .map_err(|_| Refusal::invalid("send one JSON object as the body"))
}

impl Call {
    pub fn new(
        gateway: Arc<Gateway>,
        client: Client,
        id: u64,
        query: BTreeMap<String, String>,
        body: Bytes,
    ) -> Outcome<Self> {
        let moment = |text: &String| {
            text.parse()
                .map(moment::Kind::Position)
                .or_else(|_| parse_time(text).map(moment::Kind::Time))
        };
        let at = query
            .get("at")
            .map(moment)
            .transpose()
            .map_err(|refusal| refusal.within("at"))?
            .map(Into::into);
        Ok(Self { gateway, client, id, at, listing: Listing::read(&query)?, query, body })
    }

    pub fn body(&self) -> Outcome<Node> {
        let says_nothing = |name: &str, own: &Node| {
            own.is_null() || own.text().is_some_and(|value| AS_IT_IS.contains(&(name, value)))
        };
        let body = allot_documents::parse_json(&self.body)
            .map_err(|problem| problem.in_file("the body"))?;
        Ok(body.pruned(&says_nothing, &["defaults", "rules", "manifest"]))
    }

    pub fn parameter(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    pub fn flag(&self, name: &str) -> Outcome<bool> {
        self.parameter(name).map_or(Ok(false), |own| {
            own.parse().map_err(|_| Refusal::invalid("give true or false").within(name))
        })
    }

    pub async fn ask(&self, cluster: &str, question: question::Kind) -> Outcome<Answer> {
        self.client.in_cluster(cluster).ask_within(question, MAX_PAGES).await
    }

    pub async fn list(&self, cluster: &str, list: List) -> Outcome<Answer> {
        self.ask(cluster, question::Kind::List(List { at: self.at, ..list })).await
    }

    pub async fn list_everywhere(&self, list: List) -> Outcome<Vec<(ClusterView, Answer)>> {
        self.ask_everywhere(question::Kind::List(List { at: self.at, ..list })).await
    }

    /// In each cluster in which the caller may, or the one that a filter names.
    pub async fn ask_everywhere(
        &self,
        question: question::Kind,
    ) -> Outcome<Vec<(ClusterView, Answer)>> {
        let mut clusters = self.list("", list_of(EntityType::Cluster)).await?.clusters;
        clusters.retain(|own| {
            self.listing.equal("clusterId").is_none_or(|id| id == own.id.to_string())
        });
        let (mut all, mut forbidden) = (Vec::new(), None);
        for cluster in clusters {
            match self.ask(&cluster.name, question.clone()).await {
                Err(refusal) if refusal.code() == ErrorCode::Forbidden => forbidden = Some(refusal),
                answer => all.push((cluster, answer?)),
            }
        }
        forbidden.filter(|_| all.is_empty()).map_or(Ok(all), Err)
    }

    pub async fn locate(&self, kind: EntityType, id: u64) -> Outcome<Location> {
        let locate = question::Kind::Locate(Locate { r#type: kind.into(), id, at: self.at });
        Ok(self.ask("", locate).await?.location.unwrap_or_default())
    }

    /// By an id that stands in this field of the request.
    pub async fn locate_stated(
        &self,
        kind: EntityType,
        field: &str,
        id: &str,
    ) -> Outcome<Location> {
        async { self.locate(kind, read_id(id)?).await }
            .await
            .map_err(|refusal| refusal.within(field))
    }

    pub async fn describe(&self, kind: EntityType, id: u64) -> Outcome<(Location, Answer)> {
        let own = self.locate(kind, id).await?;
        let list = List { name: own.name.clone(), project: own.project.clone(), ..list_of(kind) };
        self.list(&own.cluster, list).await.map(|answer| (own, answer))
    }

    pub async fn send_all(
        &self,
        cluster: &str,
        actions: impl IntoIterator<Item = action::Kind>,
    ) -> Outcome<Vec<ActionResult>> {
        self.send_command(&Command { cluster: cluster.to_owned(), ..new_command(actions) }).await
    }

    /// For an action that would as soon replace an object of that name. Returns the new one's id.
    pub async fn create(&self, cluster: &str, action: action::Kind) -> Outcome<u64> {
        let command = Command {
            cluster: cluster.to_owned(),
            expected_versions: [(0, 0)].into(),
            ..new_command([action])
        };
        let created =
            self.send_command(&command).await.map_err(|refusal| match refusal.is_stale() {
                true => Refusal { field: "name".into(), ..refusal },
                false => refusal,
            });
        Ok(only(created?)?.id)
    }

    /// Sends actions that were made from this version of their object, or from the one that the caller names. Without
    /// either, they take effect on any version.
    pub async fn send_change(
        &self,
        cluster: &str,
        actions: Vec<action::Kind>,
        read_version: Option<u64>,
    ) -> Outcome<Vec<ActionResult>> {
        let wrong = |_| {
            Refusal::invalid("give the `version` of the object as you read it")
                .within(EXPECTED_VERSION)
        };
        let named = self.parameter(EXPECTED_VERSION).map(str::parse).transpose().map_err(wrong)?;
        let expected_versions =
            named.or(read_version).map(|version| (0, version)).into_iter().collect();
        self.send_command(&Command {
            cluster: cluster.to_owned(),
            expected_versions,
            ..new_command(actions)
        })
        .await
    }

    async fn send_command(&self, command: &Command) -> Outcome<Vec<ActionResult>> {
        self.client.send(command).await.map(|reply| reply.results).map_err(|mut refusal| {
            if refusal.code() == ErrorCode::Unavailable {
                refusal.message += ". The outcome is unknown, so look before you repeat it";
            }
            refusal
        })
    }

    pub async fn send(&self, cluster: &str, action: action::Kind) -> Outcome<ActionResult> {
        only(self.send_all(cluster, [action]).await?)
    }

    pub async fn try_out(&self, cluster: &str, action: action::Kind) -> Outcome<ActionResult> {
        let dry_run =
            question::Kind::DryRun(DryRun { actions: vec![action.into()], clusters: Vec::new() });
        only(
            self.ask(cluster, dry_run)
                .await?
                .previews
                .into_iter()
                .filter_map(|preview| preview.result),
        )
    }

    /// The object whose id is in the path.
    pub async fn delete(self, kind: EntityType, action: fn(Named) -> action::Kind) -> Outcome<()> {
        let Location { name, cluster, .. } = self.locate(kind, self.id).await?;
        self.send(&cluster, action(Named { name })).await.map(drop)
    }
}
