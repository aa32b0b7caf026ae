//! A browser's session and its cookies, and the plain page that signs it in.

use std::sync::Arc;

use allot_bus_schemas::{
    ErrorCode, GetIdentity, Knock, Origin, Refusal, SignIn, SignOut, WorkloadLink, action, proof,
    question,
};
use allot_client::{Client, Config, new_command};
use askama::Template;
use axum::{
    extract::{Query, State, rejection::QueryRejection},
    http::{HeaderMap, HeaderName, StatusCode, header},
    response::{Html, IntoResponse, Redirect, Response},
};
use cookie::{Cookie, SameSite, time::Duration};

use crate::{Gateway, door::Source, responses::status_of};

const SESSION: &str = "allot-session";

/// Holds the workload's URL that the browser wanted, while it signs in.
const WANTED: &str = "allot-wanted";
const WANTED_FOR: Duration = Duration::minutes(15);

#[derive(Template, Default)]
#[template(path = "page.html")]
pub struct Page {
    pub form: Option<SignInForm>,
    pub code: Option<String>,
    pub problem: Option<String>,
}

pub struct SignInForm {
    /// The path to go on to.
    pub next: String,
    pub user: String,
    pub must_change: bool,
}

impl Page {
    pub fn form(next: &str, problem: Option<String>) -> Self {
        Self {
            form: Some(SignInForm {
                next: next.to_owned(),
                user: String::new(),
                must_change: false,
            }),
            code: None,
            problem,
        }
    }

    pub fn send(self, status: StatusCode) -> Response {
        (status, Html(self.render().unwrap_or_default())).into_response()
    }
}

/// A redirect to it stays on the same host.
pub fn is_own_path(path: &str) -> bool {
    path.starts_with('/')
        && !path[1..].starts_with(['/', '\\'])
        && path.bytes().all(|byte| byte.is_ascii_graphic())
}

/// It has no form, since it may be shown on a workload's host.
pub fn problem(refusal: Refusal) -> Response {
    Page { problem: Some(refusal.to_string()), ..Page::default() }.send(status_of(&refusal))
}

impl Gateway {
    /// Over HTTPS the prefix keeps any other host from setting it.
    fn cookie_name(&self, name: &str) -> String {
        format!("{}{name}", if self.url.starts_with("https:") { "__Host-" } else { "" })
    }

    pub fn cookie(&self, headers: &HeaderMap, name: &str) -> Option<String> {
        self.cookies(headers, name).next()
    }

    /// Without HTTPS, another host of the domain can add one of the same name.
    pub fn cookies(&self, headers: &HeaderMap, name: &str) -> impl Iterator<Item = String> {
        let lines = headers
            .get_all(header::COOKIE)
            .iter()
            .map(|line| String::from_utf8_lossy(line.as_bytes()));
        let name = self.cookie_name(name);
        lines
            .flat_map(Cookie::split_parse)
            .flatten()
            .filter(move |own| own.name() == name)
            .map(|own| own.value().to_owned())
    }

    /// Without an age it lasts until the browser closes.
    pub fn set_cookie(
        &self,
        name: &str,
        value: &str,
        age: Option<Duration>,
    ) -> (HeaderName, String) {
        let cookie = Cookie::build((self.cookie_name(name), value))
            .path("/")
            .http_only(true)
            .same_site(SameSite::Lax);
        let mut cookie = cookie.secure(self.url.starts_with("https:")).build();
        cookie.set_max_age(age);
        (header::SET_COOKIE, cookie.to_string())
    }
}

type SetCookie = (HeaderName, String);

impl Gateway {
    pub fn has_session(&self, headers: &HeaderMap) -> bool {
        self.cookie(headers, SESSION).is_some()
    }

    pub async fn session_of(&self, origin: Origin, headers: &HeaderMap) -> Result<Client, Refusal> {
        let seed = self
            .cookie(headers, SESSION)
            .ok_or_else(|| Refusal::unauthenticated("you are not signed in; sign in"))?;
        self.session(origin, &seed).await
    }

    /// A connection outlasts its session, so this asks the cluster.
    pub async fn checked_session(
        &self,
        origin: Origin,
        headers: &HeaderMap,
    ) -> Result<Client, Refusal> {
        let session = self.session_of(origin, headers).await?;
        session.ask_all(question::Kind::Identity(GetIdentity {})).await.map(|_| session)
    }

    pub async fn begin_session(
        &self,
        origin: Origin,
        proof: proof::Kind,
    ) -> Result<SetCookie, Refusal> {
        let key = Config::with_new_key(Vec::new(), String::new());
        let sign_in = Some(SignIn { login: key.login()?, proof: Some(proof.into()) });
        self.knock(origin, Knock { sign_in, ..Knock::default() })
            .await
            .map(|_| self.session_cookie(&key.seed))
    }

    pub fn session_cookie(&self, seed: &str) -> SetCookie {
        self.set_cookie(SESSION, seed, None)
    }

    pub fn end_session(&self) -> SetCookie {
        self.set_cookie(SESSION, "", Some(Duration::ZERO))
    }

    /// A workload's host may be of the same site, to which the browser would send the cookie all the same.
    pub fn check_same_origin(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let text = |name| headers.get(name).and_then(|own| own.to_str().ok());
        let own = url::Url::parse(&self.url)
            .map(|url| url.origin().ascii_serialization())
            .unwrap_or_default();
        let by_another_name = text(header::HOST).map(|host| format!("{}://{host}", self.scheme()));
        match text(header::ORIGIN) {
            Some(from) if from == own || Some(from) == by_another_name.as_deref() => Ok(()),
            _ => Err(Refusal::forbidden(format!(
                "That came from another site; do it at {}.",
                self.url
            ))),
        }
    }

    /// If the browser signed in to open a workload. A form may not be redirected to another host, so the page moves on itself.
    pub fn on_to_wanted(&self, headers: &HeaderMap) -> Option<Response> {
        let wanted = String::from_utf8(hex::decode(self.cookie(headers, WANTED)?).ok()?).ok()?;
        let refresh = (header::REFRESH, format!("0; url={}", self.visit_url(&wanted)));
        Some(
            ([self.set_cookie(WANTED, "", Some(Duration::ZERO)), refresh], Html(""))
                .into_response(),
        )
    }
}

/// A browser that a workload's host does not know yet is sent here, where its session is.
pub async fn visit(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
    query: Result<Query<WorkloadLink>, QueryRejection>,
) -> Response {
    let wanted = query.map(|query| query.0.url).unwrap_or_default();
    let link = async {
        gateway.link(&wanted, "")?;
        gateway.link(&wanted, gateway.checked_session(origin, &headers).await?.login())
    };
    match link.await {
        Ok(link) => Redirect::to(&link).into_response(),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            let page = Page::form(
                "/",
                Some("Sign in to open this workload, or run `allot workload open NAME`.".into()),
            );
            let page = page.send(StatusCode::UNAUTHORIZED);
            ([gateway.set_cookie(WANTED, &hex::encode(wanted), Some(WANTED_FOR))], page)
                .into_response()
        }
        Err(refusal) => problem(refusal),
    }
}

pub async fn sign_out(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
) -> Response {
    let signed_out = async {
        gateway.check_same_origin(&headers)?;
        gateway
            .session_of(origin, &headers)
            .await?
            .send(&new_command([action::Kind::SignOut(SignOut {})]))
            .await
    };
    match signed_out.await {
        Err(refusal) if refusal.code() != ErrorCode::Unauthenticated => problem(refusal),
        _ => ([gateway.end_session()], Redirect::to("/")).into_response(),
    }
}
