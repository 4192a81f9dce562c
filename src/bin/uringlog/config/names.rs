//! The names of the store's settings, and of those that the server honours. Any other name is passed over.

use std::collections::HashMap;
use std::sync::LazyLock;

const HONOURED: &str = "\
    aclEnable authenticationEnabled authorizationEnabled autoCreateSubscriptionGroup autoCreateTopicEnable \
    brokerPermission messageDelayLevel \
    cleanFileForciblyEnable diskSpaceWarningLevelRatio enableDLegerCommitLog fileReservedTime \
    flushCommitLogLeastPages flushCommitLogThoroughInterval flushDiskType flushIntervalCommitLog \
    mappedFileSizeCommitLog mappedFileSizeConsumeQueue maxHashSlotNum maxIndexNum maxMessageSize \
    readOnlyCommitLogStorePaths rocksdbCQDoubleWriteEnable storePathCommitLog storePathRootDir storeType \
    transientStorePoolEnable warmMapedFileEnable writeWithoutMmap";

const NOT_HONOURED: &str = "\
    accessMessageInMemoryMaxRatio autoMessageVersionOnTopicLen brokerRole checkCRCOnRecover \
    cleanResourceInterval commitCommitLogLeastPages commitCommitLogThoroughInterval \
    commitIntervalCommitLog dataReadAheadEnable defaultQueryMaxNum deleteCommitLogFilesInterval \
    deleteConsumeQueueFilesInterval deleteFileBatchMax deleteWhen destroyMapedFileIntervalForcibly \
    diskMaxUsedSpaceRatio diskSpaceCleanForciblyRatio duplicationEnable enableCompaction \
    enableConsumeQueueExt enabledAppendPropCRC enableLmq enableMultiDispatch enableRunningFlagsInFlush \
    fastFailIfNoBufferInStorePool flushCommitLogTimed flushConsumeQueueLeastPages \
    flushConsumeQueueThoroughInterval flushIntervalConsumeQueue flushLeastPagesWhenWarmMapedFile \
    forceVerifyPropCRC haListenPort haMasterAddress mappedFileSizeConsumeQueueExt maxFilterMessageSize \
    maxMsgsNumBatch maxTransferBytesOnMessageInDisk maxTransferBytesOnMessageInMemory \
    maxTransferCountOnMessageInDisk maxTransferCountOnMessageInMemory messageIndexEnable \
    messageIndexSafe messageStorePlugIn osPageCacheBusyTimeOutMills readUnCommitted \
    recheckReputOffsetFromCq redeleteHangedFileInterval storePathBrokerIdentity storePathConsumeQueue \
    storePathDLedgerCommitLog storePathEpochFile storePathIndex syncFlushTimeout tieredStoreFilePath \
    timerWheelEnable transientStorePoolSize travelCqFileNumWhenGetMessage useReentrantLockWhenPutMessage";

pub fn is_honoured(name: &str) -> bool {
    HONOURED.split(' ').any(|known| known == name)
}

pub fn is_not_honoured(name: &str) -> bool {
    NOT_HONOURED.split(' ').any(|known| known == name)
}

/// The setting that `name` differs from only in case, in punctuation, or as `maped` does from `mapped`.
pub fn right_spelling(name: &str) -> Option<&'static str> {
    static SPELLINGS: LazyLock<HashMap<String, &str>> = LazyLock::new(|| {
        HONOURED.split(' ').chain(NOT_HONOURED.split(' ')).map(|known| (simplify(known), known)).collect()
    });
    SPELLINGS.get(&simplify(name)).copied().filter(|&known| known != name)
}

fn simplify(name: &str) -> String {
    let letters: String = name.chars().filter(char::is_ascii_alphanumeric).collect();
    letters.to_ascii_lowercase().replace("mapped", "maped")
}
