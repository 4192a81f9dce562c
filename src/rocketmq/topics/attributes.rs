//! The attributes of a topic that stand for its settings in the store. Where RocketMQ has no name for one, it is Kafka's.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::{Compression, Error, Result, TopicSettings};

const AGE: &str = "retention.ms";
const AGE_IN_HOURS: &str = "reserve.time";
const POLICY: &str = "cleanup.policy";
const TOMBSTONE_AGE: &str = "delete.retention.ms";
const COMPRESSION: &str = "compression.type";
const ALL: [&str; 5] = [AGE, AGE_IN_HOURS, POLICY, TOMBSTONE_AGE, COMPRESSION];
/// If it is `true`, deleting the topic erases it too. The server keeps this one.
pub const ERASE_ON_DELETE: &str = "delete.erase";

pub fn is_setting(name: &str) -> bool {
    ALL.contains(&name)
}

/// Applies changes of attributes for which [`is_setting`] holds. A value of `None` removes one.
pub fn change(mut settings: TopicSettings, changes: &[(String, Option<String>)]) -> Result<TopicSettings> {
    let default = TopicSettings::default();
    for (name, value) in changes {
        let refuse = |wanted: &str| {
            Error::invalid(format!(
                "the attribute {name} must be {wanted}, not {:.64?}",
                value.as_deref().unwrap_or_default()
            ))
        };
        let duration = |text: &str, unit_ms: u64| {
            let ms = text.parse().ok().and_then(|count: u64| count.checked_mul(unit_ms));
            ms.map(Duration::from_millis).ok_or_else(|| refuse("a positive number"))
        };
        match (name.as_str(), value.as_deref()) {
            (AGE | AGE_IN_HOURS, None | Some("-1")) => settings.retention_age = None,
            (AGE, Some(ms)) => settings.retention_age = Some(duration(ms, 1)?),
            (AGE_IN_HOURS, Some(hours)) => settings.retention_age = Some(duration(hours, 3_600_000)?),
            (POLICY, None | Some("DELETE")) => {
                settings = settings.compact(false).tombstone_age(default.tombstone_age)
            }
            (POLICY, Some("COMPACTION")) => settings.compact = true,
            (POLICY, Some(_)) => return Err(refuse("DELETE or COMPACTION")),
            (TOMBSTONE_AGE, None) => settings.tombstone_age = default.tombstone_age,
            (TOMBSTONE_AGE, Some(ms)) => settings.tombstone_age = duration(ms, 1)?,
            (_, None) => settings.compress = Compression::None,
            (_, Some(codec)) => {
                settings.compress = codec.to_lowercase().parse().map_err(|_| refuse("none, lz4 or zstd"))?
            }
        }
    }
    Ok(settings)
}

/// Has `attributes` show these settings.
pub fn show(settings: TopicSettings, attributes: &mut BTreeMap<String, String>) {
    attributes.retain(|name, value| !is_setting(name) || (value == "DELETE" && !settings.compact));
    let shown = [
        (AGE, settings.retention_age.map(|age| age.as_millis().to_string())),
        (POLICY, settings.compact.then(|| "COMPACTION".to_owned())),
        (TOMBSTONE_AGE, settings.compact.then(|| settings.tombstone_age.as_millis().to_string())),
        (COMPRESSION, (settings.compress != Compression::None).then(|| settings.compress.to_string())),
    ];
    attributes.extend(shown.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
}
