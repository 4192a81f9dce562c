//! Seeded property tests of the codecs.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use fastrand::Rng;

use super::encode::{self, BodyCrc, Placement, RecordEncoder};
use super::record::{self, Defect, View};
use super::sync_stamp::Salt;
use super::{properties, record_crc};
use crate::{LogOffset, Message, MessageId, Transaction};

const HOST: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 10911);
const PLACE: Placement =
    Placement { offset: 97, queue_offset: 1, store_ms: 1_700_000_000_002, durable: 0, salt: Salt::ZEROS };

pub fn encoded(message: &Message<'_>, host: SocketAddr, place: Placement, continues_batch: bool) -> Vec<u8> {
    message.validate().unwrap();
    let encoder = RecordEncoder::new(message, &host, continues_batch);
    let mut bytes = vec![0xEE; encoder.size];
    encoder.write(&mut bytes, place, BodyCrc::of(message.body));
    bytes
}

fn checked(bytes: &[u8], offset: u64) -> Result<View<'_>, Defect> {
    record::parse(bytes, offset, bytes.len() + 8)?.ok_or(Defect::Magic)?.check()
}

fn text(rng: &mut Rng, max: usize) -> String {
    (0..rng.usize(1..=max))
        .map(|_| rng.choice(['a', 'Z', '7', '#', '\0', 'ü', '東', '😀']).unwrap())
        .collect()
}

fn host(rng: &mut Rng) -> SocketAddr {
    let ip =
        if rng.bool() { Ipv4Addr::from(rng.u32(..)).into() } else { Ipv6Addr::from(rng.u128(..)).into() };
    SocketAddr::new(ip, rng.u16(..))
}

#[test]
fn every_field_round_trips() {
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let topic = if rng.u8(..8) == 0 {
            format!("%RETRY%{}", "g".repeat(rng.usize(..249)))
        } else {
            "t".repeat(rng.usize(1..128))
        };
        let mut body = vec![0; if rng.bool() { rng.usize(..300) } else { rng.usize(..20_000) }];
        rng.fill(&mut body);
        let tag = text(rng, 9);
        let born = host(rng);
        let store = host(rng);
        let continues_batch = rng.bool();
        let keys: Vec<_> = (0..rng.usize(..5)).map(|_| text(rng, 9)).collect();
        let pairs: Vec<_> =
            (0..rng.usize(..7)).map(|at| (format!("{at}{}", text(rng, 5)), text(rng, 30))).collect();
        let place = Placement {
            salt: Salt::random(),
            offset: rng.u64(..1 << 60),
            queue_offset: rng.u64(..1 << 50),
            store_ms: rng.i64(..),
            durable: 0,
        };
        let prepared = LogOffset(rng.u64(..));
        let states = [
            Transaction::None,
            Transaction::Prepared,
            Transaction::Committed(prepared),
            Transaction::RolledBack(prepared),
        ];

        let mut message = Message::new(&topic, &body).queue(rng.u32(..1 << 31)).tag(&tag).flag(rng.i32(..));
        message = message.born_host(born).born_ms(rng.i64(..)).redeliveries(rng.i32(..)).sys_flag(0x301);
        message = keys.iter().fold(message, |message, key| message.key(key));
        message = pairs.iter().fold(message, |message, (name, value)| message.property(name, value));
        message.transaction = rng.choice(states).unwrap();

        let bytes = encoded(&message, store, place, continues_batch);
        let view = checked(&bytes, place.offset).unwrap_or_else(|defect| panic!("seed {seed}: {defect}"));
        let get = |name: &str| properties::get(view.properties(), name);
        assert_eq!(
            (view.topic(), view.queue(), view.body()),
            (&topic[..], message.queue, &body[..]),
            "seed {seed}"
        );
        assert_eq!(
            (view.flag(), view.redeliveries(), view.sys_flag() & 0x701),
            (message.flag, message.redeliveries, 0x301)
        );
        assert_eq!(
            (view.born_host(), view.store_host(), Some(view.born_ms())),
            (born, store, message.born_ms)
        );
        assert_eq!((view.queue_offset(), view.store_ms()), (place.queue_offset, place.store_ms));
        assert_eq!((view.transaction(), view.continues_batch()), (message.transaction, continues_batch));
        assert_eq!(get("TAGS"), Some(&tag[..]));
        assert!(properties::split_keys(get("KEYS").unwrap_or("")).eq(&keys), "seed {seed}");
        assert!(pairs.iter().all(|(name, value)| get(name) == Some(value)), "seed {seed}");
        assert_eq!(bytes[8..12], (crc32fast::hash(&body) & 0x7FFF_FFFF).to_be_bytes());

        let id = MessageId::new(store, place.offset);
        assert_eq!(id.to_string().parse::<MessageId>().unwrap(), id);
    }
}

