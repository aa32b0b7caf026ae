//! Talking to the OpenID Connect provider. Every call blocks, and reads the provider's current keys
//! afresh.

use std::time::Duration;

use allot_bus_schemas::{BeginSso, IdentityProviderSettings, Refusal, SsoProof, limits::MIB};
use allot_client::{
    http::{agent_for, is_on_this_machine},
    secrets::hash_secret,
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use openidconnect::{
    AdditionalClaims, AdditionalProviderMetadata, AuthType, AuthorizationCode, ClientId,
    ClientSecret, CsrfToken, EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest,
    HttpResponse, IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge, PkceCodeVerifier,
    ProviderMetadata, RedirectUrl, RefreshToken, RequestTokenError, RevocationUrl, Scope,
    SubjectIdentifier, TokenResponse, UserInfoClaims,
    core::{
        self, CoreAuthenticationFlow, CoreClient, CoreClientAuthMethod, CoreErrorResponseType,
        CoreGenderClaim, CoreRequestTokenError, CoreRevocableToken, CoreTokenResponse,
    },
};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::dialect::Dialect;

/// A sign-in takes four requests, which must end before the gateway gives up.
const TIMEOUT: Duration = Duration::from_secs(4);

type Client = CoreClient<
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

pub enum Failure {
    /// The provider will not vouch for this user.
    Refused(String),
    /// Something is wrong with the provider or its settings, which says nothing about the user.
    Broken(Refusal),
}

/// What the provider has said about a user.
#[derive(Default)]
pub struct Statement {
    /// These are the ID token's claims, overridden by those from the user info endpoint.
    pub claims: Map<String, Value>,
    /// These are the access token's claims, if it is a JWT about the same user.
    pub access_claims: Map<String, Value>,
    pub is_from_entra: bool,
    pub refresh_token: Option<String>,
}

/// The fields of a discovery document that OpenID Connect itself does not define.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Extensions {
    revocation_endpoint: Option<String>,
    /// Only Entra ID has this.
    cloud_instance_name: Option<String>,
}

impl AdditionalProviderMetadata for Extensions {}

type Metadata = ProviderMetadata<
    Extensions,
    core::CoreAuthDisplay,
    CoreClientAuthMethod,
    core::CoreClaimName,
    core::CoreClaimType,
    core::CoreGrantType,
    core::CoreJweContentEncryptionAlgorithm,
    core::CoreJweKeyManagementAlgorithm,
    core::CoreJsonWebKey,
    core::CoreResponseMode,
    core::CoreResponseType,
    core::CoreSubjectIdentifierType,
>;

/// The claims from the user info endpoint that OpenID Connect itself does not define.
#[derive(Debug, Serialize, Deserialize)]
struct Others {
    #[serde(flatten)]
    all: Map<String, Value>,
}

impl AdditionalClaims for Others {}

pub struct Provider<'a> {
    settings: &'a IdentityProviderSettings,
    client: Client,
    dialect: Dialect,
    revocation_endpoint: Option<String>,
}

fn fetch(request: HttpRequest) -> Result<HttpResponse, ureq::Error> {
    let agent = agent_for(&request.uri().to_string(), TIMEOUT);
    let (head, body) = request.into_parts();
    let response = if body.is_empty() {
        agent.run(configure(&agent, ureq::http::Request::from_parts(head, ())))
    } else {
        agent.run(configure(&agent, ureq::http::Request::from_parts(head, body)))
    };
    let (head, mut body) = response?.into_parts();
    Ok(HttpResponse::from_parts(head, body.with_config().limit(MIB as u64).read_to_vec()?))
}

fn configure<B: ureq::AsSendBody>(
    agent: &ureq::Agent,
    request: ureq::http::Request<B>,
) -> ureq::http::Request<B> {
    agent.configure_request(request).max_redirects(0).http_status_as_error(false).build()
}

/// Describes an error and its causes. It leaves out the provider's response, which may hold tokens.
fn broken(settings: &IdentityProviderSettings, error: impl std::error::Error) -> Failure {
    let causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let causes: Vec<_> = causes
        .take(3)
        .map(|cause| cause.to_string().chars().take(200).collect::<String>())
        .collect();
    Failure::Broken(Refusal::unavailable(format!(
        "the identity provider {} cannot be used ({}); try again, or have an administrator check \
         it and its settings",
        settings.issuer,
        causes.join(": ")
    )))
}

/// Ties the ID token to whoever began the sign-in, even at a provider that ignores PKCE.
fn nonce_for(verifier: &str) -> Nonce {
    Nonce::new(hash_secret(&format!("nonce {verifier}")))
}

