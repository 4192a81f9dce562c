use std::io::Write;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::TRANSPORTS;
use crate::common::{assert_fails, command, lines, put, run, small};
use crate::frame::Frame;
use crate::harness::*;

#[test]
fn pipelined_sends_keep_their_order_with_either_header_and_one_way_sends_get_no_answer() {
    for flags in TRANSPORTS.into_iter().chain(["--flush per-append", "--flush none --write-path staged"]) {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), flags);
        let mut client = server.connect();
        let request = |at: i32| Frame {
            opaque: at,
            binary: at % 2 == 0,
            flag: if at % 3 == 0 { 2 } else { 0 },
            ..send("t", at.to_string())
        };
        let bytes: Vec<u8> = (0..99).flat_map(|at| encoded(&request(at))).collect();
        bytes.chunks(777).for_each(|piece| client.stream.write_all(piece).unwrap());
        client.stream.shutdown(std::net::Shutdown::Write).unwrap();
        let responses: Vec<Frame> = std::iter::from_fn(|| client.next()).collect();
        assert_eq!(responses.len(), 66);
        for response in responses {
            assert_eq!((response.code, response.binary), (0, response.opaque % 2 == 0));
            assert_eq!(response.text("queueOffset"), Some(&response.opaque.to_string()[..]));
        }
        assert!(
            server.scrape("/metrics").contains("uringlog_appended_messages_total 99\n")
                && server.scrape("/").contains("404")
        );
    }
}

#[test]
fn sigterm_answers_what_is_open_and_a_backup_keeps_positions_and_topics() {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), transport);
        let mut client = server.connect();
        client.ok(Frame::new(17)
            .with("topic", "wide")
            .with("readQueueNums", 20)
            .with("writeQueueNums", 20)
            .with("perm", 4));
        client.ok(send("t", "a"));
        client.post(pull("t", 1, 60_000));
        client.ok(about_queue(15, "t").with("commitOffset", 1));
        server.terminate();
        assert_eq!((client.next().unwrap().code, client.next()), (19, None));
        assert!(server.ended_well() && !dir.path().join("store/abort").exists());
        std::fs::rename(dir.path().join("store"), dir.path().join("old")).unwrap();
        assert!(run(dir.path(), "backup old store", "").status.success());

        let server = Server::start(dir.path(), transport);
        let mut client = server.connect();
        assert_eq!(client.ok(about_queue(14, "t")).text("offset"), Some("1"));
        let route: Value =
            serde_json::from_slice(&client.ok(Frame::new(105).with("topic", "wide")).body).unwrap();
        assert_eq!(
            (&route["queueDatas"][0]["readQueueNums"], &route["brokerDatas"][0]["brokerAddrs"]["0"]),
            (&json!(20), &json!(server.address))
        );
        client.refused(send("wide", "a"), 16, "permissions");
    }
}

#[test]
fn topics_come_from_the_first_format_of_their_file_or_else_from_the_queues() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic unlisted --queue 11 --segment-size 8MiB", "a\n"));
    let file = dir.path().join("store/uringlog.topics.json");
    std::fs::write(&file, r#"{"version":3,"topics":{}}"#).unwrap();
    assert_fails(run(dir.path(), "serve store --listen 127.0.0.1:0", ""), 1, "format version 3");
    std::fs::write(&file, r#"{"version":1,"topics":{"listed":{"read_queues":3,"write_queues":2,"perm":6}}}"#)
        .unwrap();
    let server = Server::start(dir.path(), "");
    for (topic, queues) in [("listed", [3, 2]), ("unlisted", [12, 8])] {
        let route: Value =
            serde_json::from_slice(&server.connect().ok(Frame::new(105).with("topic", topic)).body).unwrap();
        assert_eq!(
            [&route["queueDatas"][0]["readQueueNums"], &route["queueDatas"][0]["writeQueueNums"]],
            queues
        );
    }
}

#[test]
fn a_pull_waits_for_a_matching_message_and_is_told_where_the_queue_lies() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let (mut consumer, mut producer) = (server.connect(), server.connect());
    consumer.post(pull("t", 0, 60_000).with("subscription", "paid"));
    for tag in ["new", "paid"] {
        producer.ok(send("t", format!("is {tag}")).with("properties", format!("TAGS\x01{tag}\x02")));
    }
    let found = consumer.next().unwrap();
    assert!(holds(&found, "is paid") && !holds(&found, "is new"));
    let mut outcome = |request| {
        let response = consumer.call(request);
        (response.code, response.text("nextBeginOffset").unwrap().parse::<u64>().unwrap())
    };
    assert_eq!(
        [pull("t", 2, 10), pull("t", 9, 0), pull("t", -1, 0)].map(&mut outcome),
        [(19, 2), (21, 2), (21, 0)]
    );
    assert_eq!(
        [pull("t", 0, 0).with("subscription", "lost"), pull("t", 0, 0).with("maxMsgBytes", 1)]
            .map(&mut outcome),
        [(20, 2), (0, 1)]
    );

    let subscribed = || pull("t", 0, 0).with("sysFlag", 0).with("subVersion", 5);
    let heartbeat = |version: i32| {
        let group = json!({"groupName": "g", "subscriptionDataSet": [{"topic": "t", "subString": "new", "subVersion": version}]});
        Frame::new(34).with_body(json!({"clientID": "c", "consumerDataSet": [group]}).to_string())
    };
    consumer.refused(subscribed(), 24, "no heartbeat");
    consumer.ok(heartbeat(4));
    consumer.refused(subscribed(), 25, "older");
    consumer.ok(heartbeat(5));
    assert!(!holds(&consumer.ok(subscribed()), "is paid"));
}

