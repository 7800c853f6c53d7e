//! Memory windows: keys that a peer can be given, and lose again, by posting work.

use crate::{Error, ProtectionDomain, WindowType};

/// A key for part of a region, with rights of its own. See [`Work::bind`](crate::Work::bind).
///
/// ```
/// # use rfx_rnic::*;
/// /// Lets the peer read `range`, which it calls address 0, under the window's key.
/// fn show(qp: &QueuePair, window: &MemoryWindow, range: Slice) -> Result<(), Error> {
///     qp.post(Work::bind(window.key(), range, Access::REMOTE_READ, true))
/// }
/// ```
pub struct MemoryWindow {
    domain: ProtectionDomain,
    key: u32,
}

impl ProtectionDomain {
    /// Creates a window that shows nothing yet.
    pub fn window(&self, kind: WindowType) -> Result<MemoryWindow, Error> {
        self.device.nic().refuse_if_inherited()?;
        let key = self.device.workers().change_regions(|all| all.insert_window(self.id, kind))?;
        Ok(MemoryWindow { domain: self.clone(), key })
    }
}

impl MemoryWindow {
    /// Its first key. Each bind may choose another low byte, so that the last key stops working.
    pub fn key(&self) -> u32 {
        self.key
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        self.domain.release(self.key);
    }
}

impl std::fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryWindow").finish_non_exhaustive()
    }
}
