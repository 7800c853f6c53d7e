//! Runs of stock perftest on rfx.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use rfx_interop::{Host, Output, Pair, Process, Run, rfx_binary};

use crate::baselines::Latency;
use crate::meter;
use crate::row::Rate;

pub const PORT: u16 = 18515;
pub const MESSAGE: u32 = 65536;
/// Each operation, and the program that streams it.
pub const STREAMS: [(&str, &str); 3] =
    [("WRITE", "ib_write_bw"), ("READ", "ib_read_bw"), ("SEND", "ib_send_bw")];

/// A link's MTU, the path MTU on it, and how many large messages make a run.
#[derive(Clone, Copy, Debug)]
pub struct Mtu {
    pub link: u32,
    pub path: u32,
    pub messages: u32,
}

impl Mtu {
    pub const SMALL: Self = Self { link: 1500, path: 1024, messages: 1500 };
    pub const LARGE: Self = Self { link: 4200, path: 4096, messages: 4000 };
    pub const JUMBO: Self = Self { link: 9000, path: 4096, messages: 5000 };
}

/// rfx on both ends of a pair.
#[derive(Clone, Copy, Debug)]
pub struct Rfx<'a> {
    pub pair: &'a Pair,
    pub extensions: bool,
    /// The value of `--link`.
    pub link: &'static str,
    /// The directory of another build.
    pub build: Option<&'a Path>,
    /// The client runs on the server's host.
    pub within_one_host: bool,
}

impl<'a> Rfx<'a> {
    /// With the frames that any peer accepts.
    pub fn standard(pair: &'a Pair) -> Self {
        Self { pair, extensions: false, link: "xdp", build: None, within_one_host: false }
    }

    /// With all that two rfx devices agree on by default.
    pub fn extended(pair: &'a Pair) -> Self {
        Self { pair, extensions: true, link: "xdp", build: None, within_one_host: false }
    }

    pub fn on_udp(self) -> Self {
        Self { link: "udp", ..self }
    }

    /// With the link that root gets unasked.
    pub fn by_default(self) -> Self {
        Self { link: "auto", ..self }
    }

    pub fn name(self) -> &'static str {
        if self.extensions { "rfx" } else { "rfx, standard" }
    }

    pub fn command(self, host: &Host, program: impl AsRef<OsStr>) -> Command {
        let mut command = host.command(self.build.map_or_else(rfx_binary, |dir| dir.join("rfx")));
        command.args(["run", "--link", self.link, "--"]).arg(program).env_remove("RFX_EXTENSIONS");
        if !self.extensions {
            command.env("RFX_EXTENSIONS", "off");
        }
        command
    }

    /// Messages of 64 KiB.
    pub fn large(self, program: &str, mtu: Mtu) -> Rate {
        self.stream(program, MESSAGE, &format!("-m {} -n {}", mtu.path, mtu.messages))
    }

    pub fn stream(self, program: &str, bytes: u32, arguments: &str) -> Rate {
        let (mut server, mut client) = self.start(program, &format!("-s {bytes} -N {arguments}"));
        let cores = meter::cores(&mut client, &server);
        let output = client.succeed();
        server.succeed();
        Rate { who: self.name(), per_second: message_rate(&output), bytes, cores }
    }

    /// As the program reports it: half a round trip, but a whole one for READ.
    pub fn latency(self, program: &str, bytes: u32, iterations: u32) -> Latency {
        let (mut server, mut client) = self.start(program, &format!("-s {bytes} -n {iterations}"));
        let output = client.succeed();
        server.succeed();
        Latency::new(self.name(), column(&output, 4), column(&output, 7))
    }

    fn start(self, program: &str, arguments: &str) -> (Process, Process) {
        let command = |host| {
            let mut command = self.command(host, program);
            command.args(["-x", "1", "-F"]).args(arguments.split(' '));
            command
        };
        let mut server = command(&self.pair.a).start();
        server.wait_for_port(PORT);
        let caller = if self.within_one_host { &self.pair.a } else { &self.pair.b };
        (server, command(caller).arg(self.pair.a.ipv4().to_string()).start())
    }
}

/// Messages a second, from the output of a bandwidth test.
pub fn message_rate(output: &Output) -> f64 {
    // MiB/s has two decimals, and millions of messages a second have six.
    let (bytes, mebibytes, millions) = (column(output, 0), column(output, 3), column(output, 4));
    if mebibytes * 1e2 > millions * 1e6 { mebibytes * 1_048_576.0 / bytes } else { millions * 1e6 }
}

fn column(output: &Output, index: usize) -> f64 {
    let mut after_heading = output.stdout.lines().skip_while(|line| !line.contains("#bytes"));
    let figure = after_heading.nth(1).and_then(|line| line.split_whitespace().nth(index));
    figure.and_then(|text| text.parse().ok()).unwrap_or_else(|| panic!("no result: {output}"))
}
