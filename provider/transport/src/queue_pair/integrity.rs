//! The program's side of digests and staged WRITEs.

use rfx_wire::Service;

use super::QueuePair;
use crate::{DigestMode, DigestState, SettingsError, Shadow};

impl QueuePair {
    pub fn digest_mode(&self) -> DigestMode {
        self.digest
    }

    /// It holds from the next packet on, outlasts a reset, and is never less than the floor.
    pub fn set_digest_mode(&mut self, mode: DigestMode) -> Result<(), SettingsError> {
        if self.service != Service::Rc && mode != DigestMode::Off {
            return Err(SettingsError::OutOfRange("only an RC queue pair can use digests"));
        }
        self.digest = mode;
        self.keep_digest_floor();
        Ok(())
    }

    pub(super) fn keep_digest_floor(&mut self) {
        self.expect_anything();
        if self.floor.digest {
            self.digest = DigestMode::Required;
        }
    }

    pub fn digest_state(&self) -> DigestState {
        match self.digest.state(&self.negotiation) {
            DigestState::ReadBack if !self.connected => DigestState::Pending,
            state => state,
        }
    }

    /// The bytes of undecided message `seq`, if it is a staged WRITE. The queue pair keeps them
    /// until a verdict on it takes effect, or else until it is reset.
    pub fn shadow(&self, seq: u64) -> Option<Shadow> {
        self.responder.shadow(seq)
    }

    #[inline]
    pub(super) fn awaits_digests(&self) -> bool {
        self.requester.awaits_digests(self.digest, &self.negotiation)
    }
}
