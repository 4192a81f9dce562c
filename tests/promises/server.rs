//! `uringlog serve` on ports of 127.0.0.1 that the kernel picks.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Child;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::common::command;

const TIMEOUT: Duration = Duration::from_secs(30);

/// The process is killed when this is dropped.
pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    /// Serves the store in `dir/store`.
    pub fn start(dir: &Path, flags: &str) -> Self {
        let line = format!("serve store --listen 127.0.0.1:0 {flags}");
        let mut child = command(dir, &line).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let mut server = Self { child, address: String::new() };

        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            for line in stderr.lines().map_while(Result::ok) {
                eprintln!("{line}");
                // Later lines are still read, so that the server never blocks on the pipe.
                let _ = sender.send(line);
            }
        });
        while server.address.is_empty() {
            let line = lines.recv_timeout(TIMEOUT).expect("the server did not print its addresses");
            if let Some(address) = address_after(&line, "listening on ") {
                server.address = address;
            }
        }
        server
    }
}

fn address_after(line: &str, prefix: &str) -> Option<String> {
    line.split_once(prefix)?.1.split([' ', '/']).next().map(str::to_owned)
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
