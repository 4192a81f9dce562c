use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::tempdir;

use crate::TRANSPORTS;
use crate::common::{assert_fails, run};
use crate::harness::*;

#[test]
fn each_mode_lets_in_exactly_the_clients_that_it_should() {
    let dir = tempdir().unwrap();
    let authority = || {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
    };
    let (ours, foreign, key) = (authority(), authority(), KeyPair::generate().unwrap());
    let [trusted, untrusted] = [&ours, &foreign]
        .map(|by| CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, by).unwrap());
    for (name, text) in [("ca", ours.pem()), ("cert", trusted.pem()), ("key", key.serialize_pem())] {
        fs::write(dir.path().join(name), text.replace('\n', "\r\n")).unwrap();
    }
    let mut roots = RootCertStore::empty();
    roots.add(ours.der().clone()).unwrap();
    let configs = [None, Some(&trusted), Some(&untrusted)].map(|shown| {
        #[allow(deprecated, reason = "as in the server")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder =
            builder.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots.clone());
        match shown {
            None => builder.with_no_client_auth(),
            Some(shown) => builder
                .with_client_auth_cert(
                    vec![shown.der().clone()],
                    PrivateKeyDer::Pkcs8(key.serialize_der().into()),
                )
                .unwrap(),
        }
    });

    // Who gets in: plain, TLS without a certificate, with a trusted one, and with another.
    let modes = [
        ("--tls disabled", [true, false, false, false]),
        ("--tls permissive", [true, true, true, true]),
        ("--tls enforcing", [false, true, true, true]),
        ("--tls-client-ca ca", [false, false, true, false]),
        ("--tls-client-ca ca --tls-client-optional", [false, true, true, false]),
    ];
    for ((mode, expected), transport) in modes.into_iter().zip(TRANSPORTS.into_iter().cycle()) {
        let server = Server::start(dir.path(), &format!("{transport} --tls-cert cert --tls-key key {mode}"));
        let mut admitted = vec![server.connect().try_call(send("t", "plain")).is_some()];
        for config in &configs {
            let session =
                ClientConnection::new(config.clone().into(), "127.0.0.1".try_into().unwrap()).unwrap();
            let mut client = Client::over(StreamOwned::new(session, server.socket()));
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
