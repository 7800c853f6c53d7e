//! Echoes, and what their fate says of the way to a host.

use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use rfx_rnic::{Device, Mtu, Pinger};
use rfx_wire::{Echo, EchoKind, Packet, UDP_PORT};

use super::scout::{self, Outcome};
use super::{Answers, Problem, Verdict};
use crate::Failure;

const ECHOES: usize = 3;
/// Linux lets one ICMP error a second go to a host, after a short burst.
const PATIENCE: Duration = Duration::from_millis(1050);
/// A Linux router says that a neighbour is not there after three seconds.
const ROUTERS_PATIENCE: Duration = Duration::from_millis(3300);
/// The first of traceroute's ports, which no program uses.
const CLOSED_PORT: u16 = 33434;
const SHORT: u32 = 64;

struct Trial<'a> {
    device: &'a Device,
    host: IpAddr,
    pinger: Pinger,
    /// It gets a copy of an rfx device's reply, which shows that the request has arrived.
    witness: UdpSocket,
}

/// Fills in `answers` as far as there are any.
pub fn run(
    device: &Device,
    host: IpAddr,
    answers: &mut Answers,
) -> Result<Option<Problem>, Failure> {
    let witness = UdpSocket::bind(if host.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    witness.set_nonblocking(true)?;
    let pinger = match Pinger::new(device, host, witness.local_addr()?.port()) {
        Err(error) if error.errno() == libc::EHOSTUNREACH => {
            return Ok(Some((Verdict::NobodyThere, error.to_string())));
        }
        Err(error) if error.errno() == libc::ENETUNREACH => {
            return Ok(Some((Verdict::NoRoute, error.to_string())));
        }
        pinger => pinger?,
    };
    let replies = Vec::from_iter((0..ECHOES).filter_map(|_| pinger.ask(None, PATIENCE)));
    let trial = Trial { device, host, pinger, witness };
    (answers.sent, answers.answered) = (ECHOES, replies.len());
    let Some(&(reply, round_trip)) = replies.iter().min_by_key(|(_, round_trip)| *round_trip)
    else {
        return trial.explain_silence().map(Some);
    };
    answers.answered_by = Some(if reply.kind == EchoKind::Reply { "rfx" } else { "linux" });
    answers.round_trip_us = Some(round_trip.as_nanos() as f64 / 1e3);
    match translation(&reply) {
        None => trial.measure(&reply, round_trip, answers),
        nat => Ok(nat),
    }
}

fn translation(reply: &Echo) -> Option<Problem> {
    let pairs = [reply.asker, reply.asked].into_iter().zip(reply.seen);
    let (sent, seen) =
        pairs.filter(|_| reply.kind == EchoKind::Reply).find(|(sent, seen)| sent != seen)?;
    let [sent, seen] = [sent, seen].map(|gid| gid.to_canonical());
    let line = format!(
        "NAT changes {sent} into {seen} on the way, which spoils every packet's ICRC; route without \
         NAT, or use a tunnel such as WireGuard"
    );
    Some((Verdict::Nat, line))
}

impl Trial<'_> {
    /// Finds the largest path MTU that gets through.
    fn measure(
        &self,
        reply: &Echo,
        round_trip: Duration,
        answers: &mut Answers,
    ) -> Result<Option<Problem>, Failure> {
        let (host, ours, is_rfx) =
            (self.host, self.device.port().active_mtu, reply.kind == EchoKind::Reply);
        let arrives =
            |len| Ok::<_, Failure>(self.scout(CLOSED_PORT, len)? == Outcome::PortClosed(host));
        if !is_rfx && !arrives(SHORT)? && !arrives(SHORT)? {
            return Ok(None);
        }
        let patience = PATIENCE.min(Duration::from_millis(100) + 4 * round_trip);
        let theirs = if is_rfx { reply.path_mtu.into() } else { u32::MAX };
        for mtu in Mtu::ALL.into_iter().rev().filter(|&mtu| mtu <= ours && mtu.bytes() <= theirs) {
            let len = self.pinger.datagram_len(mtu);
            let fits = match is_rfx {
                true => (0..ECHOES).any(|_| self.pinger.ask(Some(mtu), patience).is_some()),
                false => arrives(len)? || arrives(len)?,
            };
            if fits {
                answers.path_mtu = Some(mtu.bytes());
                break;
            }
        }
        let (ours, len, fitting) = (ours.bytes(), self.pinger.datagram_len(ours), answers.path_mtu);
        if fitting == Some(ours) {
            return Ok(None);
        }
        let cause = match self.scout(CLOSED_PORT, len)? {
            _ if fitting == Some(theirs) => format!("its port offers only {theirs}"),
            Outcome::TooBig(router, mtu) => format!("router {router} reports an MTU of {mtu}"),
            _ => "longer frames are dropped without a word".into(),
        };
        let or_use =
            fitting.map(|bytes| format!(", or use a path MTU of {bytes}")).unwrap_or_default();
        let line = format!(
            "the path to {host} is too narrow for this port's path MTU of {ours}: {cause}; raise the \
             MTU to {len} all along the path{or_use}"
        );
        Ok(Some((Verdict::NarrowPath, line)))
    }

    fn explain_silence(&self) -> Result<Problem, Failure> {
        let (host, source) = (self.host, self.pinger.source());
        if let Some(reply) = self.witnessed() {
            let line = format!(
                "RoCE gets to {host}, but its answers are dropped on the way back; let UDP port 4791 \
                 through from {host} to {source}"
            );
            return Ok(translation(&reply).unwrap_or((Verdict::BlockedReturn, line)));
        }
        let open_it = format!("let UDP port 4791 through from {source} to {host}");
        let was_unsent = self.device.counters().get("dropped_unsent") != Some(0);
        let at_roce_port = self.scout_for(ROUTERS_PATIENCE, UDP_PORT, SHORT)?;
        let is_told = !matches!(at_roce_port, Outcome::Silence | Outcome::NotSent);
        let elsewhere = if is_told { Outcome::Silence } else { self.scout(CLOSED_PORT, SHORT)? };
        Ok(match (at_roce_port, elsewhere) {
            // AF_XDP passes the output rules by.
            (Outcome::NotSent, _) if was_unsent => (
                Verdict::BlockedOutbound,
                format!("this host's firewall does not let RoCE out; {open_it}"),
            ),
            (Outcome::PortClosed(by), _) if by == host => (
                Verdict::NothingListens,
                format!(
                    "{host} is there, but its UDP port 4791 is closed, or a rule rejects it; start a \
                     program under `rfx run` there, or add an rxe device"
                ),
            ),
            (Outcome::PortClosed(by) | Outcome::Prohibited(by), _) => {
                (Verdict::Refused, format!("a firewall on {by} refuses RoCE; {open_it}"))
            }
            (Outcome::Unreachable(by), _) | (_, Outcome::Unreachable(by)) => (
                Verdict::NobodyThere,
                format!("router {by} cannot reach {host}; check its address, and that it is up"),
            ),
            (_, Outcome::PortClosed(by) | Outcome::Prohibited(by)) if by == host => (
                Verdict::Dropped,
                format!(
                    "{host} is there, but a firewall drops RoCE on the way there or back, or its device \
                     ignores it, as after NAT or under --allow; {open_it}, and back"
                ),
            ),
            _ => (
                Verdict::NoAnswer,
                format!(
                    "nothing answers from {host}; check that it is up, and {open_it}, and back"
                ),
            ),
        })
    }

    fn witnessed(&self) -> Option<Echo> {
        let mut datagram = [0; 512];
        let len = self.witness.recv(&mut datagram).ok()?.checked_sub(rfx_wire::ICRC_LEN)?;
        Echo::from_packet(&Packet::parse(&datagram[..len]).ok()?)
    }

    fn scout(&self, port: u16, len: u32) -> Result<Outcome, Failure> {
        self.scout_for(PATIENCE, port, len)
    }

    fn scout_for(&self, patience: Duration, port: u16, len: u32) -> Result<Outcome, Failure> {
        let scope = self.device.port().index;
        let at = |address, port| match address {
            IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, scope).into(),
            IpAddr::V4(_) => SocketAddr::new(address, port),
        };
        let outcome = scout::send(at(self.pinger.source(), 0), at(self.host, port), len, patience);
        Ok(outcome.map_err(|error| {
            format!("cannot send UDP to {}: {error}; check the route", self.host)
        })?)
    }
}
