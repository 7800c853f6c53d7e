use rfx_rnic::{Access, CommitMode, MemoryRegion, MemoryWindow, Remote, Status, WindowType, Work};

use crate::Side;

/// A window onto bytes 8..16 of a region that has no remote rights of its own.
struct View {
    a: Side,
    b: Side,
    region: MemoryRegion,
    window: MemoryWindow,
    at: Remote,
}

impl View {
    fn new(kind: WindowType) -> Self {
        let (a, b) = Side::pair(CommitMode::Off);
        let region = b.domain.allocate(32, Access::LOCAL_WRITE | Access::BIND).unwrap();
        let window = b.domain.window(kind).unwrap();
        let at = Remote { key: window.key() ^ 1, ..region.remote(8) };
        let bind = Work::bind(at.key, region.slice(8..16), Access::REMOTE_WRITE, false);
        assert_eq!(b.run(bind), Status::Success);
        assert_eq!(a.run(Work::write(b"a window", at)), Status::Success);
        assert_eq!(region.to_vec(7..17).unwrap(), b"\0a window\0");
        assert!(region.has_windows());
        Self { a, b, region, window, at }
    }

    #[track_caller]
    fn denies(&self, to: Remote) {
        assert_eq!(self.a.run(Work::write(b"intruder", to)), Status::RemoteAccess);
        assert_eq!(self.region.to_vec(7..17).unwrap(), b"\0a window\0");
    }
}

#[test]
fn a_window_shows_only_its_range_key_and_rights() {
    for (shift, flip) in [(1, 0), (-1, 0), (0, 1)] {
        let view = View::new(WindowType::One);
        let Remote { addr, key } = view.at;
        view.denies(Remote { addr: addr.wrapping_add_signed(shift), key: key ^ flip });
    }
    let View { a, at, window: _window, b: _b, region: _region } = View::new(WindowType::One);
    assert_eq!(a.run(Work::read(a.memory.slice(..8), at)), Status::RemoteAccess);
}

#[test]
fn each_way_of_closing_a_window_closes_it() {
    let view = View::new(WindowType::One);
    let unbind = Work::bind(view.window.key(), view.region.slice(..0), Access::empty(), false);
    assert_eq!(view.b.run(unbind), Status::Success);
    view.denies(view.at);

    let view = View::new(WindowType::Two);
    assert_eq!(view.b.run(Work::invalidate(view.at.key)), Status::Success);
    assert!(!view.region.has_windows());
    view.denies(view.at);

    let view = View::new(WindowType::Two);
    view.b.qp.post_receive(0, []).unwrap();
    assert_eq!(view.a.run(Work::send_with_invalidate(b"", view.at.key)), Status::Success);
    assert_eq!(view.b.completion().invalidated, Some(view.at.key));
    view.denies(view.at);

    let view = View::new(WindowType::Two);
    drop(view.region);
    assert_eq!(view.a.run(Work::write(b"x", view.at)), Status::RemoteAccess);
}

#[test]
fn a_bind_beyond_the_regions_rights_fails() {
    for (rights, len) in [(Access::LOCAL_WRITE, 8), (Access::BIND, 8), (Access::all(), 9)] {
        let (_a, b) = Side::pair(CommitMode::Off);
        let (region, window) = (b.domain.allocate(8, rights), b.domain.window(WindowType::Two));
        let (region, window) = (region.unwrap(), window.unwrap());
        let range = rfx_rnic::Slice::new(region.remote(0).addr, len, region.key());
        assert_eq!(
            b.run(Work::bind(window.key(), range, Access::REMOTE_WRITE, false)),
            Status::Bind
        );
    }
}

#[test]
fn an_undecided_write_can_still_be_read_when_an_invalidation_follows_it() {
    let View { a, b, at, region: _region, window: _window } = View::new(WindowType::Two);
    b.qp.set_commit_mode(CommitMode::Explicit).unwrap();
    b.qp.post_receive(0, []).unwrap();
    a.qp.post_batch(|batch| {
        batch.post(Work::write(b"payload", at))?;
        batch.post(Work::send_with_invalidate(b"", at.key))
    })
    .unwrap();
    let write = b.arrival();
    assert_eq!(b.cq.wait(Some(std::time::Duration::from_millis(50))).unwrap(), None);
    assert_eq!(write.to_vec().unwrap(), b"payload");
    write.commit().unwrap();
    assert_eq!(b.completion().invalidated, Some(at.key));
}
