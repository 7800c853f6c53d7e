//! A link that carries real frames, and loses, repeats, delays and corrupts them.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use fastrand::Rng;
use rfx_transport::Time;
use rfx_wire::{Envelope, Frame, Headers, Ip, Operation};

use super::plan::{Weather, pick, up_to};
use crate::harness::{Owned, ms};

const ENVELOPE: Envelope = Envelope {
    source_mac: [2, 0, 0, 0, 0, 1],
    destination_mac: [2, 0, 0, 0, 0, 2],
    vlan: None,
    ip: Ip::V4 {
        source: Ipv4Addr::new(192, 0, 2, 1),
        destination: Ipv4Addr::new(192, 0, 2, 2),
        id: 1,
        dont_fragment: true,
    },
    traffic_class: 0,
    hop_limit: 64,
    source_port: 0xc000,
    udp_checksum: 0,
};

#[derive(Debug, Clone, Copy)]
pub enum Mishap {
    Lost,
    Repeated,
    Delayed,
    Corrupted,
}

pub struct Net {
    weather: Weather,
    rng: Rng,
    /// By time of arrival, then by order of sending: each frame and the node that it is for.
    in_flight: BTreeMap<(Time, u64), (usize, Vec<u8>)>,
    frames: u64,
    pub mishaps: u32,
    /// How many of them befell an answer to node 0.
    pub answers_harmed: u32,
    /// These are not among `mishaps`: they excuse no failure of standard work.
    pub hellos_harmed: u32,
}

impl Net {
    pub fn new(weather: Weather, rng: Rng) -> Self {
        Self {
            weather,
            rng,
            in_flight: BTreeMap::new(),
            frames: 0,
            mishaps: 0,
            answers_harmed: 0,
            hellos_harmed: 0,
        }
    }

    /// `holding` says that the sender still has undecided messages.
    pub fn send(
        &mut self,
        now: Time,
        from: usize,
        packet: &Owned,
        holding: bool,
    ) -> Option<Mishap> {
        use Mishap::{Corrupted, Delayed, Lost, Repeated};

        let mut frame =
            vec![0; Envelope::MAX_OVERHEAD + 2 * Headers::MAX_RC_LEN + packet.payload.len()];
        let len = Frame { envelope: ENVELOPE, packet: packet.packet() }.emit(&mut frame);
        frame.truncate(len);

        let rng = &mut self.rng;
        // Any vendor's packet may carry a verdict, or ask for one.
        let operation = packet.headers.bth.opcode.operation();
        let spared = self.weather.aims_at_verdicts
            && operation.is_some_and(|operation| holding || operation != Operation::Ack);
        let is_hello = packet.hello().is_some();
        let unlucky = if is_hello {
            self.weather.hello_odds.is_some_and(|odds| rng.u32(..odds) == 0)
        } else {
            !spared
                && self.mishaps < self.weather.mishaps
                && rng.u32(..self.weather.odds[from]) == 0
        };
        let mishap = unlucky.then(|| pick(rng, &[Lost, Lost, Repeated, Delayed, Corrupted]));
        *if is_hello { &mut self.hellos_harmed } else { &mut self.mishaps } += u32::from(unlucky);
        self.answers_harmed += u32::from(unlucky && from == 1 && packet.answer().is_some());

        let on_time = now + self.weather.latency;
        let mut late = || {
            let most = pick(rng, &[ms(1) / 10, ms(5), ms(200)]);
            on_time + up_to(rng, most)
        };
        match mishap {
            None => self.push(on_time, from, frame),
            Some(Lost) => {}
            Some(Repeated) => {
                let again = late();
                self.push(on_time, from, frame.clone());
                self.push(again, from, frame);
            }
            Some(Delayed) => {
                let at = late();
                self.push(at, from, frame);
            }
            Some(Corrupted) => {
                frame[rng.usize(..len)] ^= rng.u8(1..);
                self.push(on_time, from, frame);
            }
        }
        mishap
    }

    fn push(&mut self, at: Time, from: usize, frame: Vec<u8>) {
        self.frames += 1;
        self.in_flight.insert((at, self.frames), (1 - from, frame));
    }

    pub fn deadline(&self) -> Option<Time> {
        self.in_flight.first_key_value().map(|(&(at, _), _)| at)
    }

    /// A frame that is due: the node that it is for, and what that node's parser makes of it.
    pub fn deliver(&mut self, now: Time) -> Option<(usize, Result<Owned, rfx_wire::Error>)> {
        let (to, frame) = self.in_flight.first_entry().filter(|next| next.key().0 <= now)?.remove();
        Some((to, Frame::parse(&frame).map(|frame| frame.packet.into())))
    }
}
