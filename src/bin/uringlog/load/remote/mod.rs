//! `bench --connect`: the same load over RocketMQ's protocol, to `uringlog serve` or to a broker.

mod puller;
mod sender;

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde_json::Value;
use uringlog::remoting::client::Client;
use uringlog::remoting::codes::request::{ALL_TOPIC_CONFIGS, CREATE_TOPIC, MAX_OFFSET};
use uringlog::remoting::frame::Frame;

use super::consumer::since_stamp;
use super::messages::identity;
use super::producer::{Phase, Tally};
use super::report::Outcome;
use super::run::spawn;
use super::series::Series;
use super::{Interrupt, Interval, Latencies, Messages, Workload};
use crate::terminal;
use puller::{Puller, QueuePosition};
use sender::Sender;

const GROUP: &str = "uringlog-bench";
/// The longest that a thread waits before it checks whether the run has ended.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the server may take to deliver a message that it has acknowledged.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, Serialize)]
pub struct Report {
    server: SocketAddr,
    #[serde(flatten)]
    pub outcome: Outcome,
}

pub fn run(
    server: &str,
    workload: &Workload,
    mut messages: Messages,
    interrupt: &Interrupt,
) -> Result<Report> {
    // Other generators may be using the same topics. Each knows its own messages by this tag.
    messages.tag = format!("load-{:012x}", fastrand::u64(..1 << 48)).into();
    let messages = &messages;
    let found = server.to_socket_addrs().map_err(|cause| {
        crate::Usage(format!("--connect takes HOST:PORT, and cannot use {server}: {cause}"))
    });
    let server = found?.next().with_context(|| format!("{server} has no address"))?;
    let starts = prepare(&mut Client::connect(server)?, messages)?;
    let sender = |id: u32| Ok(Sender::new(id, Client::connect(server)?, messages.clone()));
    let puller = |id: u32| {
        let queues = starts.iter().skip(id as usize).step_by(workload.consumers as usize).cloned();
        Ok(Puller::new(Client::connect(server)?, &messages.tag, queues))
    };
    let mut senders: Vec<Sender> = (0..workload.producers).map(sender).collect::<Result<_>>()?;
    let mut pullers: Vec<Puller> = (0..workload.consumers).map(puller).collect::<Result<_>>()?;

    let spinner = terminal::spinner("bench");
    let (warmup, _) = phase(&mut senders, &mut pullers, workload, workload.warmup(), interrupt)?;
    let (mut tally, intervals) = phase(&mut senders, &mut pullers, workload, workload.duration(), interrupt)?;
    spinner.set_message("reading back");
    let checked = read_back(server, &starts, messages.clone(), &senders);
    tally.first_error = tally.first_error.or(warmup.first_error);
    let mut outcome = Outcome::new(workload, tally, intervals, interrupt);
    outcome.note_read_back(&checked);
    Ok(Report { server, outcome })
}

/// Creates the topics, and returns each queue's end.
fn prepare(client: &mut Client, messages: &Messages) -> Result<Vec<QueuePosition>> {
    let queues: Vec<(&str, u32)> = (0..messages.queue_count()).map(|slot| messages.address(slot)).collect();
    let listed = client
        .call(Frame::new(ALL_TOPIC_CONFIGS))
        .ok()
        .and_then(|list| serde_json::from_slice(&list.body).ok());
    let existing: Value = listed.unwrap_or_default();
    for &(topic, last) in queues.chunk_by(|a, b| a.0 == b.0).filter_map(<[_]>::last) {
        // Another generator may be using more queues, so a topic never loses any.
        let count = existing["topicConfigTable"][topic]["writeQueueNums"]
            .as_u64()
            .unwrap_or(0)
            .max(u64::from(last) + 1);
        let sizes = Frame::new(CREATE_TOPIC).with("readQueueNums", count).with("writeQueueNums", count);
        let request = sizes.with("topic", topic).with("defaultTopic", "TBW102").with("perm", 6);
        client
            .call(request.with("topicFilterType", "SINGLE_TAG").with("order", false))
            .with_context(|| format!("cannot create topic {topic}"))?;
    }
    let mut starts = Vec::new();
    for (topic, queue) in queues {
        let end = client.call(Frame::new(MAX_OFFSET).with("topic", topic).with("queueId", queue))?;
        starts.push((topic.to_owned(), queue, end.text("offset").unwrap_or_default().parse()?));
    }
    Ok(starts)
}

