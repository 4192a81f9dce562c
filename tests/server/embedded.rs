//! The library's `Server`, on a store that the test uses too.

use std::fs;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::Duration;

use serde_json::Value;
use tempfile::tempdir;
use uringlog::server::{Config, Running, Server, Tls};
use uringlog::{ErrorKind, IoBackend, Message, MessageId, QueueOffset, Start, Store};

use crate::common::{put, small};
use crate::frame::Frame;
use crate::harness::{Client, PATIENCE, about_queue, eventually, holds, pull, send};

struct Embedded {
    running: Running,
    store: Store,
    address: SocketAddr,
    metrics: SocketAddr,
}

fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

fn config() -> Config {
    Config::default().listen(any_port())
}

fn start(dir: &Path, config: Config, io: IoBackend) -> Embedded {
    let server = Server::bind(config.metrics(any_port())).unwrap();
    let address = server.local_addr();
    let metrics = server.metrics_addr().unwrap();
    let store = Store::open(dir, small().io(io).store_host(server.advertised_addr())).unwrap();
    let running = server.start(store.clone()).unwrap();
    Embedded { running, store, address, metrics }
}

fn connect(address: SocketAddr) -> Client {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    Client::over(stream)
}

fn scrape(metrics: SocketAddr) -> String {
    let mut stream = connect(metrics).stream;
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn messages_pass_both_ways_and_their_ids_lead_to_the_server() {
    for io in [IoBackend::Auto, IoBackend::Syscall] {
        let dir = tempdir().unwrap();
        let Embedded { running, store, address, .. } = start(dir.path(), config(), io);
        assert_eq!(running.uses_io_uring(), io == IoBackend::Auto);
        let mut client = connect(address);

        let sent = client.ok(send("in", "from the client"));
        let record = store.reader("in", 0, Start::Earliest).unwrap().try_next().unwrap().unwrap();
        assert_eq!(record.body(), b"from the client");
        assert_eq!(record.store_host(), address);
        let id: MessageId = sent.text("msgId").unwrap().parse().unwrap();
        assert_eq!(store.find_id(id).unwrap().offset(), record.offset());

        client.post(pull("out", 0, 60_000));
        client.ok(about_queue(30, "out"));
        put(&store, Message::new("out", "from the program"));
        assert!(holds(&client.next().unwrap(), "from the program"));
        drop(client);
        running.stop().unwrap();
    }
}

#[test]
fn another_thread_stops_the_server_which_saves_positions_and_leaves_the_store_open() {
    let dir = tempdir().unwrap();
    let Embedded { running, store, address, .. } = start(dir.path(), config(), IoBackend::Auto);
    let mut client = connect(address);
    client.ok(send("t", "a"));
    client.post(pull("t", 1, 60_000));
    client.ok(about_queue(15, "t").with("commitOffset", 1));

    let handle = running.stop_handle();
    let stopper = thread::spawn(move || {
        handle.stop();
        (client.next().unwrap().code, client.next())
    });
    running.wait().unwrap();
    assert_eq!(stopper.join().unwrap(), (19, None));
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(1)));
    put(&store, Message::new("t", "b"));
    store.close().unwrap();
}

#[tokio::test]
async fn dropping_the_server_stops_it_and_lets_go_of_the_store_even_within_a_runtime() {
    let dir = tempdir().unwrap();
    let embedded = start(dir.path(), config(), IoBackend::Auto);
    connect(embedded.address).ok(send("t", "a"));
    drop(embedded);
    let log = Store::open(dir.path(), small()).unwrap().read_raw(uringlog::LogOffset(0), usize::MAX).unwrap();
    assert!(String::from_utf8_lossy(&log.bytes).contains("topic/t"));
}

