//! libiscsi's iSER initiator and tgt's target.

use rfx_interop::{CounterFile, IserTarget, Pair, Run, Unpacked};

const LOGINS: u64 = 100;
const DISK: usize = 1234 * 512;

/// Each login is a process that connects, asks, and disconnects.
#[test]
fn a_hundred_logins() {
    let libiscsi = Unpacked::new(&["libiscsi-bin"]);
    let Pair { a, b } = Pair::new();
    let (target, file) = (IserTarget::start(&a, &[0; DISK]), CounterFile::new("initiator"));
    let url = format!("iser://{}/{}/1", a.ipv4(), IserTarget::NAME);
    for login in 0..LOGINS {
        let mut command = b.rfx(&[], libiscsi.path("usr/bin/iscsi-readcapacity16"));
        command.env("LD_LIBRARY_PATH", libiscsi.library_path()).env("RFX_COUNTERS", file.path());
        let output = command.args(["-s", "-i", IserTarget::INITIATOR, &url]).start().wait();
        let is_right = output.status.success() && output.stdout.trim() == DISK.to_string();
        assert!(is_right, "login {login}: {output}\ntgtd: {}", target.log());
    }
    for counters in [target.stop().1, file.totals()] {
        // A login, a command and a logout at the least.
        assert!(
            counters["xdp_rx_frames"] + counters["udp_rx_frames"] >= 3 * LOGINS,
            "{counters:?}"
        );
    }
}
