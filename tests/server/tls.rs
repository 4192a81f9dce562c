use std::fs;
use std::io::{Read, Write};

use rcgen::{BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::tempdir;

use crate::TRANSPORTS;
use crate::common::{assert_fails, run};
use crate::harness::*;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn authority() -> Authority {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn certify(key: &KeyPair, by: &Authority) -> Certificate {
    CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(key, by).unwrap()
}

/// A client that trusts one authority, and shows a certificate if it has one.
fn connect(
    server: &Server,
    trusts: &Authority,
    shown: Option<&Certificate>,
    key: &KeyPair,
) -> Client<impl Read + Write + use<>> {
    let mut roots = RootCertStore::empty();
    roots.add(trusts.der().clone()).unwrap();
    #[allow(deprecated, reason = "as in the server")]
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots);
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = match shown {
        None => builder.with_no_client_auth(),
        Some(shown) => builder.with_client_auth_cert(vec![shown.der().clone()], key).unwrap(),
    };
    let session = ClientConnection::new(config.into(), "127.0.0.1".try_into().unwrap()).unwrap();
    Client::over(StreamOwned::new(session, server.socket()))
}

#[test]
fn each_mode_lets_in_exactly_the_clients_that_it_should() {
    let dir = tempdir().unwrap();
    let (ours, foreign, key) = (authority(), authority(), KeyPair::generate().unwrap());
    let [trusted, untrusted] = [&ours, &foreign].map(|by| certify(&key, by));
    for (name, text) in [("ca", ours.pem()), ("cert", trusted.pem()), ("key", key.serialize_pem())] {
        fs::write(dir.path().join(name), format!("\u{FEFF}{}", text.replace('\n', " \r\n  "))).unwrap();
    }

    // Who gets in: plain, TLS without a certificate, with a trusted one, and with another.
    let modes = [
        ("--tls disabled", [true, false, false, false]),
        ("--tls permissive", [true, true, true, true]),
        ("", [false, true, true, true]),
        ("--tls enforcing --memory-limit 1MiB", [false, true, true, true]),
        ("--tls-client-ca ca", [false, false, true, false]),
        ("--tls-client-ca ca --tls-client-optional", [false, true, true, false]),
    ];
    for ((mode, expected), transport) in modes.into_iter().zip(TRANSPORTS.into_iter().cycle()) {
        let server = Server::start(dir.path(), &format!("{transport} --tls-cert cert --tls-key key {mode}"));
        let mut admitted = vec![server.connect().try_call(send("t", "plain")).is_some()];
        for shown in [None, Some(&trusted), Some(&untrusted)] {
            let mut client = connect(&server, &ours, shown, &key);
            let body = "sealed".repeat(50_000);
            let sent = client.try_call(send("t", body.clone()));
            admitted.push(sent.is_some_and(|sent| {
                holds(&client.ok(pull("t", sent.text("queueOffset").unwrap().parse().unwrap(), 0)), &body)
            }));
        }
        assert_eq!(admitted, expected, "{mode}");
    }
    assert_fails(
        run(dir.path(), "serve store --listen 127.0.0.1:0 --tls-cert key --tls-key key", ""),
        1,
        "no PEM certificate",
    );
}

#[test]
fn changed_certificates_are_taken_up_and_only_distrusted_clients_are_shut_out() {
    let dir = tempdir().unwrap();
    let write = |name: &str, text: String| fs::write(dir.path().join(name), text).unwrap();
    let (old, new, key) = (authority(), authority(), KeyPair::generate().unwrap());
    let [of_old, of_new] = [&old, &new].map(|by| certify(&key, by));
    write("ca", old.pem() + &new.pem());
    write("cert", of_old.pem());
    write("key", key.serialize_pem());
    let server = Server::start(dir.path(), "--tls-cert cert --tls-key key --tls-client-ca ca");
    let [mut leaving, mut staying] =
        [&of_old, &of_new].map(|shown| connect(&server, &old, Some(shown), &key));
    leaving.ok(send("t", "a"));
    staying.ok(send("t", "a"));

    write("cert", "half a file".into());
    server.says("the old certificates stay in force");
    connect(&server, &old, Some(&of_old), &key).ok(send("t", "a"));

    write("ca", new.pem());
    write("cert", of_new.pem());
    assert_eq!(leaving.next(), None);
    staying.ok(send("t", "a"));
    connect(&server, &new, Some(&of_new), &key).ok(send("t", "a"));
    assert_eq!(connect(&server, &new, Some(&of_old), &key).try_call(send("t", "a")), None);
}