impl<'a> Provider<'a> {
    pub fn discover(
        settings: &'a IdentityProviderSettings,
        client_secret: Option<String>,
        redirect: &str,
    ) -> Result<Self, Failure> {
        let issuer =
            IssuerUrl::new(settings.issuer.clone()).map_err(|error| broken(settings, error))?;
        let metadata =
            Metadata::discover(&issuer, &fetch).map_err(|error| broken(settings, error))?;
        let methods = metadata.token_endpoint_auth_methods_supported();
        let use_basic = methods
            .is_none_or(|methods| methods.contains(&CoreClientAuthMethod::ClientSecretBasic));
        let Extensions { revocation_endpoint, cloud_instance_name } =
            metadata.additional_metadata().clone();
        let dialect = Dialect {
            supported_scopes: metadata
                .scopes_supported()
                .map(|scopes| scopes.iter().map(|scope| scope.to_string()).collect()),
            // Entra ID's issuer URLs end in `/v2.0`.
            is_entra: cloud_instance_name.is_some() || settings.issuer.ends_with("/v2.0"),
        };
        let id = ClientId::new(settings.client_id.clone());
        let client =
            CoreClient::from_provider_metadata(metadata, id, client_secret.map(ClientSecret::new))
                .set_auth_type(if use_basic { AuthType::BasicAuth } else { AuthType::RequestBody })
                .set_redirect_uri(
                    RedirectUrl::new(redirect.to_owned())
                        .map_err(|error| broken(settings, error))?,
                );
        Ok(Self { settings, client, dialect, revocation_endpoint })
    }

    pub fn authorization_url(&self, begin: &BeginSso) -> String {
        let (state, nonce) = (CsrfToken::new(begin.state.clone()), nonce_for(&begin.verifier));
        let scopes = self.dialect.scopes(self.settings);
        let request = (self.client.authorize_url(
            CoreAuthenticationFlow::AuthorizationCode,
            || state,
            || nonce,
        ))
        .set_pkce_challenge(PkceCodeChallenge::from_code_verifier_sha256(&PkceCodeVerifier::new(
            begin.verifier.clone(),
        )))
        .add_scopes(scopes.into_iter().filter(|scope| scope != "openid").map(Scope::new));
        let parameters = self.dialect.parameters(self.settings).into_iter();
        parameters
            .fold(request, |request, (name, value)| request.add_extra_param(name, value))
            .url()
            .0
            .into()
    }

    pub fn redeem(&self, proof: &SsoProof) -> Result<Statement, Failure> {
        let request = self.client.exchange_code(AuthorizationCode::new(proof.code.clone()));
        let request = request.map_err(|error| broken(self.settings, error))?;
        let response = request
            .set_pkce_verifier(PkceCodeVerifier::new(proof.verifier.clone()))
            .request(&fetch);
        let response =
            response.map_err(|error| self.failure(error, "the code is wrong, used or too old"))?;
        if response.id_token().is_none() {
            return Err(Failure::Refused("it gave no ID token".into()));
        }
        self.statement(&response, Some(nonce_for(&proof.verifier)), None)
    }

    /// Uses a refresh token to get the user's current claims. `subject` is the provider's id for
    /// that user. If the provider issues a new refresh token, `rotated` is called with it at once,
    /// because the old one no longer works even if this call then fails.
    pub fn refresh(
        &self,
        token: String,
        subject: &str,
        rotated: impl FnOnce(String),
    ) -> Result<Statement, Failure> {
        let token = RefreshToken::new(token);
        let request = self
            .client
            .exchange_refresh_token(&token)
            .map_err(|error| broken(self.settings, error))?;
        let response = request
            .request(&fetch)
            .map_err(|error| self.failure(error, "it has ended the session"))?;
        if let Some(new) = response.refresh_token().filter(|new| new.secret() != token.secret()) {
            rotated(new.secret().clone());
        }
        let mut statement = self.statement(&response, None, Some(subject))?;
        statement.refresh_token.take_if(|new| new == token.secret());
        Ok(statement)
    }

