//! Parses flag values that are lists of fields, such as `path=/data,readwrite`.

use allot_bus_schemas::Word;

/// The fields of one value. Names are case-insensitive, and are looked up in lower case. A field
/// without `=` has the value `true`.
pub struct Fields<'a>(Vec<(String, &'a str)>);

fn split_fields(text: &str) -> impl Iterator<Item = (String, &str)> {
    text.split(',').map(|field| {
        let (name, value) = field.split_once('=').unwrap_or((field, "true"));
        (name.to_ascii_lowercase(), value)
    })
}

impl<'a> Fields<'a> {
    /// Parses `text`, and rejects any field that `example` does not have.
    pub fn parse(text: &'a str, example: &str) -> Result<Self, String> {
        let fields: Vec<_> = split_fields(text).collect();
        for (name, _) in &fields {
            if !split_fields(example).any(|(known, _)| known == *name) {
                return Err(format!("{name:?} is not known; write it like {example}"));
            }
        }
        Ok(Self(fields))
    }

    /// Returns a field's value. If the field is repeated, the last one wins.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.iter().rfind(|(field, _)| field == name).map(|(_, value)| *value)
    }

    /// Returns a field's value, or an empty string if it is absent.
    pub fn text(&self, name: &str) -> String {
        self.get(name).unwrap_or_default().to_owned()
    }

    /// Splits a field's value at colons and semicolons, since commas already separate fields.
    pub fn list(&self, name: &str) -> Vec<String> {
        let items = self.get(name).unwrap_or_default().split([':', ';']);
        items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
    }

    pub fn boolean(&self, name: &str) -> Result<Option<bool>, String> {
        let Some(value) = self.get(name) else { return Ok(None) };
        value.parse().map(Some).map_err(|_| format!("{name} is true or false"))
    }

    /// Returns the number of an enum value, or 0 (unspecified) if the field is absent.
    pub fn word<W: Word>(&self, name: &str) -> Result<i32, String> {
        match self.get(name) {
            Some(word) => Ok(W::from_word(word)?.into()),
            None => Ok(0),
        }
    }
}

pub fn port_number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{text:?} is not a port; give a number"))
}
