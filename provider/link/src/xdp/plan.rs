//! How packet memory is laid out, and how much of it each queue gets.

use crate::sys::Queues;
use crate::{ETHERNET_HEADER, MAX_FRAME, MAX_JUMBO_FRAME, MAX_TX_QUEUES, VLAN_TAG};

/// The kernel's unit of packet memory. No descriptor crosses from one chunk into the next.
pub const CHUNK: usize = 4096;
/// The kernel puts a received frame, or each part of one, this far into its chunk.
const HEADROOM: usize = 256;
pub const CHUNK_DATA: usize = CHUNK - HEADROOM;
/// How much of an outgoing frame that spans chunks goes into the first. In copy mode the kernel adds
/// some 400 bytes to that part, and a second page would have to be allocated and cleared for them.
const HEAD: usize = 3584;

/// For each queue, and twice as many if a frame can take several.
const RX_CHUNKS: usize = 2048;
const TX_BUFFERS: usize = 256;
const MIN_RX_CHUNKS: usize = 64;
const MIN_TX_BUFFERS: usize = 32;

/// With many queues, each is shrunk so that all fit this, as long as each keeps `AMPLE_RX_CHUNKS`.
const TARGET_BYTES: usize = 64 << 20;
const AMPLE_RX_CHUNKS: usize = 512;

/// In zero-copy, the kernel's caches can hold this many chunks beyond the NIC's ring.
const CACHED_CHUNKS: usize = 256;
/// Zero-copy is given up before the chunks for frames fall below this.
const MIN_ZERO_COPY_CHUNKS: usize = 256;

/// Where an outgoing frame starts in its buffer, on a link whose longest is `max_frame`.
pub fn tx_offset(max_frame: usize) -> usize {
    CHUNK - if max_frame > CHUNK_DATA { HEAD } else { CHUNK_DATA }
}

/// The size of a link. The counts of RX chunks and TX buffers are powers of two, as rings must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub queues: u32,
    /// How many of the queues also transmit.
    pub tx_queues: u32,
    /// For each queue.
    pub rx_chunks: usize,
    /// In zero-copy the host's own frames arrive in our chunks too. So each queue has these more than its RX
    /// ring can hold, and the NIC never runs out. There are none in copy mode.
    pub spare_chunks: usize,
    /// For each TX queue.
    pub tx_buffers: usize,
    /// Adjacent chunks that together hold one outgoing frame.
    pub buffer_chunks: usize,
}

impl Plan {
    /// The longest frame to make room for at this MTU, if frames can span several chunks.
    pub fn frame_room(mtu: u32) -> usize {
        match mtu as usize + ETHERNET_HEADER + VLAN_TAG {
            ..=CHUNK_DATA => CHUNK_DATA,
            longest => longest.clamp(MAX_FRAME, MAX_JUMBO_FRAME),
        }
    }

    pub fn needs_several_chunks(mtu: u32) -> bool {
        Self::frame_room(mtu) > CHUNK_DATA
    }

    /// `nic_ring` is how many buffers the NIC holds for each queue, if it may have zero-copy.
    ///
    /// `limit` is the locked-memory limit. All of a user's processes share it, and the memory of one that
    /// has ended is released late, so the plan takes half if it can.
    pub fn new(
        Queues { rx: queues, tx }: Queues,
        max_frame: usize,
        nic_ring: Option<usize>,
        limit: Option<usize>,
    ) -> Self {
        let rx_chunks = RX_CHUNKS * if max_frame > CHUNK_DATA { 2 } else { 1 };
        let buffer_chunks = (tx_offset(max_frame) + max_frame.max(MAX_FRAME)).div_ceil(CHUNK);
        let tx_queues = tx.min(queues).clamp(1, MAX_TX_QUEUES as u32);
        let spare_chunks = nic_ring.map_or(0, |ring| ring + CACHED_CHUNKS);
        let mut plan = Self {
            queues,
            tx_queues,
            rx_chunks,
            spare_chunks,
            tx_buffers: TX_BUFFERS,
            buffer_chunks,
        };
        while plan.bytes() > TARGET_BYTES && plan.rx_chunks > AMPLE_RX_CHUNKS {
            plan.rx_chunks /= 2;
        }
        while limit.is_some_and(|limit| plan.bytes() > limit / 2)
            && let Some(smaller) = plan.shrunk()
        {
            plan = smaller;
        }
        if nic_ring.is_some() && plan.spare_chunks == 0 {
            return Self::new(Queues { rx: queues, tx }, max_frame, None, limit);
        }
        plan
    }

