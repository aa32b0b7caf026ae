//! Signing in and renewing credentials.
//!
//! The gateway forwards each request as a `Knock` message. Checking the caller's proof of identity
//! is slow, since that means hashing a password or calling the identity provider. So it happens
//! here, outside the writer, which decides commands and writes the log. The writer is then told
//! what was proven, checks that against the current state, and commits the new login, a public key
//! that then stands for the caller on the bus. Only after that is a JWT minted.

mod claims;
mod delay;
mod dialect;
mod revocation;
mod sso;

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use allot_bus::{clock::wall_clock, requests::Incoming};
use allot_bus_schemas::{
    Actor, BeginSso, Credentials, Knock, Login, Origin, PasswordProof, Refusal, RenewCredentials,
    SignIn, SignInMethod,
    credentials::{ClientId, NEW_PASSWORD},
    proof,
    subjects::{self, GATEWAY, Verb},
    units::format_duration,
};
use allot_client::secrets::{self, Purpose};
use allot_domain::{
    State, SubjectId,
    access::{
        authenticate,
        sign_in::{Denial, ProviderClaims, VerifiedSignIn},
    },
};
use delay::Delays;
use futures_util::StreamExt;
use sso::{Failure, Provider, Statement};
use tokio::{
    sync::{Semaphore, oneshot, watch},
    task::{JoinSet, spawn_blocking},
    time::timeout,
};

use crate::{
    credentials::{Keys, check_signature},
    queue::Queue,
    writer::{Admission, Request},
};

/// Beyond this many requests in progress, further ones are refused as busy.
const MAX_REQUESTS_IN_PROGRESS: usize = 512;

/// Each password hash takes 19 MiB and a core, and the writer needs a core too.
const HASHES_AT_ONCE: usize = 2;
const HASH_QUEUE_TIMEOUT: Duration = Duration::from_secs(3);

const PASSWORD_CHARACTERS: std::ops::RangeInclusive<usize> = 12..=256;
const VERIFIER_CHARACTERS: std::ops::RangeInclusive<usize> = 43..=128;

/// This hash is checked when a name has no password, so that the time taken does not reveal which
/// names have one. If the hash cannot be made, the check fails as any wrong password does.
static DECOY: LazyLock<String> = LazyLock::new(|| {
    secrets::new_password()
        .and_then(|password| secrets::hash_password(&password))
        .unwrap_or_default()
});

pub struct Authenticator {
    keys: Arc<Keys>,
    state: watch::Receiver<State>,
    queue: Queue,
    hashes: Semaphore,
    delays: Mutex<Delays>,
    /// A lock for each login that is being rechecked with the identity provider. A provider that
    /// sees one refresh token twice treats it as stolen, so rechecks of a login must not overlap.
    rechecks: Mutex<BTreeMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Refusal> {
    spawn_blocking(work)
        .await
        .map_err(|_| Refusal::unavailable("the control service is stopping; try again"))
}

impl Authenticator {
    pub fn new(keys: Arc<Keys>, state: watch::Receiver<State>, queue: Queue) -> Self {
        Self {
            keys,
            state,
            queue,
            hashes: Semaphore::new(HASHES_AT_ONCE),
            delays: Mutex::default(),
            rechecks: Mutex::default(),
        }
    }

    pub async fn serve(self, public: async_nats::Client) -> anyhow::Result<()> {
        let mut knocks = public.subscribe(subjects::requests(GATEWAY, Verb::Knock)).await?;
        let refused = |refusal| Credentials { refusal: Some(refusal), ..Credentials::default() };
        let authenticator = Arc::new(self);
        // These tasks are aborted when this service stops leading.
        let mut answering = JoinSet::new();
        answering.spawn(authenticator.clone().revoke_ended_sessions());
        while let Some(message) = knocks.next().await {
            let Some(incoming) = Incoming::from(message) else { continue };
            while answering.try_join_next().is_some() {}
            if answering.len() >= MAX_REQUESTS_IN_PROGRESS {
                let busy = Refusal::busy(
                    "too many sign-ins and renewals are in progress; try again shortly",
                );
                incoming.reply.send(&public, &refused(busy), refused).await;
                continue;
            }
            let authenticator = authenticator.clone();
            let public = public.clone();
            answering.spawn(async move {
                let answer = async { authenticator.answer(incoming.decode("Knock")?).await };
                incoming.reply.send(&public, &answer.await.unwrap_or_else(refused), refused).await;
            });
        }
        Ok(())
    }

