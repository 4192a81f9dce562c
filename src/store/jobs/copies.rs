//! Dead letters, and the jobs that are put back. They go where RocketMQ has them, so other groups never see a job twice.

use std::collections::BTreeSet;

use crate::format::broker_topics::{DEAD_LETTER_PREFIX, RETRY_PREFIX};
use crate::format::properties::{FIRST_POP_TIME, ORIGIN_ID, RETRY_TOPIC};
use crate::message::InlineVec;
use crate::state::State;
use crate::{Message, Record};

/// In a dead letter, why the last attempt failed.
pub const ERROR: &str = "JOB_ERROR";
/// In a job that was put back, whose it is. The name of its topic can be split in more than one way.
const GROUP: &str = "JOB_GROUP";

pub fn dead_letter_topic(group: &str) -> String {
    [DEAD_LETTER_PREFIX, group].concat()
}

/// The topics that hold a group's jobs: the topic itself, and its two retry topics. Only a broker writes to the last.
pub fn job_topics(group: &str, topic: &str) -> [String; 3] {
    [topic.to_owned(), format!("{RETRY_PREFIX}{group}_{topic}"), format!("{RETRY_PREFIX}{group}+{topic}")]
}

/// The topic whose jobs a group finds in this one.
pub fn own_topic<'a>(group: &str, topic: &'a str) -> &'a str {
    let rest = topic.strip_prefix(RETRY_PREFIX).and_then(|names| names.strip_prefix(group));
    rest.and_then(|rest| rest.strip_prefix(['_', '+'])).unwrap_or(topic)
}

/// Each work queue that the tables have, by group and topic.
pub fn work_queues(state: &State) -> BTreeSet<(String, String)> {
    let tables = state.tables();
    let in_use = tables.jobs.iter().filter(|(group, topic, ..)| *topic != dead_letter_topic(group));
    in_use.map(|(group, topic, ..)| (group.to_owned(), own_topic(group, topic).to_owned())).collect()
}

/// The topics that can hold copies of a group's jobs, each after that group.
pub fn copy_topics(state: &State) -> Vec<(String, String)> {
    let of_one = |(group, topic): (String, String)| {
        let [_, first, second] = job_topics(&group, &topic);
        [dead_letter_topic(&group), first, second].map(|topic| (group.clone(), topic))
    };
    work_queues(state).into_iter().flat_map(of_one).collect()
}

/// Whether a record in one of the retry topics is this group's job.
pub fn is_retry_for(record: &Record, group: &str) -> bool {
    record.property(GROUP).map_or(record.property(FIRST_POP_TIME).is_some(), |named| named == group)
}

/// An error as a property can hold it.
pub fn error_text(error: &str, max_chars: usize) -> String {
    let text = format!("{error:.max_chars$}").replace(['\x01', '\x02'], "\u{FFFD}");
    if text.is_empty() { "no reason was given".to_owned() } else { text }
}

/// The dead letter for a job of `topic`. `id` is the record's own.
pub fn dead_letter<'a>(
    job: &'a Record,
    to: &'a str,
    topic: &'a str,
    id: &'a str,
    error: &'a str,
) -> Message<'a> {
    let id = job.property(ORIGIN_ID).filter(|_| job.topic() != topic).unwrap_or(id);
    copy(job, to, topic).property(ORIGIN_ID, id).property(ERROR, error)
}

/// The job that a dead letter becomes again.
pub fn retry<'a>(letter: &'a Record, to: &'a str, topic: &'a str, group: &'a str) -> Message<'a> {
    let message = copy(letter, to, topic).redeliveries(0).property(GROUP, group);
    letter.property(ORIGIN_ID).into_iter().fold(message, |message, id| message.property(ORIGIN_ID, id))
}

fn copy<'a>(record: &'a Record, to: &'a str, topic: &'a str) -> Message<'a> {
    let bare = Message { topic: to, queue: 0, properties: InlineVec::Empty, ..record.to_message() };
    let kept = record.properties().filter(|(name, _)| ![RETRY_TOPIC, ORIGIN_ID, ERROR, GROUP].contains(name));
    kept.fold(bare, |message, (name, value)| message.property(name, value)).property(RETRY_TOPIC, topic)
}
