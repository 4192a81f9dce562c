//! Signed requests, and what each account may do.

use std::collections::BTreeMap;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::json;
use tempfile::{TempDir, tempdir};
use uringlog::server::{self, Config, Tls};

use crate::common::{assert_fails, lines, run};
use crate::frame::Frame;
use crate::harness::*;

const ACCOUNTS: &str = "
accounts:
  - accessKey: shop
    secretKey: 12345678
    defaultTopicPerm: DENY
    topicPerms:
      - t=PUB|SUB
      - outbox=PUB
    groupPerms:
      - g=SUB
  - accessKey: admin
    secretKey: top-secret
    admin: true
";

fn signed(frame: Frame, access_key: &str, secret: &str) -> Frame {
    let frame = frame.with("AccessKey", access_key);
    let fields: BTreeMap<&str, &str> = frame.fields.iter().collect();
    let content = [fields.into_values().collect::<String>().as_bytes(), &frame.body].concat();
    let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret.as_bytes());
    frame.with("Signature", BASE64_STANDARD.encode(hmac::sign(&key, &content)))
}

fn as_shop(frame: Frame) -> Frame {
    signed(frame, "shop", "12345678")
}

fn as_admin(frame: Frame) -> Frame {
    signed(frame, "admin", "top-secret")
}

fn with_accounts(accounts: &str) -> (TempDir, Server) {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("acl.yml"), accounts).unwrap();
    let server = Server::start(dir.path(), "--accounts acl.yml --retry-delays 1ms");
    (dir, server)
}

#[test]
fn no_request_gets_in_without_a_right_signature() {
    let (dir, server) = with_accounts(ACCOUNTS);
    let mut client = server.connect();
    for code in 0..500 {
        client.refused(Frame { code, ..send("t", "a") }, 16, "not signed");
    }
    client.refused(signed(send("t", "a"), "shop", "wrong"), 16, "signature is wrong");
    client.refused(signed(send("t", "a"), "nobody", ""), 16, "signature is wrong");
    client.refused(as_shop(send("t", "a")).with_body("altered"), 16, "signature is wrong");
    client.refused(as_shop(send("t", "a")).with("queueId", 1), 16, "signature is wrong");
    assert!(lines(run(dir.path(), "dump store", "")).is_empty());
}

#[test]
fn an_account_gets_only_its_topics_and_groups() {
    let (_dir, server) = with_accounts(&format!("\u{FEFF}{}", ACCOUNTS.replace('\n', "\r\n")));
    let mut client = server.connect();
    client.ok(as_shop(send("outbox", "hidden")));
    client.ok(as_shop(send("t", "seen")));
    assert!(holds(&client.ok(as_shop(pull("t", 0, 0))), "seen"));

    let subscription = json!({"groupName": "g", "subscriptionDataSet": [{"topic": "outbox"}]});
    let heartbeat = json!({"clientID": "c", "consumerDataSet": [subscription]});
    for (request, text) in [
        (send("other", "a"), "may not send to topic other"),
        (send("%RETRY%h", "a"), "may not send to topic %RETRY%h"),
        (pull("outbox", 0, 0), "may not read topic outbox"),
        (pull("t", 0, 0).with("consumerGroup", "h"), "may not consume in group h"),
        (Frame::new(33).with("offset", 0), "may not read topic outbox"),
        (
            Frame::new(36).with("group", "g").with("offset", 0).with("delayLevel", 1),
            "may not read topic outbox",
        ),
        (Frame::new(34).with_body(heartbeat.to_string()), "may not read topic outbox"),
        (Frame::new(215).with("topic", "t"), "needs an administrator"),
        (Frame::new(26), "needs an administrator"),
    ] {
        client.refused(as_shop(request), 16, text);
    }
    let config = client.ok(as_admin(Frame::new(26)));
    assert!(holds(&config, "aclEnable=true") && !holds(&config, "top-secret") && !holds(&config, "12345678"));
    client.ok(as_admin(Frame::new(215).with("topic", "t")));
}