    fn state(&self) -> State {
        self.state.borrow().clone()
    }

    async fn answer(&self, knock: Knock) -> Result<Credentials, Refusal> {
        let Knock { sign_in, begin_sso, renew, origin, redirect_url } = knock;
        let origin = origin.unwrap_or_default();
        match (sign_in, begin_sso, renew) {
            (Some(sign_in), None, None) => self.sign_in(sign_in, origin, redirect_url).await,
            (None, Some(begin), None) => self.begin_sso(begin, redirect_url).await,
            (None, None, Some(renew)) => self.renew(&renew, origin, redirect_url).await,
            _ => Err(Refusal::invalid("give one of signIn, beginSso and renew")),
        }
    }

    /// Has the writer record the outcome of a sign-in or a renewal, and waits until the committed
    /// state shows it.
    async fn tell_writer(&self, origin: &Origin, admission: Admission) -> Result<(), Refusal> {
        let reply = self
            .queue
            .ask(Request::Auth { origin: origin.clone(), admission: Box::new(admission) })
            .await?;
        self.state.clone().wait_for(|state| state.head.position >= reply.position).await.ok();
        Ok(())
    }

    async fn sign_in(
        &self,
        SignIn { login, proof }: SignIn,
        origin: Origin,
        redirect: String,
    ) -> Result<Credentials, Refusal> {
        let proven = match proof.and_then(|proof| proof.kind) {
            Some(proof::Kind::Password(proof)) => self.check_password(proof, &origin.address).await,
            Some(proof::Kind::Client(proof)) => Ok(VerifiedSignIn::Client {
                id: ClientId::parse(proof.client_id.trim()),
                hash: secrets::hash_secret(proof.client_secret.trim()),
            }),
            Some(proof::Kind::Join(proof)) => Ok(VerifiedSignIn::Join {
                hash: secrets::hash_secret(proof.token.trim()),
                name: proof.name,
            }),
            Some(proof::Kind::Sso(proof)) => {
                let vouched =
                    self.vouch(redirect, None, move |provider| provider.redeem(&proof)).await;
                vouched.map(|vouched| VerifiedSignIn::Sso(Box::new(vouched)))
            }
            None => {
                return Err(Refusal::invalid("it is missing; give password, client, sso or join")
                    .within("proof"));
            }
        };
        let admission = match proven {
            Ok(proven) => Admission::SignIn { login: login.clone(), proven },
            Err(denial) if denial.failure.is_none() => return Err(denial.refusal),
            Err(denial) => Admission::Denied { denial, session: None },
        };
        self.tell_writer(&origin, admission).await?;
        self.keys.mint(&self.state(), &login, false, wall_clock())
    }

    async fn check_password(
        &self,
        proof: PasswordProof,
        address: &str,
    ) -> Result<VerifiedSignIn, Box<Denial>> {
        let PasswordProof { user, password, new_password } = proof;
        check_new_password(&new_password, &password, &user)?;
        let busy = |_| Refusal::busy("too many passwords are being checked; try again shortly");
        let _permit = timeout(HASH_QUEUE_TIMEOUT, self.hashes.acquire()).await.map_err(busy)?;

        let member = self.state().user_named(&user).cloned();
        let method = SignInMethod::Password;
        let target = member.as_ref().map(|member| member.actor());
        if let Err(wait) = lock(&self.delays).begin(&user, address, wall_clock()) {
            let wait = format_duration((wait + 999) / 1000 * 1000);
            let refusal = Refusal::busy(format!(
                "too many wrong passwords were given for this user; try again in {wait}"
            ));
            return Err(Box::new(Denial {
                refusal,
                ..*Denial::with_reason(method, target, "tried during the delay after failures")
            }));
        }
        let stored = member
            .as_ref()
            .and_then(|member| member.secret.as_ref())
            .map(|secret| secret.hash.clone());
        let checked = blocking(move || {
            if !secrets::verify_password(&password, stored.as_ref().unwrap_or(&DECOY)) {
                return None;
            }
            let hash = stored?;
            if new_password.is_empty() {
                return Some((hash, None));
            }
            Some((hash, Some(secrets::hash_password(&new_password))))
        });
        // The hash is checked first, so that an unknown name takes as long as a wrong password.
        let checked = checked.await?;
        let Some(actor) = target else {
            return Err(Denial::wrong_credentials(method, None, "no such user"));
        };
        let Some((hash, new_hash)) = checked else {
            return Err(Denial::wrong_credentials(method, target, "wrong password"));
        };
        lock(&self.delays).succeed(&user, address);
        Ok(VerifiedSignIn::Password {
            user: SubjectId(actor.id),
            hash,
            new_hash: new_hash.transpose()?,
        })
    }

