//! Every link carries frames as long as it says, and holds as many as it says.

use rfx_interop::{Host, Pair, wait_until};
use rfx_link::{Link, Links, MemoryLink, XdpUse};

use super::end::*;

/// Like [`send`], with buffers just as long as the frames.
fn send_exact(link: &Link, frames: &[Vec<u8>]) {
    for frame in frames {
        wait_until("the frame is sent", || {
            let queued = link.tx(0).transmit(ANY_QPN, frame.len(), 1, &mut |buffer| {
                buffer[..frame.len()].copy_from_slice(frame);
                Some(frame.len())
            });
            link.tx(0).flush();
            queued == 1
        });
    }
}

/// `to` is a link of `device`, which is on `host`.
fn keeps_its_word(from: &Link, to: &Link, host: &Host, device: &Links) {
    let longest = from.max_frame().min(to.max_frame());
    let edges = [3839, 3840, 3841, 7423, 7424, 7425, 7679, 7680, 7681, longest];
    for len in (60..longest).step_by(211).chain(edges).filter(|&len| len <= longest) {
        let frames = frames_to(host, device, len..len + 7, len);
        send_exact(from, &frames);
        assert!(receive(to, frames.len()) == frames, "{len} bytes on {to:?}");
    }
    for len in [64, longest] {
        // A long trickle leaves AF_XDP with the fewest buffers.
        let small = frames_to(host, device, 0..1, 64);
        for _ in 0..4500 {
            send_exact(from, &small);
            receive(to, 1);
        }
        let frames = frames_to(host, device, 0..to.control().capacity(len), len);
        assert!(frames.len() >= 100);
        send_exact(from, &frames);
        assert!(receive(to, frames.len()) == frames, "a full load of {len} bytes on {to:?}");
    }
    assert_eq!(to.control().dropped(), 0);
}

#[test]
fn the_wire_links_follow_the_mtu_up_to_9216() {
    for (mtu, longest) in [(1500, 1514), (9000, 9014), (12000, 9230)] {
        let Pair { a, b } = Pair::with(rfx_interop::Link { mtu, queues: 1 });
        let (fast, slow) = (device(&a, XdpUse::Required), device(&b, XdpUse::Never));
        let (xdp, packet) = (fast.xdp.as_ref().unwrap(), &slow.packet);
        assert_eq!([xdp.max_frame(), packet.max_frame()], [longest; 2]);
        keeps_its_word(xdp, packet, &b, &slow);
        keeps_its_word(packet, xdp, &a, &fast);
    }
}

#[test]
fn the_links_in_memory_always_carry_the_longest() {
    let Pair { a, b: _b } = Pair::new();
    let (one, other) = (device(&a, XdpUse::Never), device(&a, XdpUse::Never));
    let (left, right) = MemoryLink::pair().unwrap();
    assert_eq!([one.local.max_frame(), left.max_frame()], [9230; 2]);
    keeps_its_word(&one.local, &other.local, &a, &other);
    keeps_its_word(&left, &right, &a, &other);
}