#[test]
fn a_filter_that_passes_over_a_long_backlog_says_how_far_it_has_got() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic t --segment-size 8MiB", "a\n".repeat(17_000)));
    let server = Server::start(dir.path(), "");
    let response = server.connect().call(pull("t", 0, 60_000).with("subscription", "rare"));
    assert_eq!((response.code, response.text("nextBeginOffset")), (20, Some("16384")));
}

#[test]
fn a_retry_waits_its_delay_and_survives_a_kill() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--retry-delays 1h,100ms");
    let mut client = server.connect();
    client.ok(send("t", "again").with("properties", "KEYS\x01a  b\x02__CRC32#\x01123\x02EMPTY\x01\x02"));
    client.ok(Frame::new(36).with("group", "g").with("offset", 0).with("delayLevel", 1));
    assert_eq!(client.call(pull("%RETRY%g", 0, 20)).code, 19);
    client.ok(Frame::new(36).with("group", "g").with("offset", 0).with("delayLevel", 0));
    drop(server);

    let server = Server::start(dir.path(), "");
    assert!(holds(&server.connect().ok(pull("%RETRY%g", 0, 10_000)), "again"));
    let stored = &lines(run(dir.path(), "dump store", ""))[1];
    assert_eq!((&stored["keys"], &stored["properties"]["RETRY_TOPIC"]), (&json!(["a", "b"]), &json!("t")));
}

#[test]
fn a_queue_is_locked_by_one_client_at_a_time() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let granted = |code: i32, client: &str| {
        let body = json!({"consumerGroup": "g", "clientId": client, "mqSet": [{"topic": "t", "brokerName": "b", "queueId": 1}]});
        holds(&server.connect().ok(Frame::new(code).with_body(body.to_string())), "queueId")
    };
    let steps = [(41, "a"), (41, "b"), (42, "b"), (41, "a"), (42, "a"), (41, "b")];
    assert_eq!(steps.map(|(code, client)| granted(code, client)), [true, false, false, true, true, true]);
}

#[test]
fn a_transaction_is_decided_once_and_only_by_its_producer() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.ok(send("t", "held").with("properties", "TRAN_MSG\x01true\x02PGROUP\x01p\x02UNIQ_KEY\x01u\x02"));
    let commit = || {
        Frame::new(37)
            .with("commitLogOffset", 0)
            .with("commitOrRollback", 8)
            .with("producerGroup", "p")
            .with("msgId", "u")
    };
    client.refused(commit().with("producerGroup", "other"), 1, "not this producer's");
    client.refused(commit().with("msgId", "other"), 1, "not this producer's");
    client.refused(
        Frame::new(36).with("group", "g").with("offset", 0).with("delayLevel", 0),
        1,
        "never delivered",
    );
    assert_eq!(client.call(pull("t", 0, 0)).code, 19);
    client.ok(commit());
    client.refused(commit(), 1, "decided already");
    assert_eq!(client.ok(pull("t", 0, 0)).text("maxOffset"), Some("1"));
}

