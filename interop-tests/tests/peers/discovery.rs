//! What rxe is sent by an rfx that offers every extension, and how tools show the two side by side.

use libtest_mimic::Failed;
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::{Output, Run, rfx_binary, scratch_dir, wait_until};

const PINGPONG: &str = "-g 1 -c -e -n 20";

pub fn rxe_is_sent_only_standard_packets(bed: &Bed, guest: &Guest) -> Result<(), Failed> {
    // The guests' tests run side by side.
    let capture = scratch_dir("captures").join(format!("discovery-{}.pcapng", std::process::id()));
    // Written through a descriptor, since dumpcap gives up the right to open other users' files.
    let script = "exec dumpcap -q -i far -f 'udp port 4791' -w - >\"$0\"";
    let mut dumpcap = guest.hypervisor().command("sh").args(["-c", script]).arg(&capture).start();
    dumpcap.wait_for_error_line("File: ");
    // Not the rest: 9p and the emulated clock complain, and so does any query of rxe's port.
    let kernel_log = || {
        let log = bed.peer.command(&["dmesg"]).run().stdout.to_lowercase();
        let topics = ["rxe", "rdma", "infiniband", "ib_", "mad", "bug", "warning", "call trace"];
        let matters = |line: &&str| topics.iter().any(|topic| line.contains(topic));
        log.lines().filter(matters).map(str::to_owned).collect::<Vec<_>>()
    };
    let logged = kernel_log();

    let pingpong = |port: u16, flags: &[&str]| -> Output {
        let line = format!("ibv_rc_pingpong {PINGPONG} -p {port}");
        let words: Vec<_> = line.split(' ').collect();
        let mut server = bed.peer.command(&words).start();
        wait_until("the server listens", || bed.peer.listens_on(port) || !server.is_running());
        let mut client = guest.neighbour().rfx(flags, words[0]);
        let output = client.args(&words[1..]).arg(Guest::IPV4.to_string()).start().wait();
        if output.stdout.contains("iters in") {
            let server = server.succeed();
            assert!(!server.stdout.contains("invalid data"), "{server}");
        }
        output
    };
    let refused = pingpong(18601, &["--require-commit"]);
    assert!(refused.stderr.contains("remote operation error"), "{refused}");
    let served = pingpong(18602, &["--commit", "polled", "--digest", "on"]);
    assert!(served.stdout.contains("20 iters in"), "{served}");

    let count = |filter: &str| {
        let mut tshark = guest.hypervisor().command("tshark");
        tshark.args(["-Y", filter, "-r"]).arg(&capture).start().wait().stdout.lines().count()
    };
    wait_until("the capture is complete", || count("infiniband.bth.opcode == 2") >= 40);
    dumpcap.signal(libc::SIGINT);
    dumpcap.succeed();

    let (hello, rxe) = ("infiniband.mad.mgmtclass == 0x4e", Guest::IPV4);
    let asks = count(&format!("{hello} && infiniband.mad.method == 1 && ip.dst == {rxe}"));
    let refusals = count(&format!("{hello} && infiniband.mad.status == 12 && ip.src == {rxe}"));
    let strange = count("!infiniband || _ws.malformed || infiniband.bth.opcode > 100");
    print!("{asks} hellos, {refusals} refused, {strange} not standard: ");
    // A silent peer would be asked nine times for each connection.
    assert!((2..18).contains(&asks) && refusals == asks && strange == 0, "{}", capture.display());
    assert_eq!(kernel_log(), logged, "rxe's kernel had something to say");
    Ok(())
}

/// In the guest, `rfx0` is on the loopback interface and `rxe0` on `eth0`.
pub fn tools_show_both_devices(bed: &Bed, _: &Guest) -> Result<(), Failed> {
    let rfx = rfx_binary();
    let sh = |script: &str| {
        let script = format!("PATH=/usr/bin:/usr/sbin; {script}");
        let words =
            [rfx.to_str().unwrap(), "run", "--iface", "lo", "/usr/bin/dash", "-ec", &script];
        let output = bed.peer.command(&words).run();
        assert!(!output.stderr.contains("rfx:"), "{output}");
        output.stdout
    };
    for script in [
        "ibv_devices",
        "ibstat -l | sort",
        "ibstatus",
        "rdma link",
        "rdma statistic show",
        "cd /sys/class/infiniband; grep ACTIVE */ports/1/state",
        "cat /sys/class/infiniband_verbs/*/ibdev",
    ] {
        let text = sh(script);
        assert!(text.contains("rfx0") && text.find("rfx0") < text.find("rxe0"), "{script}: {text}");
    }
    assert_eq!(sh("ls /dev/infiniband"), "rdma_cm\nuverbs-rfx0\nuverbs0\n");

    // What is the kernel's alone is as it is without rfx.
    for script in
        ["rdma resource show qp link rxe0", "rdma system", "stat -c %t:%T /dev/infiniband/rdma_cm"]
    {
        assert_eq!(sh(script), sh(&format!("env -u LD_PRELOAD {script}")), "{script}");
    }

    let files =
        |device| sh(&format!("cd /sys/class/infiniband/{device}; ls . ports/1 ports/1/gid_attrs"));
    let (ours, of_rxe) = (files("rfx0"), files("rxe0"));
    let missing: Vec<_> =
        of_rxe.lines().filter(|name| ours.lines().all(|it| it != *name)).collect();
    // These belong to the kernel's power management and to its connection manager.
    assert_eq!(missing, ["power", "cm_rx_duplicates", "cm_rx_msgs", "cm_tx_msgs", "cm_tx_retries"]);
    let constants = "node_type ports/1/lid ports/1/lid_mask_count ports/1/link_layer \
                     ports/1/phys_state ports/1/pkeys/0 ports/1/sm_lid ports/1/sm_sl ports/1/state";
    let values = |device| sh(&format!("cd /sys/class/infiniband/{device}; grep . {constants}"));
    assert_eq!(values("rfx0"), values("rxe0"));
    Ok(())
}
