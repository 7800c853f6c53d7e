//! The guest kernel's iSER initiator, with a disk that tgt serves on rfx.

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::{IserTarget, Run, Unpacked};

/// The guest writes the first half of the disk, and the second is there from the start.
const HALF: usize = 1 << 20;

/// What `seq FIRST 9999999` begins with.
fn numbers(first: u32) -> Vec<u8> {
    (first..).flat_map(|number| format!("{number}\n").into_bytes()).take(HALF).collect()
}

pub fn the_kernel_writes_and_reads_a_disk(_: &Bed, guest: &Guest) -> Result<(), Failed> {
    let open_iscsi = Unpacked::new(&["open-iscsi"]);
    let target = IserTarget::start(guest.neighbour(), &[vec![0; HALF], numbers(500_000)].concat());
    let script = format!(
        r#"export PATH={}:$PATH LD_LIBRARY_PATH={}
        mkdir -p /etc/iscsi /run/lock
        echo InitiatorName={} >/etc/iscsi/initiatorname.iscsi
        touch /etc/iscsi/iscsid.conf
        iscsid </dev/null >/dev/null 2>&1
        node() {{ iscsiadm --mode node --targetname {} --portal {} "$@"; }}
        node --interface iser --op new
        until grep -q ISCSIADM /proc/net/unix; do sleep 0.1; done
        node --login
        until [ -b /dev/sda ]; do sleep 0.1; done
        seq 0 9999999 | head -c {HALF} >/tmp/written
        seq 500000 9999999 | head -c {HALF} >/tmp/there
        /usr/bin/dd if=/tmp/written of=/dev/sda bs=256K oflag=direct
        /usr/bin/dd if=/dev/sda of=/tmp/read bs=256K iflag=direct
        cat /tmp/written /tmp/there | cmp - /tmp/read
        node --logout
        iscsiadm --killiscsid 0"#,
        open_iscsi.path("sbin").display(),
        open_iscsi.library_path(),
        IserTarget::INITIATOR,
        IserTarget::NAME,
        guest.neighbour().ipv4(),
    );
    let output = guest.shell(&script).start().wait();
    assert!(output.status.success(), "{output}\ntgtd: {}", target.log());

    let (disk, counters) = target.stop();
    assert!(disk == [numbers(0), numbers(500_000)].concat(), "the disk holds something else");
    let frames = HALF as u64 / 4096;
    let crossed = counters["udp_rx_frames"] >= frames && counters["udp_tx_frames"] >= 2 * frames;
    assert!(crossed, "{counters:?}");
    Ok(())
}