#[test]
fn closing_the_store_stops_the_server_with_that_error() {
    let dir = tempdir().unwrap();
    let Embedded { running, store, .. } = start(dir.path(), config(), IoBackend::Auto);
    store.close().unwrap();
    let waiter = thread::spawn(move || running.wait());
    eventually(|| waiter.is_finished());
    assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn nothing_is_saved_in_the_directory_of_a_store_that_has_been_closed() {
    let dir = tempdir().unwrap();
    let Embedded { running, store, address, .. } = start(dir.path(), config(), IoBackend::Auto);
    let mut client = connect(address);
    client.ok(send("t", "a"));
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    store.close().unwrap();
    let next_owner = Store::open(dir.path(), small()).unwrap();
    next_owner.save_position("g", "t", 0, QueueOffset(0)).unwrap();
    assert_eq!(running.stop().unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(next_owner.position("g", "t", 0).unwrap(), Some(QueueOffset(0)));
}

#[test]
fn a_topic_that_the_program_creates_is_listed_with_all_its_queues() {
    let dir = tempdir().unwrap();
    let embedded = start(dir.path(), config(), IoBackend::Auto);
    put(&embedded.store, Message::new("wide", "far out").queue(11));
    eventually(|| scrape(embedded.metrics).contains("uringlog_server_topics 1\n"));
    let mut client = connect(embedded.address);
    let route: Value =
        serde_json::from_slice(&client.ok(Frame::new(105).with("topic", "wide")).body).unwrap();
    assert_eq!(route["queueDatas"][0]["readQueueNums"], 12);
    assert!(holds(&client.ok(pull("wide", 0, 0).with("queueId", 11)), "far out"));
}

#[test]
fn a_position_that_the_program_saves_is_served_until_a_client_sends_one() {
    let dir = tempdir().unwrap();
    let embedded = start(dir.path(), config(), IoBackend::Auto);
    let mut client = connect(embedded.address);
    for end in 1..=3 {
        put(&embedded.store, Message::new("t", "a"));
        embedded.store.save_position("g", "t", 0, QueueOffset(end)).unwrap();
        assert_eq!(client.ok(about_queue(14, "t")).text("offset"), Some(&end.to_string()[..]));
    }
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    embedded.store.save_position("g", "t", 0, QueueOffset(2)).unwrap();
    assert_eq!(client.ok(about_queue(14, "t")).text("offset"), Some("1"));
}

#[test]
fn the_servers_metrics_keep_their_names_types_and_text() {
    let dir = tempdir().unwrap();
    let embedded = start(dir.path(), config(), IoBackend::Auto);
    let mut client = connect(embedded.address);
    client.ok(send("t", "a"));
    client.refused(Frame::new(9999), 3, "not supported");
    let expected = "\
# HELP uringlog_server_connections Open connections.
# TYPE uringlog_server_connections gauge
uringlog_server_connections 1
# HELP uringlog_server_topics Topics.
# TYPE uringlog_server_topics gauge
uringlog_server_topics 1
# HELP uringlog_server_requests_total Requests taken.
# TYPE uringlog_server_requests_total counter
uringlog_server_requests_total 2
# HELP uringlog_server_refusals_total Requests that ended in an error.
# TYPE uringlog_server_refusals_total counter
uringlog_server_refusals_total 1
";
    let page = scrape(embedded.metrics);
    assert!(page.ends_with(expected), "{page}");
}

#[test]
fn the_error_for_a_long_group_name_still_says_what_is_wrong() {
    let dir = tempdir().unwrap();
    let embedded = start(dir.path(), config(), IoBackend::Auto);
    let update = about_queue(15, "t").with("consumerGroup", "g".repeat(1000)).with("commitOffset", 0);
    connect(embedded.address).refused(update, 1, "no legal name");
}

#[test]
fn bad_settings_are_refused_by_name() {
    let dir = tempdir().unwrap();
    let missing = dir.path().join("missing.pem");
    let cases = [
        (config().advertise(([0, 0, 0, 0], 1).into()), "advertise"),
        (config().name("a b"), "name"),
        (config().name_servers(["localhost"]), "needs a port"),
        (config().queues(0), "queues"),
        (config().max_connections(30_001), "connections"),
        (config().transaction_check(Duration::ZERO), "transaction"),
        (config().idle_timeout(Duration::MAX), "idle"),
        (config().retry_delays([Duration::MAX]), "retry"),
        (config().tls(Tls::new(&missing, &missing)), "missing.pem"),
    ];
    for (config, text) in cases {
        let error = Server::bind(config).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(text), "{error}");
    }
    let taken = TcpListener::bind(any_port()).unwrap();
    let error = Server::bind(config().listen(taken.local_addr().unwrap())).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Io);
}

#[test]
fn a_store_that_cannot_be_served_is_refused_and_stays_open() {
    let dir = tempdir().unwrap();
    let advertised: SocketAddr = ([127, 0, 0, 1], 1).into();
    let start_on =
        |store: &Store, config: Config| Server::bind(config).unwrap().start(store.clone()).unwrap_err();
    let store = Store::open(dir.path(), small().store_host(advertised)).unwrap();
    assert_eq!(start_on(&store, config()).kind(), ErrorKind::InvalidInput);

    let read_only = Store::open_read_only(dir.path(), small().store_host(advertised)).unwrap();
    assert_eq!(start_on(&read_only, config().advertise(advertised)).kind(), ErrorKind::ReadOnly);

    fs::write(dir.path().join("uringlog.topics.json"), "{").unwrap();
    assert_eq!(start_on(&store, config().advertise(advertised)).kind(), ErrorKind::Unsupported);
    put(&store, Message::new("t", "a"));
}

#[test]
fn a_store_has_one_server_at_a_time_and_its_clients_follow_the_program() {
    let dir = tempdir().unwrap();
    let Embedded { running, store, address, .. } = start(dir.path(), config(), IoBackend::Auto);
    let second = || Server::bind(config().advertise(address)).unwrap().start(store.clone());
    assert_eq!(second().unwrap_err().kind(), ErrorKind::Locked);

    let mut client = connect(address);
    client.ok(send("t", "a"));
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    eventually(|| store.position("g", "t", 0).unwrap() == Some(QueueOffset(1)));
    store.move_group("g", "t", Start::Earliest).unwrap();
    eventually(|| client.ok(about_queue(14, "t")).text("offset") == Some("0"));
    store.append(Message::new("t", b"far out").queue(20)).unwrap().wait().unwrap();
    eventually(|| holds(&client.call(pull("t", 0, 0).with("queueId", 20)), "far out"));

    running.stop().unwrap();
    second().unwrap().stop().unwrap();
}
