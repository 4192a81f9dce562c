//! Signed requests, and what each account may do.

use std::collections::BTreeMap;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde_json::json;
use tempfile::{TempDir, tempdir};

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
    let server = Server::start(dir.path(), "--accounts acl.yml");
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
            "account 1 has a permission",
        ),
        ("", "no accounts"),
    ] {
        fs::write(dir.path().join("acl.yml"), accounts).unwrap();
        let output = serve("--accounts acl.yml");
        assert!(!String::from_utf8_lossy(&output.stderr).contains("top-secret"));
        assert_fails(output, 1, text);
    }
    assert!(!dir.path().join("store").exists());
}
