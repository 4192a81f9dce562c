//! How `--config` reads a `broker.conf`, and which places for a store it accepts.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

use crate::common::*;
use tempfile::{TempDir, tempdir};

const PUT: &str = "put store --topic t --segment-size 64KiB";

/// Runs a command with these settings, in which `@` stands for the directory.
fn run_with(dir: &Path, settings: &str, line: &str) -> Output {
    fs::write(dir.join("conf"), settings.replace('@', dir.to_str().unwrap())).unwrap();
    run(dir, &format!("{line} --config conf"), "a\n")
}

fn with_store() -> TempDir {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), PUT, "a\n"));
    dir
}

/// The name, size and time of change of everything in a directory, but the settings.
fn listing(dir: &Path) -> Vec<u8> {
    let arguments = [".", "-mindepth", "1", "!", "-name", "conf", "-printf", "%p %s %C@\n"];
    Command::new("find").current_dir(dir).args(arguments).output().unwrap().stdout
}

/// The size of a new store's queue files.
fn queue_file_size(settings: &str) -> u64 {
    let dir = tempdir().unwrap();
    lines(run_with(dir.path(), settings, PUT));
    let file = dir.path().join("store/consumequeue/t/0/00000000000000000000");
    file.metadata().unwrap().len()
}

/// The flush strategy that a store gets from these settings.
fn flush_strategy(settings: &str) -> String {
    let dir = tempdir().unwrap();
    let bench = "bench --json --duration 10ms --warmup 0s --rate 100 --segment-size 1MiB";
    lines(run_with(dir.path(), settings, bench))[0]["flush"].as_str().unwrap().to_owned()
}

#[test]
fn settings_that_count_on_a_replica_get_syncs_in_its_place() {
    for replica in [
        "brokerRole=SYNC_MASTER",
        "BrokerRole=sync_master ",
        "brokerRole=SLAVE",
        "inSyncReplicas=2",
        "minInSyncReplicas=2 ",
        "allAckInSyncStateSet=true",
        "enableControllerMode=TRUE ",
    ] {
        assert_eq!(
            flush_strategy(&format!("{replica}\nflushDiskType=ASYNC_FLUSH")),
            "group-commit",
            "{replica}"
        );
    }
    let alone = "flushDiskType=ASYNC_FLUSH\nbrokerRole=ASYNC_MASTER\ninSyncReplicas=1\ntotalReplicas=2";
    assert_eq!(flush_strategy(alone), "interval");
}

#[test]
fn a_setting_with_a_space_or_in_the_wrong_case_is_applied() {
    let dir = tempdir().unwrap();
    for line in ["maxMessageSize=4 ", "MaxMessageSize=4", "max_message_size = 4\t"] {
        fs::write(dir.path().join("conf"), line).unwrap();
        assert_fails(run(dir.path(), &format!("{PUT} --config conf"), "12345\n"), 1, "message size is 4");
    }
    for line in ["flushDiskType=async_flush", "FLUSHDISKTYPE=ASYNC_FLUSH "] {
        assert_eq!(flush_strategy(line), "interval");
    }
    // Without any retention, `trim` would be wrong usage.
    for line in ["fileReservedTime=168 ", "filereservedtime=72", "CleanFileForciblyEnable=TRUE"] {
        assert!(run_with(dir.path(), line, "trim store --dry-run").status.success(), "{line}");
    }
    assert_eq!(queue_file_size("mapedFileSizeConsumeQueue=6000000 "), 6_000_000);
}

