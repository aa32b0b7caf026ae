//! Getting a code from the identity provider, by way of a browser on this machine or on any other.

use std::{env, net::Ipv4Addr, time::Duration};

use allot_bus_schemas::{BeginSso, Refusal, SsoProof, credentials::SHOW_CODE};
use allot_client::{Config, begin_sso, secrets::new_secret};
use anyhow::Context;
use axum::{Router, extract::Query, routing::get};
use serde::Deserialize;
use tokio::{net::TcpListener, sync::mpsc, time::timeout};

use super::prompt;
use crate::output;

const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Deserialize, Default)]
#[serde(default)]
struct Returned {
    code: String,
    state: String,
    error: String,
}

fn has_browser() -> bool {
    let is_set = |name| env::var_os(name).is_some_and(|value| !value.is_empty());
    is_set("BROWSER")
        || (!is_set("SSH_CONNECTION") && (is_set("DISPLAY") || is_set("WAYLAND_DISPLAY")))
}

pub async fn prove(gateway: &Config, no_browser: bool) -> anyhow::Result<SsoProof> {
    let verifier = new_secret("")?;
    let begin = |state: &str| {
        begin_sso(gateway, BeginSso { verifier: verifier.clone(), state: state.to_owned() })
    };
    let code = if no_browser || !has_browser() {
        let url = begin(&format!("{SHOW_CODE}.{}", new_secret("")?)).await?;
        output::note("Open this address in any browser, and give here the code that it ends at:");
        output::note(&url);
        prompt::line("Code")?
    } else {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let state = format!("{}.{}", listener.local_addr()?.port(), new_secret("")?);
        let url = begin(&state).await?;
        output::note(
            "Sign in at this address, which is being opened in your browser. Without one here, add --no-browser.",
        );
        output::note(&url);
        match prompt::from_env("BROWSER") {
            Some(browser) => open::with_detached(&url, browser).ok(),
            None => open::that_detached(&url).ok(),
        };
        timeout(TIMEOUT, receive(listener, state))
            .await
            .context("nobody signed in for 10 minutes; try again")??
    };
    Ok(SsoProof { code, verifier })
}

/// Any page and any user of this machine can reach the port, so only a request that knows the state counts.
async fn receive(listener: TcpListener, state: String) -> Result<String, Refusal> {
    let (sender, mut received) = mpsc::channel(1);
    let page = async move |Query(returned): Query<Returned>| {
        if returned.state != state {
            return "This is not the sign-in that allot is waiting for.";
        }
        sender.try_send(returned).ok();
        "You can close this page, and go back to the terminal."
    };
    tokio::spawn(axum::serve(listener, Router::new().route("/", get(page))).into_future());
    match received.recv().await.unwrap_or_default() {
        Returned { code, .. } if !code.is_empty() => Ok(code),
        Returned { error, .. } => Err(Refusal::unauthenticated(format!(
            "the identity provider did not sign you in ({error}); try again"
        ))),
    }
}
