//! Single sign-on in a browser: for the browser's own session, or on behalf of a command line.

use std::sync::Arc;

use allot_bus_schemas::{
    BeginSso, ErrorCode, GetIdentity, Identity, Knock, Origin, Refusal, SignIn, SignOut, SsoProof, WorkloadLink,
    action, credentials::SHOW_CODE, proof, question,
};
use allot_client::{
    Config, new_command,
    secrets::{hash_secret, new_secret},
};
use askama::Template;
use axum::{
    extract::{Query, State, rejection::QueryRejection},
    http::{HeaderMap, HeaderName, StatusCode, header},
    response::{AppendHeaders, Html, IntoResponse, Redirect, Response},
};
use cookie::{Cookie, SameSite, time::Duration};
use serde::Deserialize;

use crate::{Gateway, door::Source, responses::status_of};

const SESSION: &str = "allot-session";

/// Holds the verifier, from leaving for the identity provider until coming back.
const PENDING: &str = "allot-sign-in";
const PENDING_FOR: Duration = Duration::minutes(15);

/// Holds the workload's URL that the browser wanted, while it signs in.
const WANTED: &str = "allot-wanted";

/// How the state starts when the browser signs in for itself.
const OWN_STATE: &str = "web";

#[derive(Template, Default)]
#[template(path = "page.html")]
struct Page {
    identity: Option<Identity>,
    code: Option<String>,
    problem: Option<String>,
}

impl Page {
    fn send(self, status: StatusCode) -> Response {
        (status, Html(self.render().unwrap_or_default())).into_response()
    }
}

pub fn problem(refusal: Refusal) -> Response {
    Page { problem: Some(refusal.to_string()), ..Page::default() }.send(status_of(&refusal))
}

impl Gateway {
    /// Over HTTPS the prefix keeps any other host from setting it.
    fn cookie_name(&self, name: &str) -> String {
        format!("{}{name}", if self.url.starts_with("https:") { "__Host-" } else { "" })
    }

    fn cookie(&self, headers: &HeaderMap, name: &str) -> Option<String> {
        self.cookies(headers, name).next()
    }

    /// Without HTTPS, another host of the domain can add one of the same name.
    pub fn cookies(&self, headers: &HeaderMap, name: &str) -> impl Iterator<Item = String> {
        let lines = headers.get_all(header::COOKIE).iter().map(|line| String::from_utf8_lossy(line.as_bytes()));
        let name = self.cookie_name(name);
        lines
            .flat_map(Cookie::split_parse)
            .flatten()
            .filter(move |own| own.name() == name)
            .map(|own| own.value().to_owned())
    }

    /// Without an age it lasts until the browser closes.
    pub fn set_cookie(&self, name: &str, value: &str, age: Option<Duration>) -> (HeaderName, String) {
        let cookie = Cookie::build((self.cookie_name(name), value)).path("/").http_only(true).same_site(SameSite::Lax);
        let mut cookie = cookie.secure(self.url.starts_with("https:")).build();
        cookie.set_max_age(age);
        (header::SET_COOKIE, cookie.to_string())
    }
}

fn state_for(verifier: &str) -> String {
    format!("{OWN_STATE}.{}", hash_secret(verifier))
}

pub async fn front_page(State(gateway): State<Arc<Gateway>>, Source(origin): Source, headers: HeaderMap) -> Response {
    let Some(seed) = gateway.cookie(&headers, SESSION) else { return Page::default().send(StatusCode::OK) };
    let answer =
        async { gateway.session(origin, &seed).await?.ask_all(question::Kind::Identity(GetIdentity {})).await };
    match answer.await {
        Ok(_)
            if let Some(wanted) =
                gateway.cookie(&headers, WANTED).and_then(|own| String::from_utf8(hex::decode(own).ok()?).ok()) =>
        {
            ([gateway.set_cookie(WANTED, "", Some(Duration::ZERO))], Redirect::to(&gateway.visit_url(&wanted)))
                .into_response()
        }
        Ok(answer) => Page { identity: answer.identity, ..Page::default() }.send(StatusCode::OK),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            let page = Page { problem: Some("Your session has ended.".into()), ..Page::default() };
            ([gateway.set_cookie(SESSION, "", Some(Duration::ZERO))], page.send(StatusCode::OK)).into_response()
        }
        Err(refusal) => problem(refusal),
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
        let seed = gateway.cookie(&headers, SESSION).ok_or_else(Refusal::wants_token)?;
        let session = gateway.session(origin, &seed).await?;
        // Or an ended session would be sent back and forth.
        session.ask_all(question::Kind::Identity(GetIdentity {})).await?;
        gateway.link(&wanted, session.login())
    };
    match link.await {
        Ok(link) => Redirect::to(&link).into_response(),
        Err(refusal) if refusal.code() == ErrorCode::Unauthenticated => {
            let page =
                problem(Refusal::unauthenticated("Sign in to open this workload, or run `allot workload open NAME`."));
            ([gateway.set_cookie(WANTED, &hex::encode(wanted), Some(PENDING_FOR))], page).into_response()
        }
        Err(refusal) => problem(refusal),
    }
}

