//! The names of the NATS subjects that clients use. `docs/reference/bus.md` describes them.
//!
//! A login is the public key by which the bus knows a user, a service account or a node. It may
//! publish only under `allot.v1.from.LOGIN`, and subscribe only under `allot.v1.to.LOGIN`. The bus
//! enforces that, so the subject of a message proves who sent it. Tunnels are the exception: anyone
//! who knows a tunnel's id may publish to it.

/// The gateway's login. Other logins are public keys. This one is a plain word, so the cluster's
/// state never maps it to anyone, and it cannot issue commands.
pub const GATEWAY: &str = "gateway";

const FROM: &str = "allot.v1.from.";
const TO: &str = "allot.v1.to.";

/// The kind of a request, which is part of its subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Command,
    Query,
    Heartbeat,
    /// An agent reports its node's utilization.
    Sample,
    /// The gateway passes on a request to sign in, or to renew credentials.
    Knock,
    /// The gateway announces that it is alive.
    Presence,
    /// The gateway reports the requests that it has passed on to workloads.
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

/// Returns the subject to which a login publishes a request.
pub fn request(login: &str, verb: Verb, format: Format) -> String {
    format!("{FROM}{login}.{}.{}", verb.token(), format.token())
}

/// Returns the subject that a service subscribes to, for requests in any format. `login` may be
/// `*`.
pub fn requests(login: &str, verb: Verb) -> String {
    format!("{FROM}{login}.{}.*", verb.token())
}

/// Returns the login and the format in the subject of a request.
pub fn sender(subject: &str) -> Option<(&str, Format)> {
    let (login, rest) = subject.strip_prefix(FROM)?.split_once('.')?;
    let (_verb, token) = rest.split_once('.')?;
    let format =
        [Format::Protobuf, Format::Json].into_iter().find(|format| format.token() == token)?;
    Some((login, format))
}

/// Returns the wildcard for all subjects that a login may publish to.
pub fn outbox(login: &str) -> String {
    format!("{FROM}{login}.>")
}

/// Returns the prefix of all subjects that a login may subscribe to.
pub fn inbox_prefix(login: &str) -> String {
    format!("{TO}{login}")
}

/// Whether the subject is in the login's inbox. A service replies only to such subjects, because a
/// sender could otherwise make it write to another login's inbox.
pub fn is_inbox_of(login: &str, subject: &str) -> bool {
    subject
        .strip_prefix(TO)
        .and_then(|rest| rest.strip_prefix(login))
        .is_some_and(|rest| rest.starts_with('.'))
}

/// Returns the subject on which an agent is told of changes to the pods that it should run.
pub fn placements(login: &str) -> String {
    format!("{TO}{login}.placements")
}

/// Returns the subject on which an agent is asked for its pods' output.
pub fn output_requests(login: &str) -> String {
    format!("{TO}{login}.output")
}

/// Returns the subject on which an agent is told to open its end of a tunnel.
pub fn tunnel_requests(login: &str) -> String {
    format!("{TO}{login}.tunnels")
}

/// Returns the subject on which a login receives a tunnel's segments. Either argument may be `*`.
pub fn tunnel(login: &str, id: &str) -> String {
    format!("allot.v1.tunnel.{login}.{id}")
}

/// Returns the subject on which an agent answers a service's request. `ticket` is a token that the
/// service chose for that one request.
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
