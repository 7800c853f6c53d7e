//! Asking for end-to-end digests.

use crate::{DigestMode, DigestState, Error, QueuePair};

/// The end-to-end digest.
impl QueuePair {
    /// Sets whether messages are checked from the sender's memory to the receiver's. Set before
    /// RTR, no message escapes it. Under `rfx run --digest required` it stays required.
    ///
    /// A mismatch fails the work request and the queue pair, and the end that finds it raises
    /// [`Event::DigestMismatch`](crate::Event::DigestMismatch).
    pub fn set_digest_mode(&self, mode: DigestMode) -> Result<(), Error> {
        self.device.nic().refuse_if_inherited()?;
        self.act(|qp, _, _| qp.set_digest_mode(mode)).map_err(Error::settings)
    }

    /// What was asked for.
    pub fn digest_mode(&self) -> DigestMode {
        self.inspect(|qp| qp.transport.digest_mode())
    }

    /// What has come of it with this peer.
    pub fn digest_state(&self) -> DigestState {
        self.inspect(|qp| qp.transport.digest_state())
    }
}
