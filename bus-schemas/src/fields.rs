//! The table of a workload's spec: each field's name in JSON, and what kind of value it has. `build.rs` derives it from
//! the `.proto` files, so a new field comes under policies, templates and assets by itself.

use crate::Word;

pub static SPEC: &[Field] = include!(concat!(env!("OUT_DIR"), "/fields.rs"));

pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    /// `options.proto` explains these.
    pub is_key: bool,
    pub is_inherited: bool,
    pub choice: Option<&'static str>,
    /// Otherwise it describes the whole workload, and no master or leader has it.
    pub describes_pod: bool,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Flag,
    Integer,
    Number,
    Quantity,
    Text,
    /// It gives the stored spelling, or else lists the words.
    Word(fn(&str) -> Result<&'static str, String>),
    /// A command line.
    Words,
    /// Of texts. It is one value, and so is a list of records.
    List,
    Records(&'static [Field]),
    Group(&'static [Field]),
    /// A list in which each item has a key, and stands by itself.
    Items(&'static [Field]),
}

fn spell<W: Word>(text: &str) -> Result<&'static str, String> {
    W::from_word(text).map(W::word)
}

impl Shape {
    /// Empty for a plain value.
    pub fn fields(self) -> &'static [Field] {
        match self {
            Self::Records(fields) | Self::Group(fields) | Self::Items(fields) => fields,
            _ => &[],
        }
    }
}

/// By a path such as `compute.cpuCoreLimit`.
pub fn find(fields: &'static [Field], path: &str) -> Option<&'static Field> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let field = fields.iter().find(|field| field.name == name)?;
    rest.map_or(Some(field), |rest| find(field.shape.fields(), rest))
}
