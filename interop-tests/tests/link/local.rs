//! The local link between the devices of one host.

use rfx_interop::{Host, Pair, wait_until};
use rfx_link::{Link, Links, MAX_FRAME, XdpUse};

use super::end::*;

/// Runs `test` on a host with `N` devices.
fn with_devices<const N: usize>(test: impl FnOnce(&Host, [Links; N]) + Send) {
    let Pair { a, b: _b } = Pair::new();
    a.enter(|| test(&a, [(); N].map(|()| device_here(XdpUse::Never).unwrap())));
}

/// Queues as many of `frames` for `to` as its ring has room for, and returns how many.
fn queue_to(from: &Link, to: &Links, frames: &[Vec<u8>]) -> usize {
    let mut frames = frames.iter();
    from.tx(0).transmit(to.slot.id(7), MAX_FRAME, usize::MAX, &mut |buffer| {
        let frame = frames.next()?;
        buffer[..frame.len()].copy_from_slice(frame);
        Some(frame.len())
    })
}

#[test]
fn a_frame_reaches_its_slot_and_qp1_and_multicast_reach_all() {
    with_devices::<3>(|host, devices| {
        let own = devices.each_ref().map(|device| frames_to(host, device, 0..9, MAX_FRAME));
        let shared = frames_for_all(host);
        for sender in &devices {
            send(&sender.local, &[shared.clone(), own.concat()].concat());
            for (device, own) in devices.iter().zip(&own) {
                assert!(receive(&device.local, 13) == [&shared[..], own].concat());
            }
        }
    });
}

#[test]
fn a_full_ring_holds_back_its_own_frames_only_and_not_for_ever() {
    with_devices(|host, [sender, stopped, running]| {
        let (link, frames) = (&sender.local, frames_to(host, &stopped, 0..400, 4154));
        let room = queue_to(link, &stopped, &frames);
        assert!((200..400).contains(&room));
        assert_eq!((queue_to(link, &stopped, &frames), link.control().dropped()), (0, 0));

        assert_cross(link, &running.local, &frames_to(host, &running, 0..2000, 4154));
        assert_cross(link, &running.local, &frames_for_all(host));
        wait_until("the sender gives up", || queue_to(link, &stopped, &frames[..5]) == 5);
        assert_eq!(link.control().dropped(), 4 + 5);

        assert!(receive(&stopped.local, room) == frames[..room]);
        assert_cross(link, &stopped.local, &frames);
    });
}

#[test]
fn the_last_frames_of_a_device_outlive_it() {
    with_devices(|host, [receiver, sender]| {
        let frames = frames_to(host, &receiver, 0..500, 200);
        send(&sender.local, &frames);
        let for_the_dead = frames_to(host, &sender, 0..1000, 4154);
        drop(sender);
        assert!(receive(&receiver.local, 500) == frames);

        receiver.local.control().attend();
        send(&receiver.local, &for_the_dead);
        assert_eq!(
            (receiver.local.rx().receive(&mut |_| {}), receiver.local.control().dropped()),
            (Ok(0), 0)
        );
        assert!(receiver.local.control().arm() && readable(&receiver.local) == 0);
    });
}

#[test]
fn a_frame_asks_for_attention_only_on_a_link_that_is_armed() {
    with_devices(|host, [receiver, sender]| {
        let (from, to) = (&sender.local, &receiver.local);
        let frames = frames_to(host, &receiver, 0..1, 200);
        assert_cross(from, to, &frames);
        send(from, &frames);
        assert_eq!(readable(to), 0);
        assert!(!to.control().arm(), "a frame is waiting");

        assert_eq!(receive(to, 1), frames);
        assert!(to.control().arm() && readable(to) == 0);
        send(from, &frames);
        assert_eq!(readable(to), 1);
    });
}
