//! The gateway's routes for signing in, and the text formats of credentials.

use crate::RenewCredentials;

pub const SIGN_IN_PATH: &str = "/api/v1/auth/sign-in";
pub const BEGIN_SSO_PATH: &str = "/api/v1/auth/sso";
pub const RENEW_PATH: &str = "/api/v1/bus/credentials";

/// The path at which the gateway accepts NATS connections over WebSocket.
pub const BUS_PATH: &str = "/bus";

/// The identity provider must allow this path of the gateway as a redirect address.
pub const CALLBACK_PATH: &str = "/sso/callback";

/// If the state of a [`crate::BeginSso`] starts with this, the gateway shows the code to the user
/// instead of redirecting the browser.
pub const SHOW_CODE: &str = "show";

/// The field that a refusal names when a temporary password must be replaced first.
pub const NEW_PASSWORD: &str = "newPassword";

/// Every password hash starts with this. The cost parameters are fixed, so that no stored hash can
/// make checking a password slow.
pub const PASSWORD_HASH_PREFIX: &str = "$argon2id$v=19$m=19456,t=2,p=1$";

/// What a client secret belongs to. As text it is `sa-ID` or `key-ID`.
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
    /// Returns the text that `signature` signs.
    pub fn signed_text(&self) -> String {
        let purpose = if self.bearer { "token" } else { "renew" };
        format!("allot-{purpose} {} {}", self.login, self.time)
    }
}

/// This path signs a browser in to the console. It is followed by `?key=` and the seed (private
/// key) of a delegated login, which is a temporary key that acts as the user. Each such link works
/// once.
pub const CONSOLE_LINK_PATH: &str = "/enter";

/// The longest time for which a login may be delegated.
pub const MAX_DELEGATION_SECONDS: u32 = 24 * 3_600;
