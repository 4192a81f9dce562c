//! Operators' slips, and a host in trouble.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;
use crate::slow_disk::SlowDisk;

fn create_topic(name: &str, queues: u32) -> Frame {
    let frame = Frame::new(17).with("topic", name).with("perm", 6);
    frame.with("readQueueNums", queues).with("writeQueueNums", queues)
}

/// A user other than root: the one who runs the test, if that is not root.
fn ordinary_user() -> (u32, u32) {
    match rustix::process::geteuid().as_raw() {
        0 => (54_321, 54_321),
        user => (user, rustix::process::getegid().as_raw()),
    }
}

/// Plays a NameServer for one registration, and returns its body.
fn next_registration(node: &mut Client) -> String {
    let request = node.next().unwrap();
    node.post(Frame::new(0).answering(&request));
    String::from_utf8(request.body).unwrap()
}

fn accept_node(name_server: &TcpListener) -> Client {
    name_server.set_nonblocking(true).unwrap();
    let mut accepted = None;
    eventually(|| {
        accepted = name_server.accept().ok();
        accepted.is_some()
    });
    let (stream, _) = accepted.unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    Client::over(stream)
}

fn queues_of(server: &Server, topic: &str) -> Value {
    let config = server.connect().ok(Frame::new(351).with("topic", topic));
    serde_json::from_slice::<Value>(&config.body).unwrap()["writeQueueNums"].take()
}

#[test]
fn topics_are_saved_in_the_store_that_was_opened_and_not_in_one_that_took_its_path() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    fs::rename(dir.path().join("store"), dir.path().join("old")).unwrap();
    fs::create_dir(dir.path().join("store")).unwrap();
    server.connect().ok(create_topic("late", 3));
    drop(server);
    fs::remove_dir(dir.path().join("store")).unwrap();
    fs::rename(dir.path().join("old"), dir.path().join("store")).unwrap();
    assert_eq!(queues_of(&Server::start(dir.path(), ""), "late"), 3);
}

#[test]
fn a_topic_that_cannot_be_saved_is_neither_created_nor_changed_nor_registered() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic narrow --segment-size 8MiB", "a\n"));
    let file = dir.path().join("store/uringlog.topics.json");
    let narrow = json!({"read_queues": 1, "write_queues": 1, "perm": 6});
    let saved = json!({"version": 1, "has_timed_retries": true, "topics": {"narrow": narrow}});
    fs::write(&file, saved.to_string()).unwrap();
    let name_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--min-free 1000TiB --namesrv {}", name_server.local_addr().unwrap());
    let server = Server::start(dir.path(), &flags);
    let mut client = server.connect();
    client.refused(create_topic("refused", 3), 14, "no space");
    client.refused(create_topic("narrow", 3), 14, "no space");
    client.refused(send("narrow", "a").with("queueId", 2), 1, "no queue 2");
    assert!(!next_registration(&mut accept_node(&name_server)).contains("refused"));
    drop((server, name_server));

    assert!(file.exists());
    let server = Server::start(dir.path(), "");
    assert!(!file.exists());
    assert_eq!(queues_of(&server, "narrow"), 1);
    server.connect().refused(Frame::new(351).with("topic", "refused"), 17, "does not exist");
}

#[test]
fn pipelined_requests_create_no_more_topics_than_the_limit() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--max-topics 5");
    let mut client = server.connect();
    for number in 0..20 {
        client.post(create_topic(&format!("t{number}"), 1));
    }
    let created = (0..20).filter(|_| client.next().unwrap().code == 0).count();
    assert_eq!((created, server.metric("server_topics")), (5, 5));
}

#[test]
fn a_refused_send_pull_or_heartbeat_leaves_no_topic_and_no_member() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let too_long = format!("NAME\x01{}\x02", "v".repeat(40_000));
    client.refused(send("t", "a").with("properties", too_long), 13, "properties");
    client.refused(pull("t", 0, 0).with("expressionType", "SQL92"), 23, "SQL92");
    let groups =
        json!([{"groupName": "g", "subscriptionDataSet": [{"topic": "%RETRY%g"}]}, {"groupName": "../g"}]);
    let heartbeat = json!({"clientID": "c", "consumerDataSet": groups});
    client.refused(Frame::new(34).with_body(heartbeat.to_string()), 1, "no legal name");
    client.refused(Frame::new(38).with("consumerGroup", "g"), 1, "no consumer");
    assert_eq!(server.metric("server_topics"), 0);
}

/// The limit on threads does not bind root, so the server runs as another user, from a copy that it can reach.
fn serve_as_ordinary_user(dir: &Path, flags: &str) -> Server {
    let (user, group) = ordinary_user();
    let binary = dir.join("uringlog");
    // A copy made by this process could still be open in another test's child, and then could not be run.
    assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_uringlog")).arg(&binary).status().unwrap().success());
    fs::set_permissions(&binary, fs::Permissions::from_mode(0o755)).unwrap();
    chown(dir, Some(user), Some(group)).unwrap();
    let mut command = Command::new(binary);
    command.args(Server::command(dir, flags).get_args());
    command.current_dir(dir).stderr(Stdio::piped()).uid(user).gid(group);
    Server::spawn(command)
}

#[test]
fn the_server_does_all_its_work_while_no_thread_can_be_started() {
    let dir = tempdir().unwrap();
    let name_server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = name_server.local_addr().unwrap().port();
    let server = serve_as_ordinary_user(dir.path(), &format!("--io syscall --namesrv localhost:{port}"));
    let first_connection = accept_node(&name_server);
    let (user, group) = ordinary_user();
    let mut limit = Command::new("prlimit");
    limit.args(["--nproc=1:", "--pid", &server.id().to_string()]).uid(user).gid(group);
    assert!(limit.status().unwrap().success());

    drop(first_connection);
    let mut client = server.connect();
    client.ok(create_topic("t", 3));
    client.ok(send("t", "a"));
    client.ok(pull("t", 0, 0));
    client.ok(about_queue(29, "t").with("timestamp", 0));
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    assert_eq!(server.metric("server_topics"), 1);
    next_registration(&mut accept_node(&name_server));
    eventually(|| lines(run(dir.path(), "stat store --json", ""))[0]["groups"][0]["position"] == json!(1));
}

#[test]
fn a_store_that_fails_while_no_request_is_open_ends_the_server_with_status_1() {
    let dir = tempdir().unwrap();
    let (server, disk) = SlowDisk::serve(dir.path(), "--flush interval");
    let mut client = server.connect();
    client.ok(send("t", "a"));
    disk.begin("hold-syncs");
    client.ok(send("t", vec![0; 64 << 10]));
    drop(client);
    disk.begin("fail-syncs");
    disk.end("hold-syncs");
    assert_eq!(server.exit_code(), Some(1));
}

#[test]
fn a_store_that_is_deleted_refuses_sends_and_ends_the_server_with_status_1() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.ok(send("t", "a"));
    // The store may create a file meanwhile, and a directory that is not empty cannot be removed.
    eventually(|| fs::remove_dir_all(dir.path().join("store")).is_ok());
    eventually(|| client.try_call(send("t", "b")).is_none_or(|response| response.code != 0));
    drop(client);
    assert_eq!(server.exit_code(), Some(1));
}
