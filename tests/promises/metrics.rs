//! The Prometheus metrics of `stat` and `serve`, against `metrics.txt`.

use tempfile::tempdir;

use crate::common::{lines, run};
use crate::list::Observed;

#[test]
fn every_metric_keeps_its_type_and_labels() {
    // The metrics of queues and groups have samples only if the store has a queue and a group.
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --segment-size 64KiB --topic t", "a\n"));
    lines(run(dir.path(), "get store --topic t --queue 0 --group g", ""));

    let mut observed = Observed::default();
    let page = run(dir.path(), "stat store --prometheus", "").stdout;
    read_page(&mut observed, "stat", &String::from_utf8(page).unwrap());
    #[cfg(feature = "server")]
    read_page(&mut observed, "serve", &crate::server::Server::start(dir.path(), "--queues 1").metrics());
    observed.assert_keeps(include_str!("metrics.txt"), "metrics.txt");
}

fn read_page(observed: &mut Observed, command: &str, page: &str) {
    for line in page.lines() {
        if let Some(declaration) = line.strip_prefix("# TYPE ") {
            let (metric, kind) = declaration.split_once(' ').unwrap();
            observed.add(&format!("{command} {metric}"), kind);
        } else if !line.starts_with('#') {
            // A sample is like `name{topic="t",queue="0"} 1`. No value here holds a comma or a brace.
            let name = format!("{command} {}", line.split(['{', ' ']).next().unwrap());
            observed.add(&name, "sample");
            for (label, _) in line.split(['{', ',']).skip(1).filter_map(|pair| pair.split_once('=')) {
                observed.add(&name, &format!("label={label}"));
            }
        }
    }
}
