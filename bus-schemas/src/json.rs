//! The serde adapters that `build.rs` attaches to the fields whose JSON form differs from that of
//! their Rust type.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An enum whose values are written as words, such as `very-high`, in JSON and on the command line.
pub trait Word: Copy + Into<i32> + TryFrom<i32> + 'static {
    /// The number and the word of each value, except the unspecified one.
    const WORDS: &[(i32, &str)];

    /// Returns the value's word, which is empty for the unspecified value.
    fn word(self) -> &'static str {
        word_of::<Self>(self.into()).unwrap_or_default()
    }

    /// Reads a word in any letter case, with or without its hyphens. The error lists the words.
    fn from_word(text: &str) -> Result<Self, String> {
        let normalize = |word: &str| word.replace(['-', '_'], "").to_ascii_lowercase();
        let wanted = normalize(text);
        if let Some((number, _)) = Self::WORDS.iter().find(|(_, word)| normalize(word) == wanted)
            && let Ok(value) = Self::try_from(*number)
        {
            return Ok(value);
        }
        let words: Vec<_> = Self::WORDS.iter().map(|(_, word)| *word).collect();
        Err(format!("{text:?} is not known; use one of {}", words.join(", ")))
    }
}

fn word_of<E: Word>(number: i32) -> Option<&'static str> {
    E::WORDS.iter().find(|(known, _)| *known == number).map(|(_, word)| *word)
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// Writes an enum value as its word, or as null if it is unspecified. A value from a newer version
/// is written as its number, so that an older client can still show the rest of the message.
pub fn write_word<E: Word, S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    match word_of::<E>(*number) {
        Some(word) => serializer.serialize_some(word),
        None if *number == 0 => serializer.serialize_none(),
        None => serializer.serialize_some(&number.to_string()),
    }
}

/// Reads a word. Null and the empty string mean the unspecified value.
pub fn read_word<'de, E: Word, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
    match Option::<String>::deserialize(deserializer)?.as_deref() {
        None | Some("") => Ok(0),
        Some(word) => E::from_word(word).map(Into::into).map_err(de::Error::custom),
    }
}

/// Writes a whole number without a fraction: `2` rather than `2.0`.
pub fn write_number<N: Copy + Into<Option<f64>>, S: Serializer>(
    number: &N,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    /// Below this, an `f64` can represent every integer.
    const MAX_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match (*number).into() {
        Some(number) if number.fract() == 0.0 && number.abs() < MAX_EXACT => {
            serializer.serialize_i64(number as i64)
        }
        number => number.serialize(serializer),
    }
}

/// Writes each value of a map as [`write_number`] does.
pub fn write_numbers<K: Serialize, S: Serializer>(
    numbers: &BTreeMap<K, f64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Number(#[serde(serialize_with = "write_number")] f64);
    serializer.collect_map(numbers.iter().map(|(key, number)| (key, Number(*number))))
}

/// Splits a command line into words, as a shell would.
pub fn split_words(line: &str) -> Result<Vec<String>, &'static str> {
    shlex::split(line).ok_or("a quote is not closed; close it, or give a list of words")
}

/// Reads a list of words, or one string that [`split_words`] turns into a list.
pub fn read_words<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    struct Words;

    impl<'de> de::Visitor<'de> for Words {
        type Value = Vec<String>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a command line, or a list of words")
        }

        fn visit_str<E: de::Error>(self, line: &str) -> Result<Self::Value, E> {
            split_words(line).map_err(E::custom)
        }

        fn visit_seq<A: de::SeqAccess<'de>>(self, words: A) -> Result<Self::Value, A::Error> {
            Vec::deserialize(de::value::SeqAccessDeserializer::new(words))
        }
    }

    deserializer.deserialize_any(Words)
}

/// Bytes are a base64 string in JSON.
pub mod bytes {
    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        STANDARD.decode(String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// A map of bytes is an object of base64 strings in JSON.
pub mod bytes_by_key {
    use std::collections::BTreeMap;

    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(
        map: &BTreeMap<String, Vec<u8>>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_map(map.iter().map(|(key, bytes)| (key, STANDARD.encode(bytes))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<String, Vec<u8>>, D::Error> {
        let decode =
            |(key, text): (_, String)| Ok((key, STANDARD.decode(text).map_err(de::Error::custom)?));
        BTreeMap::deserialize(deserializer)?.into_iter().map(decode).collect()
    }
}

/// A string that holds JSON is embedded as that JSON, without quotes. An empty string is null.
pub mod inline {
    use serde_json::Value;

    use super::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
        // The empty string is not valid JSON, and stands for a value that is unset.
        serde_json::from_str::<Value>(text).unwrap_or(Value::Null).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
        let value = Option::<Value>::deserialize(deserializer)?;
        Ok(value.map_or(String::new(), |value| value.to_string()))
    }
}

/// Milliseconds since the Unix epoch are an RFC 3339 string in JSON.
pub mod time {
    use super::{Deserialize, Deserializer, Serializer, de};
    use crate::units;

    pub fn serialize<S: Serializer>(time: &i64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&units::format_time(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
        units::parse_time(&String::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Like [`time`], for a time that may be unset.
pub mod optional_time {
    use super::{Deserialize, Deserializer, Serialize, Serializer, de};
    use crate::units;

    pub fn serialize<S: Serializer>(time: &Option<i64>, serializer: S) -> Result<S::Ok, S::Error> {
        time.map(units::format_time).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Option<i64>, D::Error> {
        let text = Option::<String>::deserialize(deserializer)?;
        text.map(|text| units::parse_time(&text).map_err(de::Error::custom)).transpose()
    }
}
