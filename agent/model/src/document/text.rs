//! Parses the bytes of a file into documents. A broken document does not affect the others.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess},
};
use serde_saphyr::{NonFiniteFloatPolicy, Spanned, UserMessageFormatter};

use super::{
    Problem, Size,
    tree::{Shape, Tree},
};

/// The size of the largest file that is parsed. It equals the size limit of a ConfigMap.
pub const MAX_FILE_BYTES: usize = 1 << 20;
const MAX_DEPTH: usize = 32;
const MAX_NODES: usize = Size::MAX_FILE.values;
const MAX_TEXT_MEBIBYTES: usize = Size::MAX_FILE.bytes >> 20;
const MAX_ALIASES: usize = 1000;

/// Parses a file. Returns each object in it, or the reason why that object cannot be read.
pub fn parse(bytes: &[u8]) -> Vec<Result<Tree, Problem>> {
    let text = match decode(bytes) {
        Ok(text) => text,
        Err(problem) => return vec![Err(problem)],
    };
    let mut objects = Vec::new();
    let mut left = Size::MAX_FILE;
    for (lines_before, document) in split(&text) {
        match parse_document(document, lines_before, &mut left) {
            Ok(tree) => {
                let Size { values, bytes } = tree.size();
                left.values = left.values.saturating_sub(values);
                left.bytes = left.bytes.saturating_sub(bytes);
                objects.extend(tree.into_objects().into_iter().map(Ok));
            }
            Err(problem) => {
                left.values = left.values.saturating_sub(1);
                objects.push(Err(problem));
            }
        }
        if left.values == 0 || left.bytes == 0 {
            return vec![Err(Problem::new(format!(
                "the file has over {MAX_NODES} values or {MAX_TEXT_MEBIBYTES} MiB of text, aliases expanded"
            )))];
        }
    }
    objects
}

/// Returns whether a file has nothing but white space, as after a command that failed to write it.
pub fn is_blank(bytes: &[u8]) -> bool {
    decode(bytes).is_ok_and(|text| text.trim().is_empty())
}

/// Decodes UTF-8, or the UTF-16 that PowerShell writes. Normalizes line ends and removes byte order
/// marks.
fn decode(bytes: &[u8]) -> Result<String, Problem> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(Problem::new("the file is larger than 1 MiB"));
    }
    let utf16 = |from_bytes: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let text = String::from_utf16(&pairs.iter().copied().map(from_bytes).collect::<Vec<_>>());
        match text {
            Ok(text) if rest.is_empty() => Ok(text),
            _ => Err(Problem::new("the file is not valid UTF-16")),
        }
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let lines = bytes[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n');
            Problem::new("this is not UTF-8; save the file as UTF-8").at_line(lines.count() as u64)
        })?,
    };
    // Files that were joined with `cat` have a byte order mark at the start of each part.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Splits a file into documents, each with the number of lines before it.
///
/// A document starts at a `---` at the start of a line, which YAML reserves. A `{` at the start of
/// a line after a closing `}` starts the next of several JSON objects.
fn split(text: &str) -> Vec<(u64, &str)> {
    let mut documents = Vec::new();
    let (mut start, mut first_line, mut offset) = (0, 0, 0);
    let (mut has_content, mut closed) = (false, false);
    for (number, line) in (0..).zip(text.split_inclusive('\n')) {
        let marker = line
            .strip_prefix("---")
            .is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace));
        if has_content && (marker || line.starts_with("%YAML ")) || closed && line.starts_with('{')
        {
            documents.push((first_line, &text[start..offset]));
            (start, first_line, has_content) = (offset, number, false);
        }
        if !line.trim().is_empty() && !line.starts_with(['#', '%']) {
            has_content = true;
            closed = line.starts_with(['{', '}']) && line.trim_end().ends_with('}');
        }
        offset += line.len();
    }
    documents.push((first_line, &text[start..]));
    documents
}

