//! Applying events to the state.
//!
//! The state is a fold of the log: applying the same events in the same order gives the same state
//! on every machine. An event records an outcome, so applying it decides nothing. It fails only if
//! the event cannot follow the ones before it.
//!
//! [`Fold::apply`] names every kind of event, so a new kind does not compile until it is handled.
//! Each arm calls a function in the module for that topic, such as `nodes`, through a wrapper that
//! does the bookkeeping which all events of that group share. If you change what an existing kind
//! of event does, raise the version in `state_version.rs`.

use allot_bus_schemas::{Actor, Commit, Event, change::Kind};

use crate::{
    Corrupt, Head, NodeId, Stamp, State, Time, Touched, WorkloadId,
    access::apply as access,
    assets::events as assets,
    entity::entity_of,
    log,
    nodes::apply as nodes,
    organization::apply as organization,
    secrets,
    workloads::apply::{self as workloads, Change},
};

type Applied = Result<(), Corrupt>;

impl State {
    pub fn apply_commit(
        &mut self,
        commit: &Commit,
        hash: [u8; 32],
        touched: &mut Touched,
    ) -> Result<(), Corrupt> {
        for event in &commit.events {
            self.apply(event, commit.time, touched)?;
        }
        self.finalize_commit(commit, hash);
        Ok(())
    }

    /// Finalizes a commit whose events have been applied: updates the receipts (the stored replies
    /// to recent commands) and the head (which commit was applied last).
    pub fn finalize_commit(&mut self, commit: &Commit, hash: [u8; 32]) {
        self.receipts.forget_before(commit.forget_before);
        for receipt in &commit.receipts {
            self.receipts.remember(receipt);
        }
        self.head =
            Head { position: commit.position, epoch: commit.epoch, time: commit.time, hash };
    }

    /// Applies the next event, and adds what it changed to `touched`.
    pub fn apply(
        &mut self,
        event: &Event,
        time: Time,
        touched: &mut Touched,
    ) -> Result<(), Corrupt> {
        let expected = self.last_event_id + 1;
        if event.id != expected {
            return Err(Corrupt::OutOfOrder { expected, found: event.id });
        }
        self.last_event_id = event.id;
        // Protobuf decodes a kind that this version does not know as no kind at all.
        let kind = event.change.as_ref().and_then(|change| change.kind.as_ref());
        let kind = kind.ok_or(Corrupt::UnknownKind)?;
        let (_, id) = entity_of(kind);
        let fold = Fold {
            state: self,
            touched,
            time,
            actor: event.actor.unwrap_or_default(),
            trace_parent: &event.trace_parent,
            id,
        };
        fold.apply(kind)
    }
}

/// One event on its way into the state.
struct Fold<'a> {
    state: &'a mut State,
    touched: &'a mut Touched,
    time: Time,
    actor: Actor,
    trace_parent: &'a str,
    /// The id of the object that the event is about.
    id: u64,
}

