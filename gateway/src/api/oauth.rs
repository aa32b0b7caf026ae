//! The token endpoint of RFC 6749, for the client credentials grant and the password grant.

use std::collections::HashMap;

use allot_bus_schemas::{ClientProof, ErrorCode, Origin, PasswordProof, Refusal, proof};
use axum::{
    Json,
    http::{HeaderMap, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Serialize;
use url::form_urlencoded;

use super::{serve, tokens};
use crate::{Gateway, responses::status_of};

/// Each parameter's name in the RFC, and then the spellings of Run:ai's documents and clients.
const PARAMETERS: [&[&str]; 5] = [
    &["grant_type", "grantType"],
    &["client_id", "clientId", "clientID", "appID", "appId", "AppId"],
    &["client_secret", "clientSecret", "appSecret", "AppSecret"],
    &["username"],
    &["password"],
];

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OAuthToken")]
pub struct Token {
    access_token: String,
    token_type: &'static str,
    expires_in: i64,
}

struct Failure {
    /// One of the RFC's error codes.
    error: &'static str,
    status: StatusCode,
    refusal: Refusal,
}

#[derive(Serialize)]
struct FailureBody {
    error: &'static str,
    error_description: String,
    #[serde(flatten)]
    as_on_other_routes: serve::Error,
}

pub async fn answer(
    gateway: &Gateway,
    origin: Origin,
    headers: &HeaderMap,
    body: &[u8],
) -> Response {
    let outcome = async {
        let proof = read_proof(headers, body)?;
        let is_password = matches!(proof, proof::Kind::Password(_));
        tokens::issue(gateway, origin, proof).await.map_err(|refusal| match refusal.code() {
            ErrorCode::Unauthenticated if is_password => {
                Failure::bad_request("invalid_grant", refusal)
            }
            ErrorCode::Unauthenticated => Failure::invalid_client(refusal),
            ErrorCode::Invalid => Failure::bad_request("invalid_request", refusal),
            _ => Failure { error: "temporarily_unavailable", status: status_of(&refusal), refusal },
        })
    };
    let response = match outcome.await {
        Ok(tokens::Token { access_token, expires_in }) => {
            Json(Token { access_token, token_type: "Bearer", expires_in }).into_response()
        }
        Err(failure) => failure.into_response(),
    };
    ([(header::PRAGMA, "no-cache")], response).into_response()
}

fn read_proof(headers: &HeaderMap, body: &[u8]) -> Result<proof::Kind, Failure> {
    let mut parameters = read_parameters(body)?;
    let mut take = |name: &str| parameters.remove(name);
    match take("grant_type").as_deref() {
        // Allot registers no clients for this grant, so the id that a library insists on sending means nothing.
        Some("password") => match take("username").zip(take("password")) {
            Some((user, password)) => Ok(proof::Kind::Password(PasswordProof {
                user,
                password,
                new_password: String::new(),
            })),
            None => Err(Failure::invalid_request("give username and password")),
        },
        Some("client_credentials" | "app_token") => {
            let (client_id, client_secret) =
                match (read_basic(headers)?, take("client_id"), take("client_secret")) {
                    (Some(_), _, Some(_)) => {
                        return Err(Failure::invalid_request(
                            "give the secret by HTTP Basic or in the form, not both",
                        ));
                    }
                    (Some(pair), _, None) => pair,
                    (None, Some(id), Some(secret)) => (id, secret),
                    (None, ..) => {
                        let problem =
                            "give client_id and client_secret, by HTTP Basic or in the form";
                        return Err(Failure::invalid_client(Refusal::unauthenticated(problem)));
                    }
                };
            Ok(proof::Kind::Client(ClientProof { client_id, client_secret }))
        }
        Some(_) => {
            let refusal = Refusal::invalid("give the grant_type client_credentials or password");
            Err(Failure::bad_request("unsupported_grant_type", refusal))
        }
        None => Err(Failure::invalid_request(
            "give grant_type, in a body of type application/x-www-form-urlencoded",
        )),
    }
}

/// The RFC has unknown parameters ignored, empty ones taken as absent, and repeated ones refused.
fn read_parameters(body: &[u8]) -> Result<HashMap<&'static str, String>, Failure> {
    let mut parameters = HashMap::new();
    for (name, value) in form_urlencoded::parse(body).filter(|(_, value)| !value.is_empty()) {
        if let Some(spellings) = PARAMETERS.iter().find(|spellings| spellings.contains(&&*name))
            && parameters.insert(spellings[0], value.into_owned()).is_some()
        {
            return Err(Failure::invalid_request(&format!(
                "{} is given twice; give it once",
                spellings[0]
            )));
        }
    }
    Ok(parameters)
}

/// Both halves are percent-encoded before they are joined.
fn read_basic(headers: &HeaderMap) -> Result<Option<(String, String)>, Failure> {
    let stated =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, encoded)) = stated.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
    else {
        return Ok(None);
    };
    let text = STANDARD.decode(encoded.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let Some((id, secret)) = text.as_deref().and_then(|text| text.split_once(':')) else {
        return Err(Failure::invalid_client(Refusal::unauthenticated(
            "give ID:SECRET in Base64 after Basic",
        )));
    };
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(Some((decode(id), decode(secret))))
}

impl Failure {
    fn bad_request(error: &'static str, refusal: Refusal) -> Self {
        Self { error, status: StatusCode::BAD_REQUEST, refusal }
    }

    fn invalid_request(problem: &str) -> Self {
        Self::bad_request("invalid_request", Refusal::invalid(problem))
    }

    fn invalid_client(refusal: Refusal) -> Self {
        Self { error: "invalid_client", status: StatusCode::UNAUTHORIZED, refusal }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self { error, status, refusal } = self;
        // The RFC allows only printable ASCII here, without quotes and backslashes.
        let is_allowed =
            |character: &char| matches!(character, ' '..='~') && !matches!(character, '"' | '\\');
        let error_description = refusal.to_string().chars().filter(is_allowed).collect();
        let body = FailureBody {
            error,
            error_description,
            as_on_other_routes: serve::Error::new(status, refusal),
        };
        let mut response = (status, Json(body)).into_response();
        response.headers_mut().extend(match status {
            StatusCode::UNAUTHORIZED => {
                Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"Allot\"")))
            }
            StatusCode::TOO_MANY_REQUESTS => {
                Some((header::RETRY_AFTER, HeaderValue::from_static("1")))
            }
            _ => None,
        });
        response
    }
}
