//! `serve` as a service: systemd, health checks, the log, `--config`, and the metrics that alerts need. scripts/check-service
//! has a real Prometheus judge the alerts.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rcgen::{CertificateParams, KeyPair, date_time_ymd};
use serde_json::Value;
use tempfile::tempdir;

use crate::admin::create;
use crate::common::{assert_fails, command, run};
use crate::frame::Frame;
use crate::harness::*;

#[test]
fn systemd_hears_when_it_is_ready_that_it_lives_and_when_it_stops() {
    let dir = tempdir().unwrap();
    let systemd = UnixDatagram::bind(dir.path().join("notify")).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut text = [0; 256];
        let len = systemd.recv(&mut text).unwrap();
        String::from_utf8_lossy(&text[..len]).into_owned()
    };
    // The shell gives the server its own process id, as systemd does.
    let serve = Server::command(dir.path(), "");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"]).arg(serve.get_program()).args(serve.get_args());
    shell.env("NOTIFY_SOCKET", dir.path().join("notify")).env("WATCHDOG_USEC", "400000");
    shell.current_dir(dir.path()).stderr(std::process::Stdio::piped());
    let server = Server::spawn(shell);
    assert!(hear().starts_with("READY=1\n"));
    assert_eq!([hear(), hear(), hear()], ["WATCHDOG=1\n"; 3]);
    let _silent = [(); 40].map(|()| std::net::TcpStream::connect(&server.metrics).unwrap());
    for path in ["/health", "/ready"] {
        assert!(server.scrape(path).starts_with("HTTP/1.1 200 "));
    }
    server.hang_up();
    server.says("SIGHUP");
    server.terminate();
    eventually(|| hear() == "STOPPING=1\n");
    assert!(server.ended_well());
}

#[test]
fn systemd_may_listen_at_an_abstract_address() {
    let dir = tempdir().unwrap();
    let name = dir.path().to_str().unwrap();
    let systemd = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut serve = Server::command(dir.path(), "");
    serve.env("NOTIFY_SOCKET", format!("@{name}"));
    let _server = Server::spawn(serve);
    let mut text = [0; 256];
    let len = systemd.recv(&mut text).unwrap();
    assert!(text[..len].starts_with(b"READY=1\n"));
}

#[test]
fn a_server_that_refuses_sends_is_healthy_and_not_ready() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--min-free 1000TiB");
    eventually(|| server.metric("appends_refused") == 1);
    let ready = server.scrape("/ready");
    assert!(ready.starts_with("HTTP/1.1 503 ") && ready.contains("no space left"), "{ready}");
    assert!(server.scrape("/health").starts_with("HTTP/1.1 200 "));
    assert!(server.metric("disk_free_bytes") == 0 && server.metric("disk_size_bytes") > 0);
}

#[test]
fn each_line_has_a_time_and_a_level_and_a_client_can_neither_forge_nor_flood_them() {
    let dir = tempdir().unwrap();
    drop(Server::start(dir.path(), ""));
    for format in ["text", "json"] {
        let server = Server::start(dir.path(), &format!("--log-format {format}"));
        let mut client = server.connect();
        let forged = "x\n2026-01-01T00:00:00Z ERROR \u{1b}[31m\"forged";
        (0..2000).for_each(|_| client.post(about_queue(15, forged).with("commitOffset", forged).one_way()));
        client.ok(send("t", "a"));
        let mut lines = server.start_up.clone();
        lines.extend(server.rest_of_log());
        let event = |line: &String| match serde_json::from_str::<Value>(line) {
            Ok(json) => ["timestamp", "level", "message"].map(|name| json[name].as_str().unwrap().to_owned()),
            Err(_) if format == "text" => [&line[..27], line[27..33].trim(), &line[34..]].map(str::to_owned),
            Err(cause) => panic!("{cause}: {line}"),
        };
        let events = Vec::from_iter(lines.iter().map(event));
        for [time, level, _] in &events {
            assert!(
                time.parse::<jiff::Timestamp>().is_ok() && ["INFO", "WARN"].contains(&&**level),
                "{lines:?}"
            );
        }
        assert!(lines.len() < 25 && !lines.concat().contains('\u{1b}'), "{lines:?}");
        let tells = |text: &str| events.iter().any(|[.., message]| message.contains(text));
        assert!(["starting", "was refused", "stopping on SIGTERM", "stopped"].into_iter().all(tells));
        assert_eq!(tells("recovered"), format == "text");
    }
}

#[test]
fn the_last_error_is_a_line_of_the_log_too() {
    let dir = tempdir().unwrap();
    let output = run(dir.path(), "serve store --log-format json --config missing.conf", "");
    let last: Value =
        serde_json::from_str(str::from_utf8(&output.stderr).unwrap().lines().last().unwrap()).unwrap();
    assert!(last["level"] == "ERROR" && last["message"].as_str().unwrap().contains("missing.conf"));
}

