//! The table of routes. Adding one takes its handler's types for its schemas.

use std::{any::TypeId, sync::Arc};

use allot_bus_schemas::{Origin, Refusal};
use axum::{
    Json,
    body::Bytes,
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use futures_util::{FutureExt, future::BoxFuture};
use schemars::{JsonSchema, SchemaGenerator, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::{
    call::{Call, EXPECTED_VERSION},
    listing,
};
use crate::Gateway;

pub type Outcome<T> = Result<T, Refusal>;
type Pending = BoxFuture<'static, Outcome<Response>>;

pub enum Handler {
    /// For those who have no token yet.
    Open(fn(Arc<Gateway>, Origin, axum::http::HeaderMap, Bytes) -> Pending),
    Guarded(Box<dyn Fn(Call) -> Pending + Send + Sync>),
}

pub struct Route {
    pub method: Method,
    pub path: String,
    pub summary: String,
    pub status: StatusCode,
    /// Of the query. Any other is refused.
    pub parameters: Vec<&'static str>,
    /// Each is a media type and a schema.
    pub body: Option<(&'static str, Value)>,
    pub reply: Option<(&'static str, Value)>,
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

pub const JSON: &str = "application/json";

pub trait Reply: Serialize + JsonSchema + Send + 'static {}

impl<T: Serialize + JsonSchema + Send + 'static> Reply for T {}

pub struct Table {
    pub routes: Vec<Route>,
    pub schemas: SchemaGenerator,
}

impl Default for Table {
    fn default() -> Self {
        let settings = SchemaSettings::draft2020_12()
            .with(|own| own.definitions_path = "/components/schemas".into());
        Self { routes: Vec::new(), schemas: settings.into_generator() }
    }
}

impl Table {
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.schemas.subschema_for::<T>().into()
    }

    /// `line` is a method and a path, which is beneath `/api/v1` unless it starts with `/api`.
    pub fn raw(&mut self, line: &str, summary: &str, handler: Handler) -> &mut Route {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let method: Method = method.parse().unwrap_or_default();
        self.routes.push_mut(Route {
            path: if path.starts_with("/api/") {
                path.to_owned()
            } else {
                format!("/api/v1{path}")
            },
            summary: summary.to_owned(),
            status: StatusCode::OK,
            parameters: if method == Method::GET { vec!["at"] } else { Vec::new() },
            method,
            body: None,
            reply: None,
            handler,
        })
    }

    /// A route that takes no body. One whose handler gives `()` answers 204.
    pub fn add<R: Reply, F>(
        &mut self,
        line: &str,
        summary: &str,
        handler: impl Fn(Call) -> F + Send + Sync + 'static,
    ) -> &mut Route
    where
        F: Future<Output = Outcome<R>> + Send + 'static,
    {
        let reply = (TypeId::of::<R>() != TypeId::of::<()>()).then(|| (JSON, self.schema::<R>()));
        let is_empty = reply.is_none();
        let respond =
            move |own: R| if is_empty { ().into_response() } else { Json(own).into_response() };
        let handler = move |call| handler(call).map(move |outcome| outcome.map(respond)).boxed();
        let route = self.raw(line, summary, Handler::Guarded(Box::new(handler)));
        route.reply = reply;
        route.status(if is_empty { StatusCode::NO_CONTENT } else { StatusCode::OK })
    }

    pub fn with_body<B, R: Reply, F>(
        &mut self,
        line: &str,
        summary: &str,
        handler: impl Fn(Call, B) -> F + Clone + Send + Sync + 'static,
    ) -> &mut Route
    where
        B: DeserializeOwned + JsonSchema + Send + 'static,
        F: Future<Output = Outcome<R>> + Send + 'static,
    {
        let body = Some((JSON, self.schema::<B>()));
        let route = self.add(line, summary, move |call: Call| {
            let handler = handler.clone();
            async move {
                let body = call.body()?.read().map_err(|problem| problem.refusal)?;
                handler(call, body).await
            }
        });
        route.body = body;
        route
    }

    /// The list, and its count at `PATH/count`. Its items stand under `key`, or make a bare array if that is empty.
    pub fn list<T: Reply, F>(
        &mut self,
        path: &str,
        key: &'static str,
        (what, filters): (&str, &[&'static str]),
        fetch: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
    ) where
        F: Future<Output = Outcome<Vec<T>>> + Send + 'static,
    {
        let fields: Arc<[String]> = listing::fields_of::<T>().into();
        let matching = move |call: Call| {
            let (fetch, fields) = (fetch.clone(), fields.clone());
            async move {
                let (listing, gateway) = (call.listing.clone(), call.gateway.clone());
                listing.check(&fields)?;
                let _turn = gateway.turns.for_heavy_work().await;
                Ok((listing.select(fetch(call).await?), listing))
            }
        };
        let count = matching.clone();
        let counted = move |call| {
            count(call).map(|found| found.map(|(items, _)| Count { count: items.len() }))
        };
        self.add(&format!("GET {path}/count"), &format!("Count {what}"), counted)
            .takes(&listing::FILTERS)
            .takes(filters);

        let (items, number) = (self.schema::<Vec<T>>(), json!({"type": "integer"}));
        let wrapped = json!({
            "type": "object",
            "required": [key, "totalRecords", "displayRecords"],
            "properties": {key: items, "totalRecords": number, "displayRecords": number, "next": number},
        });
        let paged = move |call| {
            matching(call).map(move |found| found.map(|(items, listing)| listing.page(key, items)))
        };
        let route = self.add(&format!("GET {path}"), &format!("List {what}"), paged);
        route.takes(&listing::FILTERS).takes(&listing::PAGING).takes(filters);
        route.reply = Some((JSON, if key.is_empty() { items } else { wrapped }));
    }
}

#[derive(Serialize, JsonSchema)]
struct Count {
    count: usize,
}
