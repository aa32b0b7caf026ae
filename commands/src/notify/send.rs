//! One attempt at sending one notice, by webhook, Slack or e-mail. These functions block.

use std::{collections::BTreeSet, time::Duration};

use allot_bus_schemas::{
    Asset, Channel, ChannelType, Notice, credential_keys as keys, text::printable,
    units::format_time,
};
use allot_client::http;
use allot_domain::{assets::channels::is_address, secrets::open_any};
use hmac::{Hmac, Mac};
use lettre::{
    Message, SmtpTransport, Transport,
    message::header::ContentType,
    transport::smtp::{
        authentication::Credentials,
        client::{Tls, TlsParameters},
    },
};
use serde_json::json;
use sha2::Sha256;
use url::Url;

use crate::Sealer;

const TIMEOUT: Duration = Duration::from_secs(15);
const SUBJECT_BYTES: usize = 150;

/// A busy or full mailbox gets this many attempts. They take about 9 minutes, which outlasts
/// greylisting.
const MAILBOX_TRIES: u32 = 10;

pub enum Failure {
    Transient(String),
    /// The receiver rejects this particular notice, so sending it again would not help.
    Permanent(String),
}

fn transient(error: impl ToString) -> Failure {
    Failure::Transient(error.to_string())
}

/// What is remembered from one try of a notice to the next.
#[derive(Clone, Default)]
pub struct Tries {
    pub failed: u32,
    /// These recipients have received the e-mail, or have rejected it permanently.
    pub finished: BTreeSet<String>,
}

pub fn send(
    asset: &Asset,
    sealer: &Sealer,
    notice: &Notice,
    tries: &mut Tries,
) -> Result<(), Failure> {
    let channel = asset.channel.clone().unwrap_or_default();
    let values = open_any(sealer, asset.sealed.as_ref()).map_err(transient)?;
    let [url, secret] = [keys::URL, keys::PASSWORD]
        .map(|key| String::from_utf8_lossy(values.values.get(key).map_or(&[], |value| value)));
    match channel.r#type() {
        ChannelType::Email => mail(&channel, secret.into(), notice, tries),
        ChannelType::Slack => {
            let text =
                notice.message.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            post(&url, "", &json!({"text": text, "mrkdwn": false}).to_string())
        }
        _ => post(&url, &secret, &json!(notice).to_string()),
    }
}

/// Posts `body`, signed with `key` unless that is empty. A redirect is not followed, since the
/// administrator has not chosen where it leads.
fn post(url: &str, key: &str, body: &str) -> Result<(), Failure> {
    let request = http::agent_for(url, TIMEOUT)
        .post(url)
        .config()
        .max_redirects(0)
        .http_status_as_error(false)
        .build();
    let mut request = request.content_type("application/json");
    if !key.is_empty() {
        let signature = Hmac::<Sha256>::new_from_slice(key.as_bytes())
            .map_err(transient)?
            .chain_update(body)
            .finalize();
        request = request
            .header("Allot-Signature", format!("sha256={}", hex::encode(signature.into_bytes())));
    }
    let status = request
        .send(body)
        .map_err(|error| transient(error.to_string().replace(url, "its URL")))?
        .status();
    match status.as_u16() {
        200..300 => Ok(()),
        400 | 413 | 422 => Err(Failure::Permanent(format!("it answered {status}"))),
        _ => Err(transient(format!("it answered {status}"))),
    }
}

/// Each recipient gets a separate e-mail, so that one mailbox's trouble does not affect the others.
fn mail(
    channel: &Channel,
    password: String,
    notice: &Notice,
    tries: &mut Tries,
) -> Result<(), Failure> {
    let transport = transport(channel, password)?;
    let mut outcome = Ok(());
    let creator = Some(&notice.user).filter(|user| channel.to_creator && is_address(user));
    for to in channel.to.iter().chain(creator) {
        if tries.finished.contains(to) {
            continue;
        }
        let email = email(&channel.from, to, notice)
            .map_err(|error| Failure::Permanent(error.to_string()))?;
        if let Err(error) = transport.send(&email) {
            match error.status().map(u16::from) {
                Some(450 | 452) if tries.failed + 1 < MAILBOX_TRIES => {
                    outcome = Err(transient(format!("{to}: {error}")));
                    continue;
                }
                Some(450 | 452 | 550..) => {
                    outcome = outcome.and(Err(Failure::Permanent(format!("{to}: {error}"))))
                }
                // Any other error concerns the whole channel, and not just this recipient.
                _ => return Err(transient(error)),
            }
        }
        tries.finished.insert(to.clone());
    }
    outcome
}

/// A password leaves this machine only under TLS. Without a password, TLS is used if the server
/// offers it.
fn transport(channel: &Channel, password: String) -> Result<SmtpTransport, Failure> {
    let url = Url::parse(&channel.url).map_err(transient)?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_implicit_tls = url.scheme() == "smtps";
    let trust = || TlsParameters::new(host.to_owned()).map_err(transient);
    let tls = if is_implicit_tls {
        Tls::Wrapper(trust()?)
    } else if http::is_on_this_machine(&channel.url) {
        Tls::None
    } else if password.is_empty() {
        Tls::Opportunistic(trust()?)
    } else {
        Tls::Required(trust()?)
    };
    let port = url.port().unwrap_or(if is_implicit_tls { 465 } else { 587 });
    let mut builder =
        SmtpTransport::builder_dangerous(host).port(port).tls(tls).timeout(Some(TIMEOUT));
    if !channel.username.is_empty() {
        builder = builder.credentials(Credentials::new(channel.username.clone(), password));
    }
    Ok(builder.build())
}

fn email(from: &str, to: &str, notice: &Notice) -> anyhow::Result<Message> {
    let subject = printable(&notice.message[..notice.message.floor_char_boundary(SUBJECT_BYTES)]);
    let id = format!("<{}.{}.{}>", notice.id, notice.time, from);
    let builder = Message::builder()
        .from(from.parse()?)
        .to(to.parse()?)
        .subject(format!("[Allot] {subject}"))
        .message_id(Some(id));
    let time = format_time(notice.time);
    let facts = [
        ("Time", &time),
        ("Cluster", &notice.cluster),
        ("Creator", &notice.user),
        ("GPU", &notice.gpu),
    ];
    let facts: String = facts
        .iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(label, value)| format!("{label}: {value}\n"))
        .collect();
    Ok(builder.header(ContentType::TEXT_PLAIN).body(format!("{}.\n\n{facts}", notice.message))?)
}
