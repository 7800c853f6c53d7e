//! Each sender has a TX queue of its own, where the NIC has enough.

use std::sync::mpsc;
use std::thread;

use rfx_interop::{PATIENCE, Pair, wait_until};
use rfx_link::{Link, MAX_TX_QUEUES, XdpUse};

use super::end::*;

fn send_as(sender: u8, link: &Link, frame: &[u8], meanwhile: impl Fn()) {
    let queued = link.tx(sender).transmit(ANY_QPN, frame.len(), 1, &mut |buffer| {
        meanwhile();
        buffer[..frame.len()].copy_from_slice(frame);
        Some(frame.len())
    });
    assert_eq!(queued, 1);
    wait_until("the frame is sent", || link.tx(sender).flush());
}

#[test]
fn senders_are_spread_over_the_nics_queues() {
    for (queues, expected) in
        [(1, &[36][..]), (4, &[6, 8, 10, 12]), (9, &[1, 2, 3, 4, 5, 6, 7, 8, 0])]
    {
        let (pair, a, b) = linked(rfx_interop::Link { mtu: 1500, queues });
        for sender in 0..MAX_TX_QUEUES as u8 {
            let frames = frames_for(&pair.b, 0..usize::from(sender) + 1, 64);
            frames.iter().for_each(|frame| send_as(sender, &a, frame, || {}));
            assert_eq!(receive(&b, frames.len()), frames);
        }
        assert_eq!(pair.b.frames_by_queue(), expected);
    }
}

#[test]
fn a_sender_that_stalls_in_the_middle_of_a_frame_holds_up_no_other() {
    for xdp in [XdpUse::Required, XdpUse::Never] {
        let Pair { a, b } = Pair::with(rfx_interop::Link { mtu: 1500, queues: 2 });
        let (from, to) = (device(&a, xdp), open(&b));
        let (link, frames) = (from.xdp.as_ref().unwrap_or(&from.packet), frames_for(&b, 0..2, 64));
        thread::scope(|scope| {
            send_as(0, link, &frames[0], || {
                let (done, wait) = mpsc::channel();
                let frame = &frames[1];
                scope.spawn(move || {
                    send_as(1, link, frame, || {});
                    done.send(())
                });
                wait.recv_timeout(PATIENCE).expect("the other sender is held up");
                assert_eq!(receive(&to, 1), frames[1..]);
            });
        });
        assert_eq!(receive(&to, 1), frames[..1]);
    }
}
