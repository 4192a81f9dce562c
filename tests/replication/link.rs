//! Who the link between nodes lets in.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use uringlog::replication::{Operator, Tls};

use crate::cluster::*;

#[test]
fn with_tls_only_holders_of_the_groups_latest_certificates_get_in() {
    let mut cluster = Cluster::new(&[1, 2, 3]);
    let dir = tempfile::tempdir().unwrap();
    let [ours, foreign] = [(); 2].map(|()| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    });
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new([1, 2, 3].map(|id| cluster.host(id))).unwrap();
    let [trusted, untrusted] = [&ours, &foreign].map(|by| params.signed_by(&key, by).unwrap().pem());
    for (name, text) in
        [("ca", ours.pem()), ("trusted", trusted), ("untrusted", untrusted), ("key", key.serialize_pem())]
    {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let tls = |cert: &str| Tls::new(dir.path().join(cert), dir.path().join("key"), dir.path().join("ca"));
    for id in 1..=3 {
        cluster.start_with(id, cluster.config(id).tls(tls("trusted")));
    }
    cluster.fill(3);

    let status = |tls: Option<Tls>| Operator::new(cluster.address(1), tls.as_ref()).unwrap().status();
    assert_eq!(status(Some(tls("trusted"))).unwrap().members.len(), 3);
    assert!(status(Some(tls("untrusted"))).is_err() && status(None).is_err());

    // The cluster moves to the other authority while it runs.
    fs::copy(dir.path().join("trusted"), dir.path().join("former")).unwrap();
    fs::copy(dir.path().join("untrusted"), dir.path().join("trusted")).unwrap();
    fs::write(dir.path().join("ca"), foreign.pem()).unwrap();
    for id in 1..=3 {
        let operator = Operator::new(cluster.address(id), Some(&tls("untrusted"))).unwrap();
        eventually("the node has the new certificates", || operator.status().ok());
    }
    assert!(status(Some(tls("former"))).is_err());
    cluster.put("after the change");
    cluster.close_and_verify();
}

#[test]
fn a_node_of_another_cluster_gets_nothing() {
    let mut cluster = Cluster::of_three();
    cluster.put("ours");
    let follower = cluster.follower();
    cluster.kill(follower);
    let mut other = Cluster::new(&[follower]).started();
    other.put("theirs");
    other.nodes.clear();
    fs::remove_dir_all(cluster.dir(follower)).unwrap();
    fs::rename(other.dir(follower), cluster.dir(follower)).unwrap();
    cluster.start(follower);
    let stranger = cluster.nodes.remove(&follower).unwrap();
    cluster.fill(2);
    let status = cluster.nodes[&cluster.leader()].status();
    assert!(status.members.iter().any(|member| member.id == follower && member.lag_bytes > Some(SEGMENT)));
    assert_eq!(bodies(stranger.store()), ["theirs"]);
}

#[test]
fn a_frame_that_is_too_long_or_malformed_ends_only_its_connection() {
    let cluster = Cluster::of_three();
    let noise = |len: u8| [0, 0, 0, len].into_iter().chain((0..len).map(|_| fastrand::u8(..))).collect();
    let frames: Vec<Vec<u8>> = [vec![0xFF; 4], vec![0, 1, 0, 0]]
        .into_iter()
        .chain((0..20).map(|_| noise(fastrand::u8(..))))
        .collect();
    for frame in frames {
        let mut stream = TcpStream::connect(cluster.address(cluster.leader())).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(&frame).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    cluster.put("unharmed");
}
