//! Suggests why every ICRC of a capture is bad. No network does that, so the capture is at fault.

use rfx_wire::{Encloser, ICRC_LEN, Ip, Restamper};

use super::frame::Roce;

/// How many frames are examined. Each costs a search of two 16-bit fields.
const EXAMINED: usize = 4;

const BLANK: &str = "the field is blank, as where a frame is recorded before the NIC fills it in, \
    or a tool masks payloads";
const SWAPPED: &str = "its bytes are in reverse order, so the sender or the dump tool swaps them";
const FLAG: &str = "it fits the opposite DF flag, so something on the way rewrites that";
const ID: &str = "it fits another IPv4 ID, so something on the way rewrites that, or the sender \
    does not know which ID its kernel writes";
const PORT: &str = "it fits another UDP source port, so a NAT or a load balancer rewrites that";
const UNKNOWN: &str = "likely a NAT, an anonymiser or a replay tool rewrote addresses or payloads, \
    or a switch wrote its timestamp over the end of each frame";

#[derive(Debug, Default)]
pub struct Icrcs {
    any_good: bool,
    causes: Vec<&'static str>,
}

impl Icrcs {
    pub fn take(&mut self, roce: &Roce, matches: bool, scratch: &mut Vec<u8>) {
        self.any_good |= matches;
        if !self.any_good && self.causes.len() < EXAMINED {
            self.causes.push(cause(roce, scratch).unwrap_or(UNKNOWN));
        }
    }

    /// One bad frame alone may well have been damaged on the way.
    pub fn suggestion(&self) -> Option<String> {
        let [first, others @ ..] = &self.causes[..] else { return None };
        let cause = if others.iter().all(|other| other == first) { first } else { UNKNOWN };
        (!self.any_good && !others.is_empty())
            .then(|| format!("every ICRC is bad: {cause}; --ignore-icrc reads the frames anyway"))
    }
}

fn cause(roce: &Roce, scratch: &mut Vec<u8>) -> Option<&'static str> {
    let [found, right] = roce.icrcs(scratch)?;
    if found == [0; ICRC_LEN] || found == [0xff; ICRC_LEN] {
        return Some(BLANK);
    }
    if u32::from_be_bytes(found) == u32::from_le_bytes(right) {
        return Some(SWAPPED);
    }
    let mut other = *roce;
    if let Ip::V4 { dont_fragment, .. } = &mut other.way.ip {
        *dont_fragment ^= true;
    }
    if other.icrc_matches(scratch)? {
        return Some(FLAG);
    }
    let len = Some(roce.bytes.len()).filter(|&len| len <= Encloser::MAX_PAYLOAD)?;
    let fits = |field: Restamper| {
        (1..=u16::MAX).any(|bits| {
            let mut icrc = right;
            field.flip(&mut icrc, bits);
            icrc == found
        })
    };
    if matches!(roce.way.ip, Ip::V4 { .. }) && fits(Restamper::of_id(len)) {
        return Some(ID);
    }
    (roce.way.source_port.is_some() && fits(Restamper::of_source_port(len))).then_some(PORT)
}
