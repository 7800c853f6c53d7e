//! This build of rfx beside another, with standard frames.

use super::{Experiment, latency, one_sided};
use crate::lab::Lab;
use crate::perftest::{Mtu, Rfx, STREAMS};
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment =
    Experiment::new("builds", "This build against another", run).rounds(15).on_request();

/// A change may cost this much.
const TOLERANCE: f64 = 0.02;

fn run(lab: &Lab) {
    let other = lab.against.as_deref().expect("name the other build with AGAINST=DIRECTORY");
    fast_path(lab, &|rfx, run| run(rfx).named("this"), &|rfx, run| {
        run(Rfx { build: Some(other), ..rfx }).named("other")
    });
}

pub type Work<'a> = &'a (dyn Fn(Rfx) -> Sample + Sync);
/// A way to do the work.
type Variant<'a> = &'a dyn Fn(Rfx, Work) -> Sample;

/// Shows whether `changed` is slower than `plain` at any of the standard work.
pub fn fast_path(lab: &Lab, changed: Variant, plain: Variant) {
    let compare = |work: &str, mtu: Mtu, target, run: Work| {
        let rfx = Rfx::standard(lab.pair(mtu.link));
        let [changed, plain] = lab.in_turn([&|| changed(rfx, run), &|| plain(rfx, run)]);
        lab.compare(work, changed, plain, Some(target));
    };
    lab.rounds(|| {
        for mtu in [Mtu::SMALL, Mtu::LARGE] {
            for (operation, program) in STREAMS {
                let work = format!("64 KiB {operation}, path MTU {}", mtu.path);
                let target = Target::AtLeast(1.0 - TOLERANCE);
                compare(&work, mtu, target, &|rfx| rfx.large(program, mtu).gigabits());
            }
        }
        for (program, iterations) in [
            ("ib_send_lat", latency::ITERATIONS),
            ("ib_write_lat", one_sided::ITERATIONS),
            ("ib_read_lat", one_sided::ITERATIONS),
        ] {
            let run = |rfx: Rfx| rfx.latency(program, latency::BYTES, iterations).median;
            compare(program, Mtu::SMALL, Target::AtMost(1.0 + TOLERANCE), &run);
        }
    });
}