#[test]
fn access_control_that_cannot_be_honoured_stops_the_start() {
    let dir = tempdir().unwrap();
    let serve = |flags: &str| run(dir.path(), &format!("serve store --listen 127.0.0.1:0 {flags}"), "");
    for (setting, text) in [
        ("aclEnable=true", "--accounts"),
        ("aclEnable = TRUE ", "--accounts"),
        ("authenticationEnabled=true", "authenticationEnabled"),
        ("brokerPermission=4", "brokerPermission"),
    ] {
        fs::write(dir.path().join("broker.conf"), setting).unwrap();
        assert_fails(serve("--config broker.conf"), 2, text);
    }
    for (accounts, text) in [
        ("accounts: top-secret", "line 1"),
        (
            "accounts:\n- accessKey: a\n  secretKey: top-secret\n  defaultTopicPerm: ALL",
            "line 4: a permission is",
        ),
        (&ACCOUNTS.replace("topicPerms", "topicPerm"), "acl.yml: line 6: topicPerm is unknown"),
        ("", "no accounts"),
    ] {
        fs::write(dir.path().join("acl.yml"), accounts).unwrap();
        let output = serve("--accounts acl.yml");
        assert!(!String::from_utf8_lossy(&output.stderr).contains("top-secret"));
        assert_fails(output, 1, text);
    }
    assert!(!dir.path().join("store").exists());
}

#[test]
fn an_address_beyond_loopback_needs_protection() {
    // Nothing can listen on this address, which is reserved for documentation. So a server that passes the check fails.
    let config = || Config::default().listen("192.0.2.1:10911".parse().unwrap());
    let is_refused = |config| server::Server::bind(config).unwrap_err().to_string().contains("--insecure");
    let tls = || Tls::new("missing", "missing");
    assert!(is_refused(config()) && is_refused(config().tls(tls())));
    assert!(is_refused(config().tls(tls().client_ca("missing").client_optional(true))));
    assert!(is_refused(config().tls(tls().client_ca("missing").allow_plain(true))));
    assert!(!is_refused(config().tls(tls().client_ca("missing"))));
    assert!(!is_refused(config().accounts("missing")) && !is_refused(config().insecure(true)));

    let dir = tempdir().unwrap();
    let mut lines = vec!["serve store --listen 192.0.2.1:10911"];
    if cfg!(feature = "replication") {
        lines.push("serve store --listen 127.0.0.1:0 --node-id 1 --peers 1=192.0.2.1:10920");
    }
    for line in lines {
        let output = run(dir.path(), line, "");
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("--insecure"));
        assert_fails(run(dir.path(), &format!("{line} --insecure"), ""), 1, "cannot listen");
    }
    assert!(!dir.path().join("store").exists());
}

#[test]
fn changed_accounts_bind_open_connections_and_invalid_ones_change_nothing() {
    let (dir, server) = with_accounts(ACCOUNTS);
    let write = |accounts: &str| fs::write(dir.path().join("acl.yml"), accounts).unwrap();
    let (mut shop, mut waiting, mut admin) = (server.connect(), server.connect(), server.connect());
    waiting.ok(as_shop(subscribe("t", "CLUSTERING")));
    waiting.post(as_shop(pull("t", 0, 60_000)));

    for invalid in [ACCOUNTS.replace("topicPerms", "topicPerm"), String::new()] {
        write(&invalid);
        server.says("the old accounts stay in force");
        shop.ok(as_shop(send("outbox", "a")));
    }
    // Only the signal makes it read a file again that has not changed.
    server.hang_up();
    server.says("the old accounts stay in force");

    write(&ACCOUNTS.replace("t=PUB|SUB", "t=PUB"));
    assert_eq!(std::iter::from_fn(|| waiting.next()).find(Frame::is_response).unwrap().code, 16);
    let members = || as_admin(Frame::new(38).with("consumerGroup", "g"));
    admin.ok(members());

    write(&ACCOUNTS.replace("12345678", "a-new-secret"));
    eventually(|| admin.call(members()).code != 0);
    shop.refused(as_shop(send("outbox", "a")), 16, "signature is wrong");
    shop.ok(signed(send("outbox", "a"), "shop", "a-new-secret"));

    write("accounts: []");
    eventually(|| admin.call(members()).code == 16);
}

