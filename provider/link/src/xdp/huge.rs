//! Whether packet memory can have huge pages, which spare the TLB and a NIC's IOMMU.

use super::plan::CHUNK;
use crate::descriptors::read_file;

const PAGE_KIB: usize = 2048;
const PAGE_CHUNKS: usize = (PAGE_KIB << 10) / CHUNK;

/// `chunks` rounded up to whole huge pages, if the machine has reserved enough that nobody uses.
pub fn rounded(chunks: usize) -> Option<usize> {
    rounded_by(&read_file("/proc/meminfo").ok()?, chunks)
}

fn rounded_by(meminfo: &str, chunks: usize) -> Option<usize> {
    let field = |name: &str| -> Option<usize> {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.split_whitespace().next()?.parse().ok()
    };
    let spare = field("HugePages_Free:")?.saturating_sub(field("HugePages_Rsvd:")?);
    // Less than a page was cut down to fit a limit, and larger pages would be mostly waste.
    let suits = chunks >= PAGE_CHUNKS && field("Hugepagesize:")? == PAGE_KIB;
    let pages = chunks.div_ceil(PAGE_CHUNKS);
    (suits && pages <= spare).then_some(pages * PAGE_CHUNKS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_spare_pages_of_2_mib_are_taken() {
        let meminfo = |free, promised, size| {
            format!("HugePages_Free: {free}\nHugePages_Rsvd: {promised}\nHugepagesize: {size} kB\n")
        };
        assert_eq!(rounded_by(&meminfo(10, 0, 2048), 4864), Some(5120));
        assert_eq!(rounded_by(&meminfo(10, 1, 2048), 4864), None);
        assert_eq!(rounded_by(&meminfo(10, 0, 1 << 20), 4864), None);
        assert_eq!(rounded_by(&meminfo(10, 0, 2048), 128), None);
        assert_eq!(rounded_by("", 4864), None);
    }
}
