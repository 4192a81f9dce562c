//! What the settings in a RocketMQ `broker.conf` mean for a store and its server.

// The fuzz target includes this file by its path, and finds the modules only if they have paths too.
#[path = "config/names.rs"]
mod names;
#[path = "config/properties.rs"]
mod properties;
#[path = "config/value.rs"]
mod value;

use std::collections::HashMap;
use std::io::Read;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Encoding, UTF_8};
use uringlog::{Flush, Options, WritePath};

use properties::Property;
pub use value::trim;
use value::{Value, is_false};

const MAX_LEN: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Config {
    pub options: Options,
    pub paths: Paths,
    pub broker: Broker,
    /// The store settings that have no effect.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
    /// The settings by which a broker counts on another broker to have its messages.
    replica_settings: Vec<String>,
}

/// The settings that concern the server.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct Broker {
    /// `aclEnable`
    pub needs_accounts: bool,
    /// The first setting that restricts access in a way that uringlog lacks.
    pub unsupported_access: Option<String>,
    pub creates_no_topics: bool,
    pub creates_no_groups: bool,
    /// `messageDelayLevel`
    pub delay_levels: Option<Vec<Duration>>,
    pub name: Option<String>,
    pub cluster: Option<String>,
    /// `brokerIP1`, which may also be a host's name.
    pub address: Option<String>,
    pub port: Option<u16>,
    /// `namesrvAddr`
    pub name_servers: Option<String>,
    pub transaction_check: Option<Duration>,
    pub transaction_max_checks: Option<u32>,
    pub transaction_timeout: Option<Duration>,
}

/// The settings that say where a broker keeps its messages, as they are written.
#[derive(Debug, Default)]
pub struct Paths {
    /// `storePathRootDir`
    pub root: Option<String>,
    /// `storePathCommitLog`
    pub log: Option<String>,
    /// `readOnlyCommitLogStorePaths`
    pub read_only_log: Option<String>,
}

pub fn parse(input: impl Read) -> Result<Config> {
    let mut saved = Vec::new();
    input.take(MAX_LEN + 1).read_to_end(&mut saved)?;
    ensure!(saved.len() as u64 <= MAX_LEN, "it is longer than {MAX_LEN} bytes");

    let mut config = Config::default();
    let (bom, bom_len) = Encoding::for_bom(&saved).unzip();
    let mut bytes = saved.split_off(bom_len.unwrap_or(0));
    if let Some(utf16) = bom.filter(|&encoding| encoding != UTF_8) {
        config.warnings.push("it is UTF-16, which uringlog reads and brokers do not".into());
        bytes = utf16.decode_without_bom_handling(&bytes).0.into_owned().into_bytes();
    }
    let properties = properties::parse(&bytes)?;
    // As in Java, only the last line for a name counts.
    let last_lines: HashMap<_, _> = properties.iter().map(|(name, property)| (name, property.line)).collect();
    // By its right name, each setting's line and value so far.
    let mut stated = HashMap::new();
    for (written, Property { line, value: text }) in &properties {
        ensure!(!written.contains('\0'), "line {line}: it is not text; UTF-16 needs a byte-order mark");
        let context = || format!("line {line}: {written:.64} = \"{text:.64}\"");
        let Some(name) = names::resolve(written).with_context(context)? else {
            names::check_unknown(written, text).with_context(context)?;
            continue;
        };
        if last_lines[written] != *line {
            continue;
        }
        if names::is_honoured(name) {
            if let Some((first, _)) = stated.insert(name, (line, trim(text))).filter(|it| it.1 != trim(text))
            {
                bail!("{}: line {first} gives {name} another value; keep one of them", context());
            }
            if bom == Some(UTF_8) && *line == 1 {
                config
                    .warnings
                    .push(format!("line 1: a broker misses {name}, because of the byte-order mark"));
            }
        }
        let mut value = Value::new(text);
        if !config.set(name, &mut value).with_context(context)? {
            config.ignored.push(written.clone());
            continue;
        }
        if let Some(warning) = value.warning {
            config.warnings.push(format!("{}: {warning}", context()));
        }
        if value.is_misread || name != written {
            let right = format!("{name}={:.64}", trim(text));
            ensure!(
                !slip_matters(name, text),
                "{}: a broker does not take this line as it is written, and has worked otherwise; remove it, or write \
                 \"{right}\"",
                context()
            );
            config.warnings.push(format!("{}: this is applied, but a broker would misread it", context()));
        }
    }
    config.sync_without_replica();
    Ok(config)
}

