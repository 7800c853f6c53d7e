//! The standard work while `rfx stat` watches both ends, beside the same unwatched.

use std::thread;
use std::time::Duration;

use rfx_interop::{Host, Process, Run, rfx_binary};

use super::Experiment;
use super::builds::{Work, fast_path};
use crate::lab::Lab;
use crate::perftest::Rfx;
use crate::row::Sample;

pub const EXPERIMENT: Experiment =
    Experiment::new("stat", "Watched by rfx stat, against unwatched", run).rounds(15).on_request();

fn run(lab: &Lab) {
    fast_path(lab, &watched, &|rfx, run| run(rfx).named("unwatched"));
}

fn watched(rfx: Rfx, run: Work) -> Sample {
    thread::scope(|scope| {
        let work = scope.spawn(|| run(rfx));
        let (mut watchers, mut reports) =
            ([&rfx.pair.a, &rfx.pair.b].map(|host| (host, watch(host))), 0);
        while !work.is_finished() {
            for (host, watcher) in &mut watchers {
                if !watcher.is_running() {
                    // It fails while there is no device yet.
                    reports += u32::from(watcher.wait().status.success());
                    *watcher = watch(host);
                }
            }
            thread::sleep(Duration::from_millis(20));
        }
        assert!(reports > 0, "rfx stat never reported on a device");
        work.join().expect("the watched run failed").named("watched")
    })
}

fn watch(host: &Host) -> Process {
    host.command(rfx_binary()).args(["stat", "--interval", "0.2"]).start()
}
