//! The table of a workload spec's fields: the name of each in JSON, and the kind of value it has.
//!
//! `build.rs` derives the table from the `.proto` files. Policies, templates and assets work from
//! it, so they cover a new field without further code.

use crate::Word;

pub static SPEC: &[Field] = include!(concat!(env!("OUT_DIR"), "/fields.rs"));

pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    /// Whether this field can identify an item in a list. The first such field that is set is the
    /// item's key.
    pub is_key: bool,
    /// Whether a master or leader that does not set this field gets the workers' value.
    pub is_inherited: bool,
    /// The alternative that this field belongs to. Sibling fields with different choices exclude
    /// each other. Setting one drops the defaults of the others.
    pub choice: Option<&'static str>,
    /// Whether the field describes a pod. If not, it describes the whole workload, and the spec of
    /// a master or leader cannot have it.
    pub describes_pod: bool,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Flag,
    Integer,
    Number,
    /// A size, such as `16Gi`.
    Quantity,
    Text,
    /// An enum. The function returns the stored spelling of a value's name, or an error that lists
    /// the valid names.
    Word(fn(&str) -> Result<&'static str, String>),
    /// A command line.
    Words,
    /// A list of strings, which is treated as a single value.
    List,
    /// A list of messages without keys, which is treated as a single value.
    Records(&'static [Field]),
    /// A nested message.
    Group(&'static [Field]),
    /// A list of messages that have keys. Each item is treated as a separate value.
    Items(&'static [Field]),
}

/// The generated table calls this, for [`Shape::Word`].
fn canonical_word<W: Word>(text: &str) -> Result<&'static str, String> {
    W::from_word(text).map(W::word)
}

impl Shape {
    /// Returns the nested fields. A plain value has none.
    pub fn fields(self) -> &'static [Field] {
        match self {
            Self::Records(fields) | Self::Group(fields) | Self::Items(fields) => fields,
            _ => &[],
        }
    }
}

/// Finds a field by a path such as `compute.cpuCoreLimit`.
pub fn find(fields: &'static [Field], path: &str) -> Option<&'static Field> {
    let named = |name: &str| fields.iter().find(|field| field.name == name);
    match path.split_once('.') {
        Some((name, rest)) => find(named(name)?.shape.fields(), rest),
        None => named(path),
    }
}
