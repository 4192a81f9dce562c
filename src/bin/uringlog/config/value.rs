//! A setting's text as a number, a boolean or a string, by the rules of the broker's `properties2Object`.

use anyhow::{Context, Result};

/// The text of one setting. Reading it leaves a warning if a broker does not take it as it was likely meant.
pub struct Value<'a> {
    text: &'a str,
    pub warning: Option<&'static str>,
}

impl<'a> Value<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, warning: None }
    }

    /// A Java `int`. `None` if white space surrounds it, since a broker then keeps its default.
    pub fn integer(&mut self) -> Result<Option<i32>> {
        let digits = trim(self.text);
        let number = digits.parse().ok().context("expected a whole number, of at most 2147483647")?;
        if digits != self.text {
            self.warning = Some("brokers ignore a number with white space around it, and so does uringlog");
            return Ok(None);
        }
        Ok(Some(number))
    }

    /// As [`integer`](Self::integer), for a size, a count or a time.
    pub fn unsigned(&mut self) -> Result<Option<u32>> {
        self.integer()?.map(u32::try_from).transpose().ok().context("expected a number that is not negative")
    }

    /// Only `true` is true, in upper or lower case.
    pub fn boolean(&mut self) -> bool {
        let is_true = self.text.eq_ignore_ascii_case("true");
        if !is_true && !trim(self.text).eq_ignore_ascii_case("false") {
            self.warning = Some("brokers take anything but exactly \"true\" for false, and so does uringlog");
        }
        is_true
    }

    /// The text without surrounding white space.
    pub fn string(&mut self) -> &'a str {
        let trimmed = trim(self.text);
        if trimmed != self.text {
            self.warning = Some("remove the white space around the value, since only newer brokers drop it");
        }
        trimmed
    }

    /// The text with its white space, which may be part of a directory's name.
    pub fn path(&mut self) -> String {
        // Only for its warning about white space.
        self.string();
        if !self.text.is_ascii() {
            self.warning =
                Some("brokers read the file as ISO 8859-1, where other characters need \\u escapes");
        }
        self.text.to_owned()
    }
}

/// Java's `String.trim`.
pub fn trim(text: &str) -> &str {
    text.trim_matches(|character| character <= ' ')
}
