//! Comparing what the binary offers with a list of promises.
//!
//! A list has one line for each flag or field: its name, a colon, and the words that must hold for it,
//! as in `dump .tag: null string`. A word such as `null|string` holds if either half does. A line that starts
//! with `#` is a comment.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

/// What a test has seen the binary offer.
#[derive(Default)]
pub struct Observed(BTreeMap<String, BTreeSet<String>>);

impl Observed {
    pub fn add(&mut self, name: &str, word: &str) {
        self.0.entry(name.to_owned()).or_default().insert(word.to_owned());
    }

    /// The promises in `list` that have not been seen. Without the `server` feature, the server's are left out.
    pub fn missing(&self, list: &str) -> Vec<String> {
        let mut missing = Vec::new();
        for line in list.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
            let needs_server = line.starts_with("serve") || line.starts_with("bench --connect");
            if needs_server && !cfg!(feature = "server") {
                continue;
            }
            let (name, words) = line.split_once(": ").unwrap_or_else(|| panic!("no colon in {line:?}"));
            for word in words.split(' ') {
                if !word.split('|').any(|choice| self.has(name, choice)) {
                    missing.push(format!("{name}: {word}"));
                }
            }
        }
        missing
    }

    fn has(&self, name: &str, word: &str) -> bool {
        self.0.get(name).is_some_and(|words| words.contains(word))
    }

    /// Fails if a promise in `list` has not been seen.
    ///
    /// It also saves what was seen as `target/tmp/promises-{file}`, in the form of a list. At a release, copy
    /// the new lines from there.
    pub fn assert_keeps(&self, list: &str, file: &str) {
        let mut text = String::new();
        for (name, words) in &self.0 {
            let words: Vec<&str> = words.iter().map(String::as_str).collect();
            text += &format!("{name}: {}\n", words.join(" "));
        }
        let saved = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("promises-{file}"));
        fs::write(&saved, text).unwrap();

        let missing = self.missing(list);
        assert!(
            missing.is_empty(),
            "the binary breaks these promises in {file}:\n{}\nwhat it offers is in {}",
            missing.join("\n"),
            saved.display()
        );
    }
}

#[test]
fn additions_pass_and_losses_do_not() {
    let mut observed = Observed::default();
    observed.add("dump .tag", "string");
    observed.add("dump .tag", "null");
    observed.add("dump .new", "integer");
    assert!(observed.missing("# A comment.\n\ndump .tag: string\ndump .new: null|integer").is_empty());
    assert_eq!(
        observed.missing("dump .tag: integer string\ndump .gone: string"),
        ["dump .tag: integer", "dump .gone: string"]
    );
}
