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
pub const MANAGEMENT_QP: u32 = 1;

/// Where a management datagram starts, behind the BTH and the DETH. The offsets below count from the
/// BTH too.
const MAD: i16 = 20;
pub const MANAGEMENT_CLASS: i16 = MAD + 1;
pub const MANAGEMENT_ATTRIBUTE: i16 = MAD + 16;
/// That of an echo, in rfx's own class.
pub const ATTRIBUTE_ECHO: u16 = 0x0011;
pub const CLASS_CM: u8 = 7;
pub const CM_REQ: u32 = 0x10;
pub const CM_SIDR_REQ: u32 = 0x17;
pub const CM_SIDR_REP: u32 = 0x18;
/// The sender's and the receiver's ID of an exchange. A SIDR REP has the receiver's first.
pub const CM_LOCAL_ID: i16 = MAD + 24;
pub const CM_REMOTE_ID: i16 = MAD + 28;

/// Some bits of a big-endian word, and the value that they must have.
pub struct Pattern {
    pub offset: i16,
    pub mask: u32,
    pub value: u32,
}

/// What makes a packet a hello. That goes to QP1, but is for one queue pair, which its payload names.
/// A keep-alive matches too, and has communication IDs there, which lie in the same slots.
pub const HELLO: [Pattern; 5] = [
    // A UD SEND Only.
    Pattern { offset: 0, mask: 0xff00_0000, value: 0x6400_0000 },
    Pattern { offset: BTH_DESTINATION, mask: QPN_MASK, value: MANAGEMENT_QP },
    // The base version, the vendor class, and the method Get or GetResp.
    Pattern { offset: MAD, mask: 0xffff_007f, value: 0x014e_0001 },
    // The attribute, and then the OUI.
    Pattern { offset: MAD + 16, mask: 0xfffd_0000, value: 0x0010_0000 },
    Pattern { offset: MAD + 36, mask: 0x00ff_ffff, value: 0x0002_7266 },
];
/// The method and the status. With its top bit set and a status other than zero, the hello is a
/// refusal: an ask that came back unchanged, and so is for the queue pair that it is from.
pub const HELLO_OUTCOME: i16 = MAD + 2;
pub const HELLO_OUTCOME_MASK: u32 = 0x0080_ffff;
/// The outcome of an answer. Only that of a refusal is greater.
pub const HELLO_ANSWER: u32 = 0x0080_0000;
pub const HELLO_FROM: i16 = MAD + 40;
pub const HELLO_TO: i16 = MAD + 44;
/// How much of a hello must be there for it to be steered.
pub const HELLO_STEERED_LEN: i16 = HELLO_TO + 4;
