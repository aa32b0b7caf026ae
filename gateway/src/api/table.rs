//! The table of routes. A route's schemas are derived from the types of its handler.
//!
//! `aide` and `utoipa` describe routes that are written one by one. This table also serves them. A
//! route's declared query parameters are both what the OpenAPI document shows and all that the
//! route accepts, so a misspelled one is refused. And one call to [`Table::list`] generates both a
//! list's route and the route that counts its items, with their filtering, sorting and paging.

use std::{any::TypeId, sync::Arc};

use allot_bus_schemas::{Origin, Refusal};
use axum::{
    Json,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    call::{Call, EXPECTED_VERSION},
    listing::{self, FILTER_PARAMETERS, Fetched, PAGING_PARAMETERS},
};
use crate::Gateway;

pub const JSON: &str = "application/json";

pub type Outcome<T> = Result<T, Refusal>;
type PendingResponse = BoxFuture<'static, Outcome<Response>>;

pub enum Handler {
    /// A route that needs no token, because it gives one out.
    Public(fn(Arc<Gateway>, Origin, HeaderMap, Bytes) -> PendingResponse),
    Authenticated(Box<dyn Fn(Call) -> PendingResponse + Send + Sync>),
}

/// What the body of a request or a reply holds.
pub struct Content {
    pub media_type: &'static str,
    pub schema: Value,
}

impl Content {
    pub fn json(schema: Value) -> Self {
        Self { media_type: JSON, schema }
    }

    pub fn text(media_type: &'static str) -> Self {
        Self { media_type, schema: json!({"type": "string"}) }
    }
}

pub struct Route {
    pub method: Method,
    pub path: String,
    pub summary: String,
    /// The status of a successful reply.
    pub status: StatusCode,
    /// The query parameters that the route takes. Any other is refused.
    pub parameters: Vec<&'static str>,
    pub body: Option<Content>,
    pub reply: Option<Content>,
    pub handler: Handler,
}

impl Route {
    pub fn status(&mut self, status: StatusCode) -> &mut Self {
        self.status = status;
        self
    }

    pub fn takes(&mut self, parameters: &[&'static str]) -> &mut Self {
        self.parameters.extend(parameters);
        self
    }

    /// Marks a route that changes an object with [`Call::send_change`].
    pub fn versioned(&mut self) -> &mut Self {
        self.takes(&[EXPECTED_VERSION])
    }
}

/// What an update does with the fields that its body leaves out.
#[derive(Clone, Copy, PartialEq)]
pub enum UpdateMode {
    /// They return to their defaults, as with `PUT`.
    Replace,
    /// They stay as they are, as with `PATCH`.
    Merge,
}

/// Describes a list, for [`Table::list`].
#[derive(Clone, Copy)]
pub struct ListRoute<'a> {
    path: &'a str,
    noun: &'a str,
    key: Option<&'static str>,
    parameters: &'a [&'static str],
}

impl<'a> ListRoute<'a> {
    /// A list whose reply is a bare array. `noun` completes the summary "List …".
    pub fn new(path: &'a str, noun: &'a str) -> Self {
        Self { path, noun, key: None, parameters: &[] }
    }

    /// Makes the reply a page, which has the items under `key`.
    pub fn under(self, key: &'static str) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Adds query parameters that the list's own handler applies.
    pub fn takes(self, parameters: &'a [&'static str]) -> Self {
        Self { parameters, ..self }
    }
}

pub trait Reply: Serialize + JsonSchema + Send + 'static {}

impl<T: Serialize + JsonSchema + Send + 'static> Reply for T {}

#[derive(Serialize, JsonSchema)]
struct Count {
    count: usize,
}

pub struct Table {
    pub routes: Vec<Route>,
    pub schemas: SchemaGenerator,
}

impl Default for Table {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|settings| settings.definitions_path = "/components/schemas".into());
        Self { routes: Vec::new(), schemas: settings.into_generator() }
    }
}