#[test]
fn accounts_come_from_a_brokers_files_and_an_administrator_needs_no_grant() {
    let dir = tempdir().unwrap();
    let write = |name: &str, text: &str| fs::write(dir.path().join("conf").join(name), text).unwrap();
    let account =
        |name: &str| format!("accounts: [{{accessKey: {name}, secretKey: s, defaultTopicPerm: PUB}}]");
    fs::create_dir_all(dir.path().join("conf/acl/more")).unwrap();
    write("plain_acl.yml", "accounts: [{accessKey: admin, secretKey: s, admin: true, topicPerms: [u=SUB]}]");
    write("tools.yml", "accessKey: admin");
    write("acl/a.yml", &account("a"));
    write("acl/empty.yml", "");
    write("acl/more/b.yaml", &account("b"));
    write("acl/c.yml.old", &account("c"));
    for (path, added) in [("conf", "d"), ("conf/plain_acl.yml", "e")] {
        let server = Server::start(dir.path(), &format!("--accounts {path}"));
        let mut client = server.connect();
        let mut gets_in = |name: &str| client.call(signed(send("t", "a"), name, "s")).code == 0;
        assert_eq!(["admin", "a", "b", "c", added].map(&mut gets_in), [true, true, true, false, false]);
        write(&format!("acl/{added}.yml"), &account(added));
        eventually(|| gets_in(added));
    }
}

#[test]
fn no_request_shows_a_copy_of_a_denied_topics_message() {
    let open = "    defaultTopicPerm: SUB\n    defaultGroupPerm: SUB\n    topicPerms:\n      - secret=DENY";
    let (dir, server) = with_accounts(&ACCOUNTS.replace("    defaultTopicPerm: DENY\n    topicPerms:", open));
    let mut client = server.connect();
    // The denied message names an allowed topic, as one does that a consumer has forwarded from its retries.
    for (topic, body) in [("secret", "private"), ("t", "public")] {
        let sent = client.ok(as_admin(send(topic, body).with("properties", "KEYS\x01k\x02RETRY_TOPIC\x01t")));
        client.ok(as_admin(send_back(offset_of(&sent), "billing", 1)));
        client.ok(as_admin(send_back(offset_of(&sent), "billing", -1)));
    }
    eventually(|| holds(&client.call(as_admin(pull("%RETRY%billing", 0, 0))), "public"));

    for topic in ["%RETRY%billing", "%DLQ%billing"] {
        let query = Frame::new(12).with("topic", topic).with("key", "k").with("maxNum", 9);
        for request in [pull(topic, 0, 0), query.with("beginTimestamp", 0).with("endTimestamp", i64::MAX)] {
            assert!(holds(&client.ok(as_admin(request.clone())), "private"));
            let shown = client.ok(as_shop(request));
            assert!(holds(&shown, "public") && !holds(&shown, "private"));
        }
        let passed = client.call(as_shop(pull(topic, 0, 0).with("maxMsgNums", 1)));
        assert_eq!((passed.code, passed.text("nextBeginOffset")), (20, Some("1")));
    }
    let records = lines(run(dir.path(), "dump store", ""));
    let copies = Vec::from_iter(records.iter().filter(|record| record["body"] == "private"));
    assert_eq!(copies.len(), 3);
    for offset in copies.iter().map(|copy| copy["offset"].as_u64().unwrap()) {
        client.refused(as_shop(Frame::new(33).with("offset", offset)), 16, "may not read topic secret");
        client.refused(as_shop(send_back(offset, "g", 1)), 16, "may not read topic secret");
    }

    // A group that still subscribes to the topic must not lose its retry.
    client.ok(as_admin(subscribe("secret", "CLUSTERING")));
    client.ok(as_admin(send_back(copies[0]["offset"].as_u64().unwrap(), "g", 1)));
    client.refused(as_shop(pull("%RETRY%g", 0, 30_000)), 16, "may not read topic secret");
}

