//! Stock programs that share an interface.

use std::fs;
use std::path::PathBuf;

use rfx_interop::{Host, Link, Pair, Process, Run, scratch_dir};
use serde_json::Value;

use super::choice::link_of;

/// With events, so that many fit on few cores. Each side checks the bytes that it gets.
pub const QUICK: &str = "-g 1 -e -c -n 300";
const ENDLESS: &str = "-g 1 -e -n 1000000000";

/// One side of `ibv_rc_pingpong`.
pub struct PingPong {
    process: Process,
    counters: PathBuf,
}

/// A line of `RFX_COUNTERS`.
#[derive(Debug)]
pub struct Record(Value);

impl Record {
    pub fn frames(&self, link_and_direction: &str) -> u64 {
        self.0[format!("{link_and_direction}_frames")].as_u64().unwrap()
    }

    /// The links that carried frames.
    fn links(&self) -> Vec<&str> {
        let used = |link: &&str| {
            self.frames(&format!("{link}_tx")) > 0 || self.frames(&format!("{link}_rx")) > 0
        };
        ["xdp", "packet", "udp", "local"].into_iter().filter(used).collect()
    }
}

impl PingPong {
    fn start(host: &Host, flags: &[&str], arguments: &str) -> Self {
        let counters = scratch_dir("counters").join(format!("{:x}.json", fastrand::u64(..)));
        let mut command = host.rfx(flags, "stdbuf");
        command.args(["-oL", "ibv_rc_pingpong"]).args(arguments.split(' '));
        Self { process: command.env("RFX_COUNTERS", &counters).start(), counters }
    }

    /// Its device is open when this returns.
    pub fn serve(host: &Host, flags: &[&str], port: u16, arguments: &str) -> Self {
        let mut server = Self::start(host, flags, &format!("{arguments} -p {port}"));
        server.process.wait_for_port(port);
        server
    }

    /// It is connected when this returns.
    fn call(host: &Host, flags: &[&str], server: &Host, port: u16, arguments: &str) -> Self {
        let arguments = format!("{arguments} -p {port} {}", server.ipv4());
        let mut client = Self::start(host, flags, &arguments);
        client.process.wait_for_line("remote address");
        client
    }

    #[track_caller]
    pub fn finish(&mut self) -> Record {
        let output = self.process.succeed();
        assert!(output.stderr.is_empty() && !output.stdout.contains("invalid"), "{output}");
        let record = Record(serde_json::from_slice(&fs::read(&self.counters).unwrap()).unwrap());
        fs::remove_file(&self.counters).unwrap();
        assert_eq!(record.0["dropped_no_room"], 0, "{record:?}");
        record
    }
}

#[test]
fn a_server_and_its_client_on_one_host() {
    let Pair { a, b: _b } = Pair::with(Link { mtu: 4200, queues: 1 });
    let cases: [(&[&str], _); 4] = [
        (&[], "-g 1 -c -n 100"),
        (&[], "-g 0 -c -e -n 300"),
        (&[], "-g 2 -c -e -s 4194304 -m 4096 -n 10"),
        (&["--commit", "polled"], QUICK),
    ];
    for (flags, arguments) in cases {
        let mut server = PingPong::serve(&a, flags, 18515, arguments);
        let records = [PingPong::call(&a, flags, &a, 18515, arguments).finish(), server.finish()];
        let [client, server] = records.each_ref().map(|record| &record.0);
        assert_eq!([&server["link"], &client["link"]], ["xdp", "udp"]);
        assert!(client["link_reason"].as_str().unwrap().contains("AF_XDP on \"veth0\""));
        assert_eq!(records.each_ref().map(Record::links), [["local"]; 2]);
    }
}

#[test]
fn the_packet_link_at_both_ends() {
    let Pair { a, b } = Pair::with(Link { mtu: 4200, queues: 4 });
    for arguments in ["-g 0 -c -n 100", "-g 1 -c -e -s 1048576 -m 4096 -n 10"] {
        let flags = ["--link", "packet"];
        let mut server = PingPong::serve(&a, &flags, 18515, arguments);
        let records = [PingPong::call(&b, &flags, &a, 18515, arguments).finish(), server.finish()];
        assert_eq!(records.each_ref().map(Record::links), [["packet"]; 2]);
    }
}

#[test]
fn no_process_minds_another_being_stopped_or_killed() {
    let Pair { a, b } = Pair::new();
    // The first on each host has AF_XDP. Their partners go on sending to them.
    let mut doomed = [PingPong::serve(&a, &[], 1, ENDLESS), PingPong::serve(&a, &[], 2, ENDLESS)];
    let _partners =
        [(&b, 1), (&a, 2)].map(|(host, port)| PingPong::call(host, &[], &a, port, ENDLESS));

    for signal in [libc::SIGSTOP, libc::SIGKILL] {
        let arguments = "-g 1 -e -c -n 2000";
        let mut servers = [3, 4].map(|port| PingPong::serve(&a, &[], port, arguments));
        let mut clients =
            [(&b, 3), (&a, 4)].map(|(host, port)| PingPong::call(host, &[], &a, port, arguments));
        doomed.iter_mut().for_each(|doomed| doomed.process.signal(signal));
        for (index, link) in ["udp", "local"].into_iter().enumerate() {
            let records = [clients[index].finish(), servers[index].finish()];
            // When a process leaves the UDP port, the others briefly pass frames on to each other,
            // so a few may cross another link.
            let crossed = records[1].frames(&format!("{link}_rx"));
            assert!(crossed >= 2000 && !records[1].links().contains(&"xdp"), "{:?}", records[1]);
            // The client repeats its last ACK as it leaves, perhaps after the server's queue pair
            // has gone. The others' traffic would be many frames.
            let strays = records[1].0["dropped_unknown_qp"].as_u64().unwrap();
            // The retries for a process that has been killed are for nobody, so any may count them.
            let retries = if signal == libc::SIGKILL { 100 } else { 0 };
            assert!(strays <= 1 + retries, "{:?}", records[1]);
        }
    }

    doomed[0].process.wait();
    let mut restarted = PingPong::serve(&a, &[], 1, QUICK);
    PingPong::call(&b, &[], &a, 1, QUICK).finish();
    let record = restarted.finish();
    assert_eq!(record.links()[0], "xdp");
    assert_eq!(record.0["dropped_foreign_source"], 0);
}

#[test]
fn a_restart_straight_after_kill_9_regains_af_xdp() {
    let Pair { a, b: _b } = Pair::new();
    for _ in 0..3 {
        PingPong::serve(&a, &["--link", "xdp"], 18515, QUICK).process.kill();
        assert!(link_of(&mut a.rfx(&[], "ibv_devinfo")).starts_with("xdp link"));
    }
}
