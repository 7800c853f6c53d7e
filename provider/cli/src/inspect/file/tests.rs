//! The corners of pcapng that editcap does not write, in both byte orders.

use super::*;

#[derive(Clone, Copy)]
struct Writer {
    big_endian: bool,
}

const WRITERS: [Writer; 2] = [Writer { big_endian: false }, Writer { big_endian: true }];

impl Writer {
    /// Each number with its length in bytes.
    fn numbers(self, numbers: &[(u64, usize)]) -> Vec<u8> {
        let encode = |&(number, len): &(u64, usize)| match self.big_endian {
            true => number.to_be_bytes()[8 - len..].to_vec(),
            false => number.to_le_bytes()[..len].to_vec(),
        };
        numbers.iter().flat_map(encode).collect()
    }

    fn block(self, kind: u64, fields: &[(u64, usize)], rest: &[u8]) -> Vec<u8> {
        let body = [&self.numbers(fields), rest].concat();
        let len = (body.len() as u64 + 12, 4);
        [self.numbers(&[(kind, 4), len]), body, self.numbers(&[len])].concat()
    }

    fn option(self, code: u64, value: &[u8]) -> Vec<u8> {
        let mut option = [&self.numbers(&[(code, 2), (value.len() as u64, 2)]), value].concat();
        option.resize(option.len().next_multiple_of(4), 0);
        option
    }

    fn section(self) -> Vec<u8> {
        self.block(0x0a0d_0d0a, &[(0x1a2b_3c4d, 4), (1, 2), (0, 2), (u64::MAX, 8)], &[])
    }

    fn interface(self, options: &[u8]) -> Vec<u8> {
        self.block(1, &[(1, 2), (0, 2), (0, 4)], options)
    }

    /// A frame that claims `len` bytes and holds "abc", at tick 3.
    fn packet(self, len: u64, options: &[u8]) -> Vec<u8> {
        self.block(6, &[(0, 4), (0, 4), (3, 4), (len, 4), (1, 4)], &[b"abc\0", options].concat())
    }
}

/// Hands over a byte at a time, as a slow pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(into)
    }
}

/// A line for each item, and one for the error that ended them.
fn read(blocks: &[Vec<u8>]) -> Vec<String> {
    let bytes = blocks.concat();
    let (mut reader, mut lines) = (Reader::new(Trickle(&bytes)).unwrap(), Vec::new());
    loop {
        match reader.next() {
            Ok(Some(Item::Frame(Record { time, direction, bytes, .. }))) => {
                lines.push(format!(
                    "{} at {} way {direction}",
                    bytes.escape_ascii(),
                    time.unwrap()
                ));
            }
            Ok(Some(Item::Remark(remark))) => lines.push(remark),
            end => return lines.into_iter().chain(end.err().map(|it| it.to_string())).collect(),
        }
    }
}

#[test]
fn times_directions_and_drops_are_read_in_both_byte_orders() {
    for w in WRITERS {
        let minus_two = w.numbers(&[((-2i64).cast_unsigned(), 8)]);
        let in_quarter_seconds = [w.option(9, &[0x82]), w.option(14, &minus_two)].concat();
        let lines = read(&[
            w.section(),
            w.interface(&in_quarter_seconds),
            w.interface(&[]),
            w.packet(3, &w.option(2, &w.numbers(&[(0x0102, 4)]))),
            w.block(2, &[(1, 2), (7, 2), (0, 4), (5, 4), (3, 4), (3, 4)], b"old\0"),
            w.block(5, &[(0, 4), (0, 8)], &w.option(5, &w.numbers(&[(9, 8)]))),
        ]);
        let dropped = "the capturing program missed 9 frames";
        assert_eq!(lines, ["abc at -1250000000 way 2", "old at 5000 way 0", dropped]);
    }
}

#[test]
fn damage_that_hides_no_frame_is_forgiven() {
    for w in WRITERS {
        let lines = read(&[
            w.section(),
            w.interface(&w.option(2, b"not UTF-8: \xff")),
            w.block(4, &[(1, 2), (999, 2)], &[]),
            w.block(5, &[], &[]),
            w.packet(3, &w.numbers(&[(1, 2), (999, 2)])),
        ]);
        assert_eq!(lines, ["abc at 3000 way 0"]);
    }
}

#[test]
fn other_damage_is_named() {
    for w in WRITERS {
        let (good, many) = (w.packet(3, &[]), w.interface(&[]).repeat(1 << 16));
        for (blocks, why) in [
            (w.packet(5, &[]), "a block is too short for what it holds"),
            ([&good[..good.len() - 4], &[0; 4]].concat(), "a block's two lengths differ"),
            (w.numbers(&[(6, 4), (8, 4), (8, 4)]), "a block's two lengths differ"),
            (w.numbers(&[(6, 4), (17 << 20, 4), (0, 4)]), "a block claims more than 16 MiB"),
            ([w.section(), good.clone()].concat(), "a frame names no interface"),
            (w.block(0x0a0d_0d0a, &[], &[0; 16]), "a section has no byte order"),
            (many, "a section has more than 65536 interfaces"),
        ] {
            let lines = read(&[w.section(), w.interface(&[]), blocks]);
            assert!(matches!(&lines[..], [line] if line.starts_with(why)), "{lines:?}, not {why}");
        }
    }
}