#[test]
fn a_brokers_own_queues_show_no_message_of_a_denied_topic() {
    let dir = tempdir().unwrap();
    let topics = ["SCHEDULE_TOPIC_XXXX", "RMQ_SYS_TRANS_HALF_TOPIC", "RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC"];
    let line =
        |topic| json!({"topic": topic, "body": "a", "properties": {"REAL_TOPIC": "outbox"}}).to_string();
    let stored =
        lines(run(dir.path(), "put store --format jsonl --segment-size 8MiB", topics.map(line).join("\n")));
    fs::write(dir.path().join("acl.yml"), ACCOUNTS.replace("Perm: DENY", "Perm: SUB")).unwrap();
    let server = Server::start(dir.path(), "--accounts acl.yml --leave-behind");
    let mut client = server.connect();
    assert_eq!(stored.len(), topics.len());
    for (topic, receipt) in topics.iter().zip(stored) {
        client.refused(as_shop(pull(topic, 0, 0)), 16, "system topic");
        client.refused(
            as_shop(Frame::new(33).with("offset", &receipt["offset"])),
            16,
            "may not read topic outbox",
        );
    }
}

#[test]
fn a_reload_during_a_pull_skips_no_message() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic t --segment-size 8MiB", "a\n".repeat(1024)));
    let write = |accounts: &str| fs::write(dir.path().join("acl.yml"), accounts).unwrap();
    write(ACCOUNTS);
    let server = Server::start(dir.path(), "--accounts acl.yml");
    let mut client = server.connect();
    let whole = client.ok(as_shop(pull("t", 0, 0))).body.len();
    for (secret, code) in [("another", 16), ("12345678", 0)].repeat(100) {
        write(&ACCOUNTS.replace("12345678", secret));
        std::thread::scope(|scope| {
            scope.spawn(|| server.hang_up());
            let deadline = std::time::Instant::now() + PATIENCE;
            loop {
                let pulled = client.call(as_shop(pull("t", 0, 0)));
                assert!(pulled.code == 16 || pulled.body.len() == whole, "code {}", pulled.code);
                assert!(std::time::Instant::now() < deadline, "the accounts were not read again");
                if pulled.code == code {
                    break;
                }
            }
        });
    }
}

#[test]
fn a_group_that_connects_while_it_is_denied_keeps_its_retries() {
    let (_dir, server) = with_accounts(ACCOUNTS);
    let mut client = server.connect();
    let sent = client.ok(as_admin(send("secret", "private")));
    client.ok(as_admin(send_back(offset_of(&sent), "g", 1)));
    client.ok(as_admin(about_queue(15, "secret").with("commitOffset", 1)));
    client.refused(as_shop(subscribe("secret", "CLUSTERING")), 16, "may not read topic secret");
    client.refused(as_shop(pull("%RETRY%g", 0, 30_000)), 16, "may not read topic secret");
}

#[test]
fn what_an_administrator_lists_by_name_binds_it() {
    let listed = "    topicPerms: [secret=DENY, t=SUB]\n    groupPerms: [h=DENY]";
    let (_dir, server) = with_accounts(&format!("{ACCOUNTS}{listed}"));
    let mut client = server.connect();
    client.ok(as_admin(send("other", "a")));
    client.ok(as_admin(pull("other", 0, 0)));
    client.refused(as_admin(pull("secret", 0, 0)), 16, "may not read topic secret");
    client.refused(as_admin(send("t", "a")), 16, "may not send to topic t");
    client.refused(as_admin(pull("other", 0, 0).with("consumerGroup", "h")), 16, "in group h");
}

