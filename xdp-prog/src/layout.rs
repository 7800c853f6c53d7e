//! Where the fields that identify a RoCE frame lie. Offsets count from their own header.

/// RoCEv2's UDP destination port.
pub const ROCE_PORT: u16 = 4791;

pub const MAC_ADDRESSES_LEN: i16 = 12;
pub const ETHERTYPE_LEN: i16 = 2;
pub const ETHERTYPE_VLAN: u16 = 0x8100;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
pub const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const ETHERTYPE_ROCE_V1: u16 = 0x8915;
/// That of pause frames.
pub const ETHERTYPE_MAC_CONTROL: u16 = 0x8808;
pub const VLAN_TAG_LEN: i16 = 4;
pub const VLAN_ID_MASK: u16 = 0x0fff;

pub const IPV4_LEN: i16 = 20;
pub const IPV4_WITHOUT_OPTIONS: u8 = 0x45;
pub const IPV4_FRAGMENT: i16 = 6;
/// "More fragments" and the fragment offset.
pub const IPV4_FRAGMENT_MASK: u16 = 0x3fff;
pub const IPV4_PROTOCOL: i16 = 9;
pub const IPV4_DESTINATION: i16 = 16;

pub const IPV6_LEN: i16 = 40;
pub const IPV6_NEXT_HEADER: i16 = 6;
pub const IPV6_DESTINATION: i16 = 24;

/// In RoCEv1's GRH, which is laid out as an IPv6 header.
pub const PROTOCOL_BTH: u8 = 0x1b;
pub const PROTOCOL_UDP: u8 = 17;
pub const UDP_LEN: i16 = 8;
pub const UDP_DESTINATION: i16 = 2;

/// The bits of the opcode, which starts the BTH, that name the service.
pub const SERVICE_MASK: u8 = 0xe0;
pub const SERVICE_UD: u8 = 0x60;
/// A reserved byte and the destination QPN.
pub const BTH_DESTINATION: i16 = 4;
pub const QPN_MASK: u32 = 0xff_ffff;

/// A management datagram's class, counted from the BTH, and that of connection management.
pub const MANAGEMENT_CLASS: i16 = 21;
pub const CLASS_CM: u8 = 7;
