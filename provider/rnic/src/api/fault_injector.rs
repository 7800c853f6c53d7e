//! A cable in memory that loses, repeats or alters frames, for tests and demonstrations.

use std::sync::Arc;

use rfx_link::{Busy, Deliver, RxQueue};

use super::device::engine_pair_with;
use crate::{Config, Device, Error};

/// Is given each frame, and the function that delivers one.
type Meddle = dyn Fn(&[u8], &mut dyn FnMut(&[u8])) + Send + Sync;

impl Device {
    /// As [`pair`](Self::pair), but every Ethernet frame, in both directions, is handed to
    /// `meddle` on arrival. The device receives whatever that passes to its second argument.
    #[doc(hidden)]
    pub fn pair_through(
        config: &Config,
        meddle: impl Fn(&[u8], &mut dyn FnMut(&[u8])) + Send + Sync + 'static,
    ) -> Result<(Self, Self), Error> {
        Self::unlike_pair_through([config; 2], meddle)
    }

    /// As [`pair_through`](Self::pair_through), with settings for each device.
    #[doc(hidden)]
    pub fn unlike_pair_through(
        configs: [&Config; 2],
        meddle: impl Fn(&[u8], &mut dyn FnMut(&[u8])) + Send + Sync + 'static,
    ) -> Result<(Self, Self), Error> {
        let meddle: Arc<Meddle> = Arc::new(meddle);
        let (left, right) = engine_pair_with(configs, |link| {
            link.wrap_rx(|queue| FaultInjector { queue, meddle: meddle.clone() });
        })?;
        Ok((Self::start(left)?, Self::start(right)?))
    }
}

#[cfg(feature = "corruption")]
impl Device {
    /// Has `damage` called with each payload that passes `site`, in place of any earlier hook.
    /// Management datagrams are spared.
    pub fn corrupt(&self, site: crate::Site, damage: impl FnMut(&mut [u8]) + Send + 'static) {
        let corrupter = crate::memory::Corrupter::new(site, Box::new(damage));
        self.workers().change_regions(|regions| regions.corrupter = corrupter);
    }
}

struct FaultInjector {
    queue: Arc<dyn RxQueue>,
    meddle: Arc<Meddle>,
}

impl RxQueue for FaultInjector {
    fn has_frames(&self) -> bool {
        self.queue.has_frames()
    }

    fn receive(&self, deliver: Deliver) -> Result<usize, Busy> {
        self.queue.receive(&mut |frame| (self.meddle)(frame, deliver))
    }
}