/// Whether it could do harm to apply a setting that a broker has passed over, or has read as false.
fn slip_matters(name: &str, text: &str) -> bool {
    let number = trim(text).parse::<i32>().ok();
    match name {
        // The broker's files have its default sizes, and it would not start on others.
        "mappedFileSizeCommitLog" => number != Some(1 << 30),
        "mappedFileSizeConsumeQueue" => number != Some(6_000_000),
        "maxHashSlotNum" => number != Some(5_000_000),
        "maxIndexNum" => number != Some(20_000_000),
        // These would delete what the broker has kept, or allow what it has refused.
        "fileReservedTime" => number < Some(72),
        "cleanFileForciblyEnable" | "autoCreateTopicEnable" | "autoCreateSubscriptionGroup" => {
            text != trim(text) && !is_false(trim(text))
        }
        // The broker's messages lie elsewhere, or wait for other times.
        "storePathRootDir" | "storePathCommitLog" | "readOnlyCommitLogStorePaths" | "messageDelayLevel" => {
            true
        }
        _ => false,
    }
}

impl Config {
    /// Returns whether uringlog does what the setting says.
    fn set(&mut self, name: &str, value: &mut Value<'_>) -> Result<bool> {
        let millis = |count: u32| Duration::from_millis(count.into());
        let hours = |count: u32| Duration::from_secs(u64::from(count) * 3600);
        let pages = |count: u32| u64::from(count) * 4096;
        let text = |value: &Value<'_>| Some(value.string().to_owned()).filter(|text| !text.is_empty());
        let percent_free = |used: i32| 100 - used.clamp(35, 90) as u8;
        match name {
            "mappedFileSizeCommitLog" => self.apply(Options::segment_size, value.unsigned()?.into()),
            "mappedFileSizeConsumeQueue" => self.apply(Options::queue_file_size, value.unsigned()?.into()),
            "maxHashSlotNum" => self.apply(Options::index_slots, value.unsigned()?),
            "maxIndexNum" => self.apply(Options::index_entries, value.unsigned()?),
            "maxMessageSize" => self.apply(Options::max_message_size, value.unsigned()?.into()),
            "flushDiskType" => match value.one_of(&["SYNC_FLUSH", "ASYNC_FLUSH"])? {
                "SYNC_FLUSH" => self.apply(Options::flush, Flush::GroupCommit),
                _ => self.apply(Options::flush, Flush::Interval),
            },
            "brokerRole" => {
                let role = value.one_of(&["ASYNC_MASTER", "SYNC_MASTER", "SLAVE"])?;
                self.note_replica(name, role != "ASYNC_MASTER");
            }
            "inSyncReplicas" | "minInSyncReplicas" => self.note_replica(name, value.integer()? > 1),
            "allAckInSyncStateSet" | "enableControllerMode" => self.note_replica(name, value.boolean()?),
            "flushIntervalCommitLog" => self.apply(Options::flush_interval, millis(value.unsigned()?)),
            "flushCommitLogLeastPages" => self.apply(Options::flush_min_bytes, pages(value.unsigned()?)),
            "flushCommitLogThoroughInterval" => {
                self.apply(Options::flush_thorough_interval, millis(value.unsigned()?))
            }
            "transientStorePoolEnable" | "writeWithoutMmap" => {
                if value.boolean()? {
                    self.apply(Options::write_path, WritePath::Staged);
                }
            }
            "warmMapedFileEnable" => self.apply(Options::mlock, value.boolean()?),
            "fileReservedTime" => self.apply(Options::retention_age, hours(value.unsigned()?)),
            "cleanFileForciblyEnable" => self.apply(Options::delete_when_full, value.boolean()?),
            "diskSpaceWarningLevelRatio" => {
                self.apply(Options::min_free_percent, percent_free(value.integer()?))
            }
            "storePathRootDir" => self.paths.root = Some(value.path()),
            "storePathCommitLog" => self.paths.log = Some(value.path()),
            "readOnlyCommitLogStorePaths" => self.paths.read_only_log = Some(value.path()),
            "enableDLegerCommitLog" => ensure!(!value.boolean()?, "uringlog does not support DLedger stores"),
            "rocksdbCQDoubleWriteEnable" => {
                ensure!(!value.boolean()?, "uringlog does not support queues in RocksDB")
            }
            "storeType" => match value.string().to_ascii_lowercase().as_str() {
                "default" | "" => {}
                other if other.contains("rocksdb") => bail!("uringlog does not support queues in RocksDB"),
                _ => bail!("expected default"),
            },
            "aclEnable" => self.broker.needs_accounts = value.boolean()?,
            "authenticationEnabled" | "authorizationEnabled" if value.boolean()? => {
                self.broker.unsupported_access.get_or_insert_with(|| name.to_owned());
            }
            "brokerPermission" if !matches!(value.string().parse(), Ok(6 | 7)) => {
                self.broker.unsupported_access.get_or_insert_with(|| name.to_owned());
            }
            "autoCreateTopicEnable" => self.broker.creates_no_topics = !value.boolean()?,
            "autoCreateSubscriptionGroup" => self.broker.creates_no_groups = !value.boolean()?,
            "brokerName" => self.broker.name = text(value),
            "brokerClusterName" => self.broker.cluster = text(value),
            "brokerIP1" => self.broker.address = text(value),
            "listenPort" => {
                self.broker.port = Some(value.unsigned()?.try_into().ok().context("expected a port")?)
            }
            "namesrvAddr" => self.broker.name_servers = text(value),
            "transactionCheckInterval" => self.broker.transaction_check = Some(millis(value.unsigned()?)),
            "transactionCheckMax" => self.broker.transaction_max_checks = Some(value.unsigned()?),
            "transactionTimeOut" => self.broker.transaction_timeout = Some(millis(value.unsigned()?)),
            "messageDelayLevel" => {
                let levels: Option<Vec<Duration>> =
                    value.string().split_whitespace().map(delay_level).collect();
                self.broker.delay_levels = levels.filter(|levels| !levels.is_empty());
                ensure!(self.broker.delay_levels.is_some(), "expected delays such as 1s 5m 2h 1d");
            }
            // These are always on in uringlog.
            "enabledAppendPropCRC"
            | "checkCRCOnRecover"
            | "messageIndexEnable"
            | "enableRunningFlagsInFlush" => {
                return Ok(!is_false(value.string()));
            }
            _ => return Ok(names::is_honoured(name)),
        }
        Ok(true)
    }

