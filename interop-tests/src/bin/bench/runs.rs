//! One run of perftest or of the baseline, and the figure that it prints.

use std::path::PathBuf;

use rfx_interop::{Host, IFACE, Pair, Run, release_dir};

const PERFTEST_PORT: u16 = 18515;
const MESSAGE: u32 = 65536;
/// About a second's worth, as for the baseline.
const FRAMES: u32 = 500_000;

#[derive(Debug)]
pub struct Runs<'a> {
    pair: &'a Pair,
    bare: PathBuf,
}

impl<'a> Runs<'a> {
    pub fn new(pair: &'a Pair) -> Self {
        Self { pair, bare: release_dir().join("bare-xdp") }
    }

    /// Data frames a second. ACKs do not count.
    pub fn write_frame_rate(&self, mtu: u32) -> f64 {
        let frames_each = MESSAGE / mtu;
        let arguments = format!("-s {MESSAGE} -m {mtu} -n {} -N", FRAMES / frames_each);
        // The average in MiB/s has more digits than the message rate.
        self.perftest("ib_write_bw", &arguments, 3) * f64::from(1 << 20) / f64::from(mtu)
    }

    /// The median half round trip, in µs.
    pub fn send_latency(&self, bytes: u32) -> f64 {
        self.perftest("ib_send_lat", &format!("-s {bytes} -n 100000"), 4)
    }

    pub fn bare_frame_rate(&self, frame: u32) -> f64 {
        self.bare(["sink", "source"], frame, "frames_per_s=")
    }

    pub fn bare_latency(&self, frame: u32) -> f64 {
        self.bare(["pong", "ping"], frame, "half_round_trip_us=")
    }

    /// The figure in `column` of the client's result line.
    fn perftest(&self, program: &str, arguments: &str, column: usize) -> f64 {
        let command = |host: &Host| {
            let mut command = host.rfx(&["--link", "xdp"], program);
            command.args(["-x", "1", "-F"]).args(arguments.split(' '));
            command
        };
        let mut server = command(&self.pair.a).start();
        server.wait_for_port(PERFTEST_PORT);
        let output = command(&self.pair.b).arg(self.pair.a.ipv4().to_string()).run();
        server.succeed();
        let mut after_heading = output.stdout.lines().skip_while(|line| !line.contains("#bytes"));
        let figure = after_heading.nth(1).and_then(|line| line.split_whitespace().nth(column));
        figure.and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("no result: {output}"))
    }

    fn bare(&self, [passive, active]: [&str; 2], frame: u32, label: &str) -> f64 {
        let command = |host: &Host, role, seconds| {
            let mut command = host.command(&self.bare);
            command.args([IFACE, "native", role, &frame.to_string(), seconds]);
            command
        };
        let mut server = command(&self.pair.a, passive, "10").start();
        server.wait_for_line("ready");
        let output = command(&self.pair.b, active, "1").run();
        server.kill();
        let figure = output.stdout.split_whitespace().find_map(|word| word.strip_prefix(label));
        figure.and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("no result: {output}"))
    }
}
