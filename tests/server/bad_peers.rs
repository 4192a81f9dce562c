use std::io::Write;
use std::time::{Duration, Instant};

use tempfile::tempdir;

use crate::TRANSPORTS;
use crate::frame::Frame;
use crate::harness::*;

#[test]
fn a_malformed_oversized_or_stalled_request_ends_only_its_own_connection() {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), &format!("{transport} --max-frame-size 64KiB"));
        let mut good = server.connect();
        let oversized = encoded(&send("t", vec![0; 64 << 10]));
        let inputs: [&[u8]; 6] = [
            b"\0\0\0\0",
            b"GET / HTTP/1.1\r\n\r\n",
            b"\0\0\0\x08\0\0\0\x09",
            b"\0\0\0\x06\0\0\0\x02{]",
            b"\0\0\0\x06\x01\0\0\x02ab",
            &oversized[..8],
        ];
        for input in inputs {
            let mut bad = server.connect();
            bad.stream.write_all(&[&encoded(&send("t", "before")), input].concat()).unwrap();
            assert_eq!((bad.next().unwrap().code, bad.next()), (0, None));
            good.ok(send("t", "beside"));
        }
        drop(server);

        let server = Server::start(dir.path(), &format!("{transport} --idle-timeout 200ms"));
        let (mut idle, mut trickling) = (server.connect(), server.socket());
        let is_closed = |byte: &u8| {
            std::thread::sleep(Duration::from_millis(20));
            trickling.write_all(&[*byte]).is_err()
        };
        assert!(oversized[..1500].iter().any(is_closed) && idle.next().is_none());
    }
}

#[test]
fn connections_beyond_the_limit_are_closed_until_one_leaves() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--max-connections 2");
    let mut held = [server.connect(), server.connect()];
    held.iter_mut().for_each(|client| drop(client.ok(send("t", "a"))));
    assert_eq!(server.connect().try_call(send("t", "b")), None);
    held[0].post(pull("t", 2, 60_000));
    drop(held);
    let is_taken = |_| {
        std::thread::sleep(Duration::from_millis(20));
        server.connect().try_call(send("t", "c")).is_some()
    };
    assert!((0..500).any(is_taken));
}

#[test]
fn a_consumer_that_reads_nothing_holds_little_memory_and_then_gets_every_response() {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), &format!("{transport} --max-in-flight 2MiB"));
        let (mut slow, mut good) = (server.connect(), server.connect());
        // All of these fall due at once, and together they come to 300 MiB.
        (0..300).for_each(|_| slow.post(pull("t", 0, 60_000)));
        slow.ok(about_queue(30, "t"));
        let before = server.anonymous_kib();
        good.ok(send("t", vec![7; 1 << 20]));
        for _ in 0..25 {
            std::thread::sleep(Duration::from_millis(20));
            good.ok(send("other", "a"));
            assert!(server.anonymous_kib() < before + (40 << 10));
        }
        assert!((0..300).all(|_| slow.next().unwrap().body.len() > 1 << 20));
    }
}

#[test]
fn a_peer_that_never_stops_sending_leaves_room_for_others() {
    for transport in TRANSPORTS {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), transport);
        let (mut noisy, mut good) = (server.socket(), server.connect());
        let noise = encoded(&Frame { flag: 1, ..Frame::new(0) }).repeat(1000);
        noisy.write_all(&noise).unwrap();
        let (other_end, began) = (noisy.try_clone().unwrap(), Instant::now());
        let writer =
            std::thread::spawn(
                move || while began.elapsed().as_secs() < 60 && noisy.write_all(&noise).is_ok() {},
            );
        (0..20).for_each(|_| drop(good.ok(send("t", "beside"))));
        other_end.shutdown(std::net::Shutdown::Both).unwrap();
        writer.join().unwrap();
    }
}