    /// Halves whichever direction takes more memory, unless both are at their least. TX gives up
    /// queues before it gives up buffers, which a single thread needs too.
    pub fn shrunk(self) -> Option<Self> {
        let less_rx = if self.spare_chunks > 0 && self.rx_chunks <= MIN_ZERO_COPY_CHUNKS {
            Some(Self { spare_chunks: 0, ..self })
        } else {
            (self.rx_chunks > MIN_RX_CHUNKS)
                .then_some(Self { rx_chunks: self.rx_chunks / 2, ..self })
        };
        let less_tx = if self.tx_queues > 1 {
            Some(Self { tx_queues: self.tx_queues / 2, ..self })
        } else {
            (self.tx_buffers > MIN_TX_BUFFERS)
                .then_some(Self { tx_buffers: self.tx_buffers / 2, ..self })
        };
        less_tx.into_iter().chain(less_rx).min_by_key(Self::bytes)
    }

    /// How much memory the kernel locks.
    pub fn bytes(&self) -> usize {
        (0..self.queues)
            .map(|queue| (self.rx_chunks + self.spare_chunks + self.tx_chunks(queue)) * CHUNK)
            .sum()
    }

    pub fn tx_chunks(&self, queue: u32) -> usize {
        if queue < self.tx_queues { self.tx_buffers * self.buffer_chunks } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(queues: u32, max_frame: usize, limit: Option<usize>) -> Plan {
        Plan::new(Queues { rx: queues, tx: queues }, max_frame, None, limit)
    }

    #[test]
    fn each_sender_gets_a_queue_that_the_nic_has_while_memory_lasts() {
        let tx_queues =
            |rx, tx, limit| Plan::new(Queues { rx, tx }, MAX_FRAME, None, limit).tx_queues;
        assert_eq!(
            [(4, 1), (2, 4), (4, 4), (64, 64)].map(|(rx, tx)| tx_queues(rx, tx, None)),
            [1, 2, 4, 8]
        );
        assert_eq!(tx_queues(8, 8, Some(0)), 1);
    }

    #[test]
    fn one_queue_holds_2048_frames_of_any_path_mtu() {
        assert_eq!(plan(1, CHUNK_DATA, None).rx_chunks, 2048);
        assert_eq!(plan(1, MAX_FRAME, None).rx_chunks, 4096);
    }

    #[test]
    fn only_a_jumbo_mtu_pays_for_jumbo_frames() {
        let mebibytes = |max_frame| plan(1, max_frame, None).bytes() >> 20;
        assert_eq!([CHUNK_DATA, MAX_FRAME, MAX_JUMBO_FRAME].map(mebibytes), [10, 18, 19]);
    }

    #[test]
    fn many_queues_get_less_each() {
        assert!(plan(16, MAX_FRAME, None).bytes() <= TARGET_BYTES);
        assert_eq!(plan(128, MAX_FRAME, None).rx_chunks, AMPLE_RX_CHUNKS);
    }

    #[test]
    fn two_links_fit_the_usual_limit() {
        for queues in [1, 4, 8] {
            assert!(plan(queues, MAX_FRAME, Some(8 << 20)).bytes() <= 4 << 20);
        }
    }

    #[test]
    fn zero_copy_has_all_its_spare_chunks_or_is_given_up() {
        let spare =
            |limit| Plan::new(Queues { rx: 4, tx: 4 }, CHUNK_DATA, Some(2048), limit).spare_chunks;
        assert_eq!([None, Some(100 << 20), Some(8 << 20)].map(spare), [2304, 2304, 0]);
    }

    #[test]
    fn shrinking_has_a_floor() {
        let least = plan(1, MAX_FRAME, Some(0));
        assert_eq!(
            least,
            Plan {
                queues: 1,
                tx_queues: 1,
                rx_chunks: MIN_RX_CHUNKS,
                spare_chunks: 0,
                tx_buffers: MIN_TX_BUFFERS,
                buffer_chunks: 2
            }
        );
        assert_eq!(least.shrunk(), None);
    }
}
