//! The routes and the forms of text by which credentials pass.

use crate::RenewCredentials;

pub const SIGN_IN_PATH: &str = "/api/v1/auth/sign-in";
pub const BEGIN_SSO_PATH: &str = "/api/v1/auth/sso";
pub const RENEW_PATH: &str = "/api/v1/bus/credentials";

/// Where the gateway takes NATS over WebSocket.
pub const BUS_PATH: &str = "/bus";

/// The identity provider must allow this path of the gateway as a redirect address.
pub const CALLBACK_PATH: &str = "/sso/callback";

/// How a [`crate::BeginSso`]'s state starts if the gateway is to show the code.
pub const SHOW_CODE: &str = "show";

/// The field that a refusal names when a temporary password must be replaced first.
pub const NEW_PASSWORD: &str = "newPassword";

/// The costs are fixed, so that no stored hash can make checking a password slow.
pub const PASSWORD_HASH_PREFIX: &str = "$argon2id$v=19$m=19456,t=2,p=1$";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientId {
    ServiceAccount(u64),
    AccessKey(u64),
}

impl ClientId {
    pub fn parse(text: &str) -> Option<Self> {
        match text.split_once('-')? {
            ("sa", id) => id.parse().ok().map(Self::ServiceAccount),
            ("key", id) => id.parse().ok().map(Self::AccessKey),
            _ => None,
        }
    }

    pub fn text(self) -> String {
        match self {
            Self::ServiceAccount(id) => format!("sa-{id}"),
            Self::AccessKey(id) => format!("key-{id}"),
        }
    }
}

impl RenewCredentials {
    /// The text that `signature` signs.
    pub fn signed_text(&self) -> String {
        format!(
            "allot-{} {} {}",
            if self.bearer { "token" } else { "renew" },
            self.login,
            self.time
        )
    }
}

/// With `?key=` and the seed of a delegated login, it signs a browser in to the console, once.
pub const CONSOLE_LINK_PATH: &str = "/enter";

/// The longest that a login may be delegated for.
pub const MAX_DELEGATION_SECONDS: u32 = 24 * 3_600;
