//! Three `serve` processes as one group, and `cluster`.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tempfile::{TempDir, tempdir};
use uringlog::{Options, Store};

use crate::common::{assert_fails, lines, run};
use crate::frame::Frame;
use crate::harness::*;

struct Group {
    servers: [Option<Server>; 3],
    peers: String,
    dir: TempDir,
}

impl Group {
    fn new() -> Self {
        let network = format!("127.{}.{}", fastrand::u8(1..), fastrand::u8(..));
        let peers = [1, 2, 3].map(|id| format!("{id}={network}.{id}:10920")).join(",");
        let group = Self { servers: [None, None, None], peers, dir: tempdir().unwrap() };
        (1..=3).for_each(|id| std::fs::create_dir(group.home(id)).unwrap());
        group
    }

    fn started(mut self) -> Self {
        (1..=3).for_each(|id| self.start(id));
        self.leader();
        self
    }

    fn home(&self, id: usize) -> PathBuf {
        self.dir.path().join(id.to_string())
    }

    fn start(&mut self, id: usize) {
        let flags = format!("--node-id {id} --peers {}", self.peers);
        self.servers[id - 1] = Some(Server::start(&self.home(id), &flags));
    }

    fn server(&self, id: usize) -> &Server {
        self.servers[id - 1].as_ref().unwrap()
    }

    fn cluster(&self, words: &str) -> std::process::Output {
        run(Path::new("."), &format!("cluster {words} --peer {}", self.peers), "")
    }

    fn leader(&self) -> usize {
        let mut leader = None;
        eventually(|| {
            let output = self.cluster("status --json");
            let status = output.status.success().then(|| lines(output).remove(0));
            leader = status
                .filter(|status| status["role"] == "leader")
                .and_then(|status| status["leader"].as_u64());
            leader.is_some()
        });
        leader.unwrap() as usize
    }

    /// A client connects again when the lead changes.
    fn ok(&self, id: usize, request: Frame) -> Frame {
        let mut response = None;
        eventually(|| {
            response =
                self.server(id).connect().try_call(request.clone()).filter(|response| response.code == 0);
            response.is_some()
        });
        response.unwrap()
    }

    fn route(&self, id: usize, topic: &str) -> Value {
        serde_json::from_slice(&self.ok(id, Frame::new(105).with("topic", topic)).body).unwrap()
    }
}

fn create_topic(name: &str, queues: u32) -> Frame {
    Frame::new(17)
        .with("topic", name)
        .with("readQueueNums", queues)
        .with("writeQueueNums", queues)
        .with("perm", 6)
}

#[test]
fn any_node_takes_requests_and_topics_and_positions_fail_over() {
    let mut group = Group::new().started();
    let leader = group.leader();
    let follower = leader % 3 + 1;
    group.ok(follower, create_topic("t", 3));
    let socket = group.server(follower).socket();
    let client_address = socket.local_addr().unwrap();
    Client::over(socket).ok(send("t", "through a follower"));
    group.ok(leader, about_queue(15, "t").with("commitOffset", 1));
    eventually(|| {
        lines(run(&group.home(follower), "stat store --json", ""))[0]["groups"][0]["position"] == 1
    });
    let copy = Store::open_read_only(group.home(follower).join("store"), Options::default()).unwrap();
    assert_eq!(copy.scan_all().next().unwrap().unwrap().born_host(), client_address);

    let route = group.route(follower, "t");
    let field = |list: &str, at: &str| -> Vec<Value> {
        route[list].as_array().unwrap().iter().map(|it| it.pointer(at).unwrap().clone()).collect()
    };
    assert_eq!(field("queueDatas", "/readQueueNums"), [3, 0, 0]);
    assert_eq!(field("queueDatas", "/writeQueueNums"), [3, 3, 3]);
    assert_eq!(field("brokerDatas", "/brokerAddrs/0")[0], group.server(leader).address);
    eventually(|| {
        (1..=3).all(|id| group.route(follower, "t").to_string().contains(&group.server(id).address))
    });
    assert_eq!(group.server(leader).metric(r#"replication_role{role="leader"}"#), 1);
    assert_eq!(group.server(follower).metric("replication_leader"), leader as u64);
    eventually(|| {
        group.server(leader).metric(&format!(r#"replication_lag_bytes{{node="{follower}"}}"#)) == 0
    });

    group.servers[leader - 1] = None;
    assert!(holds(&group.ok(follower, pull("t", 0, 0)), "through a follower"));
    assert_eq!(group.ok(follower, about_queue(14, "t")).text("offset"), Some("1"));
    assert_eq!(group.route(follower, "t")["queueDatas"], route["queueDatas"]);

    group.servers[follower % 3] = None;
    eventually(|| {
        let response = group.server(follower).connect().try_call(send("t", "refused"));
        response.is_some_and(|response| response.code == 14 && response.remark.unwrap().contains("majority"))
    });
    assert_fails(group.cluster("status"), 1, "majority");
}

#[test]
fn a_served_store_becomes_a_group_and_a_node_a_lone_store_again() {
    let group = Group::new();
    let lone = Server::start(&group.home(3), "");
    lone.connect().ok(create_topic("t", 5));
    lone.connect().ok(send("t", "from before"));
    lone.terminate();
    assert!(lone.ended_well());

    let mut group = group.started();
    assert_eq!(group.route(1, "t")["queueDatas"][0]["readQueueNums"], 5);
    eventually(|| group.cluster("transfer 1").status.success());
    assert_eq!(group.leader(), 1);
    assert!(holds(&group.ok(2, pull("t", 0, 0)), "from before"));
    assert_fails(group.cluster("remove 7"), 2, "no node 7");
    let server = group.servers[0].take().unwrap();
    server.terminate();
    assert!(server.ended_well());

    let home = group.home(1);
    assert_fails(run(&home, "serve store --listen 127.0.0.1:0", ""), 1, "--node-id");
    assert!(run(&home, "verify store", "").status.success());
    assert!(run(&home, "cluster detach store", "").status.success());
    let route = Server::start(&home, "").connect().ok(Frame::new(105).with("topic", "t"));
    assert!(holds(&route, r#""readQueueNums":5"#));
}
