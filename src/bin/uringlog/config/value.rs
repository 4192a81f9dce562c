//! A setting's text as a number, a boolean or a string, by the rules of the broker's `properties2Object`.

use anyhow::{Context, Result, ensure};

/// The text of one setting, which is read as it was meant.
pub struct Value<'a> {
    text: &'a str,
    /// Whether a broker passes over it, or takes it for something else.
    pub is_misread: bool,
    pub warning: Option<&'static str>,
}

impl<'a> Value<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, is_misread: false, warning: None }
    }

    /// A Java `int`. A broker keeps its default if white space surrounds it.
    pub fn integer(&mut self) -> Result<i32> {
        let digits = trim(self.text);
        self.is_misread = digits != self.text;
        digits.parse().ok().context("expected a whole number, of at most 2147483647")
    }

    /// As [`integer`](Self::integer), for a size, a count or a time.
    pub fn unsigned(&mut self) -> Result<u32> {
        self.integer()?.try_into().ok().context("expected a number that is not negative")
    }

    /// To a broker all is false but `true`, in upper or lower case, with no white space.
    pub fn boolean(&mut self) -> Result<bool> {
        let text = trim(self.text);
        let is_true = text.eq_ignore_ascii_case("true");
        ensure!(is_true || is_false(text), "expected true or false; a broker takes this for false");
        self.is_misread = is_true && text != self.text;
        Ok(is_true)
    }

    /// One of an enum's constants. A broker keeps its default if the case is wrong.
    pub fn one_of(&mut self, constants: &[&'static str]) -> Result<&'static str> {
        let text = trim(self.text);
        let found = constants.iter().find(|constant| constant.eq_ignore_ascii_case(text));
        self.is_misread = found != Some(&text);
        found.copied().with_context(|| format!("expected {}", constants.join(" or ")))
    }

    /// The text without surrounding white space.
    pub fn string(&self) -> &'a str {
        trim(self.text)
    }

    /// The text with its white space, which may be part of a directory's name.
    pub fn path(&mut self) -> String {
        if self.string() != self.text {
            self.warning = Some("remove the white space around the path, since only newer brokers drop it");
        }
        if !self.text.is_ascii() {
            self.warning =
                Some("brokers read the file as ISO 8859-1, where other characters need \\u escapes");
        }
        self.text.to_owned()
    }
}

pub fn is_false(text: &str) -> bool {
    ["false", "no", "off", "0", ""].iter().any(|word| text.eq_ignore_ascii_case(word))
}

/// Java's `String.trim`.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|character| character <= ' ')
}
