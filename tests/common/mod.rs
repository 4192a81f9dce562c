#![allow(dead_code, reason = "each test file uses its own part of this")]

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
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

/// The first three numbers of loopback addresses that no other test is likely to use, so that nodes can have fixed ports.
pub fn loopback_network() -> String {
    format!("127.{}.{}", fastrand::u8(1..), fastrand::u8(..))
}

/// Every file and directory under a directory.
pub fn paths_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.flat_map(|path| [paths_under(&path), vec![path]]).flatten().collect()
}

/// The files under a directory that have this text.
pub fn files_with(dir: &Path, text: &str) -> Vec<PathBuf> {
    let has_text = |path: &PathBuf| {
        std::fs::read(path).is_ok_and(|bytes| memchr::memmem::find(&bytes, text.as_bytes()).is_some())
    };
    paths_under(dir).into_iter().filter(has_text).collect()
}

/// The disk space that a store's segments take.
pub fn log_space(dir: &Path) -> u64 {
    let is_segment = |path: &PathBuf| path.file_name().is_some_and(|name| name.len() == 20);
    let segments = paths_under(&dir.join("commitlog")).into_iter().filter(is_segment);
    segments.map(|path| path.metadata().map_or(0, |it| it.blocks() * 512)).sum()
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
