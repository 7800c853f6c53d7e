//! Devices and queue pairs for experiments that need no hosts, and so no privilege.
// Each experiment uses a part of this.
#![allow(dead_code)]

use std::sync::Mutex;

use rfx_rnic::{
    Access, Completion, CompletionQueue, Config, Device, MemoryRegion, ProtectionDomain, QpOptions,
    QpType, QueuePair,
};

use super::{PATIENCE, timed_out};
use crate::Failure;

/// Two devices on a cable in memory that loses the frames that `loses` picks, in either direction.
/// To alter or repeat frames, see `Device::pair_through`.
pub fn cable(loses: impl FnMut(&[u8]) -> bool + Send + 'static) -> Result<[Device; 2], Failure> {
    let loses = Mutex::new(loses);
    let devices = Device::pair_through(&Config::default(), move |frame, deliver| {
        let lost = loses.lock().expect("no holder panics")(frame);
        if !lost {
            deliver(frame);
        }
    })?;
    Ok(devices.into())
}

/// Picks this share of the frames at random, alike in every run.
pub fn at_random(share: f64) -> impl FnMut(&[u8]) -> bool + Send {
    let mut random = fastrand::Rng::with_seed(1);
    move |_| random.f64() < share
}

/// A queue pair, with a region that its peer may read and write.
pub struct End {
    pub domain: ProtectionDomain,
    pub qp: QueuePair,
    pub cq: CompletionQueue,
    pub memory: MemoryRegion,
}

impl End {
    pub fn new(device: &Device, kind: QpType, bytes: usize) -> Result<Self, Failure> {
        let (domain, cq) = (device.protection_domain(), device.completion_queue(1024)?);
        let access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ;
        let memory = domain.allocate(bytes, access)?;
        let mut options = QpOptions::new(&cq, &cq);
        options.kind = kind;
        Ok(Self { qp: domain.queue_pair(&options)?, domain, cq, memory })
    }

    /// An end on each device of a [`cable`], connected.
    pub fn pair(devices: &[Device; 2], kind: QpType, bytes: usize) -> Result<[Self; 2], Failure> {
        let ends = [Self::new(&devices[0], kind, bytes)?, Self::new(&devices[1], kind, bytes)?];
        ends[1].qp.connect(&ends[0].qp.endpoint())?;
        ends[0].qp.connect(&ends[1].qp.endpoint())?;
        Ok(ends)
    }

    pub fn completion(&self) -> Result<Completion, Failure> {
        self.cq.wait(Some(PATIENCE))?.ok_or_else(|| timed_out("a completion"))
    }
}
