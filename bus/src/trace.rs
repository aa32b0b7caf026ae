//! W3C trace context, by which a span in one process becomes the parent of a span in another.
//!
//! Spans have a context only in a program whose `tracing` subscriber has the layer of `tracing-opentelemetry`.

use std::collections::HashMap;

use opentelemetry::{Context, propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// In NATS and in HTTP.
pub const HEADER: &str = "traceparent";

fn write(context: &Context) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(context, &mut headers);
    headers.remove(HEADER)
}

/// What a request that is made in the span should carry.
pub fn parent_for(span: &Span) -> Option<String> {
    write(&span.context())
}

/// Makes the span, which must not have been entered, a child of `parent` if that is well formed.
///
/// Returns what the work that it causes should carry, if the trace is sampled: the span's own context, or the parent's if
/// this program exports no spans.
pub fn adopt(span: &Span, parent: Option<&str>) -> Option<String> {
    let headers: HashMap<_, _> =
        parent.map(|own| (HEADER.to_owned(), own.to_owned())).into_iter().collect();
    let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    span.set_parent(parent.clone()).ok();
    let context =
        [span.context(), parent].into_iter().find(|own| own.span().span_context().is_valid())?;
    write(&context).filter(|_| context.span().span_context().is_sampled())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_and_sampled_parent_is_passed_on() {
        let parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(adopt(&Span::none(), Some(parent)).as_deref(), Some(parent));
        for other in [&parent.replace("-01", "-00"), &format!("{parent}-more"), "<script>", ""] {
            assert_eq!(adopt(&Span::none(), Some(other)), None, "{other}");
        }
    }
}
