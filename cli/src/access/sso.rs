//! Gets an authorization code from the identity provider, through a browser.
//!
//! The provider sends the browser back to the gateway, which reads the first part of the `state`
//! parameter. If that is a port, the gateway redirects to the port on loopback, where this process
//! is listening. If it is [`SHOW_CODE`], the gateway shows the code for the user to paste. The code
//! is useless without the PKCE verifier, which the browser never sees.

use std::{env, net::Ipv4Addr, time::Duration};

use allot_bus_schemas::{BeginSso, Refusal, SsoProof, credentials::SHOW_CODE};
use allot_client::{Config, begin_sso, secrets::new_secret};
use anyhow::Context;
use axum::{Router, extract::Query, routing::get};
use serde::Deserialize;
use tokio::{net::TcpListener, sync::mpsc, time::timeout};

use super::prompt;
use crate::output;

/// How long to wait for the user to sign in.
const SIGN_IN_TIMEOUT: Duration = Duration::from_secs(600);

/// The query parameters with which the browser comes back.
#[derive(Deserialize, Default)]
#[serde(default)]
struct Redirect {
    code: String,
    state: String,
    error: String,
}

fn has_browser() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    is_set("BROWSER")
        || (!is_set("SSH_CONNECTION") && (is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")))
}

pub async fn obtain_proof(gateway: &Config, no_browser: bool) -> anyhow::Result<SsoProof> {
    let verifier = new_secret("")?;
    let code = if no_browser || !has_browser() {
        code_from_prompt(gateway, &verifier).await?
    } else {
        code_from_browser(gateway, &verifier).await?
    };
    Ok(SsoProof { code, verifier })
}

async fn code_from_prompt(gateway: &Config, verifier: &str) -> anyhow::Result<String> {
    let state = format!("{SHOW_CODE}.{}", new_secret("")?);
    let url = begin_sso(gateway, BeginSso { verifier: verifier.to_owned(), state }).await?;
    output::note("Open this address in any browser, sign in, and paste the code that it shows:");
    output::note(&url);
    prompt::line("Code")
}

async fn code_from_browser(gateway: &Config, verifier: &str) -> anyhow::Result<String> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let state = format!("{}.{}", listener.local_addr()?.port(), new_secret("")?);
    let request = BeginSso { verifier: verifier.to_owned(), state: state.clone() };
    let url = begin_sso(gateway, request).await?;
    output::note(
        "Sign in at this address, which is being opened in your browser. If this machine has no \
         browser, add --no-browser.",
    );
    output::note(&url);
    // If no browser starts, the user can still open the printed address.
    match prompt::from_env("BROWSER") {
        Some(browser) => open::with_detached(&url, browser).ok(),
        None => open::that_detached(&url).ok(),
    };
    let received = timeout(SIGN_IN_TIMEOUT, receive_code(listener, state)).await;
    Ok(received.context("nobody signed in for 10 minutes; try again")??)
}

/// Waits for the browser's redirect. Any web page and any user of this machine can reach the port,
/// so requests that do not have the random `state` are ignored.
async fn receive_code(listener: TcpListener, state: String) -> Result<String, Refusal> {
    let (sender, mut received) = mpsc::channel(1);
    let page = async move |Query(redirect): Query<Redirect>| {
        if redirect.state != state {
            return "This is not the sign-in that allot is waiting for.";
        }
        sender.try_send(redirect).ok();
        "You can close this page, and go back to the terminal."
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(page))).into_future());
    match received.recv().await.unwrap_or_default() {
        Redirect { code, .. } if !code.is_empty() => Ok(code),
        Redirect { error, .. } => Err(Refusal::unauthenticated(format!(
            "the identity provider did not sign you in ({error}); try again"
        ))),
    }
}
