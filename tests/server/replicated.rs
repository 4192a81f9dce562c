//! Three `serve` processes as one group, and `cluster`.

use std::net::TcpStream;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use uringlog::{Options, Store};

use crate::common::{assert_fails, lines, loopback_network, run};
use crate::frame::Frame;
use crate::harness::*;

struct Group {
    servers: [Option<Server>; 3],
    peers: String,
    flags: String,
    dir: TempDir,
}

impl Group {
    fn new() -> Self {
        let network = loopback_network();
        let peers = [1, 2, 3].map(|id| format!("{id}={network}.{id}:10920")).join(",");
        let group =
            Self { servers: [None, None, None], peers, flags: String::new(), dir: tempdir().unwrap() };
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
        // The tests keep the leader's id, so a short stall must not start an election.
        let flags = format!("--node-id {id} --election-timeout 2s --peers {} {}", self.peers, self.flags);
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
    let mut group = Group { flags: "--spread-sends".into(), ..Group::new() }.started();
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

    let mut kept = group.server(follower).connect();
    kept.ok(about_queue(14, "t"));
    group.servers[leader - 1] = None;
    eventually(|| kept.call(about_queue(14, "t")).code == 0);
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
    let queues = group.route(1, "t")["queueDatas"].clone();
    assert!(queues.as_array().unwrap().len() == 1 && queues[0]["readQueueNums"] == 5, "{queues}");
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
    let restored = tempdir().unwrap();
    assert!(run(&home, &format!("backup store {}/store", restored.path().display()), "").status.success());
    assert!(run(&home, "cluster detach store", "").status.success());
    for home in [home.as_path(), restored.path()] {
        let route = Server::start(home, "").connect().ok(Frame::new(105).with("topic", "t"));
        // They have the broker's name too.
        assert_eq!(serde_json::from_slice::<Value>(&route.body).unwrap()["queueDatas"], queues);
    }
}

fn lock(client: &str) -> Frame {
    let body = json!({"consumerGroup": "g", "clientId": client, "mqSet": [{"topic": "t", "queueId": 0}]});
    Frame::new(41).with_body(body.to_string())
}

fn heartbeat(client: &str) -> Frame {
    Frame::new(34).with_body(json!({"clientID": client, "consumerDataSet": [{"groupName": "g"}]}).to_string())
}

#[test]
fn a_leader_that_is_told_to_stop_passes_its_clients_on_and_the_next_knows_them() {
    let mut group = Group::new().started();
    let leader = group.leader();
    group.ok(leader, send("t", "before"));
    let [mut first, mut second] = [(); 2].map(|()| group.server(leader).connect());
    first.ok(heartbeat("first"));
    second.ok(heartbeat("second"));
    assert!(holds(&first.ok(lock("first")), "queueId"));
    first.ok(about_queue(15, "t").with("commitOffset", 1));

    let old = group.servers[leader - 1].take().unwrap();
    old.terminate();
    eventually(|| group.leader() != leader);
    assert_eq!(answer(&mut first, about_queue(14, "t")).text("offset"), Some("1"));
    assert_eq!(answer(&mut first, send("t", "after")).text("queueOffset"), Some("1"));
    // It has sent no heartbeat to the new leader, and the pull carries no subscription.
    assert!(holds(&answer(&mut second, pull("t", 1, 0).with("sysFlag", 0)), "after"));
    assert!(!holds(&answer(&mut second, lock("second")), "queueId"));
    answer(&mut second, heartbeat("second"));
    let members = Frame::new(38).with("consumerGroup", "g");
    assert!(holds(&answer(&mut second, members.clone()), r#"["first","second"]"#));
    answer(&mut first, Frame::new(35).with("consumerGroup", "g").with("clientID", "first"));
    assert!(holds(&answer(&mut second, members), r#"["second"]"#));

    drop((first, second));
    assert!(old.ended_well());
}

/// The response, which must be a success. The server's own requests are passed over.
fn answer(client: &mut Client<TcpStream>, request: Frame) -> Frame {
    client.post(request);
    let response = std::iter::from_fn(|| client.next()).find(Frame::is_response).unwrap();
    assert_eq!(response.code, 0, "{response:?}");
    response
}

#[test]
fn a_connection_takes_one_hop_however_often_the_lead_moves_and_keeps_its_order() {
    let group = Group::new().started();
    let mut client = group.server(1).connect();
    for turn in 0..6 {
        eventually(|| group.cluster(&format!("transfer {}", turn % 2 + 1)).status.success());
        assert_eq!(answer(&mut client, send("t", "x")).text("queueOffset"), Some(&*turn.to_string()));
    }
    eventually(|| (1..=2).all(|id| group.server(id).metric("server_connections") == 1));
}

#[test]
fn a_lone_server_keeps_a_lease_through_a_crash() {
    let home = tempdir().unwrap();
    let server = Server::start(home.path(), "");
    server.connect().ok(create_topic("t", 1));
    assert!(holds(&server.connect().ok(lock("first")), "queueId"));
    drop(server);
    let server = Server::start(home.path(), "");
    assert!(!holds(&server.connect().ok(lock("second")), "queueId"));
    assert!(holds(&server.connect().ok(lock("first")), "queueId"));
}

#[test]
fn the_status_names_a_node_whose_accounts_differ_until_they_are_the_same() {
    let mut group = Group { flags: "--accounts accounts.yml".into(), ..Group::new() };
    let write = |group: &Group, id: usize, secret: &str| {
        let text = format!(
            "# node {id}\naccounts:\n  - accessKey: operator\n    secretKey: {secret}\n    admin: true\n"
        );
        std::fs::write(group.home(id).join("accounts.yml"), text).unwrap();
    };
    (1..=3).for_each(|id| write(&group, id, if id == 3 { "the-odd-secret" } else { "the-usual-secret" }));
    group = group.started();
    let differs =
        |group: &Group| String::from_utf8_lossy(&group.cluster("status").stdout).contains("in --accounts");
    eventually(|| differs(&group));
    write(&group, 3, "the-usual-secret");
    group.server(3).hang_up();
    eventually(|| !differs(&group));
}

#[test]
fn a_lease_that_was_given_through_a_follower_outlasts_the_leader() {
    use crate::popping::{ack, pop};
    let mut group = Group::new().started();
    let leader = group.leader();
    let follower = leader % 3 + 1;
    group.ok(leader, send("t", "held"));
    let held = group.ok(follower, pop("t", 9, 600_000, 0));
    group.ok(leader, send("t", "waiting"));
    group.servers[leader - 1] = None;
    let next = group.ok(follower, pop("t", 9, 600_000, 0));
    assert!(holds(&next, "waiting") && !holds(&next, "held"));
    group.ok(follower, ack(0, &held));
    assert_eq!(group.server(group.leader()).metric(r#"jobs_claimed{group="g",topic="t"}"#), 1);
}

#[test]
fn an_election_and_a_silent_node_show_in_the_log_the_metrics_and_the_readiness() {
    let mut group = Group::new().started();
    let is_ready = |server: &Server| server.scrape("/ready").starts_with("HTTP/1.1 200 ");
    eventually(|| (1..=3).all(|id| is_ready(group.server(id))));
    let dead = group.leader();
    group.server(dead).connect().ok(send("t", vec![0; 1 << 20]));
    group.servers[dead - 1] = None;
    let leader = group.leader();
    let follower = 6 - dead - leader;
    let of_dead =
        |id: usize, name: &str| group.server(id).sample(&format!(r#"replication_{name}{{node="{dead}"}}"#));
    assert_eq!(of_dead(leader, "lag_bytes"), None, "just after the election");
    group.server(leader).says("has been elected the leader");
    group.server(follower).says(&format!("node {leader} is the leader"));
    eventually(|| [leader, follower].into_iter().all(|id| of_dead(id, "silent_seconds") > Some(3.0)));
    assert_eq!(of_dead(leader, "lag_bytes"), None);

    group.servers[follower - 1] = None;
    group.server(leader).says("no node takes appends");
    assert!(group.server(leader).scrape("/ready").starts_with("HTTP/1.1 503 "));
    assert!(group.server(leader).scrape("/health").starts_with("HTTP/1.1 200 "));
}
