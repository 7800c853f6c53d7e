//! rfx on Linux's own NIC drivers, in a guest. Its peer is an rfx on the hypervisor, with standard frames.
//!
//! The guest takes long to boot, so its tests share one, which the standard harness cannot arrange.

mod harmless;
mod modes;
mod nic;

use std::cell::OnceCell;
use std::process::ExitCode;
use std::time::Instant;

use libtest_mimic::{Arguments, Trial};
use rfx_interop::bed::Guest;
use rfx_interop::cases;

use crate::nic::{E1000E, IGB, MODELS, Model, Nic, VIRTIO, VMXNET3};

/// Every start resets an igb, so these stand for the rest.
const CASES: [&str; 14] = [
    "rfx_requests::ipv4::clean::send",
    "rfx_requests::ipv4::clean::read",
    "rfx_requests::ipv4::clean::ib_write_bw",
    "rfx_requests::ipv6::clean::write_imm",
    "rfx_responds::ipv4::clean::write",
    "rfx_responds::ipv4::clean::atomics",
    "rfx_responds::ipv4::clean::ib_read_bw",
    "rfx_responds::ipv4::clean::ibv_ud_pingpong",
    "rfx_responds::ipv6::clean::ibv_rc_pingpong",
    "held::until_polled",
    "held::many_at_once",
    "held::reject",
    "held::receiver_commits_and_exits",
    "held::staged::commit_and_reject",
];

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for model in [IGB, VIRTIO, E1000E] {
        let cases =
            Vec::from_iter(cases::all().into_iter().filter(|it| CASES.contains(&it.name())));
        assert_eq!(cases.len(), CASES.len());
        for case in cases {
            let name = case.name().to_owned();
            trials.push(on(model, &name, move |nic| modes::passes(nic, &case)));
        }
        trials.push(on(model, "processes_and_kill", modes::processes_share_it_and_may_be_killed));
    }
    for model in [IGB, VIRTIO] {
        trials.push(on(model, "stopped", harmless::a_stopped_process_starves_nobody));
        trials.push(on(model, "empty_polls", modes::empty_polls_make_no_system_call));
    }
    for model in MODELS {
        trials.push(on(model, "doctor", modes::the_doctor_forecasts_the_mode));
        trials.push(on(model, "settings", harmless::nothing_is_left_changed));
    }
    trials.extend([
        on(VMXNET3, "pingpong", |nic| nic.pingpong("xdp")),
        on(IGB, "starts_with_xdp", |nic| modes::perftest_always_starts(nic, "xdp")),
        on(IGB, "starts_with_auto", |nic| modes::perftest_always_starts(nic, "auto")),
        on(IGB, "bystanders", harmless::a_transfer_survives_those_who_come_and_go),
        on(IGB, "reset", harmless::a_transfer_rides_out_a_reset),
        on(IGB, "new_address", harmless::a_new_address_needs_no_new_attach),
        on(E1000E, "fq", modes::the_packet_link_waits_for_fq),
    ]);

    // With one thread the trials run on this one, and so find the guest still running.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    libtest_mimic::run(&arguments, trials).exit_code()
}

thread_local! {
    static GUEST: OnceCell<Guest> = const { OnceCell::new() };
}

fn on(model: Model, name: &str, test: impl FnOnce(&Nic) + Send + 'static) -> Trial {
    Trial::test(format!("guest::drivers::{}::{name}", model.name), move || {
        GUEST.with(|guest| {
            let (nic, started) = (Nic::afresh(guest.get_or_init(nic::boot), model), Instant::now());
            test(&nic);
            print!("{:5.1} s ", started.elapsed().as_secs_f64());
        });
        Ok(())
    })
}
