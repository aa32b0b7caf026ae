//! The adapters that `build.rs` attaches to fields whose JSON form differs from their protobuf type.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// An enum whose values are words in JSON and on the command line.
pub trait Word: Copy + Into<i32> + TryFrom<i32> + 'static {
    const WORDS: &[(i32, &str)];

    /// Empty for the unspecified value.
    fn word(self) -> &'static str {
        word_of::<Self>(self.into()).unwrap_or_default()
    }

    /// Reads a word in any letter case, with or without its hyphens. The error lists the words.
    fn from_word(text: &str) -> Result<Self, String> {
        let letters = |word: &str| word.replace(['-', '_'], "").to_ascii_lowercase();
        let wanted = letters(text);
        let found = Self::WORDS.iter().find(|(_, word)| letters(word) == wanted);
        found.and_then(|(number, _)| Self::try_from(*number).ok()).ok_or_else(|| {
            let words: Vec<_> = Self::WORDS.iter().map(|(_, word)| *word).collect();
            format!("{text:?} is not known; use one of {}", words.join(", "))
        })
    }
}

fn word_of<E: Word>(number: i32) -> Option<&'static str> {
    E::WORDS.iter().find(|(known, _)| *known == number).map(|(_, word)| *word)
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A value from a newer version prints as its number, so that an older client still shows the rest.
pub fn write_word<E: Word, S: Serializer>(number: &i32, serializer: S) -> Result<S::Ok, S::Error> {
    match word_of::<E>(*number) {
        Some(word) => serializer.serialize_some(word),
        None if *number == 0 => serializer.serialize_none(),
        None => serializer.serialize_some(&number.to_string()),
    }
}

pub fn read_word<'de, E: Word, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
    let word = Option::<String>::deserialize(deserializer)?;
    word.filter(|word| !word.is_empty())
        .map_or(Ok(0), |word| E::from_word(&word).map(Into::into).map_err(de::Error::custom))
}

/// Whole numbers print without a fraction: `2`, not `2.0`.
pub fn write_number<N: Copy + Into<Option<f64>>, S: Serializer>(
    number: &N,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    const EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;
    match (*number).into() {
        Some(number) if number.fract() == 0.0 && number.abs() < EXACT => {
            serializer.serialize_i64(number as i64)
        }
        number => number.serialize(serializer),
    }
}

pub fn write_numbers<K: Serialize, S: Serializer>(
    all: &std::collections::BTreeMap<K, f64>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Number(#[serde(serialize_with = "write_number")] f64);
    serializer.collect_map(all.iter().map(|(key, own)| (key, Number(*own))))
}

/// As a shell would.
pub fn split_words(line: &str) -> Result<Vec<String>, &'static str> {
    shlex::split(line).ok_or("a quote is not closed; close it, or give a list of words")
}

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

pub mod bytes_by_key {
    use std::collections::BTreeMap;

    use base64::{Engine, engine::general_purpose::STANDARD};

    use super::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(
        all: &BTreeMap<String, Vec<u8>>,
        serializer: S,
    ) -> Result<S::Ok, S::Error> {
        serializer.collect_map(all.iter().map(|(key, bytes)| (key, STANDARD.encode(bytes))))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        deserializer: D,
    ) -> Result<BTreeMap<String, Vec<u8>>, D::Error> {
        let decode =
            |(key, text): (_, String)| Ok((key, STANDARD.decode(text).map_err(de::Error::custom)?));
        BTreeMap::deserialize(deserializer)?.into_iter().map(decode).collect()
    }
}

pub mod inline {
    use serde_json::Value;

    use super::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<Value>(text).unwrap_or_default().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
        Ok(Option::<Value>::deserialize(deserializer)?
            .map(|value| value.to_string())
            .unwrap_or_default())
    }
}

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
