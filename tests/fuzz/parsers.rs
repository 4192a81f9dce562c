//! Every parser of untrusted bytes, under libFuzzer.
#![no_main]

#[allow(unused, reason = "the commands use more of it")]
#[path = "../../src/bin/uringlog/config.rs"]
mod config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uringlog::exercise(bytes);
    let _ = config::parse(bytes);
});
