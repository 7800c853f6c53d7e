//! Mutations of whole steps. Steps vary in length, so a changed byte tends to garble all after it.

use arbitrary::{Arbitrary, Unstructured};
use fastrand::Rng;

use super::input::{Setup, Step};

/// More than any step takes.
const STEP_LEN: usize = 128;

/// Adds, replaces, changes, copies or drops one step, and at times those after it.
pub fn mutate(input: &[u8], seed: u32) -> Vec<u8> {
    let mut rng = Rng::with_seed(seed.into());
    let mut rest = input;
    let setup = take::<Setup>(&mut rest);
    let mut steps = Vec::new();
    while !rest.is_empty() {
        steps.push(take::<Step>(&mut rest));
    }

    let at = rng.usize(..=steps.len());
    match rng.u8(..8).min(if at < steps.len() { u8::MAX } else { 0 }) {
        0..3 => steps.insert(at, random_step(&mut rng)),
        3 => steps[at] = random_step(&mut rng),
        4 => steps.insert(rng.usize(..=steps.len()), steps[at].clone()),
        5 => drop(steps.remove(at)),
        _ => {
            let byte = rng.usize(..steps[at].len());
            steps[at][byte] = rng.u8(..);
            steps[at] = take::<Step>(&mut steps[at].as_slice());
        }
    }
    if rng.u8(..4) == 0 {
        steps.truncate(at + 1);
    }
    [setup, steps.concat()].concat()
}

/// Zeroes choose what is well-formed, so half of the bytes after the action are zero.
fn random_step(rng: &mut Rng) -> Vec<u8> {
    let bytes: [u8; STEP_LEN] =
        std::array::from_fn(|at| if at < 4 || rng.bool() { rng.u8(..) } else { 0 });
    take::<Step>(&mut bytes.as_slice())
}

/// Splits off the bytes of one `T`, with the zeroes that stand in for any that are missing.
fn take<T: for<'a> Arbitrary<'a>>(input: &mut &[u8]) -> Vec<u8> {
    let mut bytes = input[..input.len().min(STEP_LEN)].to_vec();
    bytes.resize(STEP_LEN, 0);
    let mut reader = Unstructured::new(&bytes);
    T::arbitrary(&mut reader).expect("any bytes will do");
    let len = STEP_LEN - reader.len();
    bytes.truncate(len);
    *input = input.get(len..).unwrap_or_default();
    bytes
}
