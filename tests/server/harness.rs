//! A server process on 127.0.0.1, and a client that sends whatever it is told to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use serde_json::json;

use crate::common::{command, signal};
use crate::frame::Frame;

/// How long a test waits for something that must happen.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct Server {
    child: Child,
    said: Mutex<Receiver<String>>,
    /// What it said up to the line that names its address.
    pub start_up: Vec<String>,
    pub address: String,
    pub metrics: String,
}

impl Server {
    pub fn start(dir: &Path, flags: &str) -> Self {
        Self::spawn(Self::command(dir, flags))
    }

    pub fn command(dir: &Path, flags: &str) -> Command {
        let line =
            format!("serve store --listen 127.0.0.1:0 --metrics 127.0.0.1:0 --segment-size 8MiB {flags}");
        command(dir, line.trim_end())
    }

    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        let mut said = BufReader::new(child.stderr.take().unwrap())
            .lines()
            .map(Result::unwrap)
            .inspect(|line| eprintln!("{line}"));
        let mut start_up = Vec::new();
        let mut after = |start: &str| {
            said.by_ref()
                .inspect(|line| start_up.push(line.clone()))
                .find_map(|line| Some(line.split_once(start)?.1.split([' ', '/']).next()?.to_owned()))
                .unwrap()
        };
        let (metrics, address) = (after("metrics at http://"), after("listening on "));
        let (sender, later) = mpsc::channel();
        std::thread::spawn(move || said.for_each(|line| drop(sender.send(line))));
        Self { child, said: later.into(), start_up, address, metrics }
    }

    pub fn socket(&self) -> TcpStream {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    pub fn connect(&self) -> Client {
        Client::over(self.socket())
    }

    pub fn terminate(&self) {
        signal(&self.child, "TERM");
    }

    pub fn hang_up(&self) {
        signal(&self.child, "HUP");
    }

    pub fn pause(&self, time: Duration) {
        signal(&self.child, "STOP");
        std::thread::sleep(time);
        signal(&self.child, "CONT");
    }

    /// Waits for a line on its standard error that has this text, and that no earlier call has passed.
    #[track_caller]
    pub fn says(&self, text: &str) {
        let said = self.said.lock().unwrap();
        assert!(std::iter::from_fn(|| said.recv_timeout(PATIENCE).ok()).any(|line| line.contains(text)));
    }

    /// Stops it, and gives the lines that no call has passed.
    pub fn rest_of_log(self) -> Vec<String> {
        self.terminate();
        self.said.lock().unwrap().iter().collect()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn ended_well(self) -> bool {
        self.exit_code() == Some(0)
    }

    pub fn exit_code(mut self) -> Option<i32> {
        eventually(|| self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    /// The value of the metric `uringlog_{name}`.
    pub fn metric(&self, name: &str) -> u64 {
        let page = self.scrape("/metrics");
        let prefix = format!("uringlog_{name} ");
        let value = page.lines().find_map(|line| line.strip_prefix(&prefix));
        value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
    }

    /// The value of a sample, given with its labels, if there is one.
    pub fn sample(&self, name: &str) -> Option<f64> {
        let prefix = format!("uringlog_{name} ");
        self.scrape("/metrics").lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    pub fn anonymous_kib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1).unwrap().parse().unwrap()
    }

    /// Whether one of the process's own sockets listens on this port.
    pub fn listens_on(&self, port: u16) -> bool {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let Some(row) = rows.find(|row| row[1].ends_with(&format!(":{port:04X}")) && row[3] == "0A") else {
            return false;
        };
        let socket = std::path::PathBuf::from(format!("socket:[{}]", row[9]));
        let descriptors = std::fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap();
        descriptors.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok()).any(|it| it == socket)
    }

    pub fn scrape(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(&self.metrics).unwrap();
        write!(stream, "GET {path} HTTP/1.1\r\nHost: here\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}

pub struct Client<S = TcpStream> {
    pub stream: S,
    input: Vec<u8>,
}

impl<S: Read + Write> Client<S> {
    pub fn over(stream: S) -> Self {
        Self { stream, input: Vec::new() }
    }

    /// A failure shows in the next read.
    pub fn post(&mut self, request: Frame) {
        let _ = self.stream.write_all(&encoded(&request));
    }

    /// `None` once the server has closed the connection.
    pub fn next(&mut self) -> Option<Frame> {
        let mut chunk = vec![0; 64 << 10];
        loop {
            if let Some((frame, len)) = Frame::parse(&self.input, usize::MAX).ok()? {
                self.input.drain(..len);
                return Some(frame);
            }
            match self.stream.read(&mut chunk) {
                Ok(len @ 1..) => self.input.extend(&chunk[..len]),
                Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => {
                    panic!("the server is silent")
                }
                // Closing an embedded store's rings can interrupt a read of the thread that opened it.
                Err(cause) if cause.kind() == std::io::ErrorKind::Interrupted => {}
                _ => return None,
            }
        }
    }

    pub fn try_call(&mut self, request: Frame) -> Option<Frame> {
        self.post(request);
        std::iter::from_fn(|| self.next()).find(Frame::is_response)
    }

    pub fn call(&mut self, request: Frame) -> Frame {
        self.try_call(request).expect("the server closed the connection")
    }

    #[track_caller]
    pub fn ok(&mut self, request: Frame) -> Frame {
        let response = self.call(request);
        assert_eq!(response.code, 0, "{:?}", response.remark);
        response
    }

    #[track_caller]
    pub fn refused(&mut self, request: Frame, code: i32, text: &str) {
        let Frame { code: found, remark, .. } = self.call(request);
        assert!(
            found == code && remark.as_ref().is_some_and(|remark| remark.contains(text)),
            "{found}: {remark:?}"
        );
    }
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it did not happen");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn encoded(frame: &Frame) -> Vec<u8> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    bytes
}

/// With the first version of the header, which current Java clients do not send.
pub fn send(topic: &str, body: impl Into<Vec<u8>>) -> Frame {
    let zeros = ["queueId", "sysFlag", "bornTimestamp", "flag"];
    zeros
        .into_iter()
        .fold(Frame::new(10).with("topic", topic).with_body(body), |frame, name| frame.with(name, 0))
}

pub fn about_queue(code: i32, topic: &str) -> Frame {
    Frame::new(code).with("consumerGroup", "g").with("topic", topic).with("queueId", 0)
}

pub fn pull(topic: &str, from: i64, wait_ms: u32) -> Frame {
    about_queue(11, topic)
        .with("queueOffset", from)
        .with("sysFlag", 6)
        .with("subscription", "*")
        .with("suspendTimeoutMillis", wait_ms)
}

pub fn holds(frame: &Frame, text: &str) -> bool {
    String::from_utf8_lossy(&frame.body).contains(text)
}

/// Makes client `c` a member of group `g`, with one subscription.
pub fn subscribe(topic: &str, message_model: &str) -> Frame {
    let subscriptions = json!([{"topic": topic, "subString": "*"}]);
    let group =
        json!({"groupName": "g", "messageModel": message_model, "subscriptionDataSet": subscriptions});
    Frame::new(34).with_body(json!({"clientID": "c", "consumerDataSet": [group]}).to_string())
}

/// The log offset in the response to a send.
pub fn offset_of(sent: &Frame) -> u64 {
    u64::from_str_radix(&sent.text("msgId").unwrap()[16..], 16).unwrap()
}

pub fn send_back(offset: u64, group: &str, level: i32) -> Frame {
    Frame::new(36).with("group", group).with("offset", offset).with("delayLevel", level)
}