    /// Asks the current identity provider, and also returns which one that was.
    async fn with_provider<T: Send + 'static>(
        &self,
        redirect: String,
        ask: impl FnOnce(&Provider<'_>) -> Result<T, Failure> + Send + 'static,
    ) -> Result<(Arc<allot_domain::access::Provider>, Result<T, Failure>), Refusal> {
        let provider = self.state().access.provider;
        let provider = provider.ok_or_else(|| {
            Refusal::not_found("this account has no identity provider; sign in with a password")
        })?;
        Ok((provider.clone(), self.ask_provider(provider, redirect, ask).await?))
    }

    async fn ask_provider<T: Send + 'static>(
        &self,
        provider: Arc<allot_domain::access::Provider>,
        redirect: String,
        ask: impl FnOnce(&Provider<'_>) -> Result<T, Failure> + Send + 'static,
    ) -> Result<Result<T, Failure>, Refusal> {
        let unreadable = || {
            Refusal::unavailable(
                "the provider's secret was sealed for another key; an administrator must set it \
                 again",
            )
        };
        let unseal = |sealed| self.unseal(Purpose::ClientSecret, sealed).ok_or_else(unreadable);
        let secret = provider.secret.as_ref().map(unseal).transpose()?;
        blocking(move || ask(&Provider::discover(&provider.settings, secret, &redirect)?)).await
    }

    async fn begin_sso(&self, begin: BeginSso, redirect: String) -> Result<Credentials, Refusal> {
        let plain =
            |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !VERIFIER_CHARACTERS.contains(&begin.verifier.len()) || !plain(&begin.verifier) {
            return Err(Refusal::invalid(
                "give 43 to 128 random letters, digits, hyphens and underscores",
            )
            .within("verifier"));
        }
        match self
            .with_provider(redirect, move |provider| Ok(provider.authorization_url(&begin)))
            .await?
            .1
        {
            Ok(authorization_url) => {
                Ok(Credentials { authorization_url, ..Credentials::default() })
            }
            Err(Failure::Broken(refusal)) => Err(refusal),
            Err(Failure::Refused(reason)) => Err(Refusal::unauthenticated(reason)),
        }
    }

