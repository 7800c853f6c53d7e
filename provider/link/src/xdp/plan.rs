//! How packet memory is laid out, and how much of it each queue gets.

use crate::MAX_FRAME;

/// The kernel's unit of packet memory. No descriptor crosses from one chunk into the next.
pub const CHUNK: usize = 4096;
/// Data starts this far into its chunk: the kernel insists on that for RX, and xsk-rs for TX.
pub const HEADROOM: usize = 256;
pub const CHUNK_DATA: usize = CHUNK - HEADROOM;
/// Adjacent chunks that together hold one outgoing frame.
pub const SLOT_CHUNKS: usize = MAX_FRAME.div_ceil(CHUNK_DATA);

const RX_FRAMES: usize = 2048;
const TX_SLOTS: usize = 256;
const MIN_RX_CHUNKS: usize = 64;
const MIN_TX_SLOTS: usize = 32;

/// What many queues are shrunk to fit, as long as each keeps `AMPLE_RX_CHUNKS`.
const SENSIBLE_BYTES: usize = 64 << 20;
const AMPLE_RX_CHUNKS: usize = 512;

/// The size of a link. Both counts are powers of two, as rings must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub queues: u32,
    /// For each queue.
    pub rx_chunks: usize,
    pub tx_slots: usize,
}

impl Plan {
    /// `limit` is the locked-memory limit. All of a user's processes share it, and a predecessor's
    /// memory is released late, so the plan takes half if it can.
    pub fn new(queues: u32, multi_buffer: bool, limit: Option<usize>) -> Self {
        let rx_chunks = RX_FRAMES * if multi_buffer { SLOT_CHUNKS } else { 1 };
        let mut plan = Self { queues, rx_chunks, tx_slots: TX_SLOTS };
        while plan.bytes() > SENSIBLE_BYTES && plan.rx_chunks > AMPLE_RX_CHUNKS {
            plan.rx_chunks /= 2;
        }
        while limit.is_some_and(|limit| plan.bytes() > limit / 2)
            && let Some(smaller) = plan.shrunk()
        {
            plan = smaller;
        }
        plan
    }

    /// Halves whichever direction takes more memory, unless both are at their least.
    pub fn shrunk(self) -> Option<Self> {
        let less_rx = (self.rx_chunks > MIN_RX_CHUNKS)
            .then_some(Self { rx_chunks: self.rx_chunks / 2, ..self });
        let less_tx =
            (self.tx_slots > MIN_TX_SLOTS).then_some(Self { tx_slots: self.tx_slots / 2, ..self });
        less_tx.into_iter().chain(less_rx).min_by_key(Self::bytes)
    }

    /// How much memory the kernel locks.
    pub fn bytes(&self) -> usize {
        (self.queues as usize * self.rx_chunks + self.tx_slots * SLOT_CHUNKS) * CHUNK
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_queue_holds_2048_frames_of_any_size() {
        assert_eq!(Plan::new(1, false, None).rx_chunks, 2048);
        assert_eq!(Plan::new(1, true, None).rx_chunks, 4096);
    }

    #[test]
    fn many_queues_get_less_each() {
        assert!(Plan::new(16, true, None).bytes() <= SENSIBLE_BYTES);
        assert_eq!(Plan::new(128, true, None).rx_chunks, AMPLE_RX_CHUNKS);
    }

    #[test]
    fn two_links_fit_the_usual_limit() {
        for queues in [1, 4, 8] {
            assert!(Plan::new(queues, true, Some(8 << 20)).bytes() <= 4 << 20);
        }
    }

    #[test]
    fn shrinking_has_a_floor() {
        let least = Plan::new(1, true, Some(0));
        assert_eq!(least, Plan { queues: 1, rx_chunks: MIN_RX_CHUNKS, tx_slots: MIN_TX_SLOTS });
        assert_eq!(least.shrunk(), None);
    }
}
