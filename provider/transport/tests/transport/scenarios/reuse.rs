//! One server queue pair and several clients on one host, all of which always start at the same
//! PSN, and reset without telling each other.

use std::collections::BTreeSet;

use fastrand::Rng;
use rfx_transport::{Data, SendFlags, SendRequest, Time};
use rfx_wire::{Features, Qpn};

use super::prelude::*;

const SERVER: usize = 0;
/// The last client is a stock device.
const STOCK: usize = 3;

struct Host {
    ends: Vec<Endpoint>,
    /// The packets on their way, and to whom.
    network: Vec<(usize, Owned)>,
    /// A message's id is also the address that it is written to.
    next_id: u64,
    committed: Vec<u64>,
    /// The sender and the status of each message that has completed.
    completed: Vec<(usize, u64, Status)>,
}

fn qpn(end: usize) -> Qpn {
    Qpn::new(10 + end as u32)
}

impl Host {
    fn new(features: Features, rng: &mut Rng) -> Self {
        let new_end = |index| {
            let mut end = Endpoint::new(vec![0; 4096]);
            if index != STOCK {
                end.offer_as(qpn(index), features, rng.u32(..));
            }
            end
        };
        let mut ends: Vec<_> = (0..=STOCK).map(new_end).collect();
        ends[SERVER].configure(|settings| settings.mode = CommitMode::Explicit);
        let (network, committed, completed) = Default::default();
        Self { ends, network, next_id: 0, committed, completed }
    }

    /// Resets `end` alone, and connects it to `peer`. What it still had to say is lost.
    fn connect(&mut self, end: usize, peer: usize) {
        let end = &mut self.ends[end];
        end.hang_up();
        end.enter(State::Reset);
        end.connect(Params { dest_qp: qpn(peer), ..params() });
    }

    fn write(&mut self, client: usize) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        let op = SendOp::Write { to: remote(id), immediate: None };
        let data = Data::Inline([1][..].into());
        let end = &mut self.ends[client];
        let request = SendRequest { id, op, flags: SendFlags::SIGNALED, data };
        end.qp.post_send(&mut end.device, request).unwrap();
        id
    }

    /// Lets every end act, and the server commit all that it has.
    fn act(&mut self) {
        while let Some(arrival) = self.ends[SERVER].poll_arrival() {
            if self.ends[SERVER].commit(arrival.seq).is_ok() {
                self.committed.extend(arrival.written.map(|to| to.addr));
            }
        }
        for (index, end) in self.ends.iter_mut().enumerate() {
            let to = end.qp.params.dest_qp.get() as usize;
            while let Some(packet) = end.transmit(&mut [0; 2048]).map(Owned::from) {
                self.network.push((to - 10, packet));
            }
            self.completed.extend(end.device.sends.drain(..).map(|it| (index, it.id, it.status)));
        }
    }

    fn deliver(&mut self, index: usize) {
        let (to, packet) = self.network.remove(index);
        self.ends[to].receive(&packet.packet());
    }

    fn advance(&mut self, millis: u64) {
        let now: Time = self.ends[0].now + ms(millis);
        self.ends.iter_mut().for_each(|end| end.advance(now));
    }

    /// Lets so much time pass on a clean link.
    fn wait(&mut self, millis: u64) {
        for _ in 0..=millis / 4 {
            self.act();
            while !self.network.is_empty() {
                self.deliver(0);
                self.act();
            }
            self.advance(4);
        }
    }
}

fn each_feature_set() -> [Features; 2] {
    [Features::REFLECTION, Features::all()]
}

#[test]
fn the_old_client_of_a_reused_queue_pair_is_not_taken_for_the_new_one() {
    for (features, old) in each_feature_set().map(|it| [(it, 1), (it, STOCK)]).concat() {
        let mut host = Host::new(features, &mut Rng::with_seed(1));
        for client in [old, 2] {
            host.connect(SERVER, client);
            host.connect(client, SERVER);
            host.wait(0);
        }
        let stale = host.write(old);
        host.wait(3000);
        let fresh = host.write(2);
        host.wait(0);
        assert_eq!(host.completed, [(old, stale, RetryExceeded), (2, fresh, Success)]);
        assert_eq!(host.committed, [fresh]);
        assert!(host.ends[SERVER].device.counted(Counter::BadPkey) > 0);
    }
}

#[test]
fn a_new_client_gets_no_success_for_what_a_stranger_sent_before_the_hellos() {
    for features in each_feature_set() {
        let mut host = Host::new(features, &mut Rng::with_seed(1));
        host.connect(SERVER, 1);
        host.connect(STOCK, SERVER);
        host.write(STOCK);
        host.wait(0);
        host.connect(1, SERVER);
        host.wait(0);
        let id = host.write(1);
        host.wait(3000);
        assert!(host.completed.contains(&(1, id, RetryExceeded)));
    }
}

#[test]
fn a_required_commit_is_never_false_whoever_resets_and_whatever_is_lost_or_late() {
    let runs = std::env::var("RFX_SIM_RUNS").map_or(3000, |runs| runs.parse().unwrap());
    let mut successes = 0;
    // In the last, a frame starts the streams of an epoch that is never agreed.
    for seed in (0..runs).chain([92_005]) {
        let mut rng = Rng::with_seed(seed);
        let mut host = Host::new(each_feature_set()[seed as usize % 2], &mut rng);
        (1..=STOCK).for_each(|client| host.connect(client, SERVER));
        let mut required = BTreeSet::new();
        host.connect(SERVER, 1);
        for _ in 0..300 {
            let (client, packets) = (rng.usize(1..=STOCK), host.network.len());
            match rng.u8(..100) {
                0..2 => host.connect(SERVER, client),
                2..5 => host.connect(client, SERVER),
                5..17 => {
                    let requires = client != STOCK && rng.u8(..4) != 0;
                    host.ends[client].configure(|settings| settings.require_commit = requires);
                    let id = host.write(client);
                    required.extend(requires.then_some(id));
                }
                17..23 => host.advance(rng.u64(..20)),
                _ if packets == 0 => {}
                23..29 => drop(host.network.remove(rng.usize(..packets))),
                29..34 => host.network.push(host.network[rng.usize(..packets)].clone()),
                34..55 => host.deliver(rng.usize(..packets)),
                // Old packets linger, so that they turn up in a later connection.
                _ => host.deliver(packets - 1 - rng.usize(..packets.min(3))),
            }
            host.act();
        }
        host.wait(100);
        for &(_, id, status) in &host.completed {
            let commits = host.committed.iter().filter(|&&committed| committed == id).count();
            let is_true = match status {
                _ if !required.contains(&id) => continue,
                Success => commits == 1,
                RemoteOperation => commits == 0,
                _ => commits <= 1,
            };
            assert!(is_true, "seed {seed}: message {id} is {status:?} after {commits} commits");
            successes += u64::from(status == Success);
        }
    }
    assert!(successes > runs / 2, "only {successes} messages succeeded");
}
