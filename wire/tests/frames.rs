//! Properties of the parser and the emitter. Real captures are checked in `interop-tests`.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rfx_wire::{Envelope, Error, Frame, Ip, Opcode, Operation, Packet, Service};

fn envelopes() -> impl Strategy<Value = Envelope> {
    let v4 = any::<(u32, u32, u16, bool)>().prop_map(|(from, to, id, dont_fragment)| Ip::V4 {
        source: from.into(),
        destination: to.into(),
        id,
        dont_fragment,
    });
    let v6 = (any::<(u128, u128)>(), 0..1u32 << 20).prop_map(|((from, to), flow_label)| Ip::V6 {
        source: from.into(),
        destination: to.into(),
        flow_label,
    });
    let grh = (any::<(u128, u128)>(), 0..1u32 << 20).prop_map(|((from, to), flow_label)| Ip::Grh {
        source: from.into(),
        destination: to.into(),
        flow_label,
    });
    (prop_oneof![v4, v6, grh], any::<([u8; 6], [u8; 6], Option<u16>, u8, u8, u16)>()).prop_map(
        |(ip, (source_mac, destination_mac, vlan, traffic_class, hop_limit, source_port))| {
            Envelope {
                source_mac,
                destination_mac,
                vlan,
                ip,
                traffic_class,
                hop_limit,
                source_port: if ip.is_roce_v1() { 0 } else { source_port },
                udp_checksum: 0,
            }
        },
    )
}

/// Arbitrary bytes of a size and version that parse under every opcode.
fn packets() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 64..400).prop_map(|mut bytes| {
        bytes.truncate(bytes.len() & !3);
        bytes[1] &= 0xf0;
        bytes
    })
}

fn emit(envelope: Envelope, packet: &[u8]) -> Vec<u8> {
    let mut buffer = vec![0xaa; 512];
    let len = Frame { envelope, packet: Packet::parse(packet).unwrap() }.emit(&mut buffer);
    buffer.truncate(len);
    buffer
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(4791),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_is_emitted_parses_back(envelope in envelopes(), bytes in packets()) {
        let frame = emit(envelope, &bytes);
        let packet = Packet::parse(&bytes).unwrap();
        prop_assert_eq!(Frame::parse(&frame), Ok(Frame { envelope, packet }));
    }

    #[test]
    fn every_cut_frame_is_refused(envelope in envelopes(), bytes in packets()) {
        let frame = emit(envelope, &bytes);
        for len in 0..frame.len() {
            prop_assert_eq!(Frame::parse(&frame[..len]), Err(Error::Truncated));
        }
    }

    #[test]
    fn a_flipped_bit_never_changes_the_packet(
        envelope in envelopes(),
        bytes in packets(),
        bit in any::<prop::sample::Index>(),
    ) {
        let mut frame = emit(envelope, &bytes);
        let bit = bit.index(frame.len() * 8);
        frame[bit / 8] ^= 1 << (bit % 8);
        if let Ok(mut parsed) = Frame::parse(&frame) {
            let sent = Packet::parse(&bytes).unwrap();
            parsed.packet.headers.bth.fecn = sent.headers.bth.fecn;
            parsed.packet.headers.bth.becn = sent.headers.bth.becn;
            prop_assert_eq!(parsed.packet, sent);
            prop_assert_eq!(parsed.envelope.ip.source(), envelope.ip.source());
        }
    }

    #[test]
    fn a_router_does_not_change_the_icrc(envelope in envelopes(), bytes in packets()) {
        let routed = Envelope {
            source_mac: [2; 6],
            vlan: None,
            traffic_class: envelope.traffic_class ^ 3,
            hop_limit: envelope.hop_limit.wrapping_sub(1),
            ..envelope
        };
        let (before, after) = (emit(envelope, &bytes), emit(routed, &bytes));
        prop_assert_eq!(before.last_chunk::<4>(), after.last_chunk::<4>());
    }
}

#[test]
fn headers_have_the_lengths_that_the_architecture_gives() {
    for (service, operation, len) in [
        (Service::Rc, Operation::SendMiddle, 12),
        (Service::Rc, Operation::WriteOnlyImm, 32),
        (Service::Rc, Operation::CompareSwap, 40),
        (Service::Rc, Operation::AtomicAck, 24),
        (Service::Rc, Operation::SendOnlyInvalidate, 16),
        (Service::Rc, Operation::Flush, 32),
        (Service::Rc, Operation::AtomicWrite, 28),
        (Service::Uc, Operation::WriteFirst, 28),
        (Service::Uc, Operation::ReadRequest, 12),
        (Service::Ud, Operation::SendOnlyImm, 24),
        (Service::Rd, Operation::WriteFirst, 40),
        (Service::Rd, Operation::Ack, 20),
        (Service::Xrc, Operation::WriteOnly, 32),
        (Service::Xrc, Operation::Ack, 16),
    ] {
        let mut bytes = [0; 64];
        bytes[0] = Opcode::new(service, operation).0;
        let payload = Packet::parse(&bytes).unwrap().payload;
        assert_eq!(bytes.len() - payload.len(), len, "{service:?} {operation:?}");
        assert_eq!(Packet::parse(&bytes[..len - 4]), Err(Error::Truncated));
    }
}
