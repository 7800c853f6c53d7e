//! Priority flow control: a switch pauses a priority, and a watchdog ends a storm of pauses.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rfx_link::sync::Mutex;
use rfx_transport::Time;
use rfx_wire::Pause;

use super::{AddressVector, Network, PortEvent};
use crate::counters::{Stat, Stats};

/// The longest pause without a break. It is less than the least that a queue pair's seven retries
/// take.
const WATCHDOG: Duration = Duration::from_millis(100);
/// A storm is over once the switch has asked for no pause for this long.
const CALM: Duration = Duration::from_millis(200);
/// In Mbit/s, for a driver that does not tell.
const USUAL_SPEED: u32 = 10_000;

#[derive(Default)]
pub(crate) struct Pauses {
    /// When each priority may send again.
    until: [AtomicU64; 8],
    watchdogs: Mutex<[Watchdog; 8]>,
}

impl Pauses {
    #[inline]
    pub fn hold(&self, av: &AddressVector, now: Time) -> bool {
        self.is_paused(av.priority(), now) && !av.is_loopback
    }

    #[inline]
    pub fn is_paused(&self, priority: u8, now: Time) -> bool {
        now.0 < self.until[usize::from(priority & 7)].load(Relaxed)
    }
}

#[derive(Debug, Default, Clone, Copy)]
struct Watchdog {
    /// The unbroken pause that the switch has asked for.
    since: Time,
    until: Time,
    storm: bool,
}

impl Watchdog {
    /// Takes a request to pause, and returns until when it is granted.
    fn grant(&mut self, now: Time, length: Duration) -> Time {
        if now > self.until + if self.storm { CALM } else { Duration::ZERO } {
            (self.since, self.storm) = (now, false);
        }
        self.until = now + length;
        self.storm |= now >= self.since + WATCHDOG;
        self.until.min(self.since + WATCHDOG)
    }
}

impl Network {
    /// Takes a frame that is not RoCE, or says why it is dropped. Returns the event to raise.
    #[cold]
    pub fn receive_pause(
        &self,
        now: Time,
        frame: &[u8],
        stats: &Stats,
    ) -> Result<Option<PortEvent>, Stat> {
        let Pause { quanta } = Pause::parse(frame).ok_or(Stat::Malformed)?;
        let (port, pauses) = (self.port(), &self.pauses);
        let speed = u64::from(port.speed.unwrap_or(USUAL_SPEED));
        let mut storms = Vec::new();
        for (priority, watchdog) in pauses.watchdogs.lock().iter_mut().enumerate() {
            let Some(quanta) = quanta[priority] else { continue };
            let length =
                Duration::from_nanos(u64::from(quanta) * Pause::QUANTUM_BITS * 1000 / speed);
            let was_storm = watchdog.storm;
            pauses.until[priority].store(watchdog.grant(now, length).0, Relaxed);
            storms.extend((watchdog.storm && !was_storm).then_some(priority));
        }
        // Only now, so that a pause that is counted is in force.
        stats.add(Stat::Pause, 1);
        Ok((!storms.is_empty()).then(|| {
            stats.add(Stat::PauseStorm, 1);
            PortEvent::Warning(format!(
                "priorities {storms:?} of {:?} were paused for {WATCHDOG:?} without a break, so \
                 pause frames are ignored until they stop; look for a stalled receiver",
                port.interface
            ))
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::engine_pair;
    use crate::engine::Caller;
    use crate::{Address, Device, QpOptions, QpType, Work};

    fn pause_frame(priority: u8, quanta: u16) -> Vec<u8> {
        let head = [1, 0x80, 0xc2, 0, 0, 1, 2, 0, 0, 0, 0, 9, 0x88, 8, 1, 1, 0, 1 << priority];
        [&head[..], &quanta.to_be_bytes().repeat(8)].concat()
    }

    #[test]
    fn only_the_paused_priority_waits_and_a_storm_is_reported_once() {
        let (left, _right) = engine_pair(|_| {}).unwrap();
        let device = Device::without_thread(left);
        let (domain, cq) = (device.protection_domain(), device.completion_queue(8).unwrap());
        let send = |service_level, traffic_class| {
            let peer = Address::new("::ffff:192.0.2.2".parse().unwrap(), 1);
            let to =
                domain.address_handle(&Address { service_level, traffic_class, ..peer }).unwrap();
            let options = QpOptions { kind: QpType::Ud, ..QpOptions::new(&cq, &cq) };
            let qp = domain.queue_pair(&options).unwrap();
            qp.activate(1).unwrap();
            qp.post_batch(|batch| batch.post_datagram(Work::send(b"x"), &to, 2, 1)).unwrap();
            qp
        };
        let count = |name| {
            device.engine().progress(Caller::Program);
            device.counters().get(name).unwrap()
        };

        // So far ahead that the pause outlasts the test.
        let (nic, later) = (device.nic(), Time(0) + Duration::from_secs(3600));
        let pause = |at, priority, quanta| {
            nic.network.receive_pause(at, &pause_frame(priority, quanta), &nic.stats).unwrap();
        };
        pause(later, 3, 1);
        let _qps = [send(3, 0), send(0, 104), send(2, 104), send(0, 0)];
        assert_eq!(count("local_tx_frames"), 2);
        pause(Time(0), 3, 0);
        assert_eq!(count("local_tx_frames"), 4);

        for ms in 0..300 {
            pause(later + Duration::from_millis(ms), 5, 0xffff);
        }
        assert_eq!(count("pause_storms"), 1);
    }

    /// When each of the pauses, given as start and length in milliseconds, ends.
    fn granted(pauses: impl IntoIterator<Item = (u64, u64)>) -> Vec<u64> {
        let mut watchdog = Watchdog::default();
        let grant = |(at, length)| {
            let now = Time(0) + Duration::from_millis(at);
            watchdog.grant(now, Duration::from_millis(length)).max(now).0 / 1_000_000
        };
        pauses.into_iter().map(grant).collect()
    }

    #[test]
    fn a_pause_is_renewed_and_cut_short() {
        assert_eq!(granted([(10, 5), (12, 5), (13, 0), (20, 500)]), [15, 17, 13, 120]);
    }

    #[test]
    fn pauses_with_breaks_are_no_storm() {
        assert_eq!(granted([(10, 60), (71, 60), (132, 60)]), [70, 131, 192]);
    }

    #[test]
    fn a_storm_is_ignored_until_it_has_calmed() {
        let pauses = [(10, 60), (60, 60), (115, 60), (300, 60), (561, 60)];
        assert_eq!(granted(pauses), [70, 110, 115, 300, 621]);
    }
}