    /// Asks the provider about a user. `target` is that user at a renewal, and `None` at a sign-in.
    async fn vouch(
        &self,
        redirect: String,
        target: Option<Actor>,
        ask: impl FnOnce(&Provider<'_>) -> Result<Statement, Failure> + Send + 'static,
    ) -> Result<ProviderClaims, Box<Denial>> {
        let deny = |reason: String| {
            Denial::with_reason(
                SignInMethod::Sso,
                target,
                &format!(
                    "the identity provider does not vouch for you: {reason}; `allot login` again"
                ),
            )
        };
        let (provider, statement) = self.with_provider(redirect, ask).await?;
        let statement = statement.map_err(|failure| match failure {
            Failure::Refused(reason) => deny(reason),
            // At a renewal, a failure to reach the provider does not end the session. The client
            // retries.
            Failure::Broken(refusal) if target.is_some() => refusal.into(),
            Failure::Broken(refusal) => Box::new(Denial {
                failure: Denial::with_reason(SignInMethod::Sso, None, &refusal.message).failure,
                refusal,
            }),
        })?;
        let (address, claims) = claims::read(&provider.settings, &statement).map_err(deny)?;
        let refresh_token =
            statement.refresh_token.map(|token| self.seal_refresh_token(token)).transpose()?;
        Ok(ProviderClaims { provider: provider.settings.clone(), address, claims, refresh_token })
    }

    fn seal_refresh_token(&self, token: String) -> Result<allot_bus_schemas::Sealed, Refusal> {
        secrets::seal(&self.keys.sealing.public_key(), Purpose::RefreshToken, token)
    }

    /// A renewal needs no earlier JWT. It needs only the key of a login that has not ended.
    async fn renew(
        &self,
        request: &RenewCredentials,
        origin: Origin,
        redirect: String,
    ) -> Result<Credentials, Refusal> {
        check_signature(request, wall_clock())?;
        if self.login(&request.login)?.refresh_token.is_some() {
            let recheck_lock = self.recheck_lock(&request.login);
            let _guard = recheck_lock.lock().await;
            self.recheck(&*self.login(&request.login)?, origin, redirect).await?;
        }
        self.keys.mint(&self.state(), &request.login, request.bearer, wall_clock())
    }

    fn login(&self, login: &str) -> Result<Arc<Login>, Refusal> {
        Ok(authenticate(&self.state(), login, wall_clock())?.login.unwrap_or_default())
    }

    fn recheck_lock(&self, login: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut all = lock(&self.rechecks);
        all.retain(|_, mutex| mutex.strong_count() > 0);
        let mutex = all.get(login).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(login.to_owned(), Arc::downgrade(&mutex));
        mutex
    }

    /// Asks the provider whether it still vouches for a session, and has the writer record the
    /// answer.
    async fn recheck(
        &self,
        login: &Login,
        origin: Origin,
        redirect: String,
    ) -> Result<(), Refusal> {
        let member = self.state().member(SubjectId(login.actor.unwrap_or_default().id))?.clone();
        let subject =
            member.claims.as_ref().map(|claims| claims.subject.clone()).unwrap_or_default();
        let token = login
            .refresh_token
            .as_ref()
            .and_then(|sealed| self.unseal(Purpose::RefreshToken, sealed));
        let (tell_rotated, mut rotated) = oneshot::channel();
        let ask = move |provider: &Provider<'_>| {
            let token = token
                .ok_or_else(|| Failure::Refused("the cluster's sealing key has changed".into()))?;
            provider.refresh(token, &subject, |new_token| {
                // The receiver is gone only if this service has stopped leading.
                tell_rotated.send(new_token).ok();
            })
        };
        let admission = match self.vouch(redirect, login.actor, ask).await {
            Ok(vouched) => {
                Admission::Recheck { login: login.login.clone(), vouched: Box::new(vouched) }
            }
            Err(denial) if denial.failure.is_none() => {
                if let Ok(token) = rotated.try_recv() {
                    let refresh_token = self.seal_refresh_token(token)?;
                    self.tell_writer(
                        &origin,
                        Admission::Rotated { login: login.login.clone(), refresh_token },
                    )
                    .await?;
                }
                return Err(denial.refusal);
            }
            Err(denial) => Admission::Denied { denial, session: Some(login.login.clone()) },
        };
        self.tell_writer(&origin, admission).await
    }

    fn unseal(&self, purpose: Purpose, sealed: &allot_bus_schemas::Sealed) -> Option<String> {
        String::from_utf8(self.keys.sealing.unseal(purpose, sealed)?).ok()
    }
}

fn check_new_password(new: &str, old: &str, user: &str) -> Result<(), Refusal> {
    let problem = if new.is_empty() {
        return Ok(());
    } else if !PASSWORD_CHARACTERS.contains(&new.chars().count()) {
        format!("use {} to {} characters", PASSWORD_CHARACTERS.start(), PASSWORD_CHARACTERS.end())
    } else if new == old || new.eq_ignore_ascii_case(user) {
        "it is the old password or the user's name; choose another".to_owned()
    } else {
        return Ok(());
    };
    Err(Refusal::invalid(problem).within(NEW_PASSWORD))
}