    /// Revokes a refresh token. Does nothing if the provider, like Entra ID, has no revocation
    /// endpoint.
    pub fn revoke(&self, token: String) -> Result<(), Failure> {
        let Some(endpoint) = self.revocation_endpoint.clone() else { return Ok(()) };
        let endpoint =
            RevocationUrl::new(endpoint).map_err(|error| broken(self.settings, error))?;
        // The library insists on HTTPS, though an issuer on loopback may do without. So the library
        // is given an HTTPS URL, and the request is changed back before it is sent.
        let mut secure = endpoint.url().clone();
        let is_plain = is_on_this_machine(secure.as_str())
            && secure.scheme() == "http"
            && secure.set_scheme("https").is_ok();
        let send = |mut request: HttpRequest| {
            if is_plain && let Ok(plain) = endpoint.parse() {
                *request.uri_mut() = plain;
            }
            fetch(request)
        };
        let client = self.client.clone().set_revocation_url(RevocationUrl::from_url(secure));
        let request =
            client.revoke_token(CoreRevocableToken::RefreshToken(RefreshToken::new(token)));
        request
            .map_err(|error| broken(self.settings, error))?
            .request(&send)
            .map_err(|error| broken(self.settings, error))
    }

    fn failure(&self, error: CoreRequestTokenError<ureq::Error>, refusal_reason: &str) -> Failure {
        match error {
            RequestTokenError::ServerResponse(response)
                if *response.error() == CoreErrorResponseType::InvalidGrant =>
            {
                Failure::Refused(refusal_reason.into())
            }
            RequestTokenError::ServerResponse(response)
                if *response.error() == CoreErrorResponseType::InvalidClient =>
            {
                let cause = "it refuses the client id or secret, which `allot identity-provider set-secret` sets";
                broken(self.settings, std::io::Error::other(cause))
            }
            RequestTokenError::Parse(..) => {
                broken(self.settings, std::io::Error::other("its answer cannot be read"))
            }
            error => broken(self.settings, error),
        }
    }

    fn statement(
        &self,
        response: &CoreTokenResponse,
        nonce: Option<Nonce>,
        subject: Option<&str>,
    ) -> Result<Statement, Failure> {
        let mut claims = Map::new();
        let mut subject = subject.map(|subject| SubjectIdentifier::new(subject.to_owned()));
        if let Some(token) = response.id_token() {
            let check_nonce = |given: Option<&Nonce>| match &nonce {
                Some(ours) if given.map(Nonce::secret) != Some(ours.secret()) => {
                    Err("the sign-in was begun by someone else".to_owned())
                }
                _ => Ok(()),
            };
            let verifier = self.client.id_token_verifier().set_other_audience_verifier_fn(|_| true);
            let verified = token.claims(&verifier, check_nonce);
            let verified = verified
                .map_err(|error| Failure::Refused(format!("its ID token is not valid: {error}")))?;
            // A token with several audiences must name Allot as its authorized party (`azp`).
            let is_issued_to_us =
                verified.authorized_party().is_some_and(|party| **party == self.settings.client_id);
            if verified.audiences().len() > 1 && !is_issued_to_us {
                return Err(Failure::Refused("its ID token was issued to another client".into()));
            }
            if subject.get_or_insert_with(|| verified.subject().clone()) != verified.subject() {
                return Err(Failure::Refused("its ID token is for someone else".into()));
            }
            // `verified` has only the standard claims, so the token is parsed again for all of
            // them.
            claims = payload_of(&token.to_string());
        }
        // The access token came straight from the token endpoint, so its signature is not checked.
        let mut access_claims = payload_of(response.access_token().secret());
        if access_claims.get("sub").and_then(Value::as_str)
            != subject.as_ref().map(|subject| subject.as_str())
        {
            access_claims.clear();
        }
        if let Ok(request) = self.client.user_info(response.access_token().clone(), subject) {
            let info: UserInfoClaims<Others, CoreGenderClaim> =
                request.request(&fetch).map_err(|error| broken(self.settings, error))?;
            let info = serde_json::to_value(info)
                .ok()
                .and_then(|info| info.as_object().cloned())
                .unwrap_or_default();
            // If user info gives a different e-mail address, the ID token's claim that the address
            // is verified no longer applies. `xms_edov` is Entra ID's form of that claim.
            if info.get("email").is_some_and(|email| claims.get("email") != Some(email)) {
                claims.retain(|name, _| name != "email_verified" && name != "xms_edov");
            }
            claims.extend(info);
        }
        let refresh_token = response.refresh_token().map(|token| token.secret().clone());
        Ok(Statement { claims, access_claims, is_from_entra: self.dialect.is_entra, refresh_token })
    }
}

/// Returns a JWT's claims without verifying them. A token that is not a JWT has none.
fn payload_of(token: &str) -> Map<String, Value> {
    let payload = token.split('.').nth(1).and_then(|part| URL_SAFE_NO_PAD.decode(part).ok());
    payload.and_then(|payload| serde_json::from_slice(&payload).ok()).unwrap_or_default()
}
