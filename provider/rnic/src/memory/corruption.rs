//! Damage inside a host, where the ICRC cannot see it. For tests: release builds lack it.

use std::borrow::Cow;

use rfx_link::sync::Mutex;
use rfx_wire::{Packet, cm};

/// Where bytes are damaged.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Site {
    /// In a frame that is being sent, before its ICRC is computed.
    Sending,
    /// In a frame that was received, after its ICRC was checked.
    Received,
    /// On their way into registered memory, from a frame or a shadow buffer.
    Placing,
}

type Hook = Box<dyn FnMut(&mut [u8]) + Send>;

#[derive(Default)]
pub(crate) struct Corrupter(Option<(Site, Mutex<Hook>)>);

impl Corrupter {
    pub fn new(site: Site, damage: Hook) -> Self {
        Self(Some((site, Mutex::new(damage))))
    }

    pub fn copy<'a>(&self, site: Site, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(bytes);
        if let Some((_, damage)) = self.0.as_ref().filter(|it| it.0 == site && !bytes.is_empty()) {
            damage.lock()(bytes.to_mut());
        }
        bytes
    }

    /// `bytes` run from the BTH through the pad.
    pub fn received<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let mut bytes = Cow::Borrowed(bytes);
        if self.0.as_ref().is_some_and(|(site, _)| *site == Site::Received) {
            self.damage_payload(Site::Received, bytes.to_mut());
        }
        bytes
    }

    pub fn sending(&self, bytes: &mut [u8]) {
        self.damage_payload(Site::Sending, bytes);
    }

    fn damage_payload(&self, site: Site, bytes: &mut [u8]) {
        let packet = Packet::parse(bytes).ok().filter(|it| it.headers.bth.dest_qp != cm::QPN);
        if let Some(Packet { headers, payload }) = packet
            && let Cow::Owned(payload) = self.copy(site, payload)
        {
            Packet { headers, payload: &payload }.emit(bytes);
        }
    }
}

impl std::fmt::Debug for Corrupter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Corrupter").field(&self.0.as_ref().map(|(site, _)| site)).finish()
    }
}