#[test]
fn a_pop_consumers_retry_shows_no_message_of_a_denied_topic() {
    let dir = tempdir().unwrap();
    let topics = ["%RETRY%my_g_outbox", "%RETRY%my_g_t"];
    let line =
        |topic| json!({"topic": topic, "body": "copy", "properties": {"1ST_POP_TIME": "1"}}).to_string();
    lines(run(dir.path(), "put store --format jsonl --segment-size 8MiB", topics.map(line).join("\n")));
    let accounts = ACCOUNTS.replace("Perm: DENY", "Perm: SUB\n    defaultGroupPerm: SUB");
    fs::write(dir.path().join("acl.yml"), accounts).unwrap();
    let server = Server::start(dir.path(), "--accounts acl.yml --leave-behind");
    let mut client = server.connect();
    assert_eq!(topics.map(|topic| holds(&client.call(as_shop(pull(topic, 0, 0))), "copy")), [false, true]);
    client.refused(as_shop(Frame::new(33).with("offset", 0)), 16, "may not read topic outbox");
}

#[test]
fn every_spelling_of_false_turns_a_brokers_access_control_off() {
    let dir = tempdir().unwrap();
    for settings in ["aclEnable=no\nauthenticationEnabled=off", "aclEnable=0\nauthorizationEnabled=NO"] {
        fs::write(dir.path().join("broker.conf"), settings).unwrap();
        Server::start(dir.path(), "--config broker.conf").connect().ok(send("t", "a"));
    }
}

#[test]
fn pops_and_their_handles_need_the_topic_and_the_group() {
    use crate::popping::{ack, pop};
    let others = "  - accessKey: outsider\n    secretKey: 87654321\n    topicPerms:\n      - t=SUB\n";
    let (_dir, server) = with_accounts(&[ACCOUNTS, others].concat());
    let mut client = server.connect();
    client.ok(as_shop(send("t", "a")));
    client.refused(as_shop(pop("outbox", 1, 60_000, 0)), 16, "may not read topic outbox");
    client.refused(as_shop(pop("t", 1, 60_000, 0).with("consumerGroup", "h")), 16, "group h");
    client.refused(as_shop(Frame::new(352).with("group", "h")), 16, "group h");
    client.refused(as_shop(Frame::new(370).with("topic", "secret")), 16, "may not send");
    let held = client.ok(as_shop(pop("t", 1, 60_000, 0)));
    client.refused(signed(ack(0, &held), "outsider", "87654321"), 16, "group g");
    client.refused(as_shop(ack(0, &held).with("topic", "%RETRY%g_outbox")), 16, "topic outbox");
    client.ok(as_shop(ack(0, &held)));
}

#[test]
fn a_pop_gets_no_retry_that_may_be_of_a_denied_topic() {
    let dir = tempdir().unwrap();
    let store =
        uringlog::Store::open(dir.path().join("store"), uringlog::Options::default().segment_size(8 << 20))
            .unwrap();
    for topic in ["t", "secret_t", "%RETRY%g_secret_t"] {
        drop(store.append(uringlog::Message::new(topic, topic).property("1ST_POP_TIME", "1")).unwrap());
    }
    store.close().unwrap();
    fs::write(dir.path().join("acl.yml"), ACCOUNTS.replace("g=SUB", "g_secret=SUB")).unwrap();
    let server = Server::start(dir.path(), "--accounts acl.yml");
    let pop = crate::popping::pop("t", 9, 60_000, 0).with("consumerGroup", "g_secret");
    assert!(!holds(&server.connect().ok(as_shop(pop)), "secret"));
}
