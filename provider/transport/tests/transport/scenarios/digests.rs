//! Digested packets that are damaged where no ICRC would notice.

use rfx_wire::{Features, Packet};

use super::prelude::*;

const LEN: u32 = 2 * MTU + 10;

fn digesting(mode: DigestMode) -> Pair {
    let mut pair = Pair::offering([Some(Features::DIGEST); 2], params());
    pair.a.qp.set_digest_mode(mode).unwrap();
    pair.b.expect(1, LEN);
    pair.run();
    pair
}

/// Both memories, and the receive that succeeded.
type Effects = (Vec<u8>, Vec<u8>, Option<Completion>);

/// Runs `work` to its end, with `damage` done to the packet of this number. Returns its status,
/// and all that it brought about.
fn outcome(
    mode: DigestMode,
    work: Work,
    number: usize,
    damage: impl Fn(&mut [u8]),
) -> (Status, Effects) {
    let (mut pair, mut count) = (digesting(mode), 0);
    work(&mut pair.a);
    for from_a in [true, false] {
        let (from, to) =
            if from_a { (&mut pair.a, &mut pair.b) } else { (&mut pair.b, &mut pair.a) };
        let mut buffer = [0; 512];
        while let Some(len) = from.qp.transmit(from.now, &mut from.device, &mut buffer) {
            let is_ack = buffer[0] == Operation::Ack as u8;
            if count == number && !is_ack {
                damage(&mut buffer[..len]);
            }
            count += 1;
            Packet::parse(&buffer[..len]).iter().for_each(|packet| to.receive(packet));
        }
    }
    pair.wait(ms(1000));
    let [status] = pair.a.sent()[..] else { panic!("the work never completed") };
    let received = pair.b.poll_receive().filter(|receive| receive.status == Success);
    (status, (pair.a.device.memory, pair.b.device.memory, received))
}

type Work = fn(&mut Endpoint);

const WORK: [(&str, Work); 4] = [
    ("SEND", |a| a.post(SendOp::Send { immediate: Some(7) }, &[sge(0, 100), sge(500, LEN - 100)])),
    ("WRITE", |a| a.post(SendOp::Write { to: remote(64), immediate: Some(7) }, &[sge(0, LEN)])),
    ("READ", |a| a.read(64, LEN)),
    ("atomic", |a| a.fetch_add(64, 5)),
];

#[test]
fn no_bit_of_any_header_can_change_what_a_success_did() {
    for (name, work) in WORK {
        let fools = |mode| {
            let (status, sound) = outcome(mode, work, 0, |_| {});
            assert_eq!(status, Success);
            let mut flips = (0..4).flat_map(|number| (0..8 * 44).map(move |bit| (number, bit)));
            flips.find(|&(number, bit)| {
                let flip = |bytes: &mut [u8]| bytes[bit / 8 % bytes.len()] ^= 1 << (bit % 8);
                let (status, effects) = outcome(mode, work, number, flip);
                status == Success && effects != sound
            })
        };
        assert!(fools(DigestMode::Off).is_some(), "the control: {name}");
        assert_eq!(fools(DigestMode::On), None, "{name}");
    }
}

/// The value is from the reference implementation of XXH3, applied as docs/protocol.md says.
#[test]
fn the_digest_is_the_documented_one() {
    let mut pair = digesting(DigestMode::On);
    pair.log = Some(Vec::new());
    pair.a.device.memory[0x100..][..5].copy_from_slice(b"hello");
    pair.a.write(0x100, 5);
    pair.run();
    let [packet] = &pair.requests()[..] else { panic!("a digest costs no packet") };
    assert_eq!(
        (packet.headers.bth.opcode.0, packet.headers.digest),
        (0xca, Some(0x1168_fccc_b602_5630))
    );
}