    fn apply<T>(&mut self, setter: fn(Options, T) -> Options, value: T) {
        self.options = setter(self.options.clone(), value);
    }

    fn note_replica(&mut self, name: &str, counts_on_replica: bool) {
        if counts_on_replica {
            self.replica_settings.push(name.to_owned());
        }
    }

    /// A broker that waits for another's copy can do without syncs. These settings give uringlog no such copy.
    fn sync_without_replica(&mut self) {
        if self.options.flush == Flush::Interval && !self.replica_settings.is_empty() {
            self.apply(Options::flush, Flush::GroupCommit);
            let names = self.replica_settings.join(", ");
            self.warnings.push(format!(
                "ASYNC_FLUSH is not applied, since {names} counts on another broker's copy in place of syncs"
            ));
        } else {
            self.ignored.append(&mut self.replica_settings);
        }
    }
}

fn delay_level(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let (_, seconds) =
        [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)].into_iter().find(|known| known.0 == unit)?;
    Some(Duration::from_secs(u64::from(count.parse::<u32>().ok()?) * seconds))
}

#[test]
fn any_bytes_give_options_or_an_error() {
    let whole = b"# c\nmaxIndexNum=200\nflushDiskType : SYNC_\\\n FLUSH\nfileReservedTime \\u0037\ndiskSpaceWarningLevelRatio=90\n";
    let mut rng = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut bytes = whole.to_vec();
        for _ in 0..rng.u8(..4) {
            bytes[rng.usize(..whole.len())] =
                if rng.bool() { rng.u8(..) } else { whole[rng.usize(..whole.len())] };
        }
        accepted += usize::from(parse(&bytes[..]).is_ok());
    }
    assert!((750..3000).contains(&accepted));
    assert!(parse(std::io::repeat(b'a')).unwrap_err().to_string().contains("longer than"));
}