impl Table {
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.schemas.subschema_for::<T>().into()
    }

    /// Adds a route whose handler makes its own response. `path` is beneath `/api/v1`, unless it
    /// starts with `/api/`.
    pub fn raw(
        &mut self,
        method: Method,
        path: &str,
        summary: &str,
        handler: Handler,
    ) -> &mut Route {
        let path = if path.starts_with("/api/") { path.into() } else { format!("/api/v1{path}") };
        // Anything that can be read can also be read as of a past moment.
        let parameters = if method == Method::GET { vec!["at"] } else { Vec::new() };
        self.routes.push_mut(Route {
            method,
            path,
            summary: summary.to_owned(),
            status: StatusCode::OK,
            parameters,
            body: None,
            reply: None,
            handler,
        })
    }

    /// Adds a route that takes no body. It replies with JSON, or 204 if its handler gives `()`.
    pub fn add<R: Reply, F>(
        &mut self,
        method: Method,
        path: &str,
        summary: &str,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> &mut Route
    where
        F: Future<Output = Outcome<R>> + Send + 'static,
    {
        let has_reply = TypeId::of::<R>() != TypeId::of::<()>();
        let respond = move |reply: R| {
            if has_reply { Json(reply).into_response() } else { ().into_response() }
        };
        let handler = move |call| handler(call).map(move |outcome| outcome.map(respond)).boxed();
        let reply = if has_reply { Some(Content::json(self.schema::<R>())) } else { None };

        let route = self.raw(method, path, summary, Handler::Authenticated(Box::new(handler)));
        route.reply = reply;
        route.status(if has_reply { StatusCode::OK } else { StatusCode::NO_CONTENT })
    }

    /// Like [`Self::add`], for a route whose handler also takes the request's body.
    pub fn with_body<B, R: Reply, F>(
        &mut self,
        method: Method,
        path: &str,
        summary: &str,
        handler: impl Fn(Call, B) -> F + Clone + Send + Sync + 'static,
    ) -> &mut Route
    where
        B: DeserializeOwned + JsonSchema + Send + 'static,
        F: Future<Output = Outcome<R>> + Send + 'static,
    {
        let body = Content::json(self.schema::<B>());
        let route = self.add(method, path, summary, move |call: Call| {
            let handler = handler.clone();
            async move {
                let body = call.body()?.read().map_err(|problem| problem.refusal)?;
                handler(call, body).await
            }
        });
        route.body = Some(body);
        route
    }

    /// Adds a list, and its count at `PATH/count`. `fetch` returns a `Vec` of all the items, which
    /// are then filtered, sorted and paged here, or else a [`Fetched`].
    pub fn list<T: Reply, Items: Into<Fetched<T>>, F>(
        &mut self,
        list: ListRoute,
        fetch: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Outcome<Items>> + Send + 'static,
    {
        let ListRoute { path, noun, key, parameters } = list;
        let fields: Arc<[String]> = listing::fields_of::<T>().into();
        let fetch_matching = move |call: Call| {
            let fetch = fetch.clone();
            let fields = fields.clone();
            async move {
                let listing = call.listing.clone();
                listing.check_fields(&fields)?;
                let gateway = call.gateway.clone();
                let _permit = gateway.throttle.wait_for_heavy_permit().await;
                Outcome::Ok(match fetch(call).await?.into() {
                    Fetched::All(items) => Fetched::All(listing.select(items)),
                    Fetched::Page { items, total } => Fetched::Page {
                        items: items.iter().map(|item| json!(item)).collect(),
                        total,
                    },
                })
            }
        };

        let fetch_to_count = fetch_matching.clone();
        let count = move |call| {
            let items = fetch_to_count(call);
            async move {
                let count = match items.await? {
                    Fetched::All(items) => items.len(),
                    Fetched::Page { total, .. } => total,
                };
                Ok(Count { count })
            }
        };
        self.add(Method::GET, &format!("{path}/count"), &format!("Count {noun}"), count)
            .takes(&FILTER_PARAMETERS)
            .takes(parameters);

        let items_schema = self.schema::<Vec<T>>();
        let page = move |call: Call| {
            let listing = call.listing.clone();
            let items = fetch_matching(call);
            async move {
                Ok(match items.await? {
                    Fetched::All(items) => listing.page(key, items),
                    Fetched::Page { items, total } => listing.reply(key, items, total),
                })
            }
        };
        let route = self.add(Method::GET, path, &format!("List {noun}"), page);
        route.takes(&FILTER_PARAMETERS).takes(&PAGING_PARAMETERS).takes(parameters);
        route.reply = Some(Content::json(match key {
            Some(key) => page_schema(key, &items_schema),
            None => items_schema,
        }));
    }
}

fn page_schema(key: &str, items: &Value) -> Value {
    let number = json!({"type": "integer"});
    json!({
        "type": "object",
        "required": [key, "totalRecords", "displayRecords"],
        "properties": {
            key: items,
            "totalRecords": number,
            "displayRecords": number,
            "next": number,
        },
    })
}