#[test]
fn a_brokers_file_names_and_places_the_server_unless_a_flag_does() {
    let dir = tempdir().unwrap();
    let write = |text: &str| fs::write(dir.path().join("broker.conf"), text).unwrap();
    write(
        "brokerName=a\nbrokerClusterName=shop\nbrokerId=0\nbrokerIP1=127.0.0.7\nbrokerIP2=127.0.0.7\nlistenPort=0\n\
         namesrvAddr=localhost:1\ntransactionCheckInterval=7000\ntransactionCheckMax=3\n",
    );
    let settings = |flags: &str| {
        let line =
            format!("serve store --config broker.conf --metrics 127.0.0.1:0 --segment-size 1MiB{flags}");
        let server = Server::spawn(command(dir.path(), &line));
        assert!(!server.address.ends_with(":10911"));
        String::from_utf8(server.connect().ok(Frame::new(26)).body).unwrap()
    };
    let has = |text: String, lines: &[&str]| {
        assert!(lines.iter().all(|line| text.lines().any(|it| it == *line)), "{text}")
    };
    let of_file = [
        "brokerName=a",
        "brokerClusterName=shop",
        "namesrvAddr=localhost:1",
        "transactionCheckInterval=7000",
    ];
    has(settings(""), &of_file);
    let flags = " --name b --cluster c --namesrv= --transaction-check 1s";
    let of_flags = ["brokerName=b", "brokerClusterName=c", "namesrvAddr=", "transactionCheckInterval=1000"];
    has(settings(flags), &[&of_flags[..], &["transactionCheckMax=3"]].concat());

    // A server on loopback keeps out of the routes of other hosts' NameServers.
    write("listenPort=0\nnamesrvAddr=names.invalid:9876\n");
    has(settings(""), &["namesrvAddr="]);
    write("listenPort=70000\n");
    assert_fails(run(dir.path(), "serve store --config broker.conf", ""), 1, "line 1");
    for name in ["East # checked", "\"East\"", "東"] {
        write(&format!("brokerClusterName={name}\n"));
        assert_fails(run(dir.path(), "serve store --config broker.conf", ""), 2, "--cluster");
    }
}

#[test]
fn a_transaction_has_its_time_even_if_nobody_is_to_be_asked() {
    let dir = tempdir().unwrap();
    let conf = "transactionCheckMax=0\ntransactionCheckInterval=20\ntransactionTimeOut=60000\n";
    fs::write(dir.path().join("broker.conf"), conf).unwrap();
    let server = Server::start(dir.path(), "--config broker.conf");
    let mut client = server.connect();
    let held = send("t", "held").with("properties", "TRAN_MSG\x01true\x02PGROUP\x01p\x02UNIQ_KEY\x01u\x02");
    let offset = offset_of(&client.ok(held));
    std::thread::sleep(std::time::Duration::from_millis(500));
    let commit = Frame::new(37).with("commitLogOffset", offset).with("commitOrRollback", 8);
    client.ok(commit.with("producerGroup", "p").with("msgId", "u"));
}

#[test]
fn a_certificate_that_has_expired_is_named() {
    let dir = tempdir().unwrap();
    let key = KeyPair::generate().unwrap();
    let mut params = CertificateParams::new(["127.0.0.1".into()]).unwrap();
    params.not_after = date_time_ymd(2020, 1, 1);
    fs::write(dir.path().join("cert.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(dir.path().join("key.pem"), key.serialize_pem()).unwrap();
    let server = Server::start(dir.path(), "--tls-cert cert.pem --tls-key key.pem");
    assert!(server.start_up.concat().contains("in cert.pem expired at 2020-01-01T00:00:00Z"));
    let name = r#"certificate_expiry_timestamp_seconds{file="cert.pem",subject="CN=rcgen self signed cert"}"#;
    assert_eq!(server.sample(name), Some(1_577_836_800.0));
}

#[test]
fn a_stuck_group_shows_with_or_without_a_position_and_so_does_one_that_retention_overtakes() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let age = || server.sample(r#"group_oldest_unread_age_seconds{group="g",topic="t"}"#);
    let members = || server.sample(r#"group_members{group="g"}"#);
    let mut client = server.connect();
    client.ok(send("t", "a"));
    assert_eq!((age(), members()), (None, None));
    client.ok(subscribe("t", "CLUSTERING"));
    eventually(|| age() > Some(0.2));
    assert_eq!(members(), Some(1.0));
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    eventually(|| age() == Some(0.0));
    drop(client);
    eventually(|| members() == Some(0.0));

    // The group has no position in this queue.
    let mut client = server.connect();
    let mut to_other_queue = Frame::new(10).with("topic", "t").with("queueId", 1).with_body("b");
    to_other_queue =
        ["sysFlag", "bornTimestamp", "flag"].into_iter().fold(to_other_queue, |it, name| it.with(name, 0));
    client.ok(to_other_queue);
    eventually(|| age() > Some(0.2));
    client.ok(send("t", "missed"));
    client.ok(create("t", 8).with("attributes", "+retention.ms=1"));
    server.says("overtaken group g, which has missed 1 messages of topic t");
}
