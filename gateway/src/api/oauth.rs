//! The token endpoint of RFC 6749, for the client credentials grant and the password grant.

use std::collections::HashMap;

use allot_bus_schemas::{ClientProof, ErrorCode, Origin, Refusal, proof};
use axum::{
    Json,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Serialize;
use url::form_urlencoded;

use super::{serve, tokens};
use crate::{Gateway, responses::status_of};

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

/// An error in the RFC's form, together with the fields that errors have on all other routes.
#[derive(Serialize)]
struct FailureBody {
    error: &'static str,
    error_description: String,
    #[serde(flatten)]
    api_error: serve::Error,
}

type Parameters = HashMap<&'static str, String>;

pub async fn answer(
    gateway: &Gateway,
    origin: Origin,
    headers: &HeaderMap,
    body: &[u8],
) -> Response {
    let response = match issue(gateway, origin, headers, body).await {
        Ok(token) => Json(token).into_response(),
        Err(failure) => failure.into_response(),
    };
    ([(header::PRAGMA, "no-cache")], response).into_response()
}

async fn issue(
    gateway: &Gateway,
    origin: Origin,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<Token, Failure> {
    let proof = read_proof(headers, body)?;
    let is_password = matches!(proof, proof::Kind::Password(_));
    let refusal = match tokens::issue(gateway, origin, proof).await {
        Ok(tokens::Token { access_token, expires_in }) => {
            return Ok(Token { access_token, token_type: "Bearer", expires_in });
        }
        Err(refusal) => refusal,
    };
    Err(match refusal.code() {
        ErrorCode::Unauthenticated if is_password => Failure::bad_request("invalid_grant", refusal),
        ErrorCode::Unauthenticated => Failure::invalid_client(refusal),
        ErrorCode::Invalid => Failure::bad_request("invalid_request", refusal),
        _ => Failure { error: "temporarily_unavailable", status: status_of(&refusal), refusal },
    })
}

fn read_proof(headers: &HeaderMap, body: &[u8]) -> Result<proof::Kind, Failure> {
    let mut parameters = read_parameters(body)?;
    match parameters.remove("grant_type").as_deref() {
        // Allot registers no clients for this grant, so it ignores the client id that some
        // libraries insist on sending.
        Some("password") => match (parameters.remove("username"), parameters.remove("password")) {
            (Some(user), Some(password)) => Ok(tokens::password_proof(user, password)),
            _ => Err(Failure::invalid_request("give username and password")),
        },
        Some("client_credentials" | "app_token") => {
            read_client(headers, parameters).map(proof::Kind::Client)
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

/// Reads the form. As the RFC demands, an unknown parameter is ignored, an empty one counts as
/// absent, and a repeated one is refused.
fn read_parameters(body: &[u8]) -> Result<Parameters, Failure> {
    let mut parameters = HashMap::new();
    for (spelling, value) in form_urlencoded::parse(body).filter(|(_, value)| !value.is_empty()) {
        let Some(name) = rfc_name(&spelling) else { continue };
        if parameters.insert(name, value.into_owned()).is_some() {
            return Err(Failure::invalid_request(&format!("{name} is given twice; give it once")));
        }
    }
    Ok(parameters)
}

/// Returns a parameter's name in the RFC. Run:ai's documents and clients use other spellings too.
fn rfc_name(spelling: &str) -> Option<&'static str> {
    Some(match spelling {
        "grant_type" | "grantType" => "grant_type",
        "client_id" | "clientId" | "clientID" | "appID" | "appId" | "AppId" => "client_id",
        "client_secret" | "clientSecret" | "appSecret" | "AppSecret" => "client_secret",
        "username" => "username",
        "password" => "password",
        _ => return None,
    })
}

/// Reads the client's id and secret, from HTTP Basic authentication or else from the form.
fn read_client(headers: &HeaderMap, mut parameters: Parameters) -> Result<ClientProof, Failure> {
    if let Some(client) = read_basic(headers)? {
        if parameters.contains_key("client_secret") {
            let message = "give the secret by HTTP Basic or in the form, not both";
            return Err(Failure::invalid_request(message));
        }
        return Ok(client);
    }
    match (parameters.remove("client_id"), parameters.remove("client_secret")) {
        (Some(client_id), Some(client_secret)) => Ok(ClientProof { client_id, client_secret }),
        _ => Err(Failure::invalid_client(Refusal::unauthenticated(
            "give client_id and client_secret, by HTTP Basic or in the form",
        ))),
    }
}

fn read_basic(headers: &HeaderMap) -> Result<Option<ClientProof>, Failure> {
    let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let encoded = match authorization.and_then(|value| value.split_once(' ')) {
        Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => encoded.trim(),
        _ => return Ok(None),
    };
    let text = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let Some((id, secret)) = text.as_deref().and_then(|text| text.split_once(':')) else {
        let refusal = Refusal::unauthenticated("give ID:SECRET in Base64 after Basic");
        return Err(Failure::invalid_client(refusal));
    };
    // The RFC has clients percent-encode both halves before they join them.
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Ok(Some(ClientProof { client_id: decode(id), client_secret: decode(secret) }))
}

impl Failure {
    fn bad_request(error: &'static str, refusal: Refusal) -> Self {
        Self { error, status: StatusCode::BAD_REQUEST, refusal }
    }

    fn invalid_request(message: &str) -> Self {
        Self::bad_request("invalid_request", Refusal::invalid(message))
    }

    fn invalid_client(refusal: Refusal) -> Self {
        Self { error: "invalid_client", status: StatusCode::UNAUTHORIZED, refusal }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self { error, status, refusal } = self;
        // The RFC allows only printable ASCII here, without quotes and backslashes.
        let mut error_description = refusal.to_string();
        error_description.retain(|c| matches!(c, ' '..='~') && !matches!(c, '"' | '\\'));
        let api_error = serve::Error::new(status, refusal);
        let body = FailureBody { error, error_description, api_error };
        serve::error_response(status, body, "Basic realm=\"Allot\"")
    }
}
