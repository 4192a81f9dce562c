//! Subscriptions, and the async forms of the store's calls.

use std::time::Duration;

use crate::common::*;
use futures_lite::StreamExt;
use futures_lite::future::block_on;
use uringlog::{ErrorKind, Flush, LogOffset, Message, Options, Start, Store, Subscription, WritePath};

fn drain(subscription: &mut Subscription) -> Vec<(u32, u64)> {
    std::iter::from_fn(|| subscription.try_next().unwrap())
        .map(|it| (it.queue(), it.queue_offset().0))
        .collect()
}

#[test]
fn queues_take_turns_and_a_new_one_does_not_wait_for_a_backlog() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), Options::for_tests()).unwrap();
    for queue in [0, 1] {
        store.append_batch(&vec![Message::new("t", "x").queue(queue); 1000]).unwrap().wait().unwrap();
    }
    let mut subscription = store.subscribe("t", Start::Earliest).unwrap();
    let first: Vec<u32> = (&mut subscription).into_iter().take(6).map(|it| it.unwrap().queue()).collect();
    assert_eq!(first, [0, 1, 0, 1, 0, 1]);
    put(&store, Message::new("t", "x").queue(9));
    put(&store, Message::new("other", "x"));
    let rest = drain(&mut subscription);
    assert!(rest.len() == 1995 && rest[..70].contains(&(9, 0)));
}

#[test]
fn streams_and_iterators_get_all_that_comes_and_end_with_the_store() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    put(&store, Message::new("t", "before"));
    let beside = Store::open_read_only(dir.path(), small()).unwrap();
    let end = store.stats().written;
    std::thread::scope(|scope| {
        let mut consumers = Vec::new();
        for (source, count) in [(&store, usize::MAX), (&beside, 200)] {
            let both = || [source.subscribe("t", Start::Latest).unwrap(), source.subscribe_log(end).unwrap()];
            for stream in both() {
                consumers.push(scope.spawn(move || block_on(stream.take(count).map(Result::unwrap).count())));
            }
            for iterator in both() {
                consumers
                    .push(scope.spawn(move || iterator.into_iter().take(count).map(Result::unwrap).count()));
            }
        }
        for number in 0..200 {
            put(&store, Message::new("t", &[0; 1000]).queue(number / 20).numbered("p", number.into()));
        }
        store.close().unwrap();
        assert!(consumers.into_iter().all(|consumer| consumer.join().unwrap() == 200));
    });
}

#[test]
fn a_group_resumes_skips_no_new_queue_and_hears_once_of_what_has_expired() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let subscribe = || store.subscribe_group("g", "t", Start::Latest).unwrap();
    put(&store, Message::new("t", "before"));
    store.save_positions(&subscribe().positions("g")).unwrap();
    put(&store, Message::new("t", "x").tag("a"));
    put(&store, Message::new("t", "x").queue(1));
    assert_eq!(drain(&mut subscribe()), [(0, 1), (1, 0)]);
    assert_eq!(drain(&mut subscribe().with_filter("a".parse().unwrap())), [(0, 1)]);

    (0..100).for_each(|_| _ = put(&store, Message::new("filler", &[0; 1000])));
    put(&store, Message::new("t", "left"));
    store.trim_before(LogOffset(SEGMENT)).unwrap();
    let mut overtaken = subscribe();
    for _queue in 0..2 {
        assert_eq!(block_on(overtaken.next()).unwrap().unwrap_err().kind(), ErrorKind::OutOfRange);
    }
    assert_eq!(block_on(overtaken.next()).unwrap().unwrap().body(), b"left");
    assert!(overtaken.next_timeout(Duration::from_millis(1)).unwrap().is_none());
}

#[test]
fn every_async_call_works_on_a_bare_executor() {
    fn sendable<F: Future + Send>(future: F) -> F {
        future
    }
    for flush in [Flush::None, Flush::PerAppend] {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path(), small().flush(flush).write_path(WritePath::Staged)).unwrap();
        let [kept, dropped] =
            ["kept", "dropped"].map(|body| store.prepare(Message::new("t", body)).unwrap().offset());
        let work = async {
            store.commit_async(kept).await?.await?;
            store.roll_back_async(dropped).await?.await?;
            assert_eq!(store.commit_async(dropped).await.unwrap_err().kind(), ErrorKind::NotFound);
            let timed =
                store.append_atomic_async(&[Message::new("t", "x").deliver_at_ms(i64::MAX)], &[]).await?;
            drop(store.cancel_async(timed.offset()).await?);
            store.flush_async().await?;
            assert_eq!(store.stats().durable, store.stats().written);
            store.close_async().await
        };
        block_on(sendable(work)).unwrap();
        let store = Store::open(dir.path(), small()).unwrap();
        assert!(store.recovery().unwrap().clean && store.stats().waiting == 0);
        assert_eq!(drain(&mut store.subscribe("t", Start::Earliest).unwrap()), [(0, 0)]);
    }
}

#[test]
fn a_group_that_began_before_its_topic_skips_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let subscribe = || store.subscribe_group("g", "t", Start::Latest).unwrap();
    store.save_positions(&subscribe().positions("g")).unwrap();
    put(&store, Message::new("t", "x").queue(3));
    assert_eq!(drain(&mut subscribe()), [(3, 0)]);
}

#[test]
fn a_backlog_of_unwanted_messages_holds_up_neither_a_timeout_nor_the_executor() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), Options::for_tests()).unwrap();
    for _ in 0..50 {
        store.append_batch(&vec![Message::new("t", "x").tag("other"); 1000]).unwrap().wait().unwrap();
    }
    put(&store, Message::new("t", "found").tag("wanted"));
    for subscription in [store.subscribe("t", Start::Earliest), store.subscribe_log(LogOffset(0))] {
        let mut subscription = subscription.unwrap().with_filter("wanted".parse().unwrap());
        assert!(subscription.next_timeout(Duration::ZERO).unwrap().is_none());
        assert!(block_on(futures_lite::future::poll_once(subscription.next())).is_none());
        assert_eq!(block_on(subscription.next()).unwrap().unwrap().body(), b"found");
    }
}
