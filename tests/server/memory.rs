//! The bound on the memory of all connections together.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;
use tempfile::tempdir;

use crate::TRANSPORTS;
use crate::frame::Frame;
use crate::harness::*;

const MIB: usize = 1 << 20;
const FLAGS: &str = "--memory-limit 32MiB --flush none";
/// The limit, and what the allocator and the store add.
const MAX_GROWTH_KIB: u64 = 64 << 10;

/// Runs `load` on a new server with each kind of socket. Its memory must stay bounded meanwhile.
fn within_the_limit(load: impl Fn(&Server) + Sync) {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), &format!("{transport} {FLAGS} --retention-size 32MiB"));
        let before = server.anonymous_kib();
        let mut most = before;
        thread::scope(|scope| {
            let running = scope.spawn(|| load(&server));
            while !running.is_finished() {
                most = most.max(server.anonymous_kib());
                thread::sleep(Duration::from_millis(5));
            }
        });
        assert!(most < before + MAX_GROWTH_KIB, "{transport}: from {before} to {most} KiB");
    }
}

#[test]
fn large_sends_beyond_the_limit_wait_their_turn() {
    let request = encoded(&send("t", vec![7; 3 * MIB]));
    within_the_limit(|server| {
        thread::scope(|scope| {
            for mut client in (0..40).map(|_| server.connect()) {
                let request = &request;
                scope.spawn(move || {
                    client.stream.write_all(request).unwrap();
                    assert_eq!(client.next().unwrap().code, 0);
                });
            }
        });
    });
}

#[test]
fn stalled_senders_starve_nobody() {
    let request = encoded(&send("t", vec![7; 3 * MIB]));
    within_the_limit(|server| {
        let stalled: Vec<TcpStream> = (0..200).map(|_| server.socket()).collect();
        thread::scope(|scope| {
            for (mut socket, len) in stalled.iter().zip([8, MIB, request.len() - 1].into_iter().cycle()) {
                let part = &request[..len];
                scope.spawn(move || socket.write_all(part));
            }
            server.says("it has stalled");
            let mut good = server.connect();
            let codes =
                [10, MIB, 3 * MIB].map(|len| good.try_call(send("t", vec![7; len])).map(|it| it.code));
            // This ends the writes that still wait.
            stalled.iter().for_each(|socket| drop(socket.shutdown(std::net::Shutdown::Both)));
            assert_eq!(codes, [Some(0); 3]);
        });
    });
}

#[test]
fn stalled_readers_starve_nobody() {
    within_the_limit(|server| {
        let mut good = server.connect();
        good.ok(send("t", vec![7; 3 * MIB]));
        let mut stalled: Vec<Client> = (0..60).map(|_| server.connect()).collect();
        for client in &mut stalled {
            (0..8).for_each(|_| client.post(pull("t", 0, 0)));
        }
        server.says("it has stalled");
        assert!(good.ok(pull("t", 0, 0)).body.len() > 3 * MIB);
    });
}

#[test]
fn pulls_that_wait_make_way_for_other_requests() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--memory-limit 4MiB");
    let mut hog = server.connect();
    (0..300).for_each(|_| hog.post(pull("t", 0, 60_000)));
    assert_eq!(hog.next().unwrap().code, 19);
    server.connect().ok(send("other", "a"));
}

#[test]
fn subscriptions_count_until_their_connection_is_closed() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--memory-limit 8MiB");
    let subscriptions = vec![json!({"topic": "t", "subString": "x".repeat(8000)}); 100];
    let group = json!({"groupName": "g", "subscriptionDataSet": subscriptions});
    let heartbeat =
        || Frame::new(34).with_body(json!({"clientID": "c", "consumerDataSet": [group]}).to_string());
    let (mut first, mut second) = (server.connect(), server.connect());
    first.ok(heartbeat());
    first.ok(heartbeat());
    second.refused(heartbeat(), 1, "--memory-limit");
    drop(first);
    eventually(|| second.call(heartbeat()).code == 0);
}

/// Sends a request at 1 MiB/s until it is whole, or `is_over`. Returns how much it has sent.
fn trickle(client: &mut Client, request: &[u8], is_over: impl Fn() -> bool) -> usize {
    let pieces = request.chunks(32 << 10).take_while(|_| !is_over());
    let write = |piece: &[u8]| {
        client.stream.write_all(piece).unwrap();
        thread::sleep(Duration::from_millis(30));
        piece.len()
    };
    pieces.map(write).sum()
}

#[test]
fn a_steady_reader_is_not_closed_while_others_wait() {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), &format!("{transport} --memory-limit 8MiB"));
        let mut reader = server.connect();
        reader.ok(send("t", vec![7; 3 * MIB]));
        // Each of these pulls waits for the memory of the one before it.
        (0..4).for_each(|_| reader.post(pull("t", 0, 0)));
        for _ in 0..100 {
            reader.stream.read_exact(&mut [0; 16 << 10]).unwrap();
            thread::sleep(Duration::from_millis(25));
        }
        reader.stream.read_exact(&mut vec![0; 10 * MIB]).unwrap();
    }
}

#[test]
fn a_pause_of_the_server_closes_no_client() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--memory-limit 4MiB");
    let request = encoded(&send("t", vec![7; MIB]));
    thread::scope(|scope| {
        for mut client in (0..3).map(|_| server.connect()) {
            let request = &request;
            scope.spawn(move || {
                trickle(&mut client, request, || false);
                assert_eq!(client.next().unwrap().code, 0);
            });
        }
        thread::sleep(Duration::from_millis(300));
        server.pause(Duration::from_millis(1500));
    });
}

#[test]
fn a_small_request_does_not_wait_behind_a_slow_long_one() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--memory-limit 8MiB");
    let request = encoded(&send("t", vec![7; 15 * MIB]));
    let mut slow = server.connect();
    slow.stream.write_all(&request[..MIB]).unwrap();
    let is_answered = AtomicBool::new(false);
    let sent = thread::scope(|scope| {
        scope.spawn(|| {
            server.connect().ok(send("t", vec![7; 100 << 10]));
            is_answered.store(true, Ordering::Relaxed);
        });
        MIB + trickle(&mut slow, &request[MIB..], || is_answered.load(Ordering::Relaxed))
    });
    assert!(sent < request.len());
}
