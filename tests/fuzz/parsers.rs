//! Every parser of untrusted bytes, under libFuzzer.
#![no_main]

#[path = "../../src/bin/uringlog/config.rs"]
mod config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    uringlog::exercise(bytes);
    let _ = config::parse(bytes);
});
