//! Whether an ACK should wait for the program's reply. It costs as much as the reply, and between
//! rfx devices the two can share a frame.

use rfx_transport::Time;

/// After this many ACKs in a row that each came with a reply, the next waits for its reply.
const STREAK: u8 = 16;
/// How long it waits. The background thread may first have to give the program its core back.
const REPLY_NANOS: u64 = 30_000;

#[derive(Debug, Default)]
pub(super) struct DelayedAck {
    /// The program has posted a send since the last ACK.
    replied: bool,
    streak: u8,
    /// Until when the ACK that is owed waits.
    ack_by: Option<Time>,
    /// How often the program had armed a queue, as of the last ACK.
    arms: u32,
    /// It has armed none between the last two ACKs, so it will see the request at once.
    pub spins: bool,
}

impl DelayedAck {
    #[inline]
    pub fn on_post(&mut self) {
        self.replied = true;
    }

    /// A batch of frames has left an ACK owing.
    #[inline]
    pub fn on_ack_owed(&mut self, now: Time, arms: u32) {
        if self.ack_by.is_none() {
            let replied = std::mem::take(&mut self.replied);
            if !replied {
                self.streak = 0;
            } else if self.streak < STREAK - 1 {
                self.streak += 1;
            } else {
                self.ack_by = Some(Time(now.0 + REPLY_NANOS));
            }
            self.spins = std::mem::replace(&mut self.arms, arms) == arms;
        }
    }

    /// Until when the ACK may still wait.
    #[inline]
    pub fn patience(&mut self, now: Time) -> Option<Time> {
        // The reply did not come: the program may itself be waiting for an ACK.
        if self.ack_by.take_if(|by| *by <= now).is_some() {
            self.streak = 0;
        }
        self.ack_by
    }

    #[inline]
    pub fn on_transmit(&mut self) {
        self.ack_by = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn exchange(delayed_ack: &mut DelayedAck, arms: u32) -> Option<Time> {
        delayed_ack.on_post();
        delayed_ack.on_transmit();
        delayed_ack.on_ack_owed(Time(0), arms);
        delayed_ack.patience(Time(0))
    }

    #[test]
    fn an_ack_waits_only_while_replies_keep_coming() {
        let mut delayed_ack = DelayedAck::default();
        assert!((1..STREAK).all(|_| exchange(&mut delayed_ack, 0).is_none()));
        let by = exchange(&mut delayed_ack, 0).unwrap();
        assert_eq!(delayed_ack.patience(by), None);
        assert_eq!(exchange(&mut delayed_ack, 0), None);
    }

    #[test]
    fn a_program_that_arms_a_queue_does_not_spin() {
        let mut delayed_ack = DelayedAck::default();
        let spins = [1, 2, 2, 3].map(|arms| {
            exchange(&mut delayed_ack, arms);
            delayed_ack.spins
        });
        assert_eq!(spins, [false, false, true, false]);
    }
}
