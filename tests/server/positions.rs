//! A group's position never lies beyond its queue's end.

use std::fs;
use std::io::Write;

use serde_json::json;
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;

fn update(position: u64) -> Frame {
    about_queue(15, "t").with("commitOffset", position)
}

#[test]
fn a_position_beyond_the_queues_end_is_refused_and_the_last_good_one_is_saved() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.refused(update(1), 1, "beyond the end");
    client.ok(send("t", "a"));
    client.ok(update(1));
    client.refused(update(2), 1, "beyond the end");
    client.ok(pull("t", 0, 0).with("sysFlag", 5).with("commitOffset", 2));
    assert_eq!(client.ok(about_queue(14, "t")).text("offset"), Some("1"));
    drop(client);
    server.terminate();
    assert!(server.ended_well());
    assert_eq!(lines(run(dir.path(), "stat store --json", ""))[0]["groups"][0]["position"], json!(1));
}

#[test]
fn a_connections_updates_and_reads_of_a_position_keep_their_order() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    for end in 1..=20 {
        client.ok(send("t", "a"));
        // Only the first update has to ask the store where the queue ends.
        let read = |opaque| Frame { opaque, ..about_queue(14, "t") };
        let requests = [update(end), read(1), update(0), read(2)];
        client.stream.write_all(&requests.iter().flat_map(encoded).collect::<Vec<u8>>()).unwrap();
        let mut responses: Vec<Frame> = requests.iter().map(|_| client.next().unwrap()).collect();
        responses.sort_by_key(|response| response.opaque);
        assert_eq!(responses[2].text("offset"), Some(&end.to_string()[..]));
        assert_eq!(responses[3].text("offset"), Some("0"));
    }
}

#[test]
fn a_saved_position_beyond_the_end_is_moved_back_for_good() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put longer --topic t --segment-size 8MiB", "a\nb\nc\n"));
    lines(run(dir.path(), "put store --topic t --segment-size 8MiB", "a\n"));
    let longer = uringlog::Store::open_read_only(dir.path().join("longer"), Default::default()).unwrap();
    longer.save_position("g", "t", 0, uringlog::QueueOffset(3)).unwrap();
    fs::rename(dir.path().join("longer/uringlog.groups"), dir.path().join("store/uringlog.groups")).unwrap();

    for _ in 0..2 {
        let server = Server::start(dir.path(), "");
        assert_eq!(server.connect().ok(about_queue(14, "t")).text("offset"), Some("1"));
        for _ in 0..3 {
            server.connect().ok(send("t", "not to be skipped"));
        }
        server.terminate();
        assert!(server.ended_well());
    }
}
