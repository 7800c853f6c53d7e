//! Devices on a real bridge that marks, loses and shapes.

use std::process::Command;
use std::time::Duration;

use rfx_interop::flows::{Flow, Rdma, device, race};
use rfx_interop::{Host, Run, Switch, capture, scratch_dir, wait_until};
use rfx_rnic::{Config, Device, Features};
use rfx_wire::{Frame, Packet};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// As between rfx devices, and as with any other peer.
fn both() -> [Config; 2] {
    [Features::default(), Features::empty()].map(|extensions| {
        let mut config = Config::default();
        config.extensions = extensions;
        config
    })
}

fn counted(device: &Device, name: &str) -> u64 {
    device.counters().get(name).unwrap()
}

/// As a switch does, it marks only what is ECN-capable.
const MARK: &str = "udp dport 4791 ip ecn ect0 ip ecn set ce";

/// Runs `flow` until `done`, which is asked after each message.
fn run_until(flow: &Rdma, done: impl Fn() -> bool) {
    let (start, seen) = (std::time::Instant::now(), std::cell::Cell::new(false));
    flow.run(&|_| {
        seen.set(seen.get() || done());
        !seen.get() && start.elapsed() < rfx_interop::PATIENCE
    });
    assert!(seen.get(), "the flow ran, but what was awaited never came");
}

#[test]
fn marks_bring_cnps_and_a_lower_rate_until_they_stop() {
    let [a, b] = &[1, 2].map(Host::new);
    let switch = Switch::joining([a, b]);
    for (mut config, reads) in both().into_iter().flat_map(|it| [(it.clone(), false), (it, true)]) {
        config.congestion.dcqcn_line_rate_mbps = 1000;
        config.congestion.dcqcn_min_rate_mbps = 50;
        let (sender, receiver) = (device(a, &config), device(b, &config));
        let flow = Rdma::new((a, &sender), (b, &receiver)).reading(reads);
        let rate = || flow.sender.qp.paced_rate_kbps();

        switch.filter(MARK);
        run_until(&flow, || rate() == Some(50_000));
        let mbps = race(&[&flow], ms(0), ms(300))[0];
        assert!(mbps < 100.0, "{mbps} Mbit/s went through the marks");
        let [marked, sent] = ["ecn_marked_frames", "cnps_sent"].map(|it| counted(&receiver, it));
        assert!((1..=marked).contains(&sent) && counted(&sender, "cnps_received") > 0);

        switch.filter("");
        wait_until("the rate is back", || rate().is_none());
    }
}

#[test]
fn with_ecn_off_nothing_is_marked() {
    let [a, b] = &[1, 2].map(Host::new);
    let switch = Switch::joining([a, b]);
    switch.filter(MARK);
    let mut config = Config::default();
    config.congestion.ecn = false;
    let receiver = device(b, &config);
    Rdma::new((a, &device(a, &config)), (b, &receiver)).run(&|_| false);
    assert_eq!(counted(&receiver, "ecn_marked_frames"), 0);
}

#[test]
fn tshark_reads_our_cnps_as_it_reads_those_of_hardware() {
    let [a, b] = &[1, 2].map(Host::new);
    let switch = Switch::joining([a, b]);
    switch.filter(MARK);
    let path = scratch_dir("congestion").join("cnps.pcapng");
    let _ = std::fs::remove_file(&path);
    let [_, mut config] = both();
    config.congestion.dcqcn_min_rate_mbps = 100;
    let sender = device(a, &config);
    config.capture = Some(path.clone());
    let flow = Rdma::new((a, &sender), (b, &device(b, &config)));
    flow.run(&|_| false);
    let qpn = flow.sender.qp.qpn();
    drop(flow);

    let filter = format!("infiniband.bth.opcode == 0x81 && ip.src == {}", b.ipv4());
    let mut tshark = Command::new("tshark");
    tshark.arg("-r").arg(&path).args(["-Y", &filter, "-T", "fields"]);
    let bth = ["bth.m", "bth.p_key", "reserved", "bth.destqp", "bth.psn"]
        .map(|it| format!("infiniband.{it}"));
    for field in ["frame.len", "ip.dsfield"].into_iter().chain(bth.iter().map(String::as_str)) {
        tshark.args(["-e", field]);
    }
    // All but the queue pair is as in a ConnectX's. The reserved byte holds BECN.
    let wanted = format!("74\t0xc2\t0\t65535\t40\t{qpn:#08x}\t0");
    let lines = tshark.run().stdout.replace("False", "0");
    assert!(!lines.is_empty() && lines.lines().all(|line| line == wanted), "{lines}");
}

