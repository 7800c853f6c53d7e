//! What rfx's own management datagrams share: their class, and the header that names it.

use crate::cm::{QKEY, QPN};
use crate::header::{get, put};
use crate::{Bth, Deth, Headers, Opcode, Operation, Packet, Psn, Service};

pub const LEN: usize = 256;
const OPCODE: Opcode = Opcode::new(Service::Ud, Operation::SendOnly);
/// Base version 1, a vendor class of the range that has OUIs, and the class's version.
const PREFIX: [u8; 3] = [1, 0x4e, 1];
/// Locally administered, so it is no vendor's.
const OUI: [u8; 3] = [0x02, 0x72, 0x66];
const GET: u8 = 0x01;
const GET_RESPONSE: u8 = 0x81;
/// The status with which Linux returns a Get that no agent takes.
const UNSUPPORTED: u16 = 0x000c;

#[derive(Clone, Copy)]
pub enum Method {
    Get,
    Response,
    /// A response whose status is not 0.
    Unsupported,
}

/// The method and the bytes of a datagram that has this attribute.
pub fn parse<'a>(packet: &Packet<'a>, attribute: u16) -> Option<(Method, &'a [u8; LEN])> {
    let (headers, bytes) = (&packet.headers, packet.payload.first_chunk::<LEN>()?);
    let is_ours = (headers.bth.opcode, headers.bth.dest_qp) == (OPCODE, QPN)
        && headers.deth?.qkey == QKEY
        && bytes.starts_with(&PREFIX)
        && bytes[16..18] == attribute.to_be_bytes()
        && bytes[37..40] == OUI;
    let method = match (bytes[3], get::<u16, 2>(bytes, 4)) {
        (GET, _) => Method::Get,
        (GET_RESPONSE, 0) => Method::Response,
        (GET_RESPONSE, _) => Method::Unsupported,
        _ => return None,
    };
    is_ours.then_some((method, bytes))
}

/// Starts a packet for QP1 in `buffer`. Returns its length, and its payload, which is zeros but for the header.
pub fn emit(
    method: Method,
    attribute: u16,
    payload_len: usize,
    buffer: &mut [u8],
) -> (usize, &mut [u8]) {
    let deth = Some(Deth { qkey: QKEY, source_qp: QPN });
    let headers = Headers { deth, ..Bth::new(OPCODE, QPN, Psn::default()).into() };
    let (len, bytes) = headers.emit(payload_len, buffer);
    let (method, status) = match method {
        Method::Get => (GET, 0),
        Method::Response => (GET_RESPONSE, 0),
        Method::Unsupported => (GET_RESPONSE, UNSUPPORTED),
    };
    bytes.fill(0);
    bytes[..3].copy_from_slice(&PREFIX);
    bytes[3] = method;
    put(bytes, 4, status);
    put(bytes, 16, attribute);
    bytes[37..40].copy_from_slice(&OUI);
    (len, bytes)
}
