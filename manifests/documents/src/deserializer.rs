//! Reads a node of a parsed YAML or JSON document into a typed value, through serde.
//!
//! The deserializer is lenient wherever the wanted type leaves no doubt about what was meant, and
//! strict about unknown fields. Each error gets the line and the path of the field at fault.

use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor},
    forward_to_deserialize_any,
};

use crate::{
    Node, Problem,
    node::{Content, Entry},
};

/// How much of a user's text is quoted in an error, or compared with the known field names.
const MAX_QUOTED_CHARACTERS: usize = 100;

/// The Jaro-Winkler similarity, in thousandths, from which a known field is suggested.
const MIN_SIMILARITY_TO_SUGGEST: u32 = 800;

impl Node {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        self.read_part(&[], &[])
    }

    /// Reads a mapping into a struct whose fields are not quite the mapping's keys.
    ///
    /// The keys in `skipped_keys` are allowed but not read, since the caller reads them. The
    /// struct's `hidden_fields` are refused as unknown, since files may not set them.
    pub fn read_part<T: DeserializeOwned>(
        &self,
        skipped_keys: &[&str],
        hidden_fields: &[&str],
    ) -> Result<T, Problem> {
        T::deserialize(NodeDeserializer { node: self, skipped_keys, hidden_fields })
            .map_err(|problem| problem.or_at(self.line))
    }

    /// Refuses anything but a mapping whose keys are all in `known`. A null is an empty mapping.
    pub fn expect_keys(&self, known: &[&str]) -> Result<(), Problem> {
        self.expect_mapping()?;
        for entry in self.entries() {
            let name = entry.name();
            if !known.contains(&name) {
                let remedy = remedy_for_unknown_field(name, known);
                let message = format!("the field {name:?} is not known; {remedy}");
                return Err(Problem::invalid(entry.key.line, message));
            }
        }
        Ok(())
    }

    fn expect_mapping(&self) -> Result<(), Problem> {
        match self.content {
            Content::Map(_) | Content::Null(_) => Ok(()),
            _ => Err(self.mismatch("a mapping of `key: value` lines")),
        }
    }

    fn mismatch(&self, wanted: &str) -> Problem {
        let found = match &self.content {
            Content::Null(_) => "nothing".to_owned(),
            Content::Scalar(text) => format!("{:?}", shortened(text)),
            Content::List(_) => "a list".to_owned(),
            Content::Map(_) => "a mapping".to_owned(),
        };
        Problem::invalid(self.line, format!("found {found}; give {wanted}"))
    }

    fn as_number(&self) -> Option<f64> {
        let number: f64 = self.text()?.trim().parse().ok()?;
        if number.is_finite() { Some(number) } else { None }
    }

    /// Accepts `2.0` as well as `2`.
    fn as_whole_number(&self) -> Option<u64> {
        if let Ok(number) = self.text()?.trim().parse() {
            return Some(number);
        }
        let number = self.as_number()?;
        if number.fract() == 0.0 && number >= 0.0 { Some(number as u64) } else { None }
    }

    fn read_whole_number(&self, max: u64) -> Result<u64, Problem> {
        match self.as_whole_number() {
            Some(number) if number <= max => Ok(number),
            _ => Err(self.mismatch(&format!("a whole number from 0 to {max}"))),
        }
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_QUOTED_CHARACTERS).collect()
}

fn remedy_for_unknown_field(name: &str, known: &[&str]) -> String {
    let name = name.to_lowercase();

    // If `passwordSecret`, which names a credential, is a known field here, then a name that looks
    // like a secret is more likely a misspelling of it.
    let looks_like_a_secret = name.ends_with("secret") || name.ends_with("password");
    if looks_like_a_secret && !known.contains(&"passwordSecret") {
        return "secrets are never in files like this; set them with the command for each".into();
    }

    let name = shortened(&name);
    let similarity =
        |field: &str| (strsim::jaro_winkler(&name, &field.to_lowercase()) * 1000.0) as u32;
    match known.iter().max_by_key(|field| similarity(field)) {
        Some(nearest) if similarity(nearest) >= MIN_SIMILARITY_TO_SUGGEST => {
            format!("did you mean {nearest:?}?")
        }
        _ => format!("the fields here are {}", known.join(", ")),
    }
}

