//! Prometheus's text format. Every name gets the prefix `uringlog_`.

use std::fmt::Display;

/// The text that is being built, and the labels that all its samples carry.
pub struct Page<'a> {
    pub text: String,
    pub labels: &'a [(&'a str, &'a str)],
}

impl Page<'_> {
    /// Starts a metric with its `HELP` and `TYPE` lines.
    pub fn family(&mut self, name: &str, help: &str, kind: &str) {
        self.text += &format!("# HELP uringlog_{name} {help}\n# TYPE uringlog_{name} {kind}\n");
    }

    /// Adds metrics that have one value each, given with their names and their help.
    pub fn values(&mut self, values: &[(&str, &str, u64)]) {
        for &(name, help, value) in values {
            self.family(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
            self.sample(name, &[], value);
        }
    }

    /// Adds a line with one value. Its `own` labels replace any shared ones of the same name.
    pub fn sample(&mut self, name: &str, own: &[(&str, &str)], value: impl Display) {
        let shared = self.labels.iter().filter(|(name, _)| own.iter().all(|(taken, _)| taken != name));
        let labels: Vec<String> = shared.chain(own).map(|(name, value)| label(name, value)).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.text += &format!("uringlog_{name}{labels} {value}\n");
    }
}

/// Formats `name="value"`, with the name made legal and the value escaped.
fn label(name: &str, value: &str) -> String {
    let prefix = if name.starts_with(|first: char| !first.is_ascii_digit()) { "" } else { "_" };
    let name = name.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    format!("{prefix}{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}
