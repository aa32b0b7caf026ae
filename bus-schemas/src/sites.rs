//! The addresses at which the gateway serves workloads.

use crate::Visit;

/// `/serve/CLUSTER/PROJECT/NAME` is an inference workload's serving port.
pub const SERVE_PATH: &str = "/serve/";

/// With `CLUSTER/PROJECT/NAME` or `PROJECT/NAME`, it does the same for clients that cannot add to a path, as with gRPC.
pub const WORKLOAD_HEADER: &str = "allot-workload";

/// Turns a workload's URL into a link that signs a browser in to it.
pub const LINKS_PATH: &str = "/api/v1/workload-links";

/// With the longest port and id, the label is then within DNS's 63.
const NAME_CHARACTERS: usize = 36;

/// The part of a workload's name that its host names have.
pub fn short_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(NAME_CHARACTERS)]
}

/// `NAME-PORT-ID`. With the id, a later workload of the same name gets none of its cookies or service workers.
pub fn label(name: &str, port: u32, id: u64) -> String {
    format!("{}-{port}-{id}", short_name(name))
}

pub fn read_label(text: &str) -> Option<Visit> {
    let mut parts = text.rsplitn(3, '-');
    let (workload_id, port, name) =
        (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?, parts.next()?);
    let is_canonical = workload_id > 0 && port > 0 && label(name, port, workload_id) == text;
    is_canonical.then(|| Visit { workload_id, port, name: name.to_owned(), ..Visit::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_fits_in_dns_and_has_one_spelling() {
        let text = label(&"a-1".repeat(21), 65_535, u64::MAX);
        assert_eq!((text.len(), read_label(&text).map(|visit| visit.port)), (63, Some(65_535)));
        assert_eq!(
            ["lab-080-7", "lab-0-7", "lab-7", "www"].map(read_label),
            [None, None, None, None]
        );
    }
}