#[test]
#[ignore = "needs RFX_TEST_CAPTURES"]
fn captured_cnps_equal_ours() {
    let files = capture::extra_folders().into_iter().map(|folder| folder.join("cnp.pcap"));
    let frames: Vec<_> = files.filter(|it| it.exists()).flat_map(|it| capture::read(&it)).collect();
    assert!(!frames.is_empty(), "none of the folders has a cnp.pcap");
    for bytes in frames {
        let theirs = Frame::parse(&bytes).unwrap();
        let (packet, mut ours) = (Packet::cnp(theirs.packet.headers.bth.dest_qp), [0; 128]);
        let len = Frame { packet, ..theirs }.emit(&mut ours);
        assert_eq!(ours[..len], bytes);
    }
}

#[test]
fn data_is_exact_when_a_fifth_of_the_frames_is_lost() {
    let [a, b] = &[1, 2].map(Host::new);
    let switch = Switch::joining([a, b]);
    let [config, _] = both();
    let (sender, receiver) = (device(a, &config), device(b, &config));
    for reads in [false, true] {
        switch.lose(0);
        let flow = Rdma::new((a, &sender), (b, &receiver)).reading(reads);
        wait_until("the ends agree", || flow.sender.qp.extensions().is_some());
        switch.lose(20);
        let before = counted(&sender, "delivery_frames_repeated");
        run_until(&flow, || counted(&sender, "delivery_frames_repeated") > before + 200);
    }
}

#[test]
fn data_is_exact_when_standard_frames_are_lost() {
    let [a, b] = &[1, 2].map(Host::new);
    let switch = Switch::joining([a, b]);
    let [_, config] = both();
    let sender = device(a, &config);
    let flow = Rdma::new((a, &sender), (b, &device(b, &config)));
    switch.lose(3);
    run_until(&flow, || counted(&sender, "naks_received") >= 20);
}

#[test]
fn no_queue_pair_fails_when_four_send_to_one() {
    let hosts = [1, 2, 3, 4, 5].map(Host::new);
    let switch = Switch::joining(&hosts);
    let [sink, senders @ ..] = &hosts;
    switch.shape(sink, 40, 48);
    for config in both() {
        let receiver = device(sink, &config);
        let devices = senders.each_ref().map(|host| device(host, &config));
        let flows = [0, 1, 2, 3].map(|i| Rdma::new((&senders[i], &devices[i]), (sink, &receiver)));
        let rates = race(&flows.each_ref().map(|flow| flow as &dyn Flow), ms(300), ms(1200));
        println!("extensions {}: {rates:.1?} of 40 Mbit/s", config.extensions);
        let total = |name| devices.iter().map(|device| counted(device, name)).sum::<u64>();
        let again = total("delivery_frames_repeated") + total("retransmitted_packets");
        assert!(again > 0, "the link dropped nothing");
    }
}

#[test]
fn a_rate_limit_is_never_passed() {
    let [a, b] = &[1, 2].map(Host::new);
    let _switch = Switch::joining([a, b]);
    for (config, reads) in both().into_iter().flat_map(|it| [(it.clone(), false), (it, true)]) {
        let flow = Rdma::new((a, &device(a, &config)), (b, &device(b, &config))).reading(reads);
        flow.sender.qp.set_rate_limit(40_000).unwrap();
        let (start, bytes) = (std::time::Instant::now(), std::cell::Cell::new(0));
        flow.run(&|len| {
            bytes.set(bytes.get() + len);
            false
        });
        let mbps = bytes.get() as f64 * 8e-6 / start.elapsed().as_secs_f64();
        assert!(mbps <= 40.0, "{mbps} Mbit/s");
    }
}
