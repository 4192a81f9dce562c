//! The numbers that RocketMQ gives to requests and to their outcomes.

/// The `code` of a request.
pub mod request {
    pub const SEND: i32 = 10;
    pub const PULL: i32 = 11;
    pub const QUERY_BY_KEY: i32 = 12;
    pub const QUERY_POSITION: i32 = 14;
    pub const UPDATE_POSITION: i32 = 15;
    pub const CREATE_TOPIC: i32 = 17;
    pub const ALL_TOPIC_CONFIGS: i32 = 21;
    pub const UPDATE_BROKER_CONFIG: i32 = 25;
    pub const BROKER_CONFIG: i32 = 26;
    pub const RUNTIME_INFO: i32 = 28;
    pub const SEARCH_BY_TIME: i32 = 29;
    pub const MAX_OFFSET: i32 = 30;
    pub const MIN_OFFSET: i32 = 31;
    pub const EARLIEST_TIME: i32 = 32;
    pub const VIEW_BY_ID: i32 = 33;
    pub const HEARTBEAT: i32 = 34;
    pub const UNREGISTER_CLIENT: i32 = 35;
    pub const SEND_BACK: i32 = 36;
    pub const END_TRANSACTION: i32 = 37;
    pub const LIST_CONSUMERS: i32 = 38;
    pub const CHECK_TRANSACTION: i32 = 39;
    pub const CONSUMERS_CHANGED: i32 = 40;
    pub const LOCK_QUEUES: i32 = 41;
    pub const UNLOCK_QUEUES: i32 = 42;
    pub const CHECK_SUBSCRIPTION: i32 = 46;
    pub const REGISTER_BROKER: i32 = 103;
    pub const UNREGISTER_BROKER: i32 = 104;
    pub const ROUTE: i32 = 105;
    pub const CLUSTER_INFO: i32 = 106;
    pub const SET_GROUP: i32 = 200;
    pub const LIST_GROUPS: i32 = 201;
    pub const TOPIC_STATS: i32 = 202;
    pub const CONSUMER_CONNECTIONS: i32 = 203;
    pub const PRODUCER_CONNECTIONS: i32 = 204;
    pub const LIST_TOPICS: i32 = 206;
    pub const DELETE_GROUP: i32 = 207;
    pub const CONSUME_STATS: i32 = 208;
    pub const DELETE_TOPIC: i32 = 215;
    pub const DELETE_KEY: i32 = 102;
    pub const DELETE_ROUTE: i32 = 216;
    pub const RESET_CLIENT: i32 = 220;
    pub const RESET_GROUP: i32 = 222;
    pub const TOPIC_CONSUMERS: i32 = 300;
    pub const TIME_SPANS: i32 = 303;
    pub const SYSTEM_NAMES: i32 = 304;
    pub const SYSTEM_TOPICS: i32 = 305;
    pub const CONSUMER_STATUS: i32 = 307;
    pub const CONSUME_DIRECTLY: i32 = 309;
    pub const SEND_V2: i32 = 310;
    pub const TRAFFIC: i32 = 315;
    pub const ALL_CONSUME_STATS: i32 = 317;
    pub const SEND_BATCH: i32 = 320;
    pub const SEND_REPLY: i32 = 324;
    pub const SEND_REPLY_V2: i32 = 325;
    pub const ALL_PRODUCERS: i32 = 328;
    pub const TOPIC_CONFIG: i32 = 351;
    pub const GROUP_CONFIG: i32 = 352;
    pub const GROUP_FORBIDDEN: i32 = 353;
    pub const LITE_PULL: i32 = 361;
    pub const RECALL: i32 = 370;
    pub const QUERY_ASSIGNMENT: i32 = 400;
    pub const SET_REQUEST_MODE: i32 = 401;
    pub const REPLICATION_STATUS: i32 = 907;
    pub const POP: i32 = 200_050;
    pub const ACK: i32 = 200_051;
    pub const CHANGE_INVISIBLE_TIME: i32 = 200_053;
    pub const BATCH_ACK: i32 = 200_151;
}

/// The `code` of a response.
pub mod status {
    pub const SUCCESS: i32 = 0;
    pub const SYSTEM_ERROR: i32 = 1;
    pub const SYSTEM_BUSY: i32 = 2;
    pub const NOT_SUPPORTED: i32 = 3;
    pub const FLUSH_DISK_TIMEOUT: i32 = 10;
    pub const MESSAGE_ILLEGAL: i32 = 13;
    pub const SERVICE_NOT_AVAILABLE: i32 = 14;
    pub const NO_PERMISSION: i32 = 16;
    pub const TOPIC_NOT_EXIST: i32 = 17;
    pub const PULL_NOT_FOUND: i32 = 19;
    pub const PULL_RETRY_IMMEDIATELY: i32 = 20;
    pub const PULL_OFFSET_MOVED: i32 = 21;
    pub const QUERY_NOT_FOUND: i32 = 22;
    pub const SUBSCRIPTION_PARSE_FAILED: i32 = 23;
    pub const SUBSCRIPTION_NOT_EXIST: i32 = 24;
    pub const SUBSCRIPTION_NOT_LATEST: i32 = 25;
    pub const GROUP_NOT_EXIST: i32 = 26;
    pub const CONSUMER_NOT_ONLINE: i32 = 206;
    pub const CONSUMER_TIMEOUT: i32 = 207;
    pub const NO_MESSAGE: i32 = 208;
    pub const POLLING_FULL: i32 = 209;
    pub const POLLING_TIMEOUT: i32 = 210;
    pub const ILLEGAL_OPERATION: i32 = 604;
}

/// The bits of a pull's `sysFlag`.
pub mod pull {
    pub const COMMITS: u32 = 1;
    pub const WAITS: u32 = 2;
    pub const HAS_SUBSCRIPTION: u32 = 4;
    pub const CLASS_FILTER: u32 = 8;
}
