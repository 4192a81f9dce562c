//! The names of the store's settings, and of those that the server honours. Any other name is passed over,
//! unless it looks like a slip for one that is honoured.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::{Result, bail};

const HONOURED: &str = "\
    aclEnable authenticationEnabled authorizationEnabled autoCreateSubscriptionGroup autoCreateTopicEnable \
    brokerPermission messageDelayLevel brokerClusterName brokerIP1 brokerName listenPort namesrvAddr \
    transactionCheckInterval transactionCheckMax transactionTimeOut \
    allAckInSyncStateSet brokerRole enableControllerMode inSyncReplicas minInSyncReplicas \
    cleanFileForciblyEnable diskSpaceWarningLevelRatio enableDLegerCommitLog fileReservedTime \
    flushCommitLogLeastPages flushCommitLogThoroughInterval flushDiskType flushIntervalCommitLog \
    mappedFileSizeCommitLog mappedFileSizeConsumeQueue maxHashSlotNum maxIndexNum maxMessageSize \
    readOnlyCommitLogStorePaths rocksdbCQDoubleWriteEnable storePathCommitLog storePathRootDir storeType \
    transientStorePoolEnable warmMapedFileEnable writeWithoutMmap";

const NOT_HONOURED: &str = "\
    bindAddress defaultTopicQueueNums rejectTransactionMessage transactionCheckMaxTimeInMs \
    accessMessageInMemoryMaxRatio autoMessageVersionOnTopicLen checkCRCOnRecover \
    cleanResourceInterval commitCommitLogLeastPages commitCommitLogThoroughInterval \
    commitIntervalCommitLog dataReadAheadEnable defaultQueryMaxNum deleteCommitLogFilesInterval \
    deleteConsumeQueueFilesInterval deleteFileBatchMax deleteWhen destroyMapedFileIntervalForcibly \
    diskMaxUsedSpaceRatio diskSpaceCleanForciblyRatio duplicationEnable enableCompaction \
    enableConsumeQueueExt enabledAppendPropCRC enableLmq enableMultiDispatch enableRunningFlagsInFlush \
    enableAutoInSyncReplicas fastFailIfNoBufferInStorePool flushCommitLogTimed flushConsumeQueueLeastPages \
    flushConsumeQueueThoroughInterval flushIntervalConsumeQueue flushLeastPagesWhenWarmMapedFile \
    forceVerifyPropCRC haListenPort haMasterAddress mappedFileSizeConsumeQueueExt maxFilterMessageSize \
    maxMsgsNumBatch maxTransferBytesOnMessageInDisk maxTransferBytesOnMessageInMemory \
    maxTransferCountOnMessageInDisk maxTransferCountOnMessageInMemory messageIndexEnable \
    messageIndexSafe messageStorePlugIn osPageCacheBusyTimeOutMills readUnCommitted \
    recheckReputOffsetFromCq redeleteHangedFileInterval storePathBrokerIdentity storePathConsumeQueue \
    storePathDLedgerCommitLog storePathEpochFile storePathIndex syncFlushTimeout tieredStoreFilePath \
    timerWheelEnable transientStorePoolSize travelCqFileNumWhenGetMessage useReentrantLockWhenPutMessage";

/// Other settings of a broker, which are no slips although they look like one.
const LOOKALIKES: [&str; 2] = ["brokerid", "brokerip2"];

pub fn is_honoured(name: &str) -> bool {
    HONOURED.split(' ').any(|known| known == name)
}

/// The setting that a name stands for. They may differ in case, in punctuation, or as `maped` does from `mapped`.
///
/// `None` for one of a broker's hundreds of other settings, which change nothing here.
pub fn resolve(name: &str) -> Result<Option<&'static str>> {
    static SPELLINGS: LazyLock<BTreeMap<String, &str>> = LazyLock::new(|| {
        HONOURED.split(' ').chain(NOT_HONOURED.split(' ')).map(|known| (simplify(known), known)).collect()
    });
    if let Some(&known) = SPELLINGS.get(&simplify(name)) {
        return Ok(Some(known));
    }
    // A broker knows no prefixes, such as in `rocketmq.flushDiskType`.
    let simple = simplify(name.rsplit('.').next().unwrap_or(name));
    if LOOKALIKES.contains(&simple.as_str()) {
        return Ok(None);
    }
    let mut similar = SPELLINGS.iter().filter(|(known, _)| is_similar(simple.as_bytes(), known.as_bytes()));
    match similar.find(|(_, known)| is_honoured(known)) {
        Some((_, known)) => bail!("there is no such setting; write {known}, or remove the line"),
        None => Ok(None),
    }
}

/// Refuses a line such as `export aclEnable=true`, which Java reads as a value for the unknown name `export`.
pub fn check_unknown(name: &str, value: &str) -> Result<()> {
    let is_meant_as_comment = name.starts_with(';') || name.starts_with("//");
    let hidden = value.split_once(['=', ':']).and_then(|(words, _)| words.split_whitespace().last());
    match hidden.and_then(|hidden| resolve(hidden).ok()?) {
        Some(known) if is_honoured(known) && !is_meant_as_comment => {
            bail!("a broker does not see {known} here; begin the line with that name, or remove it")
        }
        _ => Ok(()),
    }
}

/// Whether a name is the known one with something after it, with its words in another order, or with two typing slips.
fn is_similar(name: &[u8], known: &[u8]) -> bool {
    let sorted = |letters: &[u8]| {
        let mut letters = letters.to_vec();
        letters.sort_unstable();
        letters
    };
    name.starts_with(known)
        || (name.len() == known.len() && sorted(name) == sorted(known))
        || is_within(name, known, 2)
}

/// Whether this many letters can be added, dropped or replaced in one text to give the other.
fn is_within(one: &[u8], other: &[u8], edits: usize) -> bool {
    let same = one.iter().zip(other).take_while(|(left, right)| left == right).count();
    match (&one[same..], &other[same..]) {
        ([], rest) | (rest, []) => rest.len() <= edits,
        _ if edits == 0 => false,
        (one, other) => [(1, 0), (0, 1), (1, 1)]
            .into_iter()
            .any(|(left, right)| is_within(&one[left..], &other[right..], edits - 1)),
    }
}

fn simplify(name: &str) -> String {
    let letters: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
    letters.to_ascii_lowercase().replace("mapped", "maped")
}