/// Sends for a time, and waits until the consumers have it all. The intervals end with the last acknowledgement.
fn phase(
    senders: &mut [Sender],
    pullers: &mut [Puller],
    workload: &Workload,
    length: Duration,
    interrupt: &Interrupt,
) -> Result<(Tally, Vec<Interval>)> {
    let phase = &Phase::begin(length, interrupt);
    // Neither counter guards other data, so `Relaxed` is enough.
    let consumed = &AtomicU64::new(0);
    // How many messages the consumers must wait for. It is known once the producers have finished.
    let wanted = &AtomicU64::new(u64::MAX);
    let consume = |puller: &mut Puller, latencies: &mut Latencies| -> Result<()> {
        while consumed.load(Ordering::Relaxed) < wanted.load(Ordering::Relaxed) {
            ensure!(
                Instant::now() < phase.end + DELIVERY_TIMEOUT,
                "acknowledged messages have not come within {DELIVERY_TIMEOUT:?}"
            );
            puller.step(POLL_INTERVAL, |pulled| {
                latencies.record(since_stamp(phase.start, pulled.flag));
                consumed.fetch_add(1, Ordering::Relaxed);
                Ok(())
            })?;
        }
        Ok(())
    };
    let consume = |puller: &mut Puller| {
        let mut latencies = Latencies::default();
        (consume(puller, &mut latencies), latencies)
    };
    // If a thread cannot be started, the scope still waits for the consumers that were.
    let release_consumers = |_: &anyhow::Error| wanted.store(0, Ordering::Relaxed);
    thread::scope(|scope| {
        let reading: Vec<_> = pullers
            .iter_mut()
            .map(|puller| spawn(scope, "consumer", phase, || consume(puller)))
            .collect::<Result<_>>()
            .inspect_err(release_consumers)?;
        let writing: Vec<_> = senders
            .iter_mut()
            .map(|sender| spawn(scope, "producer", phase, || sender.run(workload, phase)))
            .collect::<Result<_>>()
            .inspect_err(release_consumers)?;
        let mut series = Series::begin(phase.start, length, None);
        while phase.watch(series.due(), interrupt) {
            series.update(None);
        }
        let mut tally = Tally::default();
        for thread in writing {
            tally.add(thread.join().map_err(|_| anyhow!("a producer panicked"))?);
        }
        let intervals = series.end(None, &phase.timeline.take_intervals(), phase.timeline.interval);
        wanted.store(tally.ack.count(), Ordering::Relaxed);
        for thread in reading {
            let (outcome, latencies) = thread.join().map_err(|_| anyhow!("a consumer panicked"))?;
            tally.end_to_end.add(&latencies);
            if let Err(error) = outcome {
                tally.note_error(error);
            }
        }
        Ok((tally, intervals))
    })
}

/// Fails unless the server delivers each acknowledged message once and unchanged. A broker keeps no order
/// among pipelined sends, so their order is not checked.
fn read_back(
    server: SocketAddr,
    starts: &[QueuePosition],
    mut messages: Messages,
    senders: &[Sender],
) -> Result<()> {
    let mut seen: Vec<Vec<bool>> =
        senders.iter().map(|sender| vec![false; sender.acknowledged.len()]).collect();
    let mut missing =
        senders.iter().flat_map(|sender| &sender.acknowledged).filter(|&&acknowledged| acknowledged).count();
    let mut puller = Puller::new(Client::connect(server)?, &messages.tag, starts.iter().cloned());
    let mut last_arrival = Instant::now();
    while missing > 0 {
        ensure!(last_arrival.elapsed() < DELIVERY_TIMEOUT, "{missing} acknowledged messages are missing");
        puller.step(POLL_INTERVAL, |pulled| {
            let unknown = || format!("a message in {}/{} is none that was sent", pulled.topic, pulled.queue);
            let (producer, number) = identity(pulled.key).with_context(unknown)?;
            let was_seen = seen
                .get_mut(producer as usize)
                .and_then(|seen| seen.get_mut(number as usize))
                .with_context(unknown)?;
            let sent = messages.make(producer, number);
            ensure!(
                (sent.topic, sent.queue, sent.body) == (pulled.topic, pulled.queue, pulled.body),
                unknown()
            );
            ensure!(!*was_seen, "producer {producer}: message {number} is there twice");
            *was_seen = true;
            missing -= usize::from(senders[producer as usize].acknowledged[number as usize]);
            last_arrival = Instant::now();
            Ok(())
        })?;
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "server      {}", self.server)?;
        self.outcome.write(f, "", None)
    }
}
