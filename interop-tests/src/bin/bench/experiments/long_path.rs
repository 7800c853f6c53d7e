//! Large WRITEs over a path that holds megabytes.

use std::time::Duration;

use rfx_interop::DelayLine;
use rfx_interop::flows::{Tcp, race};

use super::{AS_FAST, Experiment};
use crate::lab::Lab;
use crate::perftest::{MESSAGE, Rfx};
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("long-path", "64 KiB WRITEs through 1 Gbit/s with a delay", run).rounds(1);

const MBPS: u32 = 1000;
/// 32 MiB outstanding, a timeout of a second, and the rate of the middle two seconds of six.
const ARGUMENTS: &str = "-q 16 -t 32 -Q 1 -u 18 -D 6 -f 2";
const PHASE: Duration = Duration::from_secs(2);

fn run(lab: &Lab) {
    lab.rounds(|| {
        for ms in [20, 100] {
            let line = DelayLine::new(Duration::from_millis(ms), MBPS);
            let pair = &line.pair;
            let write = |rfx: Rfx| rfx.stream("ib_write_bw", MESSAGE, ARGUMENTS).gigabits();
            let tcp = || race(&[&Tcp::new(&pair.b, &pair.a)], PHASE, PHASE)[0] / 1000.0;
            let [tcp, ours, standard] = lab.in_turn([
                &|| Sample::new("TCP", tcp(), "Gbit/s"),
                &|| write(Rfx::extended(pair)),
                &|| write(Rfx::standard(pair)),
            ]);
            let work = format!("{ms} ms of round trip");
            lab.compare(&work, ours, tcp, Some(Target::AtLeast(0.8)));
            lab.compare(&work, ours, standard, Some(AS_FAST));
        }
    });
}
