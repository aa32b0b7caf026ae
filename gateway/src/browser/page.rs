//! The one page that the gateway renders itself. It has no scripts, and shows the sign-in form, a
//! code for `allot login`, or an error.

use allot_bus_schemas::Refusal;
use askama::Template;
use axum::{
    http::StatusCode,
    response::{Html, IntoResponse, Response},
};

use crate::responses::status_of;

#[derive(Template, Default)]
#[template(path = "page.html")]
pub struct Page {
    pub form: Option<SignInForm>,
    /// The identity provider's code, for the user to paste into `allot login`.
    pub code: Option<String>,
    pub problem: Option<String>,
}

pub struct SignInForm {
    /// The path that the browser goes to once it has signed in.
    pub next: String,
    pub user: String,
    /// Whether the form asks for a new password, to replace a temporary one.
    pub must_change: bool,
}

impl Page {
    /// Returns the page with an empty sign-in form.
    pub fn sign_in(next: &str, problem: Option<String>) -> Self {
        let form = SignInForm { next: next.to_owned(), user: String::new(), must_change: false };
        Self { form: Some(form), code: None, problem }
    }

    pub fn respond(self, status: StatusCode) -> Response {
        // The template only writes strings into a string, which cannot fail.
        (status, Html(self.render().unwrap_or_default())).into_response()
    }
}

/// Shows a refusal. The page has no sign-in form, because it may be shown on a workload's host,
/// which must never receive a password.
pub fn error_page(refusal: Refusal) -> Response {
    Page { problem: Some(refusal.to_string()), ..Page::default() }.respond(status_of(&refusal))
}
