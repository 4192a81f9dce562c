//! The traits that each type implements, with the auto traits, which a change to a private field can remove.
//! Only the compiler checks this file.
#![allow(dead_code, reason = "these only have to compile")]

use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use uringlog::{
    DeadLetter, Error, ErrorKind, Filter, Flush, GroupPosition, Histogram, IoBackend, Job, LogOffset,
    Message, MessageId, Options, QueueInfo, QueueOffset, Reader, Receipt, Record, Recovery, Repair, Result,
    Scan, Start, Stats, Store, Ticket, Transaction, Trimmed, Verification, Warm, WorkOptions, WorkQueue,
    WorkStats, WritePath,
};

/// Fails to compile unless each of the types meets the bounds.
macro_rules! implement {
    ($($type:ty),+ => $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

trait AutoTraits: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> AutoTraits for T {}

// The release did not make these five unwind safe.
implement!(Store => Send + Sync + Unpin + Debug + Clone + 'static);
implement!(Reader => Send + Sync + Unpin + Debug + 'static);
implement!(Scan => Send + Sync + Unpin + Debug + Iterator<Item = Result<Record>> + 'static);
implement!(Ticket => Send + Sync + Unpin + Debug + Future<Output = Result<Receipt>> + 'static);
implement!(Options => Send + Sync + Unpin + Debug + Clone + Default + 'static);

implement!(WorkQueue, WorkOptions, DeadLetter, WorkStats => Send + Sync + Unpin + Debug + Clone + 'static);
implement!(Job => Send + Sync + Unpin + Debug + 'static);

implement!(Record => AutoTraits + Debug + Clone + 'static);
implement!(Message<'_>, Stats => AutoTraits + Debug + Clone);
implement!(Error => AutoTraits + Clone + std::error::Error + 'static);
implement!(Histogram, Repair, Verification => AutoTraits + Debug + Clone + Default);
implement!(GroupPosition, QueueInfo, Trimmed => AutoTraits + Debug + Clone + Eq);
implement!(Recovery => AutoTraits + Debug + Clone + Default + Eq);
implement!(Filter => AutoTraits + Debug + Clone + Default + Eq + FromStr<Err = Error>);
implement!(ErrorKind, Receipt, Start => AutoTraits + Debug + Copy + Eq);
implement!(Transaction => AutoTraits + Debug + Copy + Default + Eq);
implement!(LogOffset, QueueOffset => AutoTraits + Debug + Display + Copy + Default + Ord + Hash);
implement!(MessageId => AutoTraits + Debug + Display + Copy + Eq + Hash + FromStr<Err = Error>);
implement!(
    Flush, IoBackend, Warm, WritePath
        => AutoTraits + Debug + Display + Copy + Default + Eq + Hash + FromStr<Err = Error>
);

/// A function that returns `impl Trait` shows its callers the auto traits of the hidden type.
fn iterators_have_the_auto_traits(record: &Record, histogram: &Histogram) {
    fn check(_: impl Iterator + AutoTraits) {}
    check(record.keys());
    check(record.properties());
    check(histogram.buckets());
}

/// An executor with several threads can only run a future that is `Send`.
fn futures_can_move_between_threads(reader: &mut Reader) {
    fn check(_: impl Future + Send + Sync) {}
    check(reader.next_async());
    check(reader.arrival());
}

fn the_futures_of_jobs_can_too(queue: &WorkQueue, [mut first, second, third]: [Job; 3]) {
    fn check(_: impl Future + Send) {}
    check(queue.claim_async());
    check(first.extend_async(std::time::Duration::MAX));
    check(first.ack_async(&[]));
    check(second.fail_async("", None));
    check(queue.ack_all_async(vec![third], &[]));
}

/// Without covariance, a message with a static topic could not take a key that lives for less long.
fn a_message_is_covariant<'short, 'long: 'short>(message: Message<'long>) -> Message<'short> {
    message
}
