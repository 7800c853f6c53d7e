//! How much can be held at once.

use rfx_transport::limits::SEND_WINDOW;
use rfx_wire::Features;

use super::prelude::*;

const PACKETS: u32 = 100;

/// Posts 500 SENDs to a responder with this commit window. No keep-alive falls due.
fn fill(features: Features, window: u32) -> Pair {
    let mut pair = Pair::offering([Some(features); 2], params());
    pair.b.configure(|it| (it.mode, it.window) = (CommitMode::Explicit, window));
    pair.wait(ms(1));
    pair.b.expect(500, PACKETS * MTU);
    (0..500).for_each(|_| pair.a.send(PACKETS * MTU));
    pair.wait(ms(5));
    pair
}

#[test]
fn the_commit_window_alone_limits_what_an_rfx_peer_has_held() {
    for features in [Features::REFLECTION, Features::all()] {
        for window in [256, 400] {
            let mut pair = fill(features, window);
            assert_eq!((pair.b.qp.undecided(), pair.a.sent()), (window as usize, vec![]));
            for _ in 0..500 {
                pair.commit_one();
                pair.wait(ms(1));
            }
            assert_eq!(pair.a.sent(), [Success; 500]);
            // The backlog had room for all that came beyond the window.
            assert_eq!(pair.b.device.counted(Counter::OutOfSequence), 0);
            assert_eq!(pair.a.device.counted(Counter::Retransmit), 0);
        }
    }
}

#[test]
fn a_stock_peer_stops_at_its_own_window() {
    let pair = fill(Features::empty(), 256);
    assert_eq!(pair.b.qp.undecided() as u32, 1 + SEND_WINDOW / PACKETS);
}
