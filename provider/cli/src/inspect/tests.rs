//! No capture, however damaged, may make `rfx inspect` panic, stall or print control characters.

use std::path::Path;
use std::{env, fs};

use super::*;

fn samples() -> Vec<Vec<u8>> {
    let captures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../interop-tests/captures");
    let folders = ["rxe", "rfx"].map(|folder| fs::read_dir(captures.join(folder)).unwrap());
    let mut files: Vec<_> =
        folders.into_iter().flatten().map(|file| file.unwrap().path()).collect();
    files.sort();
    files
        .iter()
        .map(|file| fs::read(file).unwrap())
        .filter(|bytes| bytes.len() < 64 << 10)
        .collect()
}

fn mutate(bytes: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let at = random.usize(..bytes.len());
    let len = random.usize(1..=256).min(bytes.len() - at);
    match random.u8(..64) {
        0 => bytes.truncate(at + 1),
        1 => bytes.copy_within(at..at + len, 0),
        2 => bytes.extend_from_within(..),
        3..16 => bytes[at..at + len.min(4)].fill([0, 0x7f, 0x80, 0xff][random.usize(..4)]),
        _ => bytes[at] = random.u8(..),
    }
}

/// `RFX_INSPECT_RUNS` sets the number of seeds.
#[test]
fn damaged_captures_are_survived() {
    let runs = env::var("RFX_INSPECT_RUNS").map_or(5000, |runs| runs.parse().unwrap());
    let (samples, mut read_to_the_end) = (samples(), 0);
    for seed in 0..runs {
        let random = &mut fastrand::Rng::with_seed(seed);
        // Those with extensions come first, and have the most to get wrong.
        let among = if random.bool() { 1 } else { samples.len() };
        let mut bytes = samples[random.usize(..among)].clone();
        (0..random.usize(1..40)).for_each(|_| mutate(&mut bytes, random));
        let Ok(reader) = Reader::new(&bytes[..]) else { continue };
        let (json, ignore_icrc) = (random.bool(), random.u8(..8) > 0);
        let (options, mut out) =
            (Options { all: true, json, ignore_icrc, ..Options::default() }, Vec::new());
        let Ending { damage, .. } = explain(reader, &options, &mut out).unwrap();
        assert!(
            out.iter().all(|&byte| byte == b'\n' || (b' '..=b'~').contains(&byte)),
            "seed {seed}"
        );
        read_to_the_end += u64::from(damage.is_none());
    }
    assert!(read_to_the_end > runs / 10, "the mutations do not get past the file's framing");
}
