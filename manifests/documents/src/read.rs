//! Reading a node into a typed value.

use std::fmt::Display;

use allot_bus_schemas::Refusal;
use serde::{
    de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor},
    forward_to_deserialize_any,
};

use super::{Node, Problem, Value};

impl Node {
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        self.read_part(&[], &[])
    }

    /// The keys `elsewhere` are for the caller to read. The fields `hidden` are not for files to set.
    pub fn read_part<T: DeserializeOwned>(
        &self,
        elsewhere: &[&str],
        hidden: &[&str],
    ) -> Result<T, Problem> {
        T::deserialize(Reader { node: self, elsewhere, hidden })
            .map_err(|problem| problem.at(self.line))
    }

    /// Refuses anything but a mapping with only these keys.
    pub fn expect_keys(&self, known: &[&str]) -> Result<(), Problem> {
        if !matches!(self.value, Value::Map(_) | Value::Null(_)) {
            return Err(self.mismatch("a mapping of `key: value` lines"));
        }
        let unknown = self
            .entries()
            .iter()
            .map(|(key, _)| key)
            .find(|key| !known.contains(&key.text().unwrap_or_default()));
        let Some(key) = unknown else { return Ok(()) };
        let name = key.text().unwrap_or_default();
        let likeness = |other: &&&str| {
            (strsim::jaro_winkler(
                &name.chars().take(100).collect::<String>().to_lowercase(),
                &other.to_lowercase(),
            ) * 1000.0) as u32
        };
        let remedy = match known.iter().max_by_key(likeness) {
            _ if !known.contains(&"passwordSecret")
                && ["secret", "password"]
                    .iter()
                    .any(|word| name.to_lowercase().ends_with(word)) =>
            {
                "secrets are never in files like this; set them with the command for each"
                    .to_owned()
            }
            Some(nearest) if likeness(&nearest) >= 800 => format!("did you mean {nearest:?}?"),
            _ => format!("the fields here are {}", known.join(", ")),
        };
        Err(Problem::invalid(key.line, format!("the field {name:?} is not known; {remedy}")))
    }

    fn mismatch(&self, wanted: &str) -> Problem {
        let found = match &self.value {
            Value::Null(_) => "nothing".to_owned(),
            Value::Scalar(text) => format!("{:?}", text.chars().take(100).collect::<String>()),
            Value::List(_) => "a list".to_owned(),
            Value::Map(_) => "a mapping".to_owned(),
        };
        Problem::invalid(self.line, format!("found {found}; give {wanted}"))
    }

    fn number(&self) -> Option<f64> {
        self.text()?.trim().parse().ok().filter(|number: &f64| number.is_finite())
    }
}

impl Problem {
    fn at(self, line: u32) -> Self {
        Self { line: self.line.or(Some(line)), ..self }
    }

    #[must_use]
    pub fn within(self, field: &str) -> Self {
        Self { refusal: self.refusal.within(field), ..self }
    }
}

impl de::Error for Problem {
    fn custom<T: Display>(message: T) -> Self {
        Self { line: None, refusal: Refusal::invalid(message.to_string()) }
    }

    fn missing_field(field: &'static str) -> Self {
        Self::custom(format!("the field {field:?} is missing; add it"))
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    node: &'a Node,
    elsewhere: &'a [&'a str],
    hidden: &'a [&'a str],
}

fn read_seed<'de, S: DeserializeSeed<'de>>(seed: S, node: &Node) -> Result<S::Value, Problem> {
    seed.deserialize(Reader { node, elsewhere: &[], hidden: &[] })
        .map_err(|problem| problem.at(node.line))
}

impl Reader<'_> {
    /// `2.0` is as good as `2`.
    fn whole(self, most: u64) -> Result<u64, Problem> {
        let exact = self.node.text().and_then(|text| text.trim().parse().ok());
        let rounded = || {
            self.node
                .number()
                .filter(|number| number.fract() == 0.0 && *number >= 0.0)
                .map(|number| number as u64)
        };
        exact
            .or_else(rounded)
            .filter(|number| *number <= most)
            .ok_or_else(|| self.node.mismatch(&format!("a whole number from 0 to {most}")))
    }
}

impl<'de> de::Deserializer<'de> for Reader<'_> {
    type Error = Problem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match &self.node.value {
            Value::Null(_) => visitor.visit_unit(),
            Value::Scalar(text) => visitor.visit_str(text),
            Value::List(_) => self.deserialize_seq(visitor),
            Value::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if self.node.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        match self.node.text().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => visitor.visit_bool(true),
            "false" | "no" | "off" => visitor.visit_bool(false),
            _ => Err(self.node.mismatch("true or false")),
        }
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_u64(self.whole(u32::MAX.into())?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_u64(self.whole(u64::MAX)?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_f64(
            self.node.number().ok_or_else(|| self.node.mismatch("a number, such as 2 or 0.5"))?,
        )
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        visitor.visit_str(self.node.text().ok_or_else(|| {
            self.node.mismatch("text, in quotes if it holds a colon or a bracket")
        })?)
    }

    /// A single item may stand for a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        let items: &[Node] = match &self.node.value {
            Value::List(items) => items,
            Value::Null(_) => &[],
            Value::Scalar(_) | Value::Map(_) => std::slice::from_ref(self.node),
        };
        visitor.visit_seq(Items(items.iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Problem> {
        if !matches!(self.node.value, Value::Map(_) | Value::Null(_)) {
            return Err(self.node.mismatch("a mapping of `key: value` lines"));
        }
        visitor.visit_map(Entries { rest: self.node.entries().iter(), current: None })
    }

    /// A field that is left empty counts as left out.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let visible = fields.iter().filter(|field| !self.hidden.contains(field));
        self.node
            .expect_keys(&self.elsewhere.iter().chain(visible).copied().collect::<Vec<_>>())?;
        let own = |(key, value): &&(Node, Node)| {
            !value.is_null() && !self.elsewhere.contains(&key.text().unwrap_or_default())
        };
        visitor.visit_map(Entries { rest: self.node.entries().iter().filter(own), current: None })
    }

    /// Only of plain words, in any letter case.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Problem> {
        let found = self
            .node
            .text()
            .and_then(|text| words.iter().find(|word| word.eq_ignore_ascii_case(text)));
        visitor.visit_enum(
            found
                .ok_or_else(|| self.node.mismatch(&format!("one of {}", words.join(", "))))?
                .into_deserializer(),
        )
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 f32 char str bytes byte_buf unit unit_struct newtype_struct tuple tuple_struct
        identifier ignored_any
    }
}

struct Items<'a>(std::slice::Iter<'a, Node>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Problem;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.0.next().map(|item| read_seed(seed, item)).transpose()
    }
}

struct Entries<'a, I> {
    rest: I,
    current: Option<(&'a str, &'a Node)>,
}

impl<'de, 'a, I: Iterator<Item = &'a (Node, Node)>> de::MapAccess<'de> for Entries<'a, I> {
    type Error = Problem;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Problem> {
        self.current = self.rest.next().map(|(key, value)| (key.text().unwrap_or_default(), value));
        self.current.map(|(key, _)| seed.deserialize(key.into_deserializer())).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Problem> {
        let (key, value) = self.current.ok_or_else(|| de::Error::custom("a value has no key"))?;
        read_seed(seed, value).map_err(|problem| problem.within(key))
    }
}
