//! Adding to a refusal the path of the field that it is about.

use allot_bus_schemas::Refusal;

pub(crate) trait Within {
    /// Puts `field` in front of the path of the field that an error is about. Each level of a check
    /// adds its own field, which builds a path such as `spec.compute.cpuCoreLimit`.
    #[must_use]
    fn within(self, field: &str) -> Self;
}

impl<T> Within for Result<T, Refusal> {
    fn within(self, field: &str) -> Self {
        self.map_err(|refusal| refusal.within(field))
    }
}
