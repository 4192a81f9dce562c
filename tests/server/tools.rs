//! What rocketmq-dashboard and rocketmq-exporter ask for, and how they read it.

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::admin::create;
use crate::frame::Frame;
use crate::harness::*;

/// The exporter gives up all of a broker's figures if one of these is missing, or is no whole number.
const WHOLE_NUMBERS: &str = "msgPutTotalTodayNow msgPutTotalTodayMorning msgPutTotalYesterdayMorning msgGetTotalTodayNow \
    msgGetTotalTodayMorning msgGetTotalYesterdayMorning sendThreadPoolQueueSize sendThreadPoolQueueCapacity \
    sendThreadPoolQueueHeadWaitTimeMills pullThreadPoolQueueSize pullThreadPoolQueueCapacity pullThreadPoolQueueHeadWaitTimeMills \
    queryThreadPoolQueueSize queryThreadPoolQueueCapacity queryThreadPoolQueueHeadWaitTimeMills bootTimestamp commitLogMinOffset \
    commitLogMaxOffset dispatchMaxBuffer dispatchBehindBytes brokerVersion pageCacheLockTimeMills getMessageEntireTimeMax \
    putMessageEntireTimeMax putMessageTimesTotal putMessageSizeTotal startAcceptSendRequestTimeStamp earliestMessageTimeStamp \
    remainTransientStoreBufferNumbs";

fn json_of(frame: Frame) -> Value {
    serde_json::from_slice(&frame.body).unwrap()
}

#[test]
fn the_servers_figures_are_numbers_and_true() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let figures = |client: &mut Client| {
        let table = json_of(client.ok(Frame::new(28)))["table"].clone();
        let text = move |name: &str| table[name].as_str().unwrap_or_else(|| panic!("no {name}")).to_owned();
        assert!(WHOLE_NUMBERS.split(' ').all(|name| text(name).parse::<i64>().is_ok()));
        let decimals = ["commitLogDiskRatio", "consumeQueueDiskRatio", "putMessageAverageSize"];
        assert!(decimals.into_iter().all(|name| text(name).parse::<f64>().is_ok_and(f64::is_finite)));
        text
    };
    assert_eq!(figures(&mut client)("earliestMessageTimeStamp"), "-1");

    let first = offset_of(&client.ok(send("t", [0; 1000])));
    let size = client.ok(pull("t", 0, 0)).body.len() as u64;
    client.ok(send("t", [0; 1000]));
    client.call(pull("t", 2, 0));
    let text = figures(&mut client);
    assert_eq!(
        [text("putMessageSizeTotal"), text("putMessageAverageSize")],
        [2 * size, size].map(|it| it.to_string())
    );
    let rates = |name: &str| Vec::from_iter(text(name).split(' ').map(|rate| rate.parse::<f64>().unwrap()));
    for name in ["putTps", "getTransferredTps", "getFoundTps", "getMissTps", "getTotalTps"] {
        assert!(rates(name).len() == 3 && rates(name)[2] > 0.0, "{name}");
    }
    let classes = text("putMessageDistributeTime");
    let counts = Vec::from_iter(
        classes.split(' ').map(|class| class.split_once("]:").unwrap().1.parse::<u32>().unwrap()),
    );
    assert_eq!((counts.len(), counts.iter().sum()), (13, 2));
    let capacity = text("commitLogDirCapacity");
    let ["Total", ":", total, "B,", "Free", ":", _, "B."] = capacity.split(' ').collect::<Vec<_>>()[..]
    else {
        panic!("{capacity}")
    };
    assert_eq!(total.parse(), Ok(server.metric("disk_size_bytes")));

    client.ok(send_back(first, "g", 0));
    for (name, key, sum) in
        [("TOPIC_PUT_SIZE", "t", 2 * size), ("GROUP_GET_SIZE", "t@g", size), ("SNDBCK_PUT_NUMS", "t@g", 1)]
    {
        let stats = json_of(client.ok(Frame::new(315).with("statsName", name).with("statsKey", key)));
        assert_eq!(stats["statsHour"]["sum"], sum, "{name}");
    }
}

#[test]
fn topics_producers_and_a_groups_progress_are_listed() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--name a");
    let mut client = server.connect();
    let names = json_of(client.ok(Frame::new(304)));
    assert_eq!(names, json!({"topicList": ["DefaultCluster", "a"], "brokerAddr": server.address}));
    assert!(holds(&client.ok(Frame::new(305)), "TBW102"));

    client.ok(Frame::new(34)
        .with_body(json!({"clientID": "c", "producerDataSet": [{"groupName": "p"}]}).to_string()));
    assert_eq!(json_of(client.ok(Frame::new(328)))["data"]["p"][0]["clientId"], "c");

    client.ok(create("t", 2));
    (0..3).for_each(|_| _ = client.ok(send("t", "a")));
    client.ok(about_queue(15, "t").with("commitOffset", 1));
    assert!(holds(&client.ok(Frame::new(317)), r#""totalDiff":2"#));
    let spans =
        json_of(client.ok(Frame::new(303).with("group", "g").with("topic", "t")))["consumeTimeSpanSet"]
            .clone();
    let first_ms = client.ok(about_queue(32, "t")).text("timestamp").unwrap().parse::<i64>().unwrap();
    assert_eq!([&spans[0]["minTimeStamp"], &spans[0]["consumeTimeStamp"]], [first_ms; 2]);
    assert!(spans[0]["maxTimeStamp"].as_i64() >= Some(first_ms) && spans[1]["maxTimeStamp"] == -1);
}

#[test]
fn a_consumer_is_asked_for_its_status_and_given_a_message_again() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let [mut operator, mut consumer, mut other] = [(); 3].map(|()| server.connect());
    let id = operator.ok(send("t", "once more")).text("msgId").unwrap().to_owned();
    let ask =
        |code: i32| Frame::new(code).with("consumerGroup", "g").with("clientId", "c").with("msgId", &id);
    operator.refused(ask(307), 1, "not online");
    consumer.ok(subscribe("t", "CLUSTERING"));
    for code in [307, 309] {
        operator.post(ask(code));
        let order = std::iter::from_fn(|| consumer.next()).find(|frame| frame.code == code).unwrap();
        assert!(!order.is_one_way() && holds(&order, "once more") == (code == 309));
        // Only the connection that was asked can answer.
        other.post(Frame::new(0).with_body("forged").answering(&order));
        other.ok(Frame::new(305));
        consumer.post(Frame::new(0).with_body("true").answering(&order));
        assert_eq!(operator.next().unwrap().body, b"true");
    }
    operator.post(ask(307));
    std::iter::from_fn(|| consumer.next()).find(|frame| frame.code == 307).unwrap();
    drop(consumer);
    assert_eq!(operator.next().unwrap().code, 207);
}
