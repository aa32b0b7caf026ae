//! Subject names in the clients' account. `docs/reference/bus.md` describes them.
//!
//! A login may publish only under `allot.v1.from.LOGIN` and subscribe only under `allot.v1.to.LOGIN`. The bus enforces
//! that, so the subject of a message proves who sent it. Tunnels are apart: anyone may publish to one whose id they know.

/// The login of the gateway. It is no key, so the state never maps it to anyone and it may issue no command.
pub const GATEWAY: &str = "gateway";

const FROM: &str = "allot.v1.from.";
const TO: &str = "allot.v1.to.";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Command,
    Query,
    Heartbeat,
    /// From an agent: how much of its node is used.
    Sample,
    /// From the gateway: someone signs in, or asks for fresh credentials.
    Knock,
    /// From the gateway: it is alive.
    Presence,
    /// From the gateway: the requests that it has passed on to workloads.
    Load,
}

impl Verb {
    fn token(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::Query => "query",
            Self::Heartbeat => "heartbeat",
            Self::Sample => "sample",
            Self::Knock => "knock",
            Self::Presence => "presence",
            Self::Load => "load",
        }
    }
}

/// How a request is encoded. Its reply is encoded the same way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Protobuf,
    Json,
}

impl Format {
    fn token(self) -> &'static str {
        match self {
            Self::Protobuf => "proto",
            Self::Json => "json",
        }
    }
}

pub fn request(login: &str, verb: Verb, format: Format) -> String {
    format!("{FROM}{login}.{}.{}", verb.token(), format.token())
}

/// What a service subscribes to. `login` may be `*`.
pub fn requests(login: &str, verb: Verb) -> String {
    format!("{FROM}{login}.{}.*", verb.token())
}

/// The sender and format of a request.
pub fn sender(subject: &str) -> Option<(&str, Format)> {
    let (login, rest) = subject.strip_prefix(FROM)?.split_once('.')?;
    let (_verb, token) = rest.split_once('.')?;
    [Format::Protobuf, Format::Json]
        .into_iter()
        .find(|format| format.token() == token)
        .map(|format| (login, format))
}

/// All that a login may publish to.
pub fn outbox(login: &str) -> String {
    format!("{FROM}{login}.>")
}

pub fn inbox_prefix(login: &str) -> String {
    format!("{TO}{login}")
}

/// A service answers only to such subjects. Otherwise a sender could have it write to another's.
pub fn is_inbox_of(login: &str, subject: &str) -> bool {
    subject
        .strip_prefix(TO)
        .and_then(|rest| rest.strip_prefix(login))
        .is_some_and(|rest| rest.starts_with('.'))
}

/// A node's placement events.
pub fn placements(login: &str) -> String {
    format!("{TO}{login}.placements")
}

/// Where a node's agent is asked for its pods' output.
pub fn output_requests(login: &str) -> String {
    format!("{TO}{login}.output")
}

/// Where a node's agent is told to take up a tunnel.
pub fn tunnel_requests(login: &str) -> String {
    format!("{TO}{login}.tunnels")
}

/// Where the login receives one tunnel's segments. Either may be `*`.
pub fn tunnel(login: &str, id: &str) -> String {
    format!("allot.v1.tunnel.{login}.{id}")
}

/// Where a node's agent answers one request.
pub fn answer(login: &str, ticket: &str) -> String {
    format!("{FROM}{login}.answer.{ticket}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_names_its_sender_and_format() {
        assert_eq!(sender(&request("UA", Verb::Query, Format::Json)), Some(("UA", Format::Json)));
        assert_eq!(sender("allot.v1.from.UA.query.xml"), None);
    }

    #[test]
    fn a_login_that_starts_like_another_does_not_share_its_inbox() {
        assert!(is_inbox_of("UA", "allot.v1.to.UA.reply"));
        assert!(!is_inbox_of("UA", "allot.v1.to.UAB.reply"));
        assert!(!is_inbox_of("UA", "allot.v1.from.UA.command.json"));
    }
}
