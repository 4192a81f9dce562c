//! Fillers: rolled-back records with a body of zeros, which take the place of records that are gone. No queue or index
//! lists them, ours or a broker's, and the records around them keep their offsets.

use std::ops::Range;

use super::crc_join::Factor;
use super::encode::{BodyCrc, Placement, RecordEncoder};
use super::record::{FILLER_TOPIC, LOST, STUB, THINNED, View};
use super::record_crc;
use super::sync_stamp::{self, Salt};
use crate::{LogOffset, Message, Result, Transaction};

/// A long stretch is filled with records of this size, since a broker reads each into memory.
const PIECE_LEN: u64 = 1 << 20;
/// The bytes before the body. The last four are its length.
const HEAD_LEN: usize = 88;
const BODY_CRC_AT: usize = 8;

#[derive(Clone, Debug)]
pub struct Filler<'a> {
    flag: i32,
    /// It must be longer than a record's fixed part and the topic.
    pub place: Range<u64>,
    store_ms: i64,
    salt: Salt,
    topic: &'a str,
    queue: u32,
    queue_end: u64,
    decides: LogOffset,
}

impl<'a> Filler<'a> {
    /// The fillers for a stretch that a repair has found damaged.
    pub fn lost(place: Range<u64>, store_ms: i64) -> impl Iterator<Item = Self> {
        pieces(place).map(move |place| Self::plain(LOST, place, store_ms, None))
    }

    /// The fillers for a stretch of records that nobody needs. `salt` is that of the last one.
    pub fn thinned(place: Range<u64>, store_ms: i64, salt: Option<Salt>) -> impl Iterator<Item = Self> {
        pieces(place).map(move |place| Self::plain(THINNED, place, store_ms, salt))
    }

    /// A filler for one record, which still tells how far that took its queue, and which transaction it decided.
    pub fn stub(record: View<'a>) -> Self {
        let place = record.offset()..record.end();
        Self {
            topic: record.topic(),
            queue: record.queue(),
            queue_end: record.queue_end().unwrap_or(0),
            decides: record.transaction().decides().unwrap_or(Transaction::ELSEWHERE),
            ..Self::plain(STUB, place, record.store_ms(), Salt::of(record.properties()))
        }
    }

    fn plain(flag: i32, place: Range<u64>, store_ms: i64, salt: Option<Salt>) -> Self {
        Self {
            flag,
            place,
            store_ms,
            salt: salt.unwrap_or(Salt::ZEROS),
            topic: FILLER_TOPIC,
            queue: 0,
            queue_end: 0,
            decides: Transaction::ELSEWHERE,
        }
    }

    /// The bytes before the body, and those after it. They end in a record CRC if there is room for one.
    fn ends(&self) -> (Vec<u8>, Vec<u8>) {
        let message = Message::new(self.topic, b"").queue(self.queue).flag(self.flag);
        let message = message.transaction(Transaction::RolledBack(self.decides));
        let host = ([0; 4], 0).into();
        let encoder = RecordEncoder::new(&message, &host, false);
        let apart = Placement::apart(self.place.start, self.store_ms);
        let mut head = vec![0; encoder.size];
        let placement = Placement { queue_offset: self.queue_end, salt: self.salt, ..apart };
        encoder.write(&mut head, placement, BodyCrc::of(b""));
        let mut tail = head.split_off(HEAD_LEN);

        let len = (self.place.end - self.place.start) as usize;
        let has_properties = encoder.size <= len;
        if !has_properties {
            // Their length comes before them, and is now zero.
            tail.truncate(tail.len() - sync_stamp::LEN - record_crc::LEN - 2);
            tail.extend([0; 2]);
        }
        let body_len = (len - HEAD_LEN - tail.len()) as u32;
        let zeros = Factor::of_len(body_len);
        // Zeros only shift a CRC's register, which starts as all ones and is inverted at the end.
        let body_crc = zeros.join(u32::MAX, u32::MAX);
        for (at, value) in
            [(0, len as u32), (BODY_CRC_AT, record_crc::mask(body_crc)), (HEAD_LEN - 4, body_len)]
        {
            head[at..][..4].copy_from_slice(&value.to_be_bytes());
        }
        if let Some((covered, stored)) = tail.split_last_chunk_mut().filter(|_| has_properties) {
            let mut crc = crc32fast::Hasher::new_with_initial(zeros.join(crc32fast::hash(&head), body_crc));
            crc.update(covered);
            *stored = record_crc::encode(crc.finalize());
        }
        (head, tail)
    }

    /// Has `write` put its two ends at their log offsets, so that the zeros between them can stay a hole.
    pub fn write_ends(&self, mut write: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let (head, tail) = self.ends();
        write(self.place.start, &head)?;
        write(self.place.end - tail.len() as u64, &tail)
    }

    /// Adds the whole record to `out`.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let (head, tail) = self.ends();
        let end = out.len() + (self.place.end - self.place.start) as usize;
        out.extend(head);
        out.resize(end - tail.len(), 0);
        out.extend(tail);
    }
}

/// Checks a filler that thinning has left. Of its body it reads only the ends, since the rest has no blocks.
pub fn is_intact(view: View<'_>) -> bool {
    const BLOCK: usize = 4096;
    let place = view.offset()..view.end();
    let (head, tail) = Filler::plain(THINNED, place, view.store_ms(), Salt::of(view.properties())).ends();
    let body = view.body();
    let address = |byte: &u8| std::ptr::from_ref(byte).addr();
    let first_len = body.first().map_or(0, |first| address(first).wrapping_neg() % BLOCK).min(body.len());
    let last_len = body.last().map_or(0, |last| (address(last) + 1) % BLOCK).min(body.len());
    let mut stored = body[..first_len].iter().chain(&body[body.len() - last_len..]);
    view.bytes().starts_with(&head) && view.bytes().ends_with(&tail) && stored.all(|&byte| byte == 0)
}

/// Cuts a stretch into the places of its fillers. The last one also takes the remainder.
fn pieces(mut rest: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    std::iter::from_fn(move || {
        let start = rest.start;
        rest.start = if rest.end - start < 2 * PIECE_LEN { rest.end } else { start + PIECE_LEN };
        (start < rest.start).then_some(start..rest.start)
    })
}

#[test]
fn a_filler_of_any_length_is_a_record_whose_checksums_match() {
    for len in (92..200).chain([4096, 70_000, 3 * PIECE_LEN + 5]) {
        let mut bytes = Vec::new();
        Filler::thinned(1000..1000 + len, 7, Some(Salt::random()))
            .for_each(|filler| filler.encode(&mut bytes));
        assert_eq!(bytes.len() as u64, len);
        let mut at = 0;
        while at < bytes.len() {
            let view = super::record::parse(&bytes[at..], 1000 + at as u64, usize::MAX).unwrap().unwrap();
            assert!(view.check().is_ok() && view.is_thinned() && is_intact(view), "{len} bytes");
            let body_crc = u32::from_be_bytes(super::record::field(view.bytes(), BODY_CRC_AT));
            assert_eq!(body_crc, record_crc::mask(crc32fast::hash(view.body())));
            at += view.bytes().len();
        }
    }
}
