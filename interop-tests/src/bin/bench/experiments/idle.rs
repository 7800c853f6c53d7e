//! The CPU time of a program that has the device open and waits.

use std::thread;
use std::time::{Duration, Instant};

use rfx_interop::Run;

use super::Experiment;
use crate::lab::Lab;
use crate::meter::cpu_time;
use crate::perftest::{Mtu, PORT, Rfx};
use crate::row::{Sample, Target};

pub const EXPERIMENT: Experiment = Experiment::new("idle", "An idle open device", run).rounds(3);

fn run(lab: &Lab) {
    let rfx = Rfx::extended(lab.pair(Mtu::SMALL.link));
    // It has made its queue pair and posted its receives by the time that it listens.
    let mut server = rfx.command(&rfx.pair.a, "ibv_rc_pingpong").args(["-g", "1"]).start();
    server.wait_for_port(PORT);
    let used = || cpu_time(server.id()).expect("the program has ended");
    lab.rounds(|| {
        let (start, before) = (Instant::now(), used());
        thread::sleep(Duration::from_secs(1));
        let percent = 100.0 * (used() - before).div_duration_f64(start.elapsed());
        lab.note("CPU time", Sample::new("rfx", percent, "% of a core"), Some(Target::Below(0.1)));
    });
}