fn parse_document(text: &str, lines_before: u64, left: &mut Size) -> Result<Tree, Problem> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: left.values,
            max_aliases: MAX_ALIASES,
            // This counts a scalar again for each of its aliases.
            max_total_scalar_bytes: left.bytes,
            max_recorded_anchor_bytes: 2 * left.bytes,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: left.values },
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    // Parse the text as a list of documents, to distinguish an empty document from a broken one.
    let parsed: Result<Vec<Spanned<Raw>>, _> =
        serde_saphyr::from_str_multiple_with_options(text, options);
    let mut documents = parsed.map_err(|error| {
        let line = error.location().map_or(1, |location| location.line());
        let message = error.original_error().render_with_formatter(&UserMessageFormatter);
        // The parser counts lines from the start of the document, not of the file.
        let cause = message.split(" at line ").next().unwrap_or(&message);
        // The parser may have expanded many nodes before it failed. Charge the file's budget for
        // them, so that a file cannot repeat that work in every document.
        if error.budget_breach().is_some() || text.contains('&') && text.contains('*') {
            left.values = left.values.saturating_sub(MAX_NODES / 8);
        }
        if error.budget_breach().is_some()
            || ["too complex", "recursion limit"].iter().any(|words| cause.contains(words))
        {
            let limits =
                format!("{MAX_DEPTH} levels, {MAX_ALIASES} aliases, and {MAX_NODES} values and {MAX_TEXT_MEBIBYTES} MiB of text with the aliases expanded");
            return Problem::new(format!("the document exceeds the limits of {limits}"))
                .at_line(lines_before + line);
        }
        // A no-break space looks like a space, and the parser only fails on a later line.
        let odd_space = (1..=line).zip(text.lines()).find(|(_, text)| {
            text.contains(":\u{a0}") || text.trim_start_matches(' ').starts_with('\u{a0}')
        });
        match odd_space {
            Some((line, _)) => {
                Problem::new("this line has a no-break space where YAML needs a plain one")
                    .at_line(lines_before + line)
            }
            None => Problem::new(cause.replace(char::is_control, " ")).at_line(lines_before + line),
        }
    })?;
    if let Some(second) = documents.get(1) {
        return Err(Problem::new("start each document with ---")
            .at_line(lines_before + second.referenced.line()));
    }
    let empty = Tree { line: lines_before + 1, shape: Shape::Null };
    Ok(documents.pop().map_or(empty, |raw| convert(raw, text, lines_before)))
}

fn convert(raw: Spanned<Raw>, source: &str, lines_before: u64) -> Tree {
    let line = lines_before + raw.referenced.line();
    let child = |raw| convert(raw, source, lines_before);
    // With `into_iter`, a collection would keep the parser's buffer, which is several times its size.
    let shape = match raw.value {
        Raw::Null => Shape::Null,
        Raw::Text(text) => Shape::Text(text),
        Raw::Typed(printed) => {
            Shape::Text(spelling(raw.defined.span(), source).map_or(printed, str::to_owned))
        }
        Raw::List(mut items) => Shape::List(items.drain(..).map(child).collect()),
        Raw::Map(mut fields) => {
            let field = |(name, value): (Spanned<String>, _)| {
                (name.value, Tree { line: lines_before + name.referenced.line(), ..child(value) })
            };
            Shape::Map(fields.drain(..).map(field).collect())
        }
    };
    Tree { line, shape }
}

/// Returns a number or boolean as it was written, so that the label `1.10` does not turn into
/// `1.1`.
fn spelling(span: serde_saphyr::Span, source: &str) -> Option<&str> {
    let start = usize::try_from(span.byte_offset()?).ok()?;
    let text = source.get(start..start + usize::try_from(span.byte_len()?).ok()?)?;
    text.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c)).then_some(text)
}

/// A node as the YAML parser returns it.
enum Raw {
    Null,
    Text(String),
    /// A number or boolean.
    Typed(String),
    List(Vec<Spanned<Raw>>),
    Map(Vec<(Spanned<String>, Spanned<Raw>)>),
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(RawVisitor)
    }
}

struct RawVisitor;

