use std::collections::HashSet;
use std::ptr;

use rfx_rnic::{Access, CommitMode, Error, Status, Work};

use crate::{Side, pattern};

fn map(len: usize, protection: i32) -> *mut u8 {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping disturbs nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
    assert_ne!(base, libc::MAP_FAILED);
    base.cast()
}

#[test]
fn memory_without_the_rights_asked_for_is_refused() {
    let (a, _b) = Side::pair(CommitMode::Off);
    let (read_only, closed) = (map(4096, libc::PROT_READ), map(4096, libc::PROT_NONE));
    // SAFETY: the mappings are never removed, and nothing else refers to them.
    let register = |base, len, access| unsafe { a.domain.register(base, len, 0, access) };
    for (base, len, access) in [
        (read_only, 4096, Access::LOCAL_WRITE),
        (closed, 1, Access::empty()),
        (ptr::null_mut(), 1, Access::empty()),
        (read_only, usize::MAX, Access::empty()),
    ] {
        assert!(matches!(register(base, len, access), Err(Error::BadAddress)), "{base:?} {len}");
    }
    let region = register(read_only, 4096, Access::REMOTE_READ).unwrap();
    assert!(matches!(region.write(0, b"x"), Err(Error::BadAddress)));
    assert!(matches!(a.domain.allocate(8, Access::REMOTE_WRITE), Err(Error::Invalid(_))));
    assert!(matches!(a.domain.allocate(1 << 60, Access::empty()), Err(Error::Exhausted(_))));
}

#[test]
fn the_programs_memory_is_written_exactly_at_every_alignment() {
    let (a, b) = Side::pair(CommitMode::Off);
    let base = map(4096, libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the mapping is never removed, and nothing else refers to it.
    let region = unsafe { b.domain.register(base, 32, 0x1000, Access::all()) }.unwrap();
    for (offset, len) in (0..8).flat_map(|offset| (0..20).map(move |len| (offset, len))) {
        let mut expected = [0xee; 32];
        region.write(0, &expected).unwrap();
        expected[offset..][..len].copy_from_slice(&pattern(len));
        assert_eq!(a.run(Work::write(&pattern(len)[..], region.remote(offset))), Status::Success);
        assert_eq!(region.to_vec(..).unwrap(), expected);
    }
}

#[test]
fn work_that_names_a_dropped_or_foreign_region_fails() {
    let (a, b) = Side::pair(CommitMode::Off);
    let gone = a.domain.allocate(8, Access::empty()).unwrap().slice(..);
    assert_eq!(a.run(Work::write(gone, b.memory.remote(0))), Status::LocalProtection);

    let (left, right) = rfx_rnic::Device::pair().unwrap();
    let (a, _b) = Side::connect(&left, &right, CommitMode::Off);
    let other_domain = right.protection_domain().allocate(8, Access::all()).unwrap();
    assert_eq!(a.run(Work::write(b"x", other_domain.remote(0))), Status::RemoteAccess);
    assert_eq!(other_domain.to_vec(..).unwrap(), [0; 8]);
}

#[test]
fn keys_follow_no_pattern() {
    let (a, _b) = Side::pair(CommitMode::Off);
    let regions: Vec<_> =
        (0..200).map(|_| a.domain.allocate(1, Access::empty()).unwrap()).collect();
    let steps: HashSet<_> =
        regions.windows(2).map(|w| w[1].key().wrapping_sub(w[0].key())).collect();
    assert!(steps.len() > 190);
    for bit in 0..32 {
        let set = regions.iter().filter(|region| region.key() >> bit & 1 == 1).count();
        assert!((40..160).contains(&set), "bit {bit} is set in {set} of 200 keys");
    }
}

#[test]
fn a_replaced_region_keeps_its_key_and_no_other() {
    let (a, mut b) = Side::pair(CommitMode::Off);
    let new = b.domain.allocate(2, Access::all()).unwrap();
    let (old_place, new_place) = (b.memory.remote(0), new.remote(0));
    b.memory.replace(new).unwrap();
    assert_eq!(a.run(Work::write(b"hi", old_place)), Status::Success);
    assert_eq!(b.memory.to_vec(..).unwrap(), b"hi");
    assert_eq!(a.run(Work::write(b"no", new_place)), Status::RemoteAccess);
}

#[test]
fn an_atomic_write_that_cannot_be_stored_whole_fails() {
    let (a, b) = Side::pair(CommitMode::Off);
    let base = map(4096, libc::PROT_READ | libc::PROT_WRITE).wrapping_add(4);
    // SAFETY: the mapping is never removed, and nothing else refers to it.
    let region = unsafe { b.domain.register(base, 8, 0, Access::all()) }.unwrap();
    assert_eq!(a.run(Work::atomic_write([1; 8], region.remote(0))), Status::RemoteAccess);
    assert_eq!(region.to_vec(..).unwrap(), [0; 8]);
}
