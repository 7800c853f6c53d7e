//! The frames with which a switch asks its neighbour to stop sending: IEEE 802.3, annexes 31B and 31D.

const DESTINATION: [u8; 6] = [0x01, 0x80, 0xc2, 0x00, 0x00, 0x01];

/// A priority flow control (PFC) frame, or a plain pause frame, which covers every priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pause {
    /// For each priority that it names, how many quanta to wait. Zero ends a pause.
    pub quanta: [Option<u16>; 8],
}

impl Pause {
    /// A quantum is the time that this many bits take on the link.
    pub const QUANTUM_BITS: u64 = 512;

    pub fn parse(frame: &[u8]) -> Option<Self> {
        let (words, _) = frame.strip_prefix(&DESTINATION)?.get(6..)?.as_chunks();
        let quanta = match *words {
            [[0x88, 0x08], [0x00, 0x01], time, ..] => [Some(u16::from_be_bytes(time)); 8],
            [[0x88, 0x08], [0x01, 0x01], [_, named], ref times @ ..] => {
                let times: &[_; 8] = times.first_chunk()?;
                core::array::from_fn(|priority| {
                    (named >> priority & 1 == 1).then(|| u16::from_be_bytes(times[priority]))
                })
            }
            _ => return None,
        };
        Some(Self { quanta })
    }
}
