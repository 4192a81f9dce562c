#![allow(dead_code, reason = "each test file uses its own part of this")]

use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;
use uringlog::{IoBackend, Message, Options, Receipt, Record, Store};

pub const SEGMENT: u64 = 64 << 10;
/// `Auto` is the ring wherever the ring works. scripts/check-syscalls proves that it is then used.
pub const BACKENDS: [IoBackend; 3] = [IoBackend::Auto, IoBackend::Syscall, IoBackend::Msync];

pub fn small() -> Options {
    Options::default().segment_size(SEGMENT)
}

pub fn put(store: &Store, message: Message<'_>) -> Receipt {
    store.append(message).unwrap().wait().unwrap()
}

pub fn records(store: &Store) -> Vec<Record> {
    store.scan_all().map(Result::unwrap).collect()
}

#[cfg(feature = "cli")]
pub fn command(dir: &Path, line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_uringlog"));
    command
        .current_dir(dir)
        .args(line.split(' '))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

#[cfg(feature = "cli")]
pub fn run(dir: &Path, line: &str, input: impl AsRef<[u8]>) -> Output {
    let mut child = command(dir, line).spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref());
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

pub fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]).status().unwrap().success()
    );
}

/// The JSON lines that a command printed, which must have succeeded.
pub fn lines(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

pub fn assert_fails(output: Output, status: i32, text: &str) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(status) && stderr.contains(text), "{}: {stderr}", output.status);
}