#[test]
fn a_slip_is_refused_by_its_line_where_a_broker_has_worked_otherwise() {
    let dir = tempdir().unwrap();
    for line in [
        "mapedFileSizeConsumeQueue=400",
        "mappedFileSizeConsumeQueue=400 ",
        "MappedFileSizeCommitLog=65536",
        "maxIndexNum=200 ",
        "fileReservedTime=1 ",
        "FileReservedTime=1",
        "cleanFileForciblyEnable=true ",
        "cleanFileForciblyEnable=yes",
        "autoCreateTopicEnable=true ",
        "StorePathCommitLog=@/elsewhere",
        "messagedelaylevel=1h 2h",
        "FlushDiskType=ASYNC_FLUSH",
    ] {
        let name = line.split('=').next().unwrap();
        let settings = format!("flushDiskType=SYNC_FLUSH\n{line}");
        assert_fails(run_with(dir.path(), &settings, PUT), 1, &format!("line 2: {name} "));
    }
    assert!(!dir.path().join("store").exists());
}

#[test]
fn a_name_that_is_near_a_settings_is_refused_and_a_brokers_others_are_not() {
    let dir = tempdir().unwrap();
    for (wrong, right) in [
        ("aclEnabled", "aclEnable"),
        ("enableAcl", "aclEnable"),
        ("flushDiskTpye", "flushDiskType"),
        ("fileReserveTime", "fileReservedTime"),
        ("brokerRol", "brokerRole"),
        ("rocketmq.storePathCommitLog", "storePathCommitLog"),
    ] {
        let output = run_with(dir.path(), &format!("\n{wrong}=true"), PUT);
        assert_fails(
            output,
            1,
            &format!("line 2: {wrong} = \"true\": there is no such setting; write {right},"),
        );
    }
    let others = "brokerName=a\nbrokerId=0\ntlsEnable=true\nmappedFileSizeConsumeQueueExt=1\nenableAutoInSyncReplicas=false";
    lines(run_with(dir.path(), others, PUT));
}

#[test]
fn a_setting_behind_another_word_is_refused() {
    let dir = tempdir().unwrap();
    for line in ["export aclEnable=true\nexport other=1", "- aclEnable=true", "declare -x aclEnable : true"] {
        let output = run_with(dir.path(), line, PUT);
        assert!(String::from_utf8_lossy(&output.stderr).contains("line 1: "));
        assert_fails(output, 1, "a broker does not see aclEnable here");
    }
    lines(run_with(dir.path(), "; aclEnable=true\nnamesrvAddr=a:9876\nexport other=1", PUT));
}

#[test]
fn a_number_is_read_as_a_broker_reads_it() {
    assert_eq!(queue_file_size("# C:\\users\nmappedFileSizeConsumeQueue=+0400\\"), 400);
    assert_eq!(queue_file_size("diskSpaceWarningLevelRatio=300\nmappedFileSizeConsumeQueue 400"), 400);

    let dir = tempdir().unwrap();
    for bad in ["2147483648", "-1", "4k", "400 # bytes", "0x10", ""] {
        assert_fails(
            run_with(dir.path(), &format!("maxMessageSize={bad}"), PUT),
            1,
            "line 1: maxMessageSize",
        );
    }
}

#[test]
fn every_command_refuses_a_log_that_lies_elsewhere_and_changes_nothing() {
    let dir = with_store();
    let before = listing(dir.path());
    let commands = [
        PUT,
        "put new --topic t",
        "dump store",
        "get store --topic t --queue 0 --group g",
        "find store --topic t --key k",
        "stat store",
        "verify store",
        "repair store --apply",
        "backup store copy",
        "trim store --retention-size 1",
        "recover store",
        #[cfg(feature = "server")]
        "serve store --listen 127.0.0.1:0",
    ];
    for line in commands {
        for log in ["@/other", "@/store/commitlog,@/other"] {
            let settings = format!("storePathRootDir=@/store\nstorePathCommitLog={log}");
            assert_fails(run_with(dir.path(), &settings, line), 1, "storePathCommitLog puts segments in");
        }
    }
    assert_eq!(listing(dir.path()), before);
}

