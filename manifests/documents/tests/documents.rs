//! What the parsers accept, and that written YAML reads back unchanged.

#![allow(clippy::unwrap_used, reason = "a helper that fails should fail its test")]

use allot_bus_schemas::{ErrorCode, limits::MIB};
use allot_documents::{Node, parse, parse_json, to_yaml};
use serde_json::{Value, json};

fn read(text: &str) -> Vec<Value> {
    let documents = parse(text.as_bytes(), MIB).unwrap();
    documents.iter().map(|document| document.read().unwrap()).collect()
}

#[test]
fn brackets_and_quotes_may_be_indented_as_loosely_as_kubectl_allows() {
    for text in [
        "pod:\n  args: [\n    \"a b\"\n  ]\n",
        "pod:\n  args: [\n  \"a b\",\n]\n",
        "pod:\n  args:\n  - \"a\n  b\"\n",
        "pod: {\n  args: [a b]\n}\n",
    ] {
        assert_eq!(read(text), [json!({"pod": {"args": ["a b"]}})], "{text}");
    }
}

#[test]
fn json_is_read_with_its_own_escapes_and_white_space() {
    let text = "{\n\t\"a\":\t\"\\ud83d\\ude00\\/\",\n\t\"b\":[1,true,null],\"c\"\n:\n{}\n}";
    assert_eq!(read(text), [json!({"a": "😀/", "b": ["1", "true", null], "c": {}})]);
}

#[test]
fn json_values_in_a_row_are_documents_with_their_own_lines() {
    let text = "{\"é\": 1}\n{\n\"b\": 2\n}{\"c\": 3}\n\n[4]\n";
    let documents = parse(text.as_bytes(), MIB).unwrap();
    let lines: Vec<_> = documents.iter().map(|document| document.line).collect();
    assert_eq!(lines, [1, 2, 4, 6]);
    assert_eq!(parse("{}\n{}\n{a: b: c}".as_bytes(), MIB).unwrap_err().line, Some(3));
}

#[test]
fn utf_16_without_a_byte_order_mark_is_refused_with_the_remedy() {
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes: Vec<u8> = "a: b\n".encode_utf16().flat_map(to_bytes).collect();
        let message = parse(bytes.as_slice(), MIB).unwrap_err().to_string();
        assert!(message.contains("byte-order mark; save the file as UTF-8"), "{message}");
    }
}

#[test]
fn the_json_parser_reads_only_json() {
    let node = parse_json("\u{feff}{\"a\": 2.0}".as_bytes()).unwrap();
    assert_eq!(node.get("a").and_then(Node::text), Some("2"));
    for text in ["a: b", "{a: b}", "{} {}", ""] {
        let message = parse_json(text.as_bytes()).unwrap_err().to_string();
        assert!(message.starts_with("this is not valid JSON"), "{text}: {message}");
    }
    assert_eq!(parse_json(b"{\"a\": 1,\n\"a\": 2,\n\"b\": 3}").unwrap_err().line, Some(2));
    let too_deep = parse_json("[".repeat(1_000).as_bytes()).unwrap_err();
    assert_eq!(too_deep.refusal.code(), ErrorCode::TooLarge);
}

#[test]
fn written_yaml_reads_back_unchanged() {
    let long = "word ".repeat(40);
    let texts = [
        "", "null", "~", "007", "yes", "a: b", "# c", " d ", "e\nf", "g\n\n", "\n h", "i\r\nj",
        "\u{1b}", "*k", "---", &long,
    ];
    let value = json!({"texts": texts, "nested": [{"a": {"b": texts}}], "none": [], "empty": {}});
    assert_eq!(read(&to_yaml(&value).unwrap()), [value]);
    assert_eq!(to_yaml(&json!([{"a": ["b"], "c": 1}])).unwrap(), "- a:\n  - b\n  c: 1\n");
}
