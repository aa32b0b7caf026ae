//! What browsers need and other clients do not: cookies, a session, a sign-in page, and protection
//! from other sites' pages.

mod cookies;
mod open_workload;
mod page;
mod session;

use allot_bus_schemas::Refusal;
use axum::http::{HeaderMap, header};
pub use cookies::is_gateway_cookie;
pub use open_workload::{OPEN_WORKLOAD_PATH, open_workload};
pub use page::{Page, SignInForm, error_page};
pub use session::sign_out;

use crate::Gateway;

/// Whether a redirect to `path` stays on the same host. A browser reads `//host` and `/\host` as
/// other hosts, and it ignores tabs and line breaks between those characters.
pub fn is_local_path(path: &str) -> bool {
    let Some(rest) = path.strip_prefix('/') else { return false };
    !rest.starts_with(['/', '\\']) && rest.bytes().all(|byte| byte.is_ascii_graphic())
}

impl Gateway {
    /// Refuses a request unless one of the gateway's own pages sent it.
    ///
    /// `SameSite` is not enough against cross-site request forgery. A workload's host may belong to
    /// the same site as the gateway, and then the browser sends the cookie for its pages too.
    pub fn check_same_origin(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let header_text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        let configured_origin =
            url::Url::parse(&self.url).ok().map(|url| url.origin().ascii_serialization());
        // The browser may know the gateway by a name other than the configured one.
        let requested_origin =
            header_text(header::HOST).map(|host| format!("{}://{host}", self.scheme()));
        if let Some(origin) = header_text(header::ORIGIN)
            && [configured_origin.as_deref(), requested_origin.as_deref()].contains(&Some(origin))
        {
            return Ok(());
        }
        Err(Refusal::forbidden(format!("That came from another site; do it at {}.", self.url)))
    }
}
