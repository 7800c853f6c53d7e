//! Ceph, which is too large for `make test`.

use std::fs;
use std::os::unix::fs::chown;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rfx_interop::{
    CounterFile, Host, Pair, Process, Run, Unpacked, for_nobody, rfx_binary, target_dir,
};

const CLUSTER: &str = "11111111-2222-3333-4444-555555555555";
const OSD: &str = "66666666-7777-8888-9999-000000000000";
/// The user `ceph`, as Debian numbers it.
const CEPH: u32 = 64045;
const OBJECT: usize = 8 << 20;

/// The files of a cluster that has one monitor and one OSD.
struct Cluster {
    ceph: Unpacked,
    directory: PathBuf,
}

impl Cluster {
    fn new(monitor: &Host) -> Self {
        let ceph = Unpacked::new(&["ceph-mon", "ceph-osd", "ceph-common"]).for_nobody();
        let directory = std::env::temp_dir().join(format!("rfx-test-ceph-{}", std::process::id()));
        for name in ["", "mon", "osd"] {
            fs::create_dir_all(directory.join(name)).unwrap();
            chown(directory.join(name), Some(CEPH), Some(CEPH)).unwrap();
        }
        let (here, libraries) = (directory.display(), ceph.libraries().display().to_string());
        let settings = format!(
            "[global]
            fsid = {CLUSTER}
            mon host = v2:{}:3300
            public network = 192.0.2.0/24
            ms type = async+rdma
            ms async rdma buffer size = 16384
            ms async op threads = 1
            auth cluster required = none
            auth service required = none
            auth client required = none
            run dir = {here}
            crash dir = {here}
            admin socket =
            log to file = false
            mon cluster log to file = false
            mon data = {here}/mon
            mon data avail crit = 0
            osd data = {here}/osd
            osd objectstore = memstore
            osd fast shutdown = false
            osd pool default size = 1
            osd crush chooseleaf type = 0
            osd class update on start = false
            plugin dir = {libraries}/ceph
            erasure code dir = {libraries}/ceph/erasure-code
            osd class dir = {libraries}/rados-classes\n",
            monitor.ipv4()
        );
        fs::write(directory.join("ceph.conf"), settings).unwrap();
        let users = format!("root:x:0:0::/:/bin/sh\nceph:x:{CEPH}:{CEPH}::/:/bin/false\n");
        fs::write(directory.join("passwd"), users).unwrap();
        Self { ceph, directory }
    }

    /// `line` as root under `rfx run`, on a host that knows the user `ceph`. That user finds the
    /// build where nobody does.
    fn command(&self, host: &Host, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let script = r#"mount --bind "$0" /mnt; mount --bind passwd /etc/passwd; exec "$@""#;
        let mut command = host.command("sh");
        command.args(["-ec", script]).arg(target_dir());
        command.arg(for_nobody(rfx_binary())).args(["run", "--"]);
        command.arg(self.ceph.path("usr/bin").join(program)).args(arguments.split(' '));
        command.current_dir(&self.directory).env("RFX_RECORDS", "off");
        command.env("CEPH_CONF", self.directory.join("ceph.conf"));
        command.env("LD_LIBRARY_PATH", self.ceph.library_path());
        command.env("PYTHONPATH", self.ceph.path("usr/lib/python3/dist-packages"));
        command
    }

    fn daemon(&self, host: &Host, line: &str, counters: &CounterFile) -> Process {
        let mut command = self.command(host, &format!("{line} -f --setuser ceph"));
        command.env("RFX_COUNTERS", counters.path()).start()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}

/// The daemons start as root, and change to their own user. Their clients are root's, on their host and
/// on another.
#[test]
#[ignore = "fetches Ceph"]
fn ceph_stores_an_object() {
    let Pair { a, b } = Pair::new();
    let cluster = Cluster::new(&a);
    let [of_monitor, of_osd] = ["monitor", "osd"].map(CounterFile::for_anyone);
    let run = |host: &Host, line: &str| {
        cluster.command(host, line).start().patience(Duration::from_secs(120)).succeed()
    };
    run(&a, &format!("monmaptool --create --addv a [v2:{}:3300] --fsid {CLUSTER} map", a.ipv4()));
    run(&a, "ceph-mon --mkfs -i a --monmap map --setuser ceph");
    let mut monitor = cluster.daemon(&a, "ceph-mon -i a", &of_monitor);
    run(&a, &format!("ceph osd new {OSD}"));
    run(&a, &format!("ceph-osd --mkfs -i 0 --osd-uuid {OSD} --setuser ceph"));
    let mut osd = cluster.daemon(&a, "ceph-osd -i 0", &of_osd);

    let object: Vec<_> = (0..OBJECT as u32 / 4).flat_map(u32::to_le_bytes).collect();
    fs::write(cluster.directory.join("sent"), &object).unwrap();
    run(&b, "ceph osd pool create pool 4");
    for (name, writer, reader) in [("first", &a, &b), ("second", &b, &a)] {
        run(writer, &format!("rados -p pool put {name} sent"));
        run(reader, &format!("rados -p pool get {name} {name}"));
        assert!(fs::read(cluster.directory.join(name)).unwrap() == object, "{name} differs");
    }

    for daemon in [&mut osd, &mut monitor] {
        let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
        assert!(status.contains(&format!("Uid:\t{CEPH}\t{CEPH}")), "{}", daemon.kill());
        daemon.signal(libc::SIGTERM);
        daemon.succeed();
    }
    let [monitor, osd] = [of_monitor, of_osd].map(CounterFile::totals);
    for way in ["rx", "tx"] {
        let frames = osd[&format!("xdp_{way}_frames")] + osd[&format!("udp_{way}_frames")];
        let within_the_host = osd[&format!("local_{way}_frames")];
        assert!(frames.min(within_the_host) >= OBJECT as u64 / 1500, "{osd:?}");
    }
    assert!(monitor["local_rx_frames"] > 0, "{monitor:?}");
}
