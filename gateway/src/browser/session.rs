//! A browser's session.
//!
//! Signing in makes a new key, and the cluster records its public half as a login, which stands for
//! that user on the bus. The key's seed (its private half) goes into a cookie. The gateway stores
//! no session, so any gateway can serve the browser, and the session ends when the cluster ends the
//! login.

use std::sync::Arc;

use allot_bus_schemas::{
    ErrorCode, GetIdentity, Origin, Refusal, SignOut, action, proof, question,
};
use allot_client::{Client, new_command};
use axum::{
    extract::State,
    http::HeaderMap,
    response::{IntoResponse, Redirect, Response},
};

use super::{cookies::SetCookie, error_page};
use crate::{Gateway, origin::RequestOrigin};

const SESSION_COOKIE: &str = "allot-session";

impl Gateway {
    pub async fn begin_session(
        &self,
        origin: Origin,
        proof: proof::Kind,
    ) -> Result<SetCookie, Refusal> {
        let key = self.sign_in_new_key(origin, proof).await?;
        Ok(self.set_session_cookie(&key.seed))
    }

    pub fn set_session_cookie(&self, seed: &str) -> SetCookie {
        self.set_cookie(SESSION_COOKIE, seed, None)
    }

    pub fn remove_session_cookie(&self) -> SetCookie {
        self.remove_cookie(SESSION_COOKIE)
    }

    pub fn has_session_cookie(&self, headers: &HeaderMap) -> bool {
        self.cookie(headers, SESSION_COOKIE).is_some()
    }

    /// Returns a connection in the name of the request's session. A cached connection can outlast
    /// its session, and then the cluster refuses whatever is sent on it.
    pub async fn session_client(
        &self,
        origin: Origin,
        headers: &HeaderMap,
    ) -> Result<Client, Refusal> {
        let seed = self
            .cookie(headers, SESSION_COOKIE)
            .ok_or_else(|| Refusal::unauthenticated("you are not signed in; sign in"))?;
        self.client_for_seed(origin, &seed).await
    }

    /// Like [`Self::session_client`], but also asks the cluster whether the session is still valid.
    pub async fn verified_session_client(
        &self,
        origin: Origin,
        headers: &HeaderMap,
    ) -> Result<Client, Refusal> {
        let client = self.session_client(origin, headers).await?;
        client.ask_all(question::Kind::Identity(GetIdentity {})).await?;
        Ok(client)
    }
}

pub async fn sign_out(
    State(gateway): State<Arc<Gateway>>,
    RequestOrigin(origin): RequestOrigin,
    headers: HeaderMap,
) -> Response {
    let end_login = async {
        gateway.check_same_origin(&headers)?;
        let client = gateway.session_client(origin, &headers).await?;
        client.send(&new_command([action::Kind::SignOut(SignOut {})])).await
    };
    match end_login.await {
        Err(refusal) if refusal.code() != ErrorCode::Unauthenticated => error_page(refusal),
        // A session that had already ended counts as signed out.
        _ => ([gateway.remove_session_cookie()], Redirect::to("/")).into_response(),
    }
}
