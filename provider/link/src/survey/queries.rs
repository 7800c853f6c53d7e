//! Questions for the kernel's `netdev` and `ethtool` netlink families. Either
//! may be absent, so a missing answer is not an error.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

use crate::{Private, sys};

/// What the driver says that it can do itself.
#[derive(Clone, Copy, Debug)]
pub struct XdpSupport {
    pub native: bool,
    pub zero_copy: bool,
    /// It takes frames that span several buffers: natively, and in zero-copy.
    pub fragments: bool,
    pub zero_copy_fragments: bool,
}

/// As `ethtool -l` shows them under "Combined", or else under "RX".
#[derive(Clone, Copy, Debug)]
pub struct Channels {
    pub used: u32,
    pub most: u32,
    pub are_combined: bool,
}

/// Asks about one interface, in the network namespace where it was made.
pub struct Queries {
    socket: Option<Private<Socket>>,
    interface: u32,
}

const NESTED: u16 = 0x8000;
/// The parts of a set of bits.
const BITS: u16 = 3;
const BIT: u16 = 1;
const BIT_NAME: u16 = 2;
const BIT_IS_SET: u16 = 3;

impl Queries {
    pub fn about(interface: u32) -> Self {
        Self { socket: Private::open(|| Socket::new(NETLINK_GENERIC)).ok(), interface }
    }

    pub fn xdp_support(&self) -> Option<XdpSupport> {
        const DEV_GET: u8 = 1;
        const FEATURES: u16 = 3;
        const ZERO_COPY_SEGMENTS: u16 = 4;
        let reply =
            self.generic("netdev", DEV_GET, &attribute(1, &self.interface.to_ne_bytes()))?;
        let features = u64::from_ne_bytes(find(&reply, FEATURES)?);
        let has = |bit: u32| features & 1 << bit != 0;
        Some(XdpSupport {
            native: has(0) && has(1),
            zero_copy: has(3),
            fragments: has(5),
            zero_copy_fragments: find(&reply, ZERO_COPY_SEGMENTS).map(u32::from_ne_bytes) > Some(1)
                // Before, a frame that half fitted a full RX ring left its first buffer with two owners.
                && sys::kernel_is_at_least(7, 0),
        })
    }

    pub fn channels(&self) -> Option<Channels> {
        const CHANNELS_GET: u8 = 17;
        const RX: [u16; 2] = [6, 2];
        const COMBINED: [u16; 2] = [9, 5];
        let reply = self.ethtool(CHANNELS_GET, &[])?;
        let number = |kind| find(&reply, kind).map(u32::from_ne_bytes);
        let of = |[count, max]: [u16; 2], are_combined| {
            Some(Channels { used: number(count)?, most: number(max)?, are_combined })
        };
        of(COMBINED, true).or_else(|| of(RX, false))
    }

    /// The offloads that are on, by the kernel's names for them.
    pub fn offloads(&self) -> Vec<String> {
        const FEATURES_GET: u8 = 11;
        const ACTIVE: u16 = 4;
        let bits = (self.ethtool(FEATURES_GET, &[]))
            .and_then(|reply| find::<Vec<u8>>(&find::<Vec<u8>>(&reply, ACTIVE)?, BITS))
            .unwrap_or_default();
        let bits = NlasIterator::new(&bits[..]).map_while(Result::ok);
        let names = bits.filter_map(|bit| find::<Vec<u8>>(bit.value(), BIT_NAME));
        names.map(|name| String::from_utf8_lossy(&name).trim_end_matches('\0').into()).collect()
    }

    pub fn turn_on(&self, offload: &str) {
        const FEATURES_SET: u8 = 12;
        const WANTED: u16 = 3;
        let name = attribute(BIT_NAME, format!("{offload}\0").as_bytes());
        let bit = attribute(NESTED | BIT, &[name, attribute(BIT_IS_SET, &[])].concat());
        self.ethtool(FEATURES_SET, &attribute(NESTED | WANTED, &attribute(NESTED | BITS, &bit)));
    }

    fn ethtool(&self, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
        let header = attribute(NESTED | 1, &attribute(1, &self.interface.to_ne_bytes()));
        self.generic("ethtool", command, &[&header, attributes].concat())
    }

    /// Returns the attributes of the reply.
    fn generic(&self, family: &str, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
        const CONTROLLER: u16 = 0x10;
        const GET_FAMILY: u8 = 3;
        let name = attribute(2, format!("{family}\0").as_bytes());
        let found = self.call(CONTROLLER, GET_FAMILY, &name)?;
        self.call(u16::from_ne_bytes(find(&found, 1)?), command, attributes)
    }

    fn call(&self, family: u16, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
        let socket = self.socket.as_ref()?.own()?;
        let len = (20 + attributes.len() as u32).to_ne_bytes();
        let header =
            [&len[..], &family.to_ne_bytes(), &NLM_F_REQUEST.to_ne_bytes(), &[0; 8]].concat();
        socket.send(&[&header[..], &[command, 1, 0, 0], attributes].concat(), 0).ok()?;
        // The kernel has answered by now, if it is going to.
        socket.set_non_blocking(true).ok()?;
        let (datagram, _) = socket.recv_from_full().ok()?;
        let reply = NetlinkBuffer::new_checked(&datagram[..]).ok()?;
        reply.payload().get(4..).filter(|_| reply.message_type() == family).map(Vec::from)
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = 4 + value.len();
    let padding = &[0; 3][..len.next_multiple_of(4) - len];
    [&(len as u16).to_ne_bytes(), &kind.to_ne_bytes(), value, padding].concat()
}

fn find<T: for<'a> TryFrom<&'a [u8]>>(attributes: &[u8], kind: u16) -> Option<T> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    attributes.find(|attribute| attribute.kind() == kind)?.value().try_into().ok()
}