pub async fn start(State(gateway): State<Arc<Gateway>>, Source(origin): Source) -> Response {
    let started = async {
        let verifier = new_secret("")?;
        let begin_sso = Some(BeginSso { state: state_for(&verifier), verifier: verifier.clone() });
        let url = gateway.knock(origin, Knock { begin_sso, ..Knock::default() }).await?.authorization_url;
        Ok(([gateway.set_cookie(PENDING, &verifier, Some(PENDING_FOR))], Redirect::to(&url)).into_response())
    };
    started.await.unwrap_or_else(problem)
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Returned {
    code: String,
    state: String,
    error: String,
}

pub async fn callback(
    State(gateway): State<Arc<Gateway>>,
    Source(origin): Source,
    headers: HeaderMap,
    query: Result<Query<Returned>, QueryRejection>,
) -> Response {
    let Returned { code, state, error } = query.map(|query| query.0).unwrap_or_default();
    let purpose = state.split('.').next().unwrap_or_default();
    if let Ok(port) = purpose.parse::<u16>() {
        let query = url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("code", &code), ("state", &state), ("error", &error)])
            .finish();
        return Redirect::to(&format!("http://127.0.0.1:{port}/?{query}")).into_response();
    }
    if code.is_empty() {
        // Anyone can make a link here, so no more than an error's code is repeated.
        let word: String = error.chars().take_while(|c| c.is_ascii_lowercase() || *c == '_').take(40).collect();
        return problem(Refusal::unauthenticated(format!(
            "The identity provider did not sign you in ({word}); try again."
        )));
    }
    if purpose == SHOW_CODE {
        return Page { code: Some(code), ..Page::default() }.send(StatusCode::OK);
    }
    match gateway.cookie(&headers, PENDING).filter(|verifier| state_for(verifier) == state) {
        Some(verifier) => finish(&gateway, origin, SsoProof { code, verifier }).await.unwrap_or_else(problem),
        None => problem(Refusal::invalid(format!(
            "This sign-in is too old, or did not begin here; begin again at {}.",
            gateway.url
        ))),
    }
}

async fn finish(gateway: &Gateway, origin: Origin, proof: SsoProof) -> Result<Response, Refusal> {
    let key = Config::with_new_key(Vec::new(), String::new());
    let sign_in = Some(SignIn { login: key.login()?, proof: Some(proof::Kind::Sso(proof).into()) });
    gateway.knock(origin, Knock { sign_in, ..Knock::default() }).await?;
    let cookies = [gateway.set_cookie(SESSION, &key.seed, None), gateway.set_cookie(PENDING, "", Some(Duration::ZERO))];
    Ok((AppendHeaders(cookies), Redirect::to("/")).into_response())
}

pub async fn sign_out(State(gateway): State<Arc<Gateway>>, Source(origin): Source, headers: HeaderMap) -> Response {
    let own = url::Url::parse(&gateway.url).map(|url| url.origin().ascii_serialization()).unwrap_or_default();
    if headers.get(header::ORIGIN).is_none_or(|from| *from != own) {
        return problem(Refusal::forbidden(format!("That came from another site; sign out at {}.", gateway.url)));
    }
    if let Some(seed) = gateway.cookie(&headers, SESSION) {
        let command = new_command([action::Kind::SignOut(SignOut {})]);
        match async { gateway.session(origin, &seed).await?.send(&command).await }.await {
            Err(refusal) if refusal.code() != ErrorCode::Unauthenticated => return problem(refusal),
            _ => {}
        }
    }
    ([gateway.set_cookie(SESSION, "", Some(Duration::ZERO))], Redirect::to("/")).into_response()
}