#[test]
fn layout_is_rocketmqs() {
    let message = Message::new("orders", "hello").queue(3).flag(-4).tag("paid").born_ms(1_700_000_000_001);
    let bytes = encoded(&message, HOST, PLACE, false);
    let hex: String = bytes[..88].iter().map(|byte| format!("{byte:02x}")).collect();
    let expected = "0000009a daa320a7 3610a686 00000003 fffffffc 0000000000000001 0000000000000061 00000000 \
        0000018bcfe56801 7f00000100002a9f 0000018bcfe56802 7f00000100002a9f 00000000 0000000000000000 00000005";
    assert_eq!(hex, expected.replace(' ', ""));
    assert_eq!(
        &bytes[88..143],
        b"hello\x06orders\x00\x34TAGS\x01paid\x02__SYNC#\x01Q100000000000\x02__CRC32#\x01"
    );
    let digits: String =
        format!("{:010}", crc32fast::hash(&bytes[..134]) & 0x7FFF_FFFF).chars().rev().collect();
    assert_eq!(bytes[143..], *format!("{digits}\x02").as_bytes());
    assert_eq!(MessageId::new(HOST, 97).to_string(), "7F00000100002A9F0000000000000061");
    assert_eq!(encode::blank(300), [0, 0, 1, 44, 0xCB, 0xD4, 0x31, 0x94]);
}

#[test]
fn every_flipped_bit_and_every_zeroed_run_is_caught() {
    let plain =
        Message::new("orders", "some body").tag("paid").key("k").property("region", "somewhere far away");
    for message in [plain.clone(), plain.property("RETRY_TOPIC", "orders")] {
        let whole = encoded(&message, HOST, PLACE, false);
        for bit in 0..whole.len() * 8 {
            let mut bytes = whole.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(checked(&bytes, PLACE.offset).is_err(), "bit {bit}");
        }
        for (from, to) in (0..whole.len()).flat_map(|from| (from + 1..=whole.len()).map(move |to| (from, to)))
        {
            let mut bytes = whole.clone();
            bytes[from..to].fill(0);
            assert!(bytes == whole || checked(&bytes, PLACE.offset).is_err(), "zeros at {from}..{to}");
        }
    }
}

/// A record as a broker writes it: these properties, and no record CRC of its own.
pub fn without_record_crc(message: &Message<'_>, place: Placement, properties: &[u8]) -> Vec<u8> {
    let mut bytes = encoded(message, HOST, place, false);
    let kept = bytes.len() - checked(&bytes, place.offset).unwrap().properties().len() - 2;
    bytes.truncate(kept);
    bytes.extend((properties.len() as u16).to_be_bytes());
    bytes.extend(properties);
    let size = bytes.len() as u32;
    bytes[..4].copy_from_slice(&size.to_be_bytes());
    bytes
}

#[test]
fn a_brokers_record_needs_no_record_crc_and_may_carry_an_old_one() {
    let inherited = [&b"RETRY_TOPIC\x01orders\x02"[..], &record_crc::encode(7)].concat();
    for properties in [&b""[..], b"TAGS\x01a", b"KEYS\x01a value that is long and ends in\0", &inherited] {
        let mut bytes = without_record_crc(&Message::new("orders", "body"), PLACE, properties);
        assert_eq!(checked(&bytes, PLACE.offset).unwrap().properties(), properties);
        bytes[89] ^= 1;
        assert_eq!(checked(&bytes, PLACE.offset).err(), Some(Defect::BodyCrc));
    }
}

#[test]
fn properties_are_read_as_rocketmq_reads_them() {
    let bytes = b"\x02a\x011\x02bare\x02\x01nameless\x02empty\x01\x02b\x01x\x01y\x02a\x012";
    assert_eq!(properties::pairs(bytes).count(), 3);
    assert_eq!([properties::get(bytes, "a"), properties::get(bytes, "b")], [Some("2"), Some("x\x01y")]);
}

#[test]
fn hashes_are_javas() {
    use super::entry::tag_code;
    assert_eq!(
        ["", "Aa", "BB", "hello", "polygenelubricants", "😀"].map(tag_code),
        [0, 2112, 2112, 99_162_322, i32::MIN.into(), 1_772_899]
    );
}

#[test]
fn an_error_quotes_only_the_start_of_a_long_text() {
    let long = "é ".repeat(10_000);
    let message = Message::new("t", "");
    for error in [
        message.clone().key(&long).validate().unwrap_err(),
        message.property(&long, "").validate().unwrap_err(),
        long.parse::<crate::MessageId>().unwrap_err(),
    ] {
        assert!(error.to_string().len() < 200);
    }
}