impl Fold<'_> {
    #[deny(clippy::wildcard_enum_match_arm)]
    fn apply(self, kind: &Kind) -> Applied {
        let Self { id, time, actor, trace_parent, .. } = self;
        match kind {
            // These exist only for the audit history. The objects that they name may have been
            // deleted by now.
            Kind::CommandRefused(_)
            | Kind::RefusalsSummarised(_)
            | Kind::Exported(_)
            | Kind::SignInFailed(_)
            | Kind::SignInFailuresSummarised(_)
            | Kind::PodEntered(_)
            | Kind::ResultsDeleted(_)
            | Kind::VolumeOpened(_) => Ok(()),

            // The log itself, and its sealed (encrypted) values.
            Kind::LogStarted(started) => log::apply_start(self.state, started),
            Kind::LogVersionRaised(raised) => log::apply_version(self.state, raised),
            Kind::LogRestored(log) => log::apply_restore(self.state, log, time, self.touched),
            Kind::WriterElected(writer) => log::apply_election(self.state, writer),
            Kind::Resealed(resealed) => secrets::apply_reseal(self.state, resealed),

            // Sessions. These events are about a user or a service account, but change neither its
            // version nor its `Stamp`.
            Kind::LoginCreated(login) => access::add_login(self.state, login),
            Kind::SignedIn(login) => access::sign_in(self.state, login, time),
            Kind::SessionRenewed(renewed) => access::renew_session(self.state, renewed),
            Kind::LoginEnded(ended) | Kind::SignedOut(ended) => {
                access::end_login(self.state, ended)
            }

            // Subjects, and what they may do.
            Kind::SettingsUpdated(new) => self.access(|state| access::set_settings(state, new)),
            Kind::UserCreated(user) => self.access(|state| access::add_user(state, user)),
            Kind::ServiceAccountCreated(account) => {
                self.access(|state| access::add_service_account(state, account))
            }
            Kind::UserUpdated(subject) | Kind::ServiceAccountUpdated(subject) => {
                self.access(|state| access::update_subject(state, subject))
            }
            Kind::UserDeleted(_) | Kind::ServiceAccountDeleted(_) => {
                self.access(|state| access::remove_subject(state, id))
            }
            Kind::PasswordReset(secret) | Kind::SecretRotated(secret) => {
                self.access(|state| access::reset_secret(state, secret))
            }
            Kind::PasswordSet(secret) => self.access(|state| access::set_password(state, secret)),
            Kind::ClaimsChanged(claims) => self.access(|state| access::set_claims(state, claims)),
            Kind::AccessKeyCreated(key) => self.access(|state| access::add_key(state, key)),
            Kind::AccessKeyDeleted(_) => self.access(|state| access::remove_key(state, id)),
            Kind::RoleCreated(role) | Kind::RoleUpdated(role) => {
                self.access(|state| access::set_role(state, role))
            }
            Kind::RoleDeleted(_) => self.access(|state| access::remove_role(state, id)),
            Kind::AccessRuleCreated(rule) => self.access(|state| access::add_rule(state, rule)),
            Kind::AccessRuleDeleted(_) => self.access(|state| access::remove_rule(state, id)),
            Kind::IdentityProviderCreated(provider) | Kind::IdentityProviderUpdated(provider) => {
                self.access(|state| access::set_provider(state, provider))
            }
            Kind::ProviderSecretSet(secret) => {
                self.access(|state| access::set_provider_secret(state, secret))
            }
            Kind::IdentityProviderDeleted(_) => {
                self.access(|state| access::remove_provider(state, id))
            }

            // Join tokens and assets.
            Kind::JoinTokenCreated(token) => {
                self.stamped(|state| access::add_join_token(state, token))
            }
            Kind::JoinTokenUsed(_) => self.stamped(|state| access::use_join_token(state, id)),
            Kind::JoinTokenDeleted(_) => self.stamped(|state| access::remove_join_token(state, id)),
            Kind::AssetCreated(asset) | Kind::AssetUpdated(asset) => {
                self.stamped(|state| assets::set(state, asset))
            }
            Kind::AssetDeleted(asset) => self.stamped(|state| assets::remove(state, asset)),

            // The organization.
            Kind::ClusterCreated(cluster) | Kind::ClusterUpdated(cluster) => {
                self.cluster(|state| organization::set_cluster(state, cluster))
            }
            Kind::ClusterDeleted(_) => {
                self.cluster(|state| organization::remove_cluster(state, id))
            }
            Kind::DepartmentCreated(department) | Kind::DepartmentUpdated(department) => {
                self.organization(|state, _| organization::set_department(state, department))
            }
            Kind::DepartmentDeleted(_) => {
                self.organization(|state, _| organization::remove_department(state, id))
            }
            Kind::ProjectCreated(project) | Kind::ProjectUpdated(project) => {
                self.organization(|state, _| organization::set_project(state, project))
            }
            Kind::ProjectDeleted(_) => {
                self.organization(|state, touched| organization::remove_project(state, id, touched))
            }
            Kind::NodePoolCreated(pool) | Kind::NodePoolUpdated(pool) => {
                self.organization(|state, _| organization::set_pool(state, pool))
            }
            Kind::NodePoolDeleted(_) => {
                self.organization(|state, _| organization::remove_pool(state, id))
            }
            Kind::TopologyCreated(topology) | Kind::TopologyUpdated(topology) => {
                self.organization(|state, _| organization::set_topology(state, topology))
            }
            Kind::TopologyDeleted(_) => {
                self.organization(|state, _| organization::remove_topology(state, id))
            }

            // Nodes.
            Kind::NodeEnrolled(enrolled) => self.node(|state, _| nodes::add(state, enrolled)),
            Kind::NodeDeleted(_) => self.node(nodes::remove),
            Kind::NodeInventoried(new) => self.node(|state, _| nodes::set_inventory(state, new)),
            Kind::GpuWithheld(gpu) | Kind::GpuRestored(gpu) => {
                self.node(|state, _| nodes::set_withheld(state, gpu))
            }
            Kind::NodeLabelled(labels) => self.node(|state, _| nodes::set_labels(state, labels)),
            Kind::NodeTainted(taints) => self.node(|state, _| nodes::set_taints(state, taints)),
            Kind::NodeMoved(moved) => self.node(|state, _| nodes::set_pool(state, moved)),
            Kind::NodeReady(_) => self.node(|state, id| nodes::mark_ready(state, id, time)),
            Kind::NodeNotReady(_) => self.node(|state, id| nodes::mark_not_ready(state, id, time)),
            Kind::NodeCordoned(_) => self.node(nodes::cordon),
            Kind::NodeUncordoned(_) => self.node(nodes::uncordon),

            // Adding and removing workloads.
            Kind::WorkloadSubmitted(submitted) => {
                workloads::add(self.state, submitted, actor, trace_parent, time, self.touched)
            }
            Kind::MemberAdded(added) => {
                workloads::add_member(self.state, *added, time, self.touched)
            }
            Kind::WorkloadDeleted(_) => workloads::delete(self.state, WorkloadId(id), self.touched),
            Kind::WorkloadRetired(_) => workloads::remove(self.state, WorkloadId(id), self.touched),

            // Changes to a workload.
            Kind::WorkloadPlaced(placement) => self.workload(|change| change.place(placement)),
            Kind::WorkloadGrown(placement) => self.workload(|change| change.grow(placement)),
            Kind::WorkloadShrunk(eviction) => self.workload(|change| change.shrink(eviction)),
            Kind::WorkloadEvicted(eviction) => self.workload(|change| change.evict(eviction)),
            Kind::PodStarted(run) => self.workload(|change| change.start_pod(run)),
            Kind::PodUpdated(update) => self.workload(|change| change.update_pod(update)),
            Kind::PodEnded(ended) => self.workload(|change| change.end_pod(ended)),
            Kind::WorkloadRetried(failure) => self.workload(|change| change.retry(failure)),
            Kind::WorkloadFailed(failure) => self.workload(|change| change.fail(failure)),
            Kind::WorkloadCompleted(_) => self.workload(|change| change.complete()),
            Kind::WorkloadSuspended(_) => self.workload(|change| change.suspend()),
            Kind::LimitReached(reached) => self.workload(|change| change.stop_at_limit(reached)),
            Kind::WorkloadResumed(_) => self.workload(|change| change.resume(trace_parent)),
            Kind::WorkloadReleased(_) => self.workload(|change| change.release()),
            Kind::WorkloadUpdated(new) => self.workload(|change| change.update(new, trace_parent)),
            Kind::WorkloadScaled(scale) => self.workload(|change| change.scale(scale.replicas)),
            Kind::WorkloadDeleting(_) => self.workload(|change| change.begin_deleting()),
            Kind::RoomHeld(held) => self.workload(|change| change.hold_capacity(held)),
            Kind::RoomReleased(_) => self.workload(|change| change.release_capacity()),
            Kind::NodesReserved(nodes) => self.workload(|change| change.reserve_nodes(nodes)),
            Kind::ReservationEnded(_) => self.workload(|change| change.end_reservation()),
        }
    }

    /// Applies a change to an object that has a version and a [`Stamp`].
    fn stamped(self, apply: impl FnOnce(&mut State) -> Applied) -> Applied {
        let Self { state, id, time, actor, .. } = self;
        apply(state)?;
        state.note_version(id);
        if state.permission_scope_of(id).is_none() {
            state.stamps.remove(&id);
            return Ok(());
        }
        let first = Stamp { created_by: state.name_of(actor), created_at: time, updated_at: time };
        state.stamps.entry(id).or_insert(first).updated_at = time;
        Ok(())
    }

    /// Applies a change that may alter what somebody is allowed to do.
    fn access(self, apply: impl FnOnce(&mut State) -> Applied) -> Applied {
        self.state.access.version += 1;
        self.stamped(apply)
    }

    fn cluster(self, apply: impl FnOnce(&mut State) -> Applied) -> Applied {
        organization::note_change(self.state, self.touched);
        self.stamped(apply)
    }

    /// Applies a change to a department, project, pool or topology. These have no [`Stamp`], which
    /// is the record of who created an object and when.
    fn organization(self, apply: impl FnOnce(&mut State, &mut Touched) -> Applied) -> Applied {
        organization::note_change(self.state, self.touched);
        apply(self.state, self.touched)?;
        self.state.note_version(self.id);
        Ok(())
    }

    fn node(self, apply: impl FnOnce(&mut State, NodeId) -> Applied) -> Applied {
        let id = NodeId(self.id);
        nodes::note_change(self.state, id, self.touched);
        apply(self.state, id)
    }

    fn workload(self, apply: impl FnOnce(&mut Change<'_>) -> Applied) -> Applied {
        workloads::change(self.state, WorkloadId(self.id), self.time, self.touched, apply)
    }
}
