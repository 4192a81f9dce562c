//! Moving pop consumers' leases here from a broker, and their jobs back. scripts/interop does it with a real broker.

use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use super::support::*;
use crate::server::{Config, hand_back, take_over};
use crate::store::jobs::Handle;
use crate::{Message, Options, Store, WorkOptions};

const REVIVE: &str = "rmq_sys_REVIVE_LOG_DefaultCluster";
const FAR_OFF_MS: i64 = 4_000_000_000_000;

#[test]
fn a_brokers_leases_go_on_here_and_handing_back_loses_no_job() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), Options { deliver_timed: false, ..tiny() }).unwrap();
    (0..8).for_each(|number| _ = put(&store, number.to_string()));
    let note = |waits: bool, tag: &str, pop_ms: i64, fields: Value| {
        let mut body = json!({"c": "g", "t": "t", "q": 0, "pt": pop_ms, "it": 1000});
        body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let (body, due) = (body.to_string(), FAR_OFF_MS.to_string());
        let timer = Message::new("rmq_sys_wheel_timer", &body)
            .property("REAL_TOPIC", REVIVE)
            .property("REAL_QID", "5");
        let message = if waits { timer.property("TIMER_OUT_MS", &due) } else { Message::new(REVIVE, &body) };
        drop(store.append(message.tag(tag)).unwrap());
    };
    // The lease on 0 to 2 has ended, and only 2 was not acknowledged. That on 3 and 5 is running, and 4 was filtered out.
    note(false, "ck", 7, json!({"so": 0, "n": 3, "bm": 1}));
    note(false, "ack", 7, json!({"ao": 1}));
    note(true, "ck", FAR_OFF_MS, json!({"so": 3, "n": 3, "d": [0, 2, 3]}));
    note(true, "bAck", FAR_OFF_MS, json!({"ao": 0, "aol": [6]}));
    drop(store.append(Message::new("%RETRY%g_t", "retried").property("1ST_POP_TIME", "1")).unwrap());
    drop(
        store
            .append(Message::new("%RETRY%g_t", "of the classic group g_t").property("RETRY_TOPIC", "t"))
            .unwrap(),
    );
    let positions = dir.path().join("config/consumerOffset.json");
    fs::create_dir(positions.parent().unwrap()).unwrap();
    fs::write(&positions, r#"{"offsetTable":{"t@g":{0:7}}}"#).unwrap();

    let moved = take_over(&store, &Config::default()).unwrap().unwrap();
    assert_eq!((moved.popped, moved.timers, moved.left_behind), (3, 0, vec![]));
    let queue = store.work_queue("g", "t", WorkOptions::default()).unwrap();
    let jobs = queue.claim_many(9, Duration::ZERO).unwrap();
    let given = Vec::from_iter(jobs.iter().map(|job| (str::from_utf8(job.body()).unwrap(), job.attempt())));
    assert_eq!(given, [("2", 2), ("7", 1), ("retried", 1)]);
    drop(queue.ack_all(jobs, &[]).unwrap());
    let brokers = Handle { topic: "t".into(), queue: 0, offset: 3, token: 5, until_ms: FAR_OFF_MS + 1000 };
    queue.settle(&brokers, None).unwrap().wait().unwrap();

    drop(store.append(Message::new("t", "in a new queue").queue(1)).unwrap());
    hand_back(&store, &Config::default(), None).unwrap();
    let table: Value = serde_json::from_slice(&fs::read(&positions).unwrap()).unwrap();
    assert_eq!(table["offsetTable"]["t@g"], json!({"0": 5, "1": 0}));
    assert_eq!(table["offsetTable"][format!("{REVIVE}@CID_RMQ_SYS_REVIVE_GROUP")], json!({"0": 1}));
    assert_eq!(take_over(&store, &Config::default()).unwrap().unwrap().popped, 0);
}
