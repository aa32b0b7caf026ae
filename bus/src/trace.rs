//! W3C trace context, by which a span in one process becomes the parent of a span in another.
//!
//! Spans have a context only if the program's `tracing` subscriber has the OpenTelemetry layer.

use std::collections::HashMap;

use opentelemetry::{Context, propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::Span;
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The header has this name in both NATS and HTTP.
pub const HEADER: &str = "traceparent";

fn header_value(context: &Context) -> Option<String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(context, &mut headers);
    headers.remove(HEADER)
}

/// Returns the header's value for a request that is made within the span.
pub fn parent_for(span: &Span) -> Option<String> {
    header_value(&span.context())
}

/// Makes the span a child of `parent`, if that is well formed. The span must not have been entered.
///
/// If the trace is sampled, returns the header's value for the work that the span causes. That is
/// the span's context, or the parent's if this program exports no spans.
pub fn adopt(span: &Span, parent: Option<&str>) -> Option<String> {
    let mut headers = HashMap::new();
    if let Some(parent) = parent {
        headers.insert(HEADER.to_owned(), parent.to_owned());
    }
    let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &headers);
    // This fails in a program that exports no spans.
    span.set_parent(parent.clone()).ok();
    let mut contexts = [span.context(), parent].into_iter();
    let context = contexts.find(|context| context.span().span_context().is_valid())?;
    if !context.span().span_context().is_sampled() {
        return None;
    }
    header_value(&context)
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