macro_rules! visit_typed {
    ($($method:ident $type:ty,)*) => {$(
        fn $method<E: de::Error>(self, value: $type) -> Result<Raw, E> {
            Ok(Raw::Typed(value.to_string()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for RawVisitor {
    type Value = Raw;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    visit_typed! { visit_bool bool, visit_i64 i64, visit_u64 u64, visit_i128 i128, visit_u128 u128, visit_f64 f64, }

    fn visit_unit<E: de::Error>(self) -> Result<Raw, E> {
        Ok(Raw::Null)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Raw, E> {
        Ok(Raw::Text(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Raw, A::Error> {
        std::iter::from_fn(|| fields.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Raw::Map)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(bytes: &[u8]) -> Vec<String> {
        parse(bytes)
            .iter()
            .map(|tree| tree.as_ref().unwrap().text(&["name"]).unwrap().to_owned())
            .collect()
    }

    #[test]
    fn files_as_people_save_them_read_like_clean_ones() {
        let clean = "name: a\n---\nname: b\n";
        let utf16: Vec<u8> =
            format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(names(&utf16), ["a", "b"]);
        for text in [
            "%YAML 1.2\n---\nname: a\n...\n%YAML 1.2\n---\nname: b\n",
            clean,
            "\u{feff}name: a\r\n---\r\nname: b",
            "name: a\r---\rname: b\r",
            "%YAML 1.2\n---\nname: a\n...\n---\n---\n# nothing\n--- # second\nname: b\n---\n",
            "name: a\n\u{feff}---\nname: b",
            "[{\"name\": \"a\"},\n\t{\"name\": \"b\"}]",
            "{\n  \"name\": \"a\"\n}\n{\"name\": \"b\"}\n",
            "kind: List\nitems:\n- name: a\n- name: b\n",
        ] {
            assert_eq!(names(text.as_bytes()), ["a", "b"], "{text:?}");
        }
        assert!(parse(b"").is_empty() && parse(b"# only a comment\n").is_empty());
    }

    #[test]
    fn a_tree_holds_no_spare_memory() {
        let tree = parse(b"a: [1, 2, 3, 4, 5]").remove(0).unwrap();
        let Shape::Map(fields) = &tree.shape else { panic!("{tree:?}") };
        let Shape::List(items) = &fields[0].1.shape else { panic!("{tree:?}") };
        assert!(fields.capacity() <= 4 && items.capacity() == 5);
    }

    #[test]
    fn scalars_keep_their_spelling() {
        for text in ["1.10", "007", "no", "True", "1e3", "0x1F", "8:0", ".inf"] {
            assert_eq!(names(format!("# é\nx: &x {text}\nname: *x").as_bytes()), [text]);
            assert_eq!(names(format!("name: {text} # é").as_bytes()), [text]);
        }
    }

    #[test]
    fn a_broken_document_names_its_line_and_spares_the_others() {
        let parsed = parse(b"name: a\n---\nname: b\nname: c\n---\nname: d\n");
        assert!(parsed[0].is_ok());
        let problem = parsed[1].as_ref().unwrap_err();
        assert_eq!(problem.line, Some(4), "{problem}");
        assert!(problem.message.contains("duplicate"), "{problem}");
        assert_eq!(parsed[2].as_ref().unwrap().get("name").unwrap().line, 6);
    }

    #[test]
    fn a_space_pasted_from_a_web_page_is_named() {
        let problem = parse("a:\u{a0}b\nc: d\n".as_bytes()).remove(0).unwrap_err();
        assert!(problem.line == Some(1) && problem.message.contains("no-break space"), "{problem}");
    }

    #[test]
    fn input_past_a_limit_is_refused() {
        let level =
            |n: usize| format!("a{}: &a{} [{}]\n", n + 1, n + 1, format!("*a{n},").repeat(9));
        let bomb = format!("a0: &a0 x\n{}", (0..12).map(level).collect::<String>());
        for (text, cause) in [
            ("a: b\n".repeat(300_000), "larger than 1 MiB"),
            (format!("{}{}", "[".repeat(99), "]".repeat(99)), "32 levels"),
            (format!("{bomb}---\n").repeat(900), "over 50000 values"),
            (bomb, "1000 aliases"),
            ("a: 1\n---\n".repeat(60_000), "over 50000 values"),
        ] {
            let problem = parse(text.as_bytes()).remove(0).unwrap_err();
            assert!(problem.message.contains(cause), "{problem}");
        }
    }
}
