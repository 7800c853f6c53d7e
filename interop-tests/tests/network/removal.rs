//! The interface is removed under an open device, and made anew.

use std::thread;
use std::time::Duration;

use rfx_interop::{CProgram, IFACE, Link, PATIENCE, Pair, Run, wait_until};
use rfx_rnic::{LinkChoice, PortEvent, QpOptions, Status};

use crate::end::End;

fn make_anew(Pair { a, b }: &Pair) {
    a.plug_into(b, IFACE, Link::default());
    [a, b].into_iter().for_each(|host| host.configure(IFACE));
    [a, b].into_iter().for_each(|host| host.wait_for_link(IFACE));
}

#[test]
fn the_device_fails_its_work_and_a_new_one_works() {
    for link in [LinkChoice::Udp, LinkChoice::Xdp, LinkChoice::Packet] {
        let pair @ Pair { a, b } = &Pair::new();
        let (near, far) = End::connected(a, b, |config| config.link = link);
        assert_eq!(near.write_to(&far), Status::Success);
        far.qp.post_receive(1, [far.memory.slice(..)]).unwrap();
        a.ip(&format!("link set {IFACE} down"));
        near.wait_for(PortEvent::Down);
        near.post_write(&far);

        a.ip(&format!("link delete {IFACE}"));
        for end in [&near, &far] {
            assert_eq!(end.cq.wait(Some(PATIENCE)).unwrap().unwrap().status, Status::Flushed);
            assert!(end.warning().starts_with(r#""veth0" was removed"#));
            end.wait_for(PortEvent::Removed);
        }
        let wakeups = || near.device.counters().get("background_wakeups").unwrap();
        wait_until("the thread sleeps", || {
            let before = wakeups();
            thread::sleep(Duration::from_millis(100));
            wakeups() == before
        });

        make_anew(pair);
        let late = near.domain.queue_pair(&QpOptions::new(&near.cq, &near.cq)).unwrap();
        assert_eq!(late.init().unwrap_err().errno(), libc::ENODEV);
        // One failed device is closed first, and the other is not.
        drop((late, near));
        let (near, far) = End::connected(a, b, |config| config.link = link);
        assert_eq!([near.write_to(&far), far.write_to(&near)], [Status::Success; 2]);
    }
}

#[test]
fn a_c_program_gets_a_fatal_event_and_opens_the_device_again() {
    let sources = ["interop-tests/tests/verbs/rig.c", "interop-tests/tests/network/removal.c"];
    let program = CProgram::new("removal", &sources).with_rfxdv().flag("-lrdmacm").build();
    for link in ["udp", "xdp"] {
        let pair @ Pair { a, b } = &Pair::new();
        let mut command = a.rfx(&["--link", link], &program);
        let mut process = command.args(["removal", &b.namespace_path()]).start();
        process.wait_for_line("connected");
        a.ip(&format!("link delete {IFACE}"));
        process.wait_for_line("failed");
        make_anew(pair);
        process.send_line("");
        let output = process.succeed();
        // One line from each side.
        assert_eq!(output.stderr.matches(r#"rfx: "veth0" was removed"#).count(), 2, "{output}");
    }
}
