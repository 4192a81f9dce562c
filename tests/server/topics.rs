//! A topic's own lifetime, as its attributes set it.

use tempfile::tempdir;

use crate::admin::create;
use crate::common::files_with;
use crate::frame::Frame;
use crate::harness::*;

fn update(attributes: &str) -> Frame {
    create("t", 1).with("attributes", attributes)
}

#[test]
fn attributes_set_a_topics_settings_and_bad_ones_change_nothing() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.ok(update("+reserve.time=2,+compression.type=lz4"));
    for (attributes, cause) in [
        ("+retention.ms=0", "retention age"),
        ("+retention.ms=soon", "retention.ms"),
        ("+retention.ms=5,+cleanup.policy=NEVER", "COMPACTION"),
        ("+delete.retention.ms=5", "compacted"),
    ] {
        client.refused(update(attributes), 1, cause);
    }
    let config = client.ok(Frame::new(351).with("topic", "t"));
    assert!(holds(&config, r#""retention.ms":"7200000""#) && holds(&config, r#""compression.type":"lz4""#));
    client.ok(send("t", "again ".repeat(500)));
    assert!(client.ok(pull("t", 0, 0)).body.len() < 500);

    // A consumer whose messages have expired goes on with the next, as if there were a gap.
    client.ok(update("+retention.ms=1"));
    eventually(|| client.ok(about_queue(31, "t")).text("offset") == Some("1"));
    let pulled = client.call(pull("t", 0, 0));
    assert!(pulled.code != 21 && pulled.body.is_empty() && pulled.text("nextBeginOffset") == Some("1"));
}

#[test]
fn deleting_a_topic_erases_it_if_its_attribute_says_so() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.ok(update("+delete.erase=true"));
    let offset = offset_of(&client.ok(send("t", "SECRET")));
    client.ok(send_back(offset, "g", 18));
    client.ok(send_back(offset, "g", -1));
    client.ok(Frame::new(215).with("topic", "t"));
    eventually(|| files_with(dir.path(), "SECRET").is_empty());
    client.ok(send("other", "a"));
}
