//! `rfx ping`: whether RoCE gets to a host and back, and if not, why.

mod scout;
mod trial;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use clap::Args;
use nix::ifaddrs::getifaddrs;
use rfx_link::Interface;
use rfx_rnic::{Config, Device, LinkChoice, Records};
use rfx_wire::UDP_PORT;
use serde::Serialize;

use crate::words::tame;
use crate::{Failure, Status, output};

pub const HELP: &str = "\
Examples:
  rfx ping 192.0.2.2
  rfx ping --json storage-7

Exit status:
  0 if RoCE gets there and back; 1 if it does not, or the path is found too narrow; 125 if rfx failed";

#[derive(Debug, Args)]
pub struct Options {
    /// An address or a name
    host: String,
    /// The interface [default: the one that the route to the host takes] [env: RFX_IFACE]
    #[arg(long, value_name = "IF")]
    iface: Option<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    NarrowPath,
    Nat,
    NoRoute,
    NobodyThere,
    NothingListens,
    Refused,
    BlockedOutbound,
    BlockedReturn,
    Dropped,
    NoAnswer,
}

/// A verdict other than "ok", and its line: "cause; remedy".
type Problem = (Verdict, String);

#[derive(Debug, Default, Serialize)]
struct Answers {
    /// `rfx` or `linux`.
    answered_by: Option<&'static str>,
    sent: usize,
    answered: usize,
    /// The least.
    round_trip_us: Option<f64>,
    /// The largest that fits, if that could be measured.
    path_mtu: Option<u32>,
}

#[derive(Debug, Serialize)]
struct Report {
    version: u32,
    host: IpAddr,
    interface: String,
    link: String,
    verdict: Verdict,
    problem: Option<String>,
    #[serde(flatten)]
    answers: Answers,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let (host, mut config) = (look_up(&options.host)?, Config::from_env()?);
    let named = options.iface.clone().or(Config::interfaces_from_env()?.into_iter().next());
    (config.interface, config.records) = (named.or_else(|| interface_towards(host)), Records::Off);
    let interface = Interface::find(config.interface.as_deref())?;
    if interface.addresses.contains(&host.ip()) {
        return Err(format!(
            "{} is this host's own address, which needs no network; give another host's",
            host.ip()
        )
        .into());
    }
    // The packet link meets the same rules as AF_XDP, which a program that starts now is to get.
    if config.link == LinkChoice::Auto && interface.survey()?.offers_xdp(&interface) {
        config.link = LinkChoice::Packet;
    }
    let (device, mut answers) = (Device::open(&config)?, Answers::default());
    let (verdict, problem) = trial::run(&device, host.ip(), &mut answers)?.unzip();
    let report = Report {
        version: 1,
        host: host.ip(),
        interface: device.port().interface,
        link: device.link().kind.to_string(),
        verdict: verdict.unwrap_or(Verdict::Ok),
        problem,
        answers,
    };
    output::print(|out| if options.json { output::json(out, &report) } else { report.show(out) })?;
    report.problem.map_or(Ok(()), |problem| Err(Status::Negative.because(problem)))
}

fn look_up(host: &str) -> Result<SocketAddr, Failure> {
    let unknown = |why: String| format!("cannot find the host {host:?}: {why}; give its address");
    let mut found =
        (host, UDP_PORT).to_socket_addrs().map_err(|error| unknown(error.to_string()))?;
    let mut address = found.next().ok_or_else(|| unknown("it has no address".into()))?;
    address.set_ip(address.ip().to_canonical());
    if address.ip().is_multicast() || address.ip().is_unspecified() {
        return Err(format!("{} is not one host's address; give one that is", address.ip()).into());
    }
    Ok(address)
}

/// Connecting a UDP socket sends nothing, and shows the address that the route prefers.
fn interface_towards(host: SocketAddr) -> Option<String> {
    let socket = UdpSocket::bind(if host.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    let source = socket.connect(host).and_then(|()| socket.local_addr()).ok()?.ip();
    let has_source = |entry: &nix::ifaddrs::InterfaceAddress| {
        let Some(address) = entry.address else { return false };
        let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
        v4.or(address.as_sockaddr_in6().map(|it| it.ip().into())) == Some(source)
    };
    // An IPv4 address is listed under its label, which is the interface's name and perhaps more.
    Some(getifaddrs().ok()?.find(has_source)?.interface_name.split(':').next()?.into())
}

impl Report {
    fn show(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { host, link, answers: Answers { sent, answered, .. }, .. } = self;
        let (Some(who), Some(round_trip)) = (self.answers.answered_by, self.answers.round_trip_us)
        else {
            return Ok(());
        };
        let who = if who == "rfx" { who } else { "Linux's RDMA stack" };
        writeln!(
            out,
            "{host} runs {who}, and answered {answered} of {sent} over the {link} link on {}",
            tame(&self.interface)
        )?;
        writeln!(out, "round trip  {round_trip:.0} µs")?;
        match self.answers.path_mtu {
            Some(bytes) => writeln!(out, "path MTU    {bytes}"),
            None if self.problem.is_none() => {
                writeln!(out, "path MTU    unknown, since no ICMP comes back")
            }
            None => Ok(()),
        }
    }
}
