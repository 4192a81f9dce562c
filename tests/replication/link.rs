//! Who the link between nodes lets in.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use uringlog::replication::{Operator, Tls};

use crate::group::*;

#[test]
fn with_tls_only_holders_of_the_groups_latest_certificates_get_in() {
    let mut group = Group::new(&[1, 2, 3]);
    let dir = tempfile::tempdir().unwrap();
    let [ours, foreign] = [(); 2].map(|()| {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    });
    let key = KeyPair::generate().unwrap();
    let params = CertificateParams::new([1, 2, 3].map(|id| group.host(id))).unwrap();
    let [trusted, untrusted] = [&ours, &foreign].map(|by| params.signed_by(&key, by).unwrap().pem());
    for (name, text) in
        [("ca", ours.pem()), ("trusted", trusted), ("untrusted", untrusted), ("key", key.serialize_pem())]
    {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let tls = |cert: &str| Tls::new(dir.path().join(cert), dir.path().join("key"), dir.path().join("ca"));
    for id in 1..=3 {
        group.start_with(id, group.config(id).tls(tls("trusted")));
    }
    group.fill(3);

    let status = |tls: Option<Tls>| Operator::new(group.address(1), tls.as_ref()).unwrap().status();
    assert_eq!(status(Some(tls("trusted"))).unwrap().members.len(), 3);
    assert!(status(Some(tls("untrusted"))).is_err() && status(None).is_err());

    // The group moves to the other authority while it runs.
    fs::copy(dir.path().join("trusted"), dir.path().join("former")).unwrap();
    fs::copy(dir.path().join("untrusted"), dir.path().join("trusted")).unwrap();
    fs::write(dir.path().join("ca"), foreign.pem()).unwrap();
    for id in 1..=3 {
        let operator = Operator::new(group.address(id), Some(&tls("untrusted"))).unwrap();
        eventually("the node has the new certificates", || operator.status().ok());
    }
    assert!(status(Some(tls("former"))).is_err());
    group.put("after the change");
    group.close_and_verify();
}

#[test]
fn a_node_of_another_group_gets_nothing() {
    let mut group = Group::of_three();
    group.put("ours");
    let follower = group.follower();
    group.kill(follower);
    let mut other = Group::new(&[follower]).started();
    other.put("theirs");
    other.nodes.clear();
    fs::remove_dir_all(group.dir(follower)).unwrap();
    fs::rename(other.dir(follower), group.dir(follower)).unwrap();
    group.start(follower);
    let stranger = group.nodes.remove(&follower).unwrap();
    group.fill(2);
    let status = group.nodes[&group.leader()].status();
    assert!(status.members.iter().any(|member| member.id == follower && member.lag_bytes > Some(SEGMENT)));
    assert_eq!(bodies(stranger.store()), ["theirs"]);
}

#[test]
fn a_frame_that_is_too_long_or_malformed_ends_only_its_connection() {
    let group = Group::of_three();
    let noise = |len: u8| [0, 0, 0, len].into_iter().chain((0..len).map(|_| fastrand::u8(..))).collect();
    let frames: Vec<Vec<u8>> = [vec![0xFF; 4], vec![0, 1, 0, 0]]
        .into_iter()
        .chain((0..20).map(|_| noise(fastrand::u8(..))))
        .collect();
    for frame in frames {
        let mut stream = TcpStream::connect(group.address(group.leader())).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(&frame).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    group.put("unharmed");
}
