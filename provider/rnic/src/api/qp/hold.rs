//! The held ACK: its settings, and verdicts by number.

use std::time::Duration;

use rfx_transport::{QueuePair as Transport, Time, VerdictError};

use super::QueuePair;
use crate::error::at_most;
use crate::worker::{QpEnv, QpRef};
use crate::{CommitMode, CommitSettings, Device, Error, Reason};

/// The held ACK.
impl QueuePair {
    /// Sets when received messages are committed. Set before RTR, no message escapes it.
    ///
    /// Fails with [`Error::Busy`] while a message is undecided.
    pub fn set_commit_mode(&self, mode: CommitMode) -> Result<(), Error> {
        self.change_commit_settings(|settings| settings.mode = mode)
    }

    /// How ACKs are held.
    pub fn commit_settings(&self) -> CommitSettings {
        self.inspect(|qp| qp.transport.commit_settings())
    }

    /// Changes how ACKs are held: all that `change` does, or nothing. What `rfx run` was told to
    /// require stays required.
    pub fn change_commit_settings(
        &self,
        change: impl FnOnce(&mut CommitSettings),
    ) -> Result<(), Error> {
        self.device.nic().refuse_if_inherited()?;
        let before = self.commit_settings();
        let mut after = before;
        change(&mut after);
        self.act(|qp, now, env| {
            let settings = qp.commit_settings().with_changes(before, after);
            qp.set_commit_settings(now, env, settings).map_err(Error::settings)
        })
    }

    /// How many messages are held: those that await a verdict, or the turn of theirs.
    pub fn undecided(&self) -> usize {
        self.inspect(|qp| qp.transport.undecided())
    }

    /// How long the peer can be relied on to wait for a verdict, whichever device it is, if its
    /// timeout is the same as ours. rxe and rfx wait longer: up to the hold limit.
    pub fn peer_wait(&self) -> Duration {
        self.inspect(|qp| qp.transport.peer_wait())
    }

    /// Commits arrival `seq`, and each before it that has no verdict and was given up by
    /// [`Arrival::into_seq`](crate::Arrival::into_seq). An earlier [`Arrival`](crate::Arrival) that
    /// still exists keeps its own verdict, and this commit takes effect after that.
    pub fn commit(&self, seq: u64) -> Result<(), Error> {
        self.device.decide(self.qp, |qp, now, env| qp.commit(now, env, seq))
    }

    /// Commits arrival `seq` and no other. See [`Arrival::commit`](crate::Arrival::commit).
    pub fn commit_one(&self, seq: u64) -> Result<(), Error> {
        self.device.decide(self.qp, |qp, now, env| qp.commit_one(now, env, seq))
    }

    /// Commits arrival `seq` with a reply. See [`Arrival::commit_with`](crate::Arrival::commit_with).
    /// If the reply is too long, the arrival stays undecided.
    pub fn commit_with(&self, seq: u64, reply: impl AsRef<[u8]>) -> Result<(), Error> {
        let reply = reply.as_ref();
        self.device.decide(self.qp, |qp, now, env| qp.commit_with_reply(now, env, seq, reply))
    }

    /// Rejects arrival `seq`. See [`Arrival::reject`](crate::Arrival::reject).
    pub fn reject(&self, seq: u64, reason: u32) -> Result<(), Error> {
        self.device.reject(self.qp, seq, reason)
    }
}

impl Device {
    /// Gives a verdict, and sends what follows from it even if the link is full for now: the
    /// program may exit next.
    pub(crate) fn decide(
        &self,
        qp: QpRef,
        verdict: impl FnOnce(&mut Transport, Time, &mut QpEnv) -> Result<(), VerdictError>,
    ) -> Result<(), Error> {
        self.nic().refuse_if_inherited()?;
        Ok(self.workers().act_and_answer(qp, verdict).unwrap_or(Err(VerdictError::Void))?)
    }

    /// A reason that is out of range is left out, and the message is rejected all the same. Or a
    /// program that overlooks the error would go on to commit it.
    pub(crate) fn reject(&self, qp: QpRef, seq: u64, reason: u32) -> Result<(), Error> {
        let checked = at_most("a reject's reason", reason, Reason::MAX_PROGRAM_CODE);
        let reason = Reason::Rejected(if checked.is_ok() { reason } else { 0 });
        self.decide(qp, |qp, now, env| qp.reject(now, env, seq, reason)).and(checked)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::Cell;
    use std::sync::Arc;

    use rfx_link::{Build, TxQueue};

    use crate::api::engine_pair;
    use crate::rig::Side;
    use crate::{CommitMode, Work};

    thread_local!(static REFUSALS: Cell<u32> = const { Cell::new(0) });

    /// A queue whose kernel refuses this thread's next [`REFUSALS`] flushes.
    struct Reluctant(Arc<dyn TxQueue>);

    impl TxQueue for Reluctant {
        fn flush(&self) -> bool {
            REFUSALS.replace(REFUSALS.get().saturating_sub(1)) == 0 && self.0.flush()
        }

        fn transmit(&self, qpn: u32, max_len: usize, limit: usize, build: Build) -> usize {
            self.0.transmit(qpn, max_len, limit, build)
        }
    }

    #[test]
    fn a_commit_waits_until_the_kernel_takes_its_ack_and_a_poll_does_not() {
        for mode in [CommitMode::Explicit, CommitMode::Polled] {
            let (left, right) = engine_pair(|link| link.wrap_tx(Reluctant)).unwrap();
            let (mut near, mut far) = (Side::new(left), Side::new(right));
            let (cq, inbox) = (far.cq.clone(), far.memory.slice(..));
            let (a, b) = (near.add_qp(), far.add_qp());
            b.set_commit_mode(mode).unwrap();
            a.connect(&b.endpoint()).unwrap();
            b.connect(&a.endpoint()).unwrap();
            b.post_receive(0, [inbox]).unwrap();
            a.post(Work::send(b"x")).unwrap();
            let arrival = cq.poll_arrival();
            REFUSALS.set(20);
            match arrival {
                Some(arrival) => arrival.commit().unwrap(),
                None => assert!(cq.poll_one().unwrap().is_some()),
            }
            assert_eq!((b.undecided(), REFUSALS.take() == 0), (0, mode == CommitMode::Explicit));
        }
    }
}