#[test]
fn what_is_lacking_or_illegal_is_refused_by_name_and_stores_nothing() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--max-topics 1 --max-message-size 1KiB");
    let mut client = server.connect();
    client.refused(Frame::new(400), 3, "pop mode, request code 400 is not supported");
    client.refused(
        send("t", "a").with("properties", "TIMER_DEL_UNIQKEY\x01u\x02"),
        13,
        "recalling a message by its key is not supported",
    );
    client.refused(pull("t", 0, 0).with("expressionType", "SQL92"), 23, "SQL92 is not supported");
    client.refused(send("t", [0; 1025]), 13, "maximum message size");
    client.refused(send("t", "not a batch").with("batch", true), 13, "message 1 of the batch");
    client.refused(send("t", "a").with("queueId", 8), 1, "no queue 8");
    client.refused(send("t", "a").with("flag", "x"), 1, "flag");
    client.refused(send("../t", "a"), 17, "../t");
    client.refused(send("SCHEDULE_TOPIC_XXXX", "a"), 16, "system topic");
    assert_eq!(client.call(pull("t", 0, 0)).code, 19);
    client.refused(send("second", "a"), 17, "--max-topics");
    assert_eq!(client.call(pull("%DLQ%g", 0, 0)).code, 19);
    client.refused(
        send("t", "a").with("properties", "REPLY_TO_CLIENT\x01me"),
        13,
        "request and reply is not supported",
    );
    client.refused(pull("t", 0, 0).with("subscription", "a||".repeat(3000)), 23, "tag expression");
    client.refused(
        about_queue(15, "t").with("consumerGroup", "g".repeat(123)).with("commitOffset", 0),
        1,
        "1 to 122",
    );
    client.refused(
        about_queue(15, "t").with("consumerGroup", "../g").with("commitOffset", 0),
        1,
        "no legal name",
    );
    client.refused(Frame::new(34).with_body("{"), 1, "malformed");
    assert!(lines(run(dir.path(), "dump store", "")).is_empty());

    assert_fails(
        run(dir.path(), &format!("serve other --listen {}", server.address), ""),
        1,
        "cannot listen",
    );
    assert_fails(
        run(dir.path(), "serve other --listen 127.0.0.1:0 --advertise 0.0.0.0:1", ""),
        2,
        "--advertise",
    );
    assert_fails(run(dir.path(), "serve other --listen 127.0.0.1:0 --tls enforcing", ""), 2, "--tls-cert");
    assert!(!dir.path().join("other").exists());
}

#[test]
fn bench_measures_and_verifies_over_the_network() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--max-message-size 4KiB");
    let bench = |flags: &str| {
        run(
            dir.path(),
            &format!("bench --json --connect {} --warmup 20ms --duration 300ms {flags}", server.address),
            "",
        )
    };
    for flags in ["--producers 2 --consumers 2 --topics 2 --size 1..2KiB", "--rate 500 --consumers 1"] {
        let report = &lines(bench(flags))[0];
        assert_eq!((&report["verified"], &report["errors"]), (&json!(true), &json!(0)));
        assert!(report["messages"].as_u64() > Some(0) && report["end_to_end_us"]["p50"].as_f64() > Some(0.0));
    }
    assert_fails(bench("--size 5KiB"), 1, "maximum message size");
    assert_fails(bench("--flush none"), 2, "--flush");
}

#[test]
fn generators_that_share_a_server_each_know_their_own_messages() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let store = uringlog::Store::open(dir.path().join("source"), small()).unwrap();
    put(&store, uringlog::Message::new("orders", "replayed").queue(2));
    let start = |flags: &str| {
        let line =
            format!("bench --json --connect {} --warmup 0s --rate 200 --consumers 1 {flags}", server.address);
        command(dir.path(), &line).spawn().unwrap()
    };
    let first = start("--duration 2s --queues 8");
    // The others have fewer queues, which must not shrink the topic.
    std::thread::sleep(std::time::Duration::from_millis(700));
    let others = ["--duration 300ms --queues 2 --size 100", "--duration 300ms --replay source"].map(start);
    for child in others.into_iter().chain([first]) {
        let report = &lines(child.wait_with_output().unwrap())[0];
        assert_eq!((&report["verified"], &report["errors"]), (&json!(true), &json!(0)));
        assert!(report["intervals"][0]["sync_p99_us"].is_null() && report["messages"].as_u64() > Some(0));
    }
    assert!(!dir.path().join("store/consumequeue/orders").exists());
}
