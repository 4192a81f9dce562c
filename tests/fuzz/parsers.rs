//! Every parser of untrusted bytes, under libFuzzer.
#![no_main]

#[allow(dead_code, reason = "the server uses more of it")]
#[path = "../../src/server/state/access/accounts.rs"]
mod accounts;
#[allow(unused, reason = "the commands use more of it")]
#[path = "../../src/bin/uringlog/config.rs"]
mod config;
#[allow(dead_code, reason = "the server uses more of it")]
#[path = "../../src/remoting/frame/mod.rs"]
mod frame;
#[allow(dead_code, reason = "the server uses more of it")]
#[path = "../../src/remoting/lenient.rs"]
mod lenient;
#[allow(dead_code, reason = "the parser of broker.conf uses a part of it")]
#[path = "../../src/bin/uringlog/text.rs"]
mod text;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uringlog::exercise(bytes);
    frame::exercise(bytes);
    lenient::exercise(bytes);
    let _ = accounts::parse(bytes);
    let _ = config::parse(bytes);
});
