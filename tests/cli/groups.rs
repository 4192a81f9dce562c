//! `get --group` moves the position only past the lines that its reader has taken.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::common::*;
use tempfile::{TempDir, tempdir};

const GET: &str = "get store --topic t --queue 0 --group g";

fn filled() -> TempDir {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic t --segment-size 4KiB", "line\n".repeat(200)));
    dir
}

fn position(dir: &Path) -> u64 {
    lines(run(dir, "stat store --json", ""))[0]["groups"][0]["position"].as_u64().unwrap_or(0)
}

fn start(dir: &Path, flags: &str, out: impl Into<Stdio>) -> Child {
    command(dir, format!("{GET} {flags}").trim()).stdout(out).spawn().unwrap()
}

/// Takes whole lines, and then one byte of the next, as a reader without a buffer does.
fn take_lines(from: &mut impl Read, mut count: usize) {
    let mut byte = [0];
    while count > 0 {
        from.read_exact(&mut byte).unwrap();
        count -= usize::from(byte == *b"\n");
    }
    from.read_exact(&mut byte).unwrap();
}

#[test]
fn lines_that_are_left_in_a_pipe_or_a_socket_come_again() {
    let dir = filled();
    let mut expected = 0;
    for flags in ["", "--follow", "--count 9"] {
        let pipe = io::pipe().map(|(ours, theirs)| (OwnedFd::from(ours), OwnedFd::from(theirs)));
        let socket = UnixStream::pair().map(|(ours, theirs)| (ours.into(), theirs.into()));
        for (ours, theirs) in [pipe.unwrap(), socket.unwrap()] {
            let mut child = start(dir.path(), flags, theirs);
            take_lines(&mut File::from(ours), 3);
            assert!(child.wait().unwrap().success());
            expected += 3;
            assert_eq!(position(dir.path()), expected, "{flags}");
        }
    }
}

#[test]
fn head_takes_only_the_lines_that_it_prints() {
    let dir = filled();
    for first in [0, 2, 4] {
        let script = ["-c", &format!("$0 {GET} | head -n 2"), env!("CARGO_BIN_EXE_uringlog")];
        let printed = lines(Command::new("sh").current_dir(dir.path()).args(script).output().unwrap());
        assert_eq!([&printed[0]["queue_offset"], &printed[1]["queue_offset"]], [first, first + 1]);
    }
}

#[test]
fn a_reader_that_pauses_has_its_progress_saved() {
    let dir = filled();
    let mut child = start(dir.path(), "", Stdio::piped());
    take_lines(child.stdout.as_mut().unwrap(), 5);
    let deadline = Instant::now() + Duration::from_secs(30);
    while position(dir.path()) == 0 {
        assert!(Instant::now() < deadline, "no position was saved");
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(position(dir.path()) <= 5);
}

#[test]
fn a_socket_or_a_file_that_takes_all_moves_the_group_and_a_full_device_does_not() {
    let dir = filled();
    let full = File::options().write(true).open("/dev/full").unwrap();
    assert_eq!(start(dir.path(), "", full).wait().unwrap().code(), Some(1));
    assert_eq!(position(dir.path()), 0);

    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut child = start(dir.path(), "--count 50", OwnedFd::from(theirs));
    assert_eq!(io::read_to_string(ours).unwrap().lines().count(), 50);
    assert!(child.wait().unwrap().success());

    let path = dir.path().join("out");
    assert!(start(dir.path(), "", File::create(&path).unwrap()).wait().unwrap().success());
    assert_eq!((fs::read_to_string(path).unwrap().lines().count(), position(dir.path())), (150, 200));
}

#[test]
fn skipping_what_has_expired_is_saved_even_if_nothing_is_printed() {
    let dir = filled();
    lines(run(dir.path(), &format!("{GET} --count 1"), ""));
    lines(run(dir.path(), "put store --topic other", "line\n".repeat(200)));
    assert!(run(dir.path(), "trim store --retention-size 8KiB", "").status.success());
    assert_fails(run(dir.path(), &format!("{GET} --follow"), ""), 1, "messages 1 to 199 were deleted");
    assert!(lines(run(dir.path(), &format!("{GET} --skip-expired"), "")).is_empty());
    assert_eq!(position(dir.path()), 200);
}

/// Fills a queue of `t`, and has retention delete all of it.
fn expire(dir: &Path, queue: u32) {
    lines(run(dir, &format!("put store --topic t --queue {queue}"), "line\n".repeat(200)));
    lines(run(dir, "put store --topic other", "line\n".repeat(200)));
    assert!(run(dir, "trim store --retention-size 8KiB", "").status.success());
}

#[test]
fn a_group_whose_first_run_found_nothing_is_told_what_has_expired() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic other --segment-size 4KiB", "a\n"));
    assert!(lines(run(dir.path(), GET, "")).is_empty());
    expire(dir.path(), 0);
    assert_fails(run(dir.path(), GET, ""), 1, "messages 0 to 199 were deleted");
}

#[test]
fn a_group_has_missed_what_expired_in_any_queue_since_it_began_in_the_topic() {
    let dir = filled();
    let get = |queue: u32| run(dir.path(), &format!("get store --topic t --queue {queue} --group g"), "");
    expire(dir.path(), 1);
    assert!(lines(get(0)).is_empty() && lines(get(1)).is_empty());
    expire(dir.path(), 2);
    assert_fails(get(2), 1, "messages 0 to 199 were deleted");
}

#[test]
#[ignore = "needs unshare, and the right to make a user namespace"]
fn a_socket_from_another_network_namespace_takes_the_output() {
    let dir = filled();
    let (ours, theirs) = UnixStream::pair().unwrap();
    let mut child = Command::new("unshare")
        .args(["--map-root-user", "--net", env!("CARGO_BIN_EXE_uringlog")])
        .args(GET.split(' '))
        .current_dir(dir.path())
        .stdout(OwnedFd::from(theirs))
        .spawn()
        .unwrap();
    take_lines(&mut &ours, 3);
    drop(ours);
    assert!(child.wait().unwrap().success());
    assert_eq!(position(dir.path()), 3);
}
