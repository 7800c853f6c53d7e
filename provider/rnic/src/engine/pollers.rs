//! Whether more of the process's threads are polling than they have cores between them.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rfx_link::PerProcess;
use rfx_link::sync::Mutex;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::sys;

/// The threads are counted anew in each period. It is long enough for the scheduler to run several.
const PERIOD_NANOS: u64 = 100_000_000;

static CENSUS: PerProcess<Mutex<Census>> = PerProcess::new();
static OUTNUMBER_CORES: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Census {
    period: u64,
    threads: u32,
    /// The cores that any of them may run on.
    cores: CpuSet,
    were_too_many: bool,
}

impl Census {
    /// Counts a thread. Returns whether they are too many, in this period or were so in the last.
    fn add(&mut self, period: u64, cores: &CpuSet) -> bool {
        if period > self.period {
            let were_too_many = period == self.period + 1 && self.are_too_many();
            *self = Self { period, were_too_many, ..Self::default() };
        }
        self.threads += 1;
        (0..CpuSet::MAX_CPU).filter(|&core| cores.is_set(core)).for_each(|it| self.cores.set(it));
        self.were_too_many || self.are_too_many()
    }

    fn are_too_many(&self) -> bool {
        self.threads > self.cores.count()
    }
}

/// Call it from a thread that is polling, which is thereby counted.
pub(super) fn outnumber_cores() -> bool {
    thread_local!(static COUNTED_IN: Cell<u64> = const { Cell::new(u64::MAX) });
    let period = sys::monotonic_nanos() / PERIOD_NANOS;
    if COUNTED_IN.replace(period) != period
        && let Ok(cores) = sched_getaffinity(None)
    {
        let mut census = CENSUS.get().lock();
        OUTNUMBER_CORES.store(census.add(period, &cores), Relaxed);
    }
    OUTNUMBER_CORES.load(Relaxed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(numbers: &[usize]) -> CpuSet {
        let mut set = CpuSet::new();
        numbers.iter().for_each(|&number| set.set(number));
        set
    }

    #[test]
    fn threads_are_too_many_only_while_they_have_to_share_cores() {
        let (mut census, both) = (Census::default(), cores(&[0, 1]));
        assert!((0..4).all(|core| !census.add(1, &cores(&[core]))));
        assert_eq!(
            [2, 2, 2, 3, 4].map(|period| census.add(period, &both)),
            [false, false, true, true, false]
        );
    }
}
