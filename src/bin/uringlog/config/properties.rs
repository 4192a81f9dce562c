//! The syntax of a properties file, as `java.util.Properties.load(InputStream)` reads it.
//!
//! The `java-properties` crate does not agree with Java: it fails on a comment such as `# C:\users` and on
//! surrogate pairs, and drops a last line that ends in a backslash.

use anyhow::{Context, Result};

const BLANKS: [char; 3] = [' ', '\t', '\x0c'];

#[derive(Debug)]
pub struct Property {
    /// The line on which it begins, counted from 1.
    pub line: usize,
    pub value: String,
}

/// The properties with their names, in the order of their lines. A name may come more than once.
pub fn parse(bytes: &[u8]) -> Result<Vec<(String, Property)>> {
    // Java takes each byte for one character, which is ISO 8859-1.
    let text: String = bytes.iter().copied().map(char::from).collect();
    let mut properties = Vec::new();
    for (line, content) in logical_lines(&text) {
        let (name, value) = split(&content);
        let bad_escape = || format!("line {line}: \\u needs four hex digits; write a backslash as \\\\");
        let name = unescape(name).with_context(bad_escape)?;
        let value = unescape(value).with_context(bad_escape)?;
        properties.push((name, Property { line, value }));
    }
    Ok(properties)
}

/// Joins continued lines, and drops comments and blank lines. Each comes with the number of its first line.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let text = text.replace("\r\n", "\n");
    let mut lines = Vec::new();
    let mut joined = String::new();
    let mut first = 0;
    // The empty line at the end completes a last line that asks to be continued.
    for (index, line) in text.split(['\n', '\r']).chain([""]).enumerate() {
        let line = line.trim_start_matches(BLANKS);
        if joined.is_empty() {
            if line.is_empty() || line.starts_with(['#', '!']) {
                continue;
            }
            first = index + 1;
        }
        joined.push_str(line);
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        if backslashes % 2 == 1 {
            joined.pop();
        } else {
            lines.push((first, std::mem::take(&mut joined)));
        }
    }
    lines
}

/// The name ends at the first blank, `=` or `:` that is not escaped. The value keeps its trailing blanks.
fn split(line: &str) -> (&str, &str) {
    let mut escaped = false;
    for (at, character) in line.char_indices() {
        if !escaped && (BLANKS.contains(&character) || matches!(character, '=' | ':')) {
            let rest = line[at..].trim_start_matches(BLANKS);
            let rest = rest.strip_prefix(['=', ':']).unwrap_or(rest);
            return (&line[..at], rest.trim_start_matches(BLANKS));
        }
        escaped = !escaped && character == '\\';
    }
    (line, "")
}

/// `None` if a `\u` is not followed by four hex digits.
fn unescape(text: &str) -> Option<String> {
    // Two escapes can make one character, so this collects UTF-16 code units.
    let mut units = Vec::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        if character != '\\' {
            units.push(character as u16);
            continue;
        }
        let unit = match characters.next()? {
            't' => 0x09,
            'n' => 0x0a,
            'f' => 0x0c,
            'r' => 0x0d,
            'u' => (0..4).try_fold(0, |unit, _| Some(unit * 16 + characters.next()?.to_digit(16)? as u16))?,
            other => other as u16,
        };
        units.push(unit);
    }
    Some(String::from_utf16_lossy(&units))
}

#[cfg(test)]
mod tests {
    use super::parse;

    /// Each expected value is what OpenJDK 17 gives for `a`.
    #[test]
    fn a_file_is_read_as_java_reads_it() {
        let cases: [(&[u8], Option<&str>); 18] = [
            (b"a=1\na=2", Some("2")),
            (b" \x0ca\t: 1 ", Some("1 ")),
            (b"a 1", Some("1")),
            (b"a = = 1", Some("= 1")),
            (b"a", Some("")),
            (b"a\\ =1", None),
            (b"b=1\ra=2\r", Some("2")),
            (b"a=1 # two", Some("1 # two")),
            (b"a=1\\\r\n  #2", Some("1#2")),
            (b"a=1\\\n\n2", Some("1")),
            (b"a=1\\\\\n2", Some("1\\")),
            (b"# b\\\na=1", Some("1")),
            (b"\\u0061=\\u00\\\n 31\\t\\q", Some("1\tq")),
            (b"# C:\\users\na=1", Some("1")),
            (b"a=1\\", Some("1")),
            (b"a=\\ud83d\\ude00", Some("\u{1f600}")),
            (b"a=1\\\n\x0b\xa02", Some("1\x0b\u{a0}2")),
            (b"a=\xc3\xa9\x80", Some("\u{c3}\u{a9}\u{80}")),
        ];
        for (bytes, expected) in cases {
            let properties = parse(bytes).unwrap();
            let value =
                properties.iter().rfind(|(name, _)| name == "a").map(|(_, property)| property.value.as_str());
            assert_eq!(value, expected, "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_bad_unicode_escape_is_refused_with_its_line() {
        for text in ["\r\na=\\u+123", "\ra=\\u12", "\na=C:\\users"] {
            assert!(parse(text.as_bytes()).unwrap_err().to_string().starts_with("line 2: "), "{text}");
        }
    }
}
