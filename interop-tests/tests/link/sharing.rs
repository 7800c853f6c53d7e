//! Several devices on one interface: slots, names, and which of them a frame from the wire reaches.

use std::collections::BTreeSet;
use std::net::IpAddr;

use rfx_interop::{IFACE, Pair};
use rfx_link::{Interface, Slot, XdpUse};

use super::end::*;

#[test]
fn a_frame_reaches_its_slot_and_qp1_and_multicast_reach_all() {
    let Pair { a, b } = Pair::new();
    let peer = open(&a);
    let devices = [(); 3].map(|()| next_device(&b));
    assert_eq!(devices.each_ref().map(|device| device.xdp.is_some()), [true, false, false]);

    let own = devices.each_ref().map(|device| frames_to(&b, device, 0..9, 200));
    let shared = frames_for_all(&b);
    send(&peer, &[own.concat(), shared.clone()].concat());
    assert_eq!(receive(devices[0].xdp.as_ref().unwrap(), 9), own[0]);
    assert_eq!(receive(&devices[0].packet, 4), shared);
    for (device, own) in devices.iter().zip(own).skip(1) {
        assert_eq!(receive(&device.packet, 13), [own, shared.clone()].concat());
    }
}

#[test]
fn af_xdp_goes_to_the_next_device_that_opens() {
    let Pair { a, b } = Pair::new();
    let peer = open(&a);
    let (mut owner, other) = (next_device(&b), next_device(&b));
    for round in 0..5 {
        drop(owner);
        assert_cross(&peer, &other.packet, &frames_to(&b, &other, round..9, 200));
        owner = next_device(&b);
        assert_cross(&peer, owner.xdp.as_ref().unwrap(), &frames_to(&b, &owner, round..9, 200));
    }
}

#[test]
fn slots_run_out_at_the_limit_and_each_interface_has_its_own() {
    let Pair { a, b } = Pair::new();
    a.ip("link add other0 up type veth peer name other1");
    let found = interface(&a);
    let take_all = || (0..Slot::COUNT).map(|_| Slot::take(&found).unwrap()).collect::<Vec<_>>();
    let mut slots = a.enter(take_all);
    assert_eq!(slots.iter().map(Slot::number).collect::<BTreeSet<_>>().len(), 128);

    let refusal = a.enter(|| device_here(XdpUse::Considerate)).unwrap_err();
    assert_eq!(refusal.errno(), libc::EBUSY);
    assert!(refusal.to_string().contains("128 rfx devices open, which is the limit"), "{refusal}");
    a.enter(|| Slot::take(&Interface::find(Some("other0"))?)).unwrap();
    b.enter(|| Slot::take(&found)).unwrap();

    slots.sort_by_key(Slot::number);
    for _ in 0..3 {
        let lowest: Vec<_> = a.enter(|| slots.iter().map(Slot::is_lowest_live).collect());
        assert!(lowest[0] && !lowest[1..].contains(&true));
        slots.remove(0);
    }
    assert!(a.enter(|| Slot::take(&found)).unwrap().number() < 3);
}

#[test]
fn a_name_has_one_holder() {
    let Pair { a, b: _b } = Pair::new();
    a.enter(|| {
        let [first, second] = [(); 2].map(|()| Slot::take(&interface(&a)).unwrap());
        assert!(!second.is_claimed("port/7"));
        let claim = first.claim("port/7").unwrap().unwrap();
        for slot in [&first, &second] {
            assert!(slot.is_claimed("port/7") && !slot.is_claimed("port/70"));
            assert!(slot.claim("port/7").unwrap().is_none());
        }
        drop(claim);
        assert!(second.claim("port/7").unwrap().is_some());
    });
}

#[test]
fn our_multicast_reaches_the_wire_and_each_device_here_once() {
    let Pair { a, b } = Pair::new();
    let devices = [(); 2].map(|()| next_device(&a));
    let far = device(&b, XdpUse::Never);
    let mut frames = frames_for_all(&a).split_off(2);
    frames.iter_mut().for_each(|frame| frame[6..12].copy_from_slice(&a.mac()));

    for sender in &devices {
        let wire = sender.xdp.as_ref().unwrap_or(&sender.packet);
        a.enter(|| send(&wire.with_copies_to(&sender.local), &frames));
        assert_eq!(receive(&far.packet, 2), frames);
        // As a switch in hairpin mode would. The last frame shows that the others have been by.
        let last = frames_for_all(&a).remove(0);
        send(&far.packet, &[&frames[..], std::slice::from_ref(&last)].concat());
        for device in &devices {
            assert_eq!(receive(&device.local, 2), frames);
            assert_eq!(receive(&device.packet, 1), std::slice::from_ref(&last));
        }
    }
}

#[test]
fn a_group_is_joined_until_its_last_member_leaves() {
    let Pair { a, b: _b } = Pair::new();
    for (group, mac) in [("239.1.2.3", "01:00:5e:01:02:03"), ("ff0e::9", "33:33:00:00:00:09")] {
        let is_joined = || {
            let list = a.ip(&format!("maddress show dev {IFACE}"));
            [group, mac].map(|address| list.contains(address))
        };
        let join = || a.enter(|| interface(&a).join(group.parse().unwrap())).unwrap();
        let (first, second) = (join(), join());
        drop(first);
        assert_eq!(is_joined(), [true; 2]);
        drop(second);
        assert_eq!(is_joined(), [false; 2]);
    }
    let refusal = a.enter(|| interface(&a).join(IpAddr::V4(a.ipv4()))).unwrap_err();
    assert_eq!(refusal.errno(), libc::EINVAL);
}
