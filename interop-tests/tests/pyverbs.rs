//! rdma-core's own test suite, as Debian ships it, without the modules for one vendor.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rfx_interop::{Pair, Run, for_nobody, rfx_binary, scratch_dir};

const SHIPPED: &str = "/usr/share/doc/rdma-core/tests";
const VENDORS: [&str; 3] = ["test_cuda", "test_efa", "test_mlx5"];

/// Every test that skips, under the reason why.
const SKIPS: [(&str, &str); 5] = [
    (
        "no raw packet queue pairs, nor the flow steering and RSS that serve them",
        "create_raw_qp_ex_no_attr create_raw_qp_ex_with_attr create_raw_qp_no_attr \
         create_raw_qp_with_attr eth_spec_flow_traffic ipv4_spec_flow_traffic \
         ipv6_spec_flow_traffic query_raw_qp rss_traffic tcp_spec_flow_traffic \
         udp_spec_flow_traffic",
    ),
    (
        "no dma-buf regions",
        "dmabuf_dereg_mr dmabuf_dereg_mr_twice dmabuf_lkey dmabuf_rc_traffic \
         dmabuf_rdma_traffic dmabuf_read dmabuf_reg_mr dmabuf_reg_mr_bad_flags dmabuf_rkey \
         dmabuf_write",
    ),
    ("no tag matching", "tm_no_tag tm_rndv tm_traffic tm_unexpected_tag"),
    (
        "no importing of objects, which needs a kernel to hold them",
        "import_dm imported_rc_ex_rdma_write",
    ),
    (
        "the suite is shown no huge pages, so that it runs alike on every machine",
        "huge_page_traffic odp_rc_huge_traffic odp_rc_huge_user_addr_traffic",
    ),
];

const WITHOUT_HUGE_PAGES: &str = "mount -t tmpfs none /sys/kernel/mm";
const SUITE: &str = "/usr/bin/python3 run_tests.py --dev rfx0 --gid 1 -v";

fn unpack() -> PathBuf {
    fs::remove_dir_all(scratch_dir("pyverbs")).unwrap();
    let suite = scratch_dir("pyverbs/tests");
    let files = fs::read_dir(SHIPPED).unwrap_or_else(|error| {
        panic!("{SHIPPED}: {error}; install python3-pyverbs, and let dpkg keep its documentation")
    });
    for file in files.map(Result::unwrap) {
        let name = file.file_name().into_string().unwrap();
        if file.path().is_file() && !VENDORS.iter().any(|vendor| name.starts_with(vendor)) {
            fs::copy(file.path(), suite.join(name)).unwrap();
        }
    }
    Command::new("gunzip").args(["--quiet", "--recursive"]).arg(&suite).run();
    suite
}

/// In a verbose report, each test's outcome follows a line that starts `test_NAME (tests.`.
fn skipped(report: &str) -> BTreeSet<&str> {
    let mut current = "";
    let mut skipped = BTreeSet::new();
    for line in report.lines() {
        let heading = line.strip_prefix("test_").and_then(|rest| rest.split_once(" (tests."));
        current = heading.map_or(current, |(name, _)| name);
        if line.contains("skipped '") || line.contains("skipped \"") {
            skipped.insert(current);
        }
    }
    skipped
}

#[test]
fn nothing_fails_and_only_the_known_tests_skip() {
    let Pair { a, b: _b } = Pair::new();
    let mut command = a.command("sh");
    command
        .args(["-ec", &format!(r#"{WITHOUT_HUGE_PAGES}; exec "$0" run -- {SUITE}"#)])
        .arg(rfx_binary());
    check(command.current_dir(unpack()));
}

#[test]
fn the_same_holds_for_an_ordinary_user() {
    let Pair { a, b: _b } = Pair::new();
    let mut command = a.as_nobody_after(WITHOUT_HUGE_PAGES, "-all", "env");
    command.arg("--chdir").args([unpack(), rfx_binary()].map(for_nobody));
    check(command.args(["run", "--link", "udp", "--"]).args(SUITE.split(' ')));
}

fn check(command: &mut Command) {
    let report = command.start().patience(Duration::from_secs(600)).succeed().stderr;

    let expected: BTreeSet<_> = SKIPS.iter().flat_map(|(_, names)| names.split(' ')).collect();
    assert_eq!(skipped(&report), expected, "{report}");
    assert!(report.ends_with(&format!("OK (skipped={})\n", expected.len())), "{report}");
    let ran = report.lines().find_map(|line| line.strip_prefix("Ran ")?.split(' ').next());
    let passed = ran.unwrap().parse::<usize>().unwrap() - expected.len();
    println!("{passed} passed, {} skipped", expected.len());
    assert!(passed >= 120, "{report}");
}
