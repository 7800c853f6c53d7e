//! The communication manager's datagrams, which travel to and from QP1.

mod field;
mod ip;
mod message;

pub use self::field::Opaque;
pub use self::ip::{IpHeader, PortSpace};
pub use self::message::{Drep, Dreq, Message, Mra, Rej, Rep, Req, Rtu, SidrRep, SidrReq};
use crate::{Bth, Deth, Error, Headers, Mtu, Opcode, Operation, Packet, Psn, Qpn, Service};

/// The queue pair that management datagrams use, and its Q_Key.
pub const QPN: Qpn = Qpn::new(1);
pub const QKEY: u32 = 0x8001_0000;

const OPCODE: Opcode = Opcode::new(Service::Ud, Operation::SendOnly);
/// Base version 1, the CM's class in its version 2, and the method Send.
const PREFIX: [u8; 4] = [1, 7, 2, 3];

/// Which message an MRA or a REJ answers.
pub mod subject {
    pub const REQ: u8 = 0;
    pub const REP: u8 = 1;
    pub const OTHER: u8 = 2;
}

/// Why a REJ was sent.
pub mod reason {
    pub const TIMEOUT: u16 = 4;
    pub const INVALID_COMMUNICATION_ID: u16 = 6;
    pub const INVALID_SERVICE_ID: u16 = 8;
    pub const INVALID_TRANSPORT: u16 = 9;
    pub const STALE_CONNECTION: u16 = 10;
    pub const INVALID_MTU: u16 = 26;
    pub const CONSUMER: u16 = 28;
    pub const VENDOR_OPTION: u16 = 35;
}

/// How a SIDR REP answers.
pub mod status {
    pub const FOUND: u8 = 0;
    pub const UNSUPPORTED: u8 = 1;
    pub const REJECTED: u8 = 2;
}

/// A management datagram of the CM's class.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Datagram {
    pub transaction: u64,
    /// The attribute modifier, which carries a vendor's enhanced connection options.
    pub modifier: u32,
    pub message: Message,
}

impl Datagram {
    pub const LEN: usize = 256;
    /// With the BTH and the DETH.
    pub const PACKET_LEN: usize = Bth::LEN + 8 + Self::LEN;

    /// Whether a packet's payload claims to be of the CM's class.
    pub fn is_in(packet: &Packet) -> bool {
        packet.payload.starts_with(&PREFIX[..2])
    }

    /// Takes the datagram out of a packet for QP1.
    pub fn from_packet(Packet { headers, payload }: &Packet) -> Result<Self, Error> {
        if headers.bth.opcode != OPCODE || headers.deth.is_none_or(|deth| deth.qkey != QKEY) {
            return Err(Error::Malformed);
        }
        Self::parse(payload)
    }

    /// Writes a packet for QP1 at the start of `buffer`, and returns its length.
    pub fn emit_packet(&self, psn: Psn, buffer: &mut [u8]) -> usize {
        let deth = Some(Deth { qkey: QKEY, source_qp: QPN });
        let headers = Headers { deth, ..Bth::new(OPCODE, QPN, psn).into() };
        Packet { headers, payload: &self.encode() }.emit(buffer)
    }

    /// Reserved bits are ignored. Path migration's messages are refused, like any unknown one.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let fields = || {
            let (&prefix, rest) = bytes.split_first_chunk::<4>()?;
            let (_status, rest) = rest.split_first_chunk::<4>()?;
            let (&transaction, rest) = rest.split_first_chunk()?;
            let (&[high, low, _, _], rest) = rest.split_first_chunk()?;
            let (&modifier, rest) = rest.split_first_chunk()?;
            Some((prefix, transaction, [high, low], modifier, rest.first_chunk()?))
        };
        let (prefix, transaction, attribute, modifier, data) = fields().ok_or(Error::Truncated)?;
        let message = Message::decode(u16::from_be_bytes(attribute), data);
        Ok(Self {
            transaction: u64::from_be_bytes(transaction),
            modifier: u32::from_be_bytes(modifier),
            message: message.filter(|_| prefix == PREFIX).ok_or(Error::Malformed)?,
        })
    }

    pub fn encode(&self) -> [u8; Self::LEN] {
        let (mut bytes, mut data) = ([0; Self::LEN], [0; _]);
        let attribute = self.message.encode(&mut data);
        bytes[..4].copy_from_slice(&PREFIX);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&attribute.to_be_bytes());
        bytes[20..24].copy_from_slice(&self.modifier.to_be_bytes());
        bytes[24..].copy_from_slice(&data);
        bytes
    }
}

/// Each connected service, with its basic and extended code.
const TRANSPORTS: [(Service, (u8, u8)); 3] =
    [(Service::Rc, (0, 0)), (Service::Uc, (1, 0)), (Service::Xrc, (3, 1))];

impl Req {
    /// A request for `transport`, with nothing else set. `None` for a datagram service.
    pub fn for_transport(transport: Service) -> Option<Self> {
        let (_, (basic, extended)) = TRANSPORTS.into_iter().find(|(s, _)| *s == transport)?;
        Some(Self { basic_transport: basic, extended_transport: extended, ..Self::default() })
    }

    pub fn transport(&self) -> Option<Service> {
        let extended = if self.basic_transport == 3 { self.extended_transport } else { 0 };
        let found = TRANSPORTS.iter().find(|(_, codes)| *codes == (self.basic_transport, extended));
        found.map(|(service, _)| *service)
    }

    pub fn path_mtu(&self) -> Option<Mtu> {
        Mtu::ALL.into_iter().find(|&mtu| mtu as u8 == self.mtu)
    }
}

impl Rej {
    /// Names the largest path MTU that its sender takes, for [`reason::INVALID_MTU`].
    pub fn set_largest_mtu(&mut self, mtu: Mtu) {
        (self.detail_len, self.detail.0[0]) = (1, (mtu as u8) << 4);
    }

    /// That MTU, if it names one. The code is taken from either half of its byte.
    pub fn largest_mtu(&self) -> Option<Mtu> {
        let byte = (self.detail_len > 0).then_some(self.detail.0[0])?;
        Mtu::ALL.into_iter().find(|&mtu| [byte >> 4, byte].contains(&(mtu as u8)))
    }
}

impl Rep {
    /// The sender's queue pair, in a connection of this transport.
    pub fn queue_pair(&self, transport: Service) -> Qpn {
        if transport == Service::Xrc { self.xrc_qpn } else { self.qpn }
    }
}
