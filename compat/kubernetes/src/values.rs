//! Takes single values out of an object, and converts them to Allot's types.
//!
//! Each `field` argument is the field's name, for the error if its value is refused.

use allot_bus_schemas::{Refusal, Word, split_words};
use allot_documents::Node;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    leftovers::is_empty,
    objects::{Count, Words},
};

/// Takes a text. Allot's messages hold an absent text as an empty one.
pub fn take_text(text: &mut Option<String>) -> String {
    text.take().unwrap_or_default()
}

/// Takes the name of a value of the enum `W`, and returns that value's protobuf number, or 0
/// (unspecified) if the text is absent.
pub fn take_word<W: Word>(text: &mut Option<String>, field: &str) -> Result<i32, Refusal> {
    let text = take_text(text);
    if text.is_empty() {
        return Ok(0);
    }
    match W::from_word(&text) {
        Ok(word) => Ok(word.into()),
        Err(message) => Err(Refusal::invalid(message).within(field)),
    }
}

/// Takes a number of pods or runs, which must be at least 1.
pub fn take_count(count: &mut Count, field: &str) -> Result<Option<u32>, Refusal> {
    let Some(text) = count.take() else { return Ok(None) };
    match text.trim().parse() {
        Ok(number) if number > 0 => Ok(Some(number)),
        _ => Err(Refusal::invalid("give a whole number, from 1").within(field)),
    }
}

pub fn take_words(words: &mut Option<Words>, field: &str) -> Result<Vec<String>, Refusal> {
    match words.take() {
        None => Ok(Vec::new()),
        Some(Words::Line(line)) => {
            split_words(&line).map_err(|message| Refusal::invalid(message).within(field))
        }
        Some(Words::List(words)) => {
            Ok(words.into_iter().map(|word| word.unwrap_or_else(|| "null".into())).collect())
        }
    }
}

/// Reads a number that Kubernetes holds as text, by the same rules as a number in a manifest.
pub fn read_number<N: DeserializeOwned>(text: &str, field: &str) -> Result<N, Refusal> {
    Node::scalar(1, text).read().map_err(|problem| problem.refusal.within(field))
}

/// Refuses a field that Allot lacks, and without which the workload would not run correctly.
pub fn refuse_if_present(value: &Value, field: &str, message: &str) -> Result<(), Refusal> {
    if is_empty(value) { Ok(()) } else { Err(Refusal::invalid(message).within(field)) }
}
