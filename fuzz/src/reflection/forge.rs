//! Hellos and packets of reflection that are well-formed, and need not be true.

use rfx_wire::{
    Aeth, Bth, Features, Headers, Hello, HelloKind, Listed, Marks, Msn, Opcode, Outcome, Psn, Qpn,
    Report, Reth, Times,
};

use super::{EPOCH, Input};

/// PSNs lie around `near`, and epochs around the true ones.
pub fn forge(input: &mut Input, near: Psn, buffer: &mut [u8]) -> usize {
    let psn = |input: &mut Input| near - 8 + u32::from(input.byte() % 16);
    let epoch = |input: &mut Input| (EPOCH - 1).wrapping_add((input.byte() % 4).into());
    let qpn = Qpn::default();
    let kind = input.byte() % 5;
    let len = match kind {
        0 => Hello {
            kind: input.pick([HelloKind::Ask, HelloKind::Answer, HelloKind::Refusal]),
            from: qpn,
            to: qpn,
            features: Features::from_bits_truncate(input.byte().into()),
            max_frame: input.pick([1514, 0, u32::MAX]),
            epoch: epoch(input),
            echo: epoch(input),
            mode: input.byte() % 4,
            first_psn: psn(input),
            has_tag: input.flag(),
            filters: input.flag(),
            takes_replies: input.flag(),
            tag: input.pick([1, 2, 0, Bth::DEFAULT_PKEY]),
            sent_untagged: input.pick([0, 1, u32::MAX]),
            taken_untagged: input.pick([0, 1, u32::MAX]),
            end: None,
            presence_port: 0,
        }
        .emit(buffer),
        1 => {
            let syndrome = input.pick([0x1f, 0x1f, 0x21, 0x60, 0x63, 0x40]).into();
            let report = Report {
                psn: psn(input),
                aeth: Aeth { syndrome, msn: Msn::default() },
                waiting: input.flag(),
                placed: psn(input),
                reason: input.pick([0, 1, u32::MAX]),
                lists_from: input.flag().then(|| psn(input)),
                wants_confirmation: input.flag(),
            };
            let outcomes =
                [Outcome::Rejected(1), Outcome::Replied(&[1][..]), Outcome::Replied(&[2; 128])];
            let list: Vec<_> = (0..input.byte() % 4)
                .map(|_| Listed { psn: psn(input), outcome: input.pick(outcomes) })
                .collect();
            report.emit(qpn, list.into_iter(), buffer)
        }
        2 => {
            let bth = Bth { ack_req: input.flag(), ..Bth::new(Opcode::PROBE, qpn, psn(input)) };
            Headers::from(bth).emit(0, buffer).0
        }
        3 => Times { psn: psn(input), stages: [Some(0), None, Some(1 << 63)] }.emit(qpn, buffer),
        _ => {
            let marks = Marks::from_bits_truncate(input.byte());
            let bth = Bth { marks, ..Bth::new(Opcode(input.byte() % 32), qpn, psn(input)) };
            Headers { reth: Some(Reth::default()), ..bth.into() }.emit(0, buffer).0
        }
    };
    if kind != 0 {
        // The first tag that follows from the true epoch is 1.
        Bth::set_pkey(buffer, input.pick([1, 1, 2, Bth::DEFAULT_PKEY]));
    }
    len
}
