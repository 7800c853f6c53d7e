//! Asking another host for an echo, for `rfx ping`.

use std::net::IpAddr;
use std::time::Duration;

use rfx_wire::cm::QPN;
use rfx_wire::{Echo, Mtu};

use crate::control::echo;
use crate::network::AddressVector;
use crate::port::{datagram_len, gid_of};
use crate::{Address, Device, Error, sys};

/// The way from a device to another host's QP1. One of a device's may be in use at a time.
#[doc(hidden)]
#[derive(Debug)]
pub struct Pinger {
    device: Device,
    av: AddressVector,
    witness_port: u16,
}

impl Pinger {
    /// Waits for the next hop. An rfx device sends a copy of each reply to UDP port `witness_port`.
    pub fn new(device: &Device, peer: IpAddr, witness_port: u16) -> Result<Self, Error> {
        let (port, gid) = (device.nic().port(), gid_of(peer));
        let index = port.gid_towards(gid).ok_or_else(|| {
            let interface = &port.interface;
            Error::invalid(format!("{interface:?} has no address that reaches {peer}; add one, or choose another interface"))
        })?;
        let av = device.nic().network.resolve(&Address::new(gid, index), QPN, QPN)?;
        Ok(Self { device: device.clone(), av, witness_port })
    }

    pub fn source(&self) -> IpAddr {
        self.av.envelope.ip.source()
    }

    /// The length of the longest IP datagram of this path MTU.
    pub fn datagram_len(&self, mtu: Mtu) -> u32 {
        datagram_len(self.source(), mtu)
    }

    /// Returns the reply and the round trip, if one comes in time.
    ///
    /// With a `path_mtu`, the request is as long as the longest packet of that. Only rfx may be sent
    /// those, since they are too long for the receives of any other QP1.
    pub fn ask(&self, path_mtu: Option<Mtu>, patience: Duration) -> Option<(Echo, Duration)> {
        let (ip, device) = (&self.av.envelope.ip, &self.device);
        let transaction = u64::from(sys::random()) << 32 | u64::from(sys::random());
        let request = Echo::request(
            transaction,
            gid_of(ip.source()),
            gid_of(ip.destination()),
            self.witness_port,
        );
        let (len, sent) = (path_mtu.map_or(Echo::LEN, echo::payload_len), device.nic().now());
        let replies = device.engine().echoes.ask(device.nic(), &self.av, &request, len);
        replies.recv_timeout(patience).ok().map(|(reply, at)| (reply, at - sent))
    }
}
