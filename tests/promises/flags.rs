//! The commands and their flags, as `-h` shows them, against `flags.txt`.

use std::path::Path;

use crate::common::command;
use crate::list::Observed;

/// Forms of values that the help does not list as possible values. Each is tried on the argument parser.
const VALUE_FORMS: [(&str, &[&str]); 8] = [
    ("bench --arrivals", &["steady", "poisson", "burst:100"]),
    ("bench --size", &["1024", "1KiB", "128..4KiB", "128:9,64KiB:1"]),
    ("bench --duration", &["500ms", "5s"]),
    ("compare --slo", &["p99=2ms", "p99.9=500us", "p999=1ms", "p9999=1ms", "max=1s"]),
    ("compare --strategies", &["group-commit,none"]),
    ("compare --tolerance", &["5", "5%"]),
    ("get --since", &["1700000000000", "2026-01-31T12:00:00Z", "2026-01-31T12:00:00", "10m"]),
    ("get --tag", &["*", "paid"]),
];

#[test]
fn every_command_and_flag_is_still_there() {
    let mut observed = Observed::default();
    let top = help("-h").unwrap();
    read_help(&mut observed, "uringlog", &top);
    for name in first_words(&top, "Commands:").filter(|&name| name != "help") {
        read_help(&mut observed, name, &help(&format!("{name} -h")).unwrap());
    }

    // The parser checks a value before it acts on `-h`, so no command is run.
    assert!(help("bench --arrivals nonsense -h").is_none());
    for (flag, values) in VALUE_FORMS {
        for value in values {
            if help(&format!("{flag} {value} -h")).is_some() {
                observed.add(flag, &format!("accepts={value}"));
            }
        }
    }
    observed.assert_keeps(include_str!("flags.txt"), "flags.txt");
}

#[test]
#[cfg(feature = "server")]
fn the_table_of_options_has_every_flag_of_serve() {
    let page = include_str!("../../docs/options.md");
    let help = help("serve -h").unwrap();
    let flags: Vec<_> = help
        .lines()
        .filter_map(|line| line.split_whitespace().next())
        .filter(|word| word.starts_with("--"))
        .collect();
    assert!(flags.len() > 50, "{flags:?}");
    for flag in flags {
        assert!(page.contains(&format!("`{flag}`")) || page.contains(&format!("`{flag} ")), "{flag}");
    }
}

/// The help text, so wide that each flag takes one line. `None` if the arguments are refused.
fn help(arguments: &str) -> Option<String> {
    let output = command(Path::new("."), arguments).env("COLUMNS", "10000").output().unwrap();
    output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
}

/// The lines under a heading.
fn lines_under<'a>(help: &'a str, heading: &'a str) -> impl Iterator<Item = &'a str> {
    help.lines().skip_while(move |&line| line != heading).skip(1).take_while(|line| !line.is_empty())
}

/// The first word of each line under a heading.
fn first_words<'a>(help: &'a str, heading: &'a str) -> impl Iterator<Item = &'a str> {
    lines_under(help, heading).filter_map(|line| line.split_whitespace().next())
}

fn read_help(observed: &mut Observed, command: &str, help: &str) {
    observed.add(command, "command");
    for (index, line) in lines_under(help, "Arguments:").enumerate() {
        let name = format!("{command} argument {}", index + 1);
        observed.add(&name, "value");
        if line.trim_start().starts_with('[') {
            observed.add(&name, "optional");
        }
        read_values(observed, &name, line);
    }

    // The usage line names the flags that are required.
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap();
    for line in help.lines().map(str::trim_start).filter(|line| line.starts_with('-')) {
        // A line is like `-h, --help  Print help` or `--topic <TOPIC>  The topic`.
        let syntax = line.split("  ").next().unwrap();
        let long = syntax.split(' ').find(|word| word.starts_with("--")).unwrap_or(syntax);
        let name = format!("{command} {long}");
        observed.add(&name, if syntax.contains('<') { "value" } else { "switch" });
        if let Some((short, _)) = syntax.split_once(", ") {
            observed.add(&name, &format!("short={short}"));
        }
        if !usage.contains(&format!("{long} ")) {
            observed.add(&name, "optional");
        }
        read_values(observed, &name, line);
    }
}

fn read_values(observed: &mut Observed, name: &str, line: &str) {
    let note = |opening: &str| Some(line.split_once(opening)?.1.split_once(']')?.0);
    // A default that is described in words may be reworded, so only its first part counts, if that is a value.
    if let Some(default) = note("[default: ").and_then(|text| text.split(", ").next())
        && !default.contains(' ')
    {
        observed.add(name, &format!("default={default}"));
    }
    if let Some(values) = note("[possible values: ") {
        for value in values.split(", ") {
            observed.add(name, &format!("accepts={value}"));
        }
    }
}
