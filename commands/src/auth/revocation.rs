//! Revoking refresh tokens at the identity provider once their sessions have ended, since the log
//! keeps the encrypted tokens for ever.
//!
//! Google and Keycloak end a whole grant when any one of its tokens is revoked, which would sign
//! the user out on their other machines. So a token waits until its user has no session left.
//! Waiting tokens are kept only in the memory of the leading control service, and are lost when it
//! stops leading.

use std::{collections::BTreeMap, sync::Arc};

use allot_bus_schemas::Sealed;
use allot_client::secrets::Purpose;
use allot_domain::access::Provider;
use imbl::ordmap::DiffItem;
use tokio::sync::mpsc;

use super::{Authenticator, sso::Failure};

/// How many tokens may be queued for revoking. If a slow provider lets the queue fill up, further
/// tokens are not revoked, and expire by themselves.
const MAX_QUEUED: usize = 1_024;

/// How many tokens wait for a user's last session to end. Older ones are left to expire.
const MAX_WAITING_PER_USER: usize = 16;

/// Revoking takes no redirect, but the library wants an address for one.
const NO_REDIRECT: &str = "http://localhost/";

impl Authenticator {
    /// Runs for as long as this service leads.
    pub(super) async fn revoke_ended_sessions(self: Arc<Self>) {
        let (due, mut queue) = mpsc::channel(MAX_QUEUED);
        let revoke = async {
            while let Some((provider, token)) = queue.recv().await {
                self.revoke(provider, &token).await;
            }
        };
        tokio::join!(self.find_ended_sessions(due), revoke);
    }

    async fn find_ended_sessions(&self, due: mpsc::Sender<(Arc<Provider>, Sealed)>) {
        let mut waiting = BTreeMap::<u64, Vec<Sealed>>::new();
        let mut states = self.state.clone();
        let mut before = self.state().access;
        while states.changed().await.is_ok() {
            let after = states.borrow_and_update().access.clone();
            for change in before.logins.diff(&after.logins) {
                if let DiffItem::Remove(_, login) = change
                    && let Some(token) = &login.refresh_token
                {
                    let tokens = waiting.entry(login.actor.unwrap_or_default().id).or_default();
                    tokens.insert(0, token.clone());
                    tokens.truncate(MAX_WAITING_PER_USER);
                }
            }
            // One provider's tokens must never be shown to another.
            let providers = before.provider.as_ref().zip(after.provider.as_ref());
            if !providers.is_some_and(|(before, after)| before.is_same_client(&after.settings)) {
                waiting.clear();
            }
            let has_no_session = |user: &u64, _: &mut _| {
                after.logins_of(*user).all(|login| login.refresh_token.is_none())
            };
            for token in waiting.extract_if(.., has_no_session).flat_map(|(_, tokens)| tokens) {
                if let Some(provider) = &after.provider {
                    due.try_send((provider.clone(), token)).ok();
                }
            }
            before = after;
        }
    }

    async fn revoke(&self, provider: Arc<Provider>, sealed: &Sealed) {
        let Some(token) = self.unseal(Purpose::RefreshToken, sealed) else { return };
        let outcome = self
            .ask_provider(provider, NO_REDIRECT.into(), |provider| provider.revoke(token))
            .await;
        if let Err(refusal) | Ok(Err(Failure::Broken(refusal))) = outcome {
            tracing::warn!(
                "cannot revoke the refresh token of a session that has ended: {refusal}"
            );
        }
    }
}
