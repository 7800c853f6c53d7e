//! Waiting for programs that listen with rdma_cm.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rfx_wire::cm::PortSpace;

use crate::{Process, wait_until};

impl Process {
    /// Waits until the program has claimed an rdma_cm port and gone to sleep. Nothing else shows
    /// from outside that it has gone on to listen.
    #[track_caller]
    pub fn wait_for_cm_port(&mut self, space: PortSpace, port: u16) {
        let (id, number) = (self.id(), space.service(port) as u32);
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let claimed = || {
            let Ok(namespace) = fs::metadata(format!("/proc/{id}/ns/net")) else { return false };
            read("/proc/locks".into()).lines().any(|lock| covers(lock, namespace.ino(), number))
        };
        let asleep = || {
            let mut threads =
                fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
            threads.all(|thread| read(thread.path().join("stat")).contains(") S "))
        };
        wait_until("the server listens", || claimed() && asleep() || !self.is_running());
        assert!(self.is_running(), "the server never listened: {}", self.wait());
    }
}

/// Whether a line of `/proc/locks` claims `number` in a network namespace, on any interface.
fn covers(lock: &str, namespace: u64, number: u32) -> bool {
    let [.., file, first, last] = lock.split_whitespace().collect::<Vec<_>>()[..] else {
        return false;
    };
    let [first, last] = [first, last].map(|offset| offset.parse().unwrap_or(0u64) as u32);
    file.ends_with(&format!(":{namespace}")) && (first..=last).contains(&number)
}