/// [`Node::read_part`] explains the two lists. They apply to this node, and not to its children.
#[derive(Clone, Copy)]
struct NodeDeserializer<'a> {
    node: &'a Node,
    skipped_keys: &'a [&'a str],
    hidden_fields: &'a [&'a str],
}

fn read_child<'de, S: DeserializeSeed<'de>>(seed: S, node: &Node) -> Result<S::Value, Problem> {
    seed.deserialize(NodeDeserializer { node, skipped_keys: &[], hidden_fields: &[] })
        .map_err(|problem| problem.or_at(node.line))
}

impl<'de> de::Deserializer<'de> for NodeDeserializer<'_> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.node.content {
            Content::Null(_) => visitor.visit_unit(),
            Content::Scalar(text) => visitor.visit_str(text),
            Content::List(_) => self.deserialize_seq(visitor),
            Content::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let word = self.node.text().map(|text| text.trim().to_ascii_lowercase());
        match word.as_deref() {
            Some("true" | "yes" | "on") => visitor.visit_bool(true),
            Some("false" | "no" | "off") => visitor.visit_bool(false),
            _ => Err(self.node.mismatch("true or false")),
        }
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_u64(self.node.read_whole_number(u32::MAX.into())?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_u64(self.node.read_whole_number(u64::MAX)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.node.as_number() {
            Some(number) => visitor.visit_f64(number),
            None => Err(self.node.mismatch("a number, such as 2 or 0.5")),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.node.text() {
            Some(text) => visitor.visit_str(text),
            None => Err(self.node.mismatch("text, in quotes if it holds a colon or a bracket")),
        }
    }

    /// A single item may stand for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let items: &[Node] = match &self.node.content {
            Content::List(items) => items,
            Content::Null(_) => &[],
            Content::Scalar(_) | Content::Map(_) => std::slice::from_ref(self.node),
        };
        visitor.visit_seq(ItemAccess(items.iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        self.node.expect_mapping()?;
        visitor.visit_map(EntryAccess { remaining: self.node.entries().iter(), current: None })
    }

    /// A field whose value is null counts as absent.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let mut known = self.skipped_keys.to_vec();
        known.extend(fields.iter().filter(|field| !self.hidden_fields.contains(field)));
        self.node.expect_keys(&known)?;

        let entries = self.node.entries().iter();
        let remaining = entries
            .filter(|entry| !entry.value.is_null() && !self.skipped_keys.contains(&entry.name()));
        visitor.visit_map(EntryAccess { remaining, current: None })
    }

    /// Reads only variants without data, whose names may be in any letter case.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        if let Some(text) = self.node.text()
            && let Some(variant) = variants.iter().find(|name| name.eq_ignore_ascii_case(text))
        {
            return visitor.visit_enum(variant.into_deserializer());
        }
        Err(self.node.mismatch(&format!("one of {}", variants.join(", "))))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 f32 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct identifier ignored_any
    }
}

struct ItemAccess<'a>(std::slice::Iter<'a, Node>);

impl<'de> de::SeqAccess<'de> for ItemAccess<'_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.0.next().map(|item| read_child(seed, item)).transpose()
    }
}

struct EntryAccess<'a, I> {
    remaining: I,
    /// The entry whose key has been read, and whose value is next.
    current: Option<&'a Entry>,
}

impl<'de, 'a, I: Iterator<Item = &'a Entry>> de::MapAccess<'de> for EntryAccess<'a, I> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.current = self.remaining.next();
        self.current.map(|entry| seed.deserialize(entry.name().into_deserializer())).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        let Some(entry) = self.current else { return Err(de::Error::custom("a value has no key")) };
        read_child(seed, &entry.value).map_err(|problem| problem.within(entry.name()))
    }
}
