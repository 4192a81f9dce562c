//! Reading a RocketMQ `broker.conf`.

use std::collections::BTreeMap;
use std::io::Read;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use java_properties::{LineContent, PropertiesIter};
use uringlog::{Flush, Options, WritePath};

use crate::text;

const MAX_LEN: u64 = 1 << 20;

/// Store settings that we do not honour. Any other unknown name is taken to be the broker's.
const NOT_HONOURED: &str = "accessMessageInMemoryMaxRatio autoMessageVersionOnTopicLen brokerRole checkCRCOnRecover \
    cleanResourceInterval commitCommitLogLeastPages commitCommitLogThoroughInterval commitIntervalCommitLog \
    dataReadAheadEnable defaultQueryMaxNum deleteCommitLogFilesInterval deleteConsumeQueueFilesInterval \
    deleteFileBatchMax deleteWhen destroyMapedFileIntervalForcibly diskMaxUsedSpaceRatio diskSpaceCleanForciblyRatio \
    duplicationEnable enableCompaction enableConsumeQueueExt enableLmq enableMultiDispatch enableRunningFlagsInFlush \
    enabledAppendPropCRC fastFailIfNoBufferInStorePool flushCommitLogTimed flushConsumeQueueLeastPages \
    flushConsumeQueueThoroughInterval flushIntervalConsumeQueue flushLeastPagesWhenWarmMapedFile forceVerifyPropCRC \
    haListenPort haMasterAddress maxFilterMessageSize maxMsgsNumBatch maxTransferBytesOnMessageInDisk \
    maxTransferBytesOnMessageInMemory maxTransferCountOnMessageInDisk maxTransferCountOnMessageInMemory \
    messageDelayLevel messageIndexEnable messageIndexSafe osPageCacheBusyTimeOutMills readUnCommitted \
    recheckReputOffsetFromCq redeleteHangedFileInterval storePathCommitLog storePathConsumeQueue storePathIndex \
    storePathRootDir syncFlushTimeout timerWheelEnable transientStorePoolSize travelCqFileNumWhenGetMessage \
    useReentrantLockWhenPutMessage";

/// The options that a `broker.conf` sets, and the names of the store settings in it that have no effect.
pub fn parse(input: impl Read) -> Result<(Options, Vec<String>)> {
    let mut bytes = Vec::new();
    text::decode(input).take(MAX_LEN + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_LEN, "it is longer than {MAX_LEN} bytes");

    // A comment may be in Latin-1. And the parser panics on input that ends in half a character.
    let text = String::from_utf8_lossy(&bytes);
    // The last line for a name counts, as in Java.
    let mut settings = BTreeMap::new();
    for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
        let line = line.map_err(|cause| anyhow!("{cause}"))?;
        let number = line.line_number();
        if let LineContent::KVPair(name, value) = line.consume_content() {
            ensure!(!name.contains('\0'), "line {number}: it is not text; UTF-16 needs a byte-order mark");
            settings.insert(name, (number, value.trim().to_owned()));
        }
    }
    let (mut options, mut ignored) = (Options::default(), Vec::new());
    for (name, (number, value)) in settings {
        match set(options.clone(), &name, &value)
            .with_context(|| format!("line {number}: {name} = {value:.64}"))?
        {
            Some(changed) => options = changed,
            None if NOT_HONOURED.split(' ').any(|known| known == name) => ignored.push(name),
            None => {}
        }
    }
    Ok((options, ignored))
}

/// `None` if the setting is not honoured.
fn set(options: Options, name: &str, value: &str) -> Result<Option<Options>> {
    let flag = || value.to_ascii_lowercase().parse().map_err(|_| anyhow!("expected true or false"));
    Ok(Some(match name {
        "mappedFileSizeCommitLog" | "mapedFileSizeCommitLog" => options.segment_size(number(value)?),
        "mappedFileSizeConsumeQueue" | "mapedFileSizeConsumeQueue" => options.queue_file_size(number(value)?),
        "maxHashSlotNum" => options.index_slots(number(value)?),
        "maxIndexNum" => options.index_entries(number(value)?),
        "maxMessageSize" => options.max_message_size(number(value)?),
        "flushDiskType" => options.flush(match value {
            "SYNC_FLUSH" => Flush::GroupCommit,
            "ASYNC_FLUSH" => Flush::Interval,
            _ => bail!("expected SYNC_FLUSH or ASYNC_FLUSH"),
        }),
        "flushIntervalCommitLog" => options.flush_interval(Duration::from_millis(number(value)?)),
        "flushCommitLogLeastPages" => options.flush_min_bytes(u64::from(number::<u32>(value)?) * 4096),
        "flushCommitLogThoroughInterval" => {
            options.flush_thorough_interval(Duration::from_millis(number(value)?))
        }
        "transientStorePoolEnable" | "writeWithoutMmap" if flag()? => options.write_path(WritePath::Staged),
        "warmMapedFileEnable" => options.mlock(flag()?),
        "fileReservedTime" => {
            options.retention_age(Duration::from_secs(u64::from(number::<u32>(value)?) * 3600))
        }
        "cleanFileForciblyEnable" => options.delete_when_full(flag()?),
        "diskSpaceWarningLevelRatio" => options.min_free_percent(100 - number::<u8>(value)?.clamp(35, 90)),
        "enableDLegerCommitLog" if flag()? => bail!("uringlog does not support DLedger stores"),
        "rocksdbCQDoubleWriteEnable" if flag()? => bail!("uringlog does not support queues in RocksDB"),
        "storeType" if !value.eq_ignore_ascii_case("default") => {
            bail!("uringlog does not support queues in RocksDB")
        }
        // These values say what we do anyway.
        "enabledAppendPropCRC" | "checkCRCOnRecover" | "messageIndexEnable" | "enableRunningFlagsInFlush"
            if flag()? =>
        {
            options
        }
        _ => return Ok(None),
    }))
}

fn number<T: FromStr>(value: &str) -> Result<T> {
    value.parse().map_err(|_| anyhow!("expected a whole number that is not negative, and not too large"))
}

#[test]
fn any_bytes_give_options_or_an_error() {
    let whole = b"# c\nmaxIndexNum=200\nflushDiskType : SYNC_\\\n FLUSH\nfileReservedTime \\u0037\ndiskSpaceWarningLevelRatio=90\n";
    let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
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
