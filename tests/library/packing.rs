//! Bodies that a client has packed, and those that the store packs.

use tempfile::tempdir;
use uringlog::{Compression, ErrorKind, Message, Store, TopicSettings};

use crate::common::*;

fn text() -> Vec<u8> {
    br#"{"user": 17, "event": "click"}"#.repeat(100)
}

#[test]
fn a_topic_packs_what_shrinks_however_it_is_appended() {
    let codecs = [(Compression::Lz4, 0x101), (Compression::Zstd, 0x201)];
    for (codec, marks) in codecs.into_iter().take(if cfg!(feature = "zstd") { 2 } else { 1 }) {
        let dir = tempdir().unwrap();
        let store = Store::open(dir.path(), small()).unwrap();
        store.set_topic("t", TopicSettings::default().compress(codec)).unwrap();
        let (text, noise) = (text(), Vec::from_iter((0..3000).map(|_| fastrand::u8(..))));
        let message = || Message::new("t", &text);
        drop(store.append(message()).unwrap());
        drop(store.append_batch(&[message(), message()]).unwrap());
        drop(store.append_atomic(&[message()], &[]).unwrap());
        drop(store.commit(store.prepare(message()).unwrap().wait().unwrap().offset).unwrap());
        let numbered = put(&store, message().numbered("p", 0));
        assert_eq!(put(&store, message().numbered("p", 0)).offset, numbered.offset);
        for record in records(&store) {
            assert!(record.body() == text && record.stored_body().len() < 200);
            assert_eq!((record.sys_flag() & 0x701, record.stored_sys_flag() & 0x701), (0, marks));
        }
        for (topic, body) in [("t", &noise[..]), ("t", b"short"), ("other", &text)] {
            let record = store.read(put(&store, Message::new(topic, body)).offset).unwrap();
            assert_eq!((record.stored_body(), record.stored_sys_flag()), (body, 0));
        }
    }
}

#[test]
fn a_clients_packed_body_is_read_plainly_and_copied_as_it_is() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    store.set_topic("t", TopicSettings::default().compress(Compression::Lz4)).unwrap();
    let packed = miniz_oxide::deflate::compress_to_vec_zlib(&text(), 5);
    // Early clients name no codec.
    for marks in [0x1, 0x301] {
        let record = store.read(put(&store, Message::new("t", &packed).sys_flag(marks)).offset).unwrap();
        let copy = store.read(put(&store, record.to_message()).offset).unwrap();
        for record in [record, copy] {
            assert_eq!((record.body(), record.stored_body()), (&text()[..], &packed[..]));
        }
    }
}

#[test]
fn a_body_that_cannot_be_unpacked_within_the_limit_is_an_error_and_is_kept() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().max_message_size(20_000)).unwrap();
    let bomb = miniz_oxide::deflate::compress_to_vec_zlib(&vec![0; 8 << 20], 9);
    for (body, marks, kind, cause) in [
        (&bomb[..], 0x301, ErrorKind::InvalidInput, "20000 bytes"),
        (b"not packed", 0x101, ErrorKind::Unsupported, "unpack"),
        (b"x", 0x701, ErrorKind::Unsupported, "codec"),
    ] {
        let record = store.read(put(&store, Message::new("t", body).sys_flag(marks)).offset).unwrap();
        let error = record.try_body().unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
        assert_eq!((record.body(), record.sys_flag()), (body, marks));
    }
}
