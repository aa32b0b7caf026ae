//! The addresses at which the gateway serves workloads.

use crate::Visit;

/// `/serve/CLUSTER/PROJECT/NAME` leads to an inference workload's serving port.
pub const SERVE_PATH: &str = "/serve/";

/// A client that cannot add a prefix to its paths, as with gRPC, names the workload in this header
/// instead. The value is `CLUSTER/PROJECT/NAME` or `PROJECT/NAME`.
pub const WORKLOAD_HEADER: &str = "allot-workload";

/// This route turns a workload's URL into a link that signs a browser in to that workload.
pub const LINKS_PATH: &str = "/api/v1/workload-links";

/// The label `NAME-PORT-ID` must fit in the 63 characters that DNS allows. The hyphens take 2, the
/// port up to 5 and the id up to 20, which leaves 36 for the name.
const MAX_NAME_CHARACTERS: usize = 36;

/// Returns the part of a workload's name that appears in its host names.
pub fn short_name(name: &str) -> &str {
    &name[..name.floor_char_boundary(MAX_NAME_CHARACTERS)]
}

/// Returns the DNS label `NAME-PORT-ID` for one port of a workload. Because of the id, a later
/// workload of the same name gets none of this one's cookies or service workers.
pub fn label(name: &str, port: u32, id: u64) -> String {
    format!("{}-{port}-{id}", short_name(name))
}

/// Parses a label into a [`Visit`], the gateway's request for access to that workload's port. Only
/// the exact spelling that [`label`] produces is accepted.
pub fn parse_label(text: &str) -> Option<Visit> {
    let mut parts = text.rsplitn(3, '-');
    let workload_id = parts.next()?.parse().ok()?;
    let port = parts.next()?.parse().ok()?;
    let name = parts.next()?;
    if workload_id == 0 || port == 0 || label(name, port, workload_id) != text {
        return None;
    }
    Some(Visit { workload_id, port, name: name.to_owned(), ..Visit::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_fits_in_dns_and_has_one_spelling() {
        let text = label(&"a-1".repeat(21), 65_535, u64::MAX);
        assert_eq!((text.len(), parse_label(&text).map(|visit| visit.port)), (63, Some(65_535)));
        assert_eq!(
            ["lab-080-7", "lab-0-7", "lab-7", "www"].map(parse_label),
            [None, None, None, None]
        );
    }
}
