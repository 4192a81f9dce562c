//! Commands under limits on memory and threads. These use `prlimit` and `script`, from util-linux.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::common::*;
use serde_json::json;
use tempfile::tempdir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_uringlog");

#[test]
fn a_huge_json_line_is_refused_in_little_memory() {
    let dir = tempdir().unwrap();
    // An error message would spend six bytes on each of these.
    let long = "\x7f".repeat(20_000_000);
    let properties: String = (0..1_500_000).map(|name| format!(r#""{name}":"a","#)).collect();
    let fields = [
        format!(r#""keys":[{}"a"]"#, r#""a","#.repeat(5_000_000)),
        format!(r#""keys":[{}""]"#, r#""","#.repeat(5_000_000)),
        format!(r#""properties":{{{properties}"a":"a"}}"#),
        format!(r#""properties":{{"{long}":""}}"#),
        format!(r#""keys":[" {long}"]"#),
        format!(r#""keys":"{long}""#),
        format!(r#""topic":"{long}""#),
        format!(r#""queue":"{long}""#),
        format!(r#""prepared":{{"crc32":"{long}"}}"#),
    ];
    let objects = fields.iter().map(|field| format!(r#"{{"body":"x",{field}}}"#));
    for line in objects.chain([format!(r#""{long}""#)]) {
        fs::write(dir.path().join("input"), format!("\n{line}")).unwrap();
        let output = Command::new("prlimit")
            .current_dir(dir.path())
            .args([&format!("--data={}", 150 << 20), PROGRAM])
            .args("put store input --topic t --format jsonl --segment-size 64KiB".split(' '))
            .output()
            .unwrap();
        assert!(output.stderr.len() < 1000, "{line:.40}");
        assert_fails(output, 1, "line 2");
    }
}

#[test]
fn as_many_keys_as_fit_a_record_are_stored() {
    let dir = tempdir().unwrap();
    let line = json!({"topic": "t", "keys": vec!["a"; 16_371], "body": "x", "queue": null}).to_string();
    lines(run(dir.path(), "put store --format jsonl --segment-size 64KiB", line));
    assert_eq!(lines(run(dir.path(), "dump store", ""))[0]["keys"].as_array().unwrap().len(), 16_371);
}

#[test]
fn no_command_panics_when_it_cannot_start_a_thread() {
    let dir = tempdir().unwrap();
    // The limit does not bind root, who becomes a user that runs nothing else. That user must reach the program.
    let is_root = dir.path().metadata().unwrap().uid() == 0;
    fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).unwrap();
    fs::copy(PROGRAM, dir.path().join("uringlog")).unwrap();
    fs::write(dir.path().join("input"), "a\n").unwrap();
    let commands = [
        "put store input --topic t --segment-size 64KiB",
        "recover store",
        "repair store",
        "trim store --retention-size 1GiB",
        "bench --duration 20ms --warmup 0s --rate 100 --consumers 1 --segment-size 1MiB",
    ];
    for threads in (1..=10).rev() {
        for line in commands {
            // `script` gives the command a terminal, without which it shows no spinner.
            let mut command = Command::new("script");
            let limited = format!("exec prlimit --nproc={threads} ./uringlog {line} --io syscall");
            command.current_dir(dir.path()).args(["-qec", &limited, "/dev/null"]);
            command.env("TERM", "xterm").env("SHELL", "/bin/sh");
            if is_root {
                command.uid(54_391).gid(54_391);
            }
            let output = command.output().unwrap();
            let said = String::from_utf8_lossy(&output.stdout);
            let is_clear =
                output.status.success() || output.status.code() == Some(1) && said.contains("error: ");
            assert!(is_clear && !said.contains("panicked"), "{line}, with {threads} threads: {said}");
        }
    }
}