#[test]
fn read_only_paths_count_beside_a_list_or_if_they_hold_segments() {
    let dir = with_store();
    let read_only = "readOnlyCommitLogStorePaths=@/old";
    let beside_list = format!("{read_only}\nstorePathCommitLog=@/store/commitlog,");
    assert_fails(run_with(dir.path(), &beside_list, PUT), 1, "readOnlyCommitLogStorePaths puts");
    assert_eq!(lines(run_with(dir.path(), read_only, "dump store")).len(), 1);
    fs::create_dir(dir.path().join("old")).unwrap();
    fs::write(dir.path().join("old/00000000000000065536"), "").unwrap();
    assert_fails(run_with(dir.path(), read_only, PUT), 1, "readOnlyCommitLogStorePaths puts");
}

#[test]
fn any_path_to_our_own_log_is_accepted() {
    let dir = tempdir().unwrap();
    symlink(".", dir.path().join("here")).unwrap();
    let logs = [
        "@/here/store/commitlog/",
        "store/../store//commitlog",
        "@/store/commitlog ",
        "store/commitlog,@/store/commitlog,",
    ];
    for (at, log) in logs.iter().enumerate() {
        let settings =
            format!("storePathRootDir=@/store/\nstorePathCommitLog={log}\nstorePathIndex=@/unused");
        assert_eq!(lines(run_with(dir.path(), &settings, PUT))[0]["queue_offset"], at);
    }
    fs::rename(dir.path().join("store/commitlog"), dir.path().join("é")).unwrap();
    symlink("../é", dir.path().join("store/commitlog")).unwrap();
    assert_eq!(lines(run_with(dir.path(), "storePathCommitLog=@/\\u00e9", "dump store")).len(), 4);
    assert_fails(run_with(dir.path(), "storePathCommitLog=@/é", "dump store"), 1, "ISO 8859-1");
}

#[test]
fn a_path_with_trailing_space_counts_if_an_older_broker_has_made_it() {
    let dir = with_store();
    fs::create_dir(dir.path().join("store/commitlog ")).unwrap();
    assert_fails(run_with(dir.path(), "storePathCommitLog=@/store/commitlog ", PUT), 1, "commitlog \"");
}

#[test]
fn a_copy_or_a_moved_store_works_with_the_original_settings() {
    let dir = with_store();
    assert!(run(dir.path(), "backup store copy", "").status.success());
    let before = listing(&dir.path().join("store"));
    for root in ["@/store", "@/not-mounted-here"] {
        for log in [String::new(), format!("storePathCommitLog={root}/commitlog")] {
            lines(run_with(dir.path(), &format!("storePathRootDir={root}\n{log}"), "put copy --topic t"));
        }
    }
    assert_eq!(lines(run(dir.path(), "dump copy", "")).len(), 5);
    assert_eq!(listing(&dir.path().join("store")), before);

    let on_both = "storePathRootDir=@/store\nstorePathCommitLog=@/store/commitlog,@/copy/commitlog";
    assert_fails(run_with(dir.path(), on_both, "dump copy"), 1, "storePathCommitLog");
}

#[test]
fn no_second_store_is_started_beside_the_one_that_the_settings_name() {
    let dir = with_store();
    let root = "storePathRootDir=@/store";
    assert_fails(run_with(dir.path(), root, "put new --topic t"), 1, "storePathRootDir names the one in");
    assert!(!dir.path().join("new").exists());

    fs::create_dir(dir.path().join("linked")).unwrap();
    symlink("../store/commitlog", dir.path().join("linked/commitlog")).unwrap();
    assert_fails(run_with(dir.path(), root, "recover linked"), 1, "its own queues and lock");

    lines(run_with(dir.path(), "storePathRootDir=@/nothing", "put new --topic t --segment-size 64KiB"));
}

#[test]
fn bench_takes_no_notice_of_store_paths() {
    let dir = with_store();
    let settings = "storePathRootDir=@/store\nstorePathCommitLog=@/a,@/b";
    let bench = "bench --json --duration 50ms --warmup 0s --rate 100 --segment-size 1MiB";
    assert_eq!(lines(run_with(dir.path(), settings, bench))[0]["verified"], true);
}
