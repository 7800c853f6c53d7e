//! Waiting for programs that listen with rdma_cm.

use std::fs;

use rfx_wire::cm::PortSpace;

use crate::{Process, wait_until};

impl Process {
    /// Waits until the program has claimed an rdma_cm port and gone to sleep. Nothing else shows
    /// from outside that it has gone on to listen.
    #[track_caller]
    pub fn wait_for_cm_port(&mut self, space: PortSpace, port: u16) {
        let (id, name) = (self.id(), format!("/cm/{:x}", space.service(port)));
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let claimed =
            || read(format!("/proc/{id}/net/unix").into()).lines().any(|s| s.ends_with(&name));
        let asleep = || {
            let mut threads =
                fs::read_dir(format!("/proc/{id}/task")).into_iter().flatten().flatten();
            threads.all(|thread| read(thread.path().join("stat")).contains(") S "))
        };
        wait_until("the server listens", || claimed() && asleep() || !self.is_running());
        assert!(self.is_running(), "the server never listened: {}", self.wait());
    }
}
