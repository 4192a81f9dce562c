//! A server whose disk hangs or fails when a test says so. slow_disk.c lists the faults.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{Server, eventually};

pub struct SlowDisk(PathBuf);

impl SlowDisk {
    pub fn serve(dir: &Path, flags: &str) -> (Server, Self) {
        let source = dir.join("slow_disk.c");
        let library = dir.join("slow_disk.so");
        fs::write(&source, include_str!("slow_disk.c")).unwrap();
        let compiled = Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status();
        assert!(compiled.unwrap().success());
        // The ring would bypass the C library.
        let mut command = Server::command(dir, &format!("--io syscall {flags}"));
        command.env("LD_PRELOAD", library).env("FAULTS", dir);
        (Server::spawn(command), Self(dir.to_owned()))
    }

    pub fn begin(&self, fault: &str) {
        fs::write(self.0.join(fault), "").unwrap();
    }

    /// Waits until the fault holds a call back.
    pub fn wait_for(&self, fault: &str) {
        eventually(|| fs::metadata(self.0.join(fault)).unwrap().len() > 0);
    }

    pub fn end(&self, fault: &str) {
        fs::remove_file(self.0.join(fault)).unwrap();
    }
}
