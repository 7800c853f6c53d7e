//! What the operator requires, and what a sender can require of the peer's mode.

use rfx_transport::{
    Data, DigestMode, Floor, GRH_LEN, QueuePair, Reason, SendFlags, SendRequest, Target,
};
use rfx_wire::{Qpn, Service};

use super::prelude::*;

/// How a WRITE with immediate ends, if the peer's program takes whatever it is shown.
fn outcome(p: &mut Pair) -> (Status, Option<Reason>) {
    p.a.post(SendOp::Write { to: remote(0), immediate: Some(1) }, &[sge(0, 8)]);
    p.run();
    if p.b.qp.undecided() > 0 {
        p.commit_one();
    }
    p.run();
    let done = p.a.device.sends.pop_front().unwrap();
    (done.status, Reason::from_code(done.reason))
}

#[test]
fn no_setting_lowers_the_mode_that_is_required() {
    let modes = [CommitMode::Off, CommitMode::Polled, CommitMode::Explicit];
    for (floor, commit) in modes.into_iter().enumerate() {
        for (offered, mode) in modes.into_iter().enumerate() {
            let mut p = Pair::reflecting(mode);
            p.a.qp.set_floor(Floor { commit, digest: false });
            p.a.configure(|settings| *settings = CommitSettings::default());
            let refusal = (RemoteOperation, Some(Reason::NotHeld));
            assert_eq!(outcome(&mut p), if offered < floor { refusal } else { (Success, None) });
        }
    }
}

#[test]
fn a_sender_can_require_the_explicit_mode_with_any_other_switches() {
    for switches in 0..4 {
        for (mode, status) in
            [(CommitMode::Polled, RemoteOperation), (CommitMode::Explicit, Success)]
        {
            let mut p = Pair::reflecting(mode);
            p.a.configure(|settings| {
                settings.require_explicit = true;
                (settings.lone_rejects, settings.stage_times) =
                    (switches & 1 != 0, switches & 2 != 0);
            });
            assert_eq!(outcome(&mut p).0, status);
        }
    }
}

#[test]
fn no_setting_lowers_required_digests() {
    let mut p = Pair::reflecting(CommitMode::Off);
    p.a.qp.set_floor(Floor { digest: true, ..Floor::default() });
    p.a.qp.set_digest_mode(DigestMode::Off).unwrap();
    assert_eq!(outcome(&mut p).0, Status::LocalOperation);
    assert!(!p.agree(0, 8));
}

/// Two queue pairs of a service that has neither commits nor digests. `a` has posted a SEND.
fn sending(service: Service, floors: [Floor; 2]) -> Pair {
    let mut p = Pair::new();
    for (end, floor) in [&mut p.a, &mut p.b].into_iter().zip(floors) {
        end.qp = QueuePair::with_service(service, end.qp.capacity());
        end.qp.set_floor(floor);
        end.connect(params());
    }
    p.b.expect(1, 100);
    let target = match service {
        Service::Xrc => Target::Srq(1),
        Service::Ud => Target::Datagram { source: Qpn::new(2), destination: Qpn::new(2), qkey: 0 },
        _ => Target::Peer,
    };
    let data = Data::Inline([1][..].into());
    let request = SendRequest { id: 0, op: SEND, flags: SendFlags::SIGNALED, data };
    p.a.qp.post_send_to(&mut p.a.device, request, target).unwrap();
    p
}

const DIGESTS: Floor = Floor { commit: CommitMode::Off, digest: true };

#[test]
fn other_services_send_nothing_under_a_floor() {
    let commits = Floor { commit: CommitMode::Polled, digest: false };
    for service in [Service::Uc, Service::Ud, Service::Xrc] {
        for (floor, status) in [(commits, RemoteOperation), (DIGESTS, Status::LocalOperation)] {
            let mut p = sending(service, [floor, Floor::default()]);
            p.run();
            assert_eq!((p.a.sent(), p.requests()), (vec![status], vec![]));
        }
    }
}

#[test]
fn unreliable_services_receive_nothing_where_digests_are_required() {
    for service in [Service::Uc, Service::Ud] {
        for (floor, received) in [(Floor::default(), vec![Success]), (DIGESTS, vec![])] {
            let Pair { mut a, mut b, .. } = sending(service, [Floor::default(), floor]);
            let mut buffer = [0; 512];
            let packet = a.transmit(&mut buffer).unwrap();
            b.receive(&packet);
            packet.with_view(|packet| {
                b.qp.receive_datagram(b.now, &mut b.device, packet, &[0; GRH_LEN])
            });
            assert_eq!(b.received(), received);
        }
    }
}
