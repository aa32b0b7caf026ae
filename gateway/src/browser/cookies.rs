//! Reads and sets the gateway's cookies. Each is for one host, and scripts cannot read it.

use axum::http::{HeaderMap, HeaderName, header};
use cookie::{Cookie, SameSite, time::Duration};

use crate::Gateway;

/// A browser lets no other host set a cookie whose name has this prefix. It works only over HTTPS.
const HOST_PREFIX: &str = "__Host-";

/// A `Set-Cookie` header.
pub type SetCookie = (HeaderName, String);

/// Whether a cookie, given as `name=value`, has a name that is reserved for the gateway.
pub fn is_gateway_cookie(cookie: &str) -> bool {
    cookie.trim_start().trim_start_matches(HOST_PREFIX).starts_with("allot-")
}

impl Gateway {
    fn uses_https(&self) -> bool {
        self.url.starts_with("https:")
    }

    fn full_cookie_name(&self, name: &str) -> String {
        if self.uses_https() { format!("{HOST_PREFIX}{name}") } else { name.to_owned() }
    }

    pub fn cookie(&self, headers: &HeaderMap, name: &str) -> Option<String> {
        self.cookies(headers, name).next()
    }

    /// Returns the value of every cookie that has this name. Without HTTPS there can be several,
    /// because another host of the domain can add one.
    pub fn cookies(&self, headers: &HeaderMap, name: &str) -> impl Iterator<Item = String> {
        let full_name = self.full_cookie_name(name);
        headers
            .get_all(header::COOKIE)
            .iter()
            .flat_map(|line| Cookie::split_parse(String::from_utf8_lossy(line.as_bytes())))
            .filter_map(Result::ok)
            .filter(move |cookie| cookie.name() == full_name)
            .map(|cookie| cookie.value().to_owned())
    }

    /// Without `max_age`, the cookie lasts until the browser closes.
    pub fn set_cookie(&self, name: &str, value: &str, max_age: Option<Duration>) -> SetCookie {
        let mut cookie = Cookie::build((self.full_cookie_name(name), value))
            .path("/")
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.uses_https())
            .build();
        cookie.set_max_age(max_age);
        (header::SET_COOKIE, cookie.to_string())
    }

    pub fn remove_cookie(&self, name: &str) -> SetCookie {
        self.set_cookie(name, "", Some(Duration::ZERO))
    }
}
