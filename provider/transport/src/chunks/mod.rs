//! Large UC transfers, in chunks that arrive or are sent again one by one.
//!
//! Both sides speak in bitmaps: bit `i % 8` of byte `i / 8` is set if chunk `i` has arrived.

mod coverage;
mod selection;

pub use self::coverage::Coverage;
pub use self::selection::Selection;
use crate::limits::MAX_MESSAGE;

/// Chunks are multiples of the largest path MTU, so that no packet of ours straddles two.
const PAGE: u32 = 4096;

/// Returns how many chunks the transfer has.
fn count(len: u32, chunk_size: u32) -> Result<u32, &'static str> {
    if chunk_size == 0 || !chunk_size.is_multiple_of(PAGE) {
        return Err("a chunk's size must be a positive multiple of 4096");
    }
    if !(1..=MAX_MESSAGE).contains(&len) {
        return Err("a transfer must be from 1 byte to 2 GiB long");
    }
    Ok(len.div_ceil(chunk_size))
}
