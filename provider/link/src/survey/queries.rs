//! Questions for the kernel's `netdev` and `ethtool` netlink families. Either
//! may be absent, so a missing answer is not an error.

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_GENERIC;

/// What the driver says that it can do itself.
#[derive(Clone, Copy, Debug)]
pub struct XdpSupport {
    pub native: bool,
    pub zero_copy: bool,
    /// It takes frames that span several buffers.
    pub fragments: bool,
}

/// As `ethtool -l` shows them under "Combined".
#[derive(Clone, Copy, Debug)]
pub struct Channels {
    pub used: u32,
    pub most: u32,
}

pub fn xdp_support(interface: u32) -> Option<XdpSupport> {
    const DEV_GET: u8 = 1;
    const FEATURES: u16 = 3;
    let reply = generic("netdev", DEV_GET, &attribute(1, &interface.to_ne_bytes()))?;
    let features = u64::from_ne_bytes(find(&reply, FEATURES)?);
    let has = |bit: u32| features & 1 << bit != 0;
    Some(XdpSupport { native: has(0) && has(1), zero_copy: has(3), fragments: has(5) })
}

pub fn channels(interface: u32) -> Option<Channels> {
    const CHANNELS_GET: u8 = 17;
    const COMBINED_MAX: u16 = 5;
    const COMBINED_COUNT: u16 = 9;
    let reply = ethtool(CHANNELS_GET, interface)?;
    let number = |kind| find(&reply, kind).map(u32::from_ne_bytes);
    Some(Channels { used: number(COMBINED_COUNT)?, most: number(COMBINED_MAX)? })
}

/// The offloads that are on, by the kernel's names for them.
pub fn offloads(interface: u32) -> Vec<String> {
    const FEATURES_GET: u8 = 11;
    const ACTIVE: u16 = 4;
    const BITS: u16 = 3;
    const NAME: u16 = 2;
    let bits = ethtool(FEATURES_GET, interface)
        .and_then(|reply| find::<Vec<u8>>(&find::<Vec<u8>>(&reply, ACTIVE)?, BITS))
        .unwrap_or_default();
    let bits = NlasIterator::new(&bits[..]).map_while(Result::ok);
    let names = bits.filter_map(|bit| find::<Vec<u8>>(bit.value(), NAME));
    names.map(|name| String::from_utf8_lossy(&name).trim_end_matches('\0').into()).collect()
}

fn ethtool(command: u8, interface: u32) -> Option<Vec<u8>> {
    const NESTED_HEADER: u16 = 0x8001;
    generic("ethtool", command, &attribute(NESTED_HEADER, &attribute(1, &interface.to_ne_bytes())))
}

/// Returns the attributes of the reply.
fn generic(family: &str, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
    const CONTROLLER: u16 = 0x10;
    const GET_FAMILY: u8 = 3;
    let found = call(CONTROLLER, GET_FAMILY, &attribute(2, format!("{family}\0").as_bytes()))?;
    call(u16::from_ne_bytes(find(&found, 1)?), command, attributes)
}

fn call(family: u16, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
    let socket = Socket::new(NETLINK_GENERIC).ok()?;
    let len = (20 + attributes.len() as u32).to_ne_bytes();
    let header = [&len[..], &family.to_ne_bytes(), &NLM_F_REQUEST.to_ne_bytes(), &[0; 8]].concat();
    socket.send(&[&header[..], &[command, 1, 0, 0], attributes].concat(), 0).ok()?;
    let (datagram, _) = socket.recv_from_full().ok()?;
    let reply = NetlinkBuffer::new_checked(&datagram[..]).ok()?;
    reply.payload().get(4..).filter(|_| reply.message_type() == family).map(Vec::from)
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
