//! Runs every interop case against a second rfx, and against rxe in a guest of each kernel.
//!
//! A guest takes long to boot, so its tests share one, which the standard harness cannot arrange.

mod cm;
mod discovery;
mod hardware;
mod iser;
mod kernel_host;
mod networks;
mod senders;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use libtest_mimic::{Arguments, Failed, Trial};
use rfx_interop::bed::{Bed, Guest};
use rfx_interop::cases::{self, Case, rxe_stall};

const KERNELS: [&str; 2] = ["6.1", "6.12"];

fn main() -> ExitCode {
    let mut trials = Vec::new();
    for case in cases::all() {
        trials.push(Trial::test(format!("rfx::{}", case.name()), move || {
            Ok(timed(|| case.run(&Bed::rfx_pair("off")))?)
        }));
    }
    // These look for no particular packet. The two roles are the same here.
    let is_blind = |name: &str| name.starts_with("rfx_requests::ipv4") && !name.ends_with("::rnr");
    for case in cases::all().into_iter().filter(|case| is_blind(case.name())) {
        trials.push(Trial::test(format!("rfx::extended::{}", case.name()), move || {
            Ok(timed(|| case.run(&Bed::rfx_pair("on")))?)
        }));
    }
    for case in cases::all() {
        trials.push(Trial::test(format!("rfx::udp::{}", case.name()), move || {
            Ok(timed(|| case.run(&Bed::udp_pair("xdp", "off")))?)
        }));
    }
    for case in cases::all().into_iter().filter(|case| is_blind(case.name())) {
        trials.push(Trial::test(format!("rfx::udp::extended::{}", case.name()), move || {
            Ok(timed(|| case.run(&Bed::udp_pair("udp", "on")))?)
        }));
    }
    for kernel in KERNELS {
        let can_stall = kernel == "6.1";
        let run = if can_stall { rxe_stall::run_again_if_stalled } else { Case::run };
        for case in cases::all().into_iter().chain([rxe_stall::ack_within_a_message_stops_short()])
        {
            let name = case.name().to_owned();
            trials.push(in_guest(kernel, &name, move |bed, _| Ok(run(&case, bed)?)));
        }
        if can_stall {
            trials.push(in_guest(kernel, "rxe_stall::only_the_stall_is_run_again", |bed, _| {
                rxe_stall::only_the_stall_is_run_again(bed);
                Ok(())
            }));
        }
        for case in cases::all() {
            let name = format!("udp::{}", case.name());
            trials.push(on_link("udp", kernel, &name, move |bed, _| Ok(run(&case, bed)?)));
        }
        trials.push(on_link("udp", kernel, "udp::cm_rping", cm::rping_in_both_roles));
        trials.push(in_guest(kernel, "cm_rping", cm::rping_in_both_roles));
        trials.push(in_guest(kernel, "cm_refused", cm::each_side_refuses_a_port_that_is_closed));
        trials.push(in_guest(kernel, "cm_nvme", cm::nvme_delivers_its_connect_command));
        trials.push(in_guest(kernel, "sender_of_log", senders::the_log_outlives_its_replicas));
        trials.push(in_guest(kernel, "sender_of_chunks", senders::ordinary_writes_are_tracked));
        trials.push(in_guest(kernel, "discovery", discovery::rxe_is_sent_only_standard_packets));
        trials.push(in_guest(kernel, "tools", discovery::tools_show_both_devices));
        trials.push(in_guest(kernel, "router", networks::rxe_across_a_router));
        trials.push(in_guest(kernel, "ping", networks::rxe_answers_a_ping));
        trials.push(in_guest(kernel, "wireguard", networks::rfx_over_wireguard));
        trials.push(in_guest(kernel, "kernel_host", kernel_host::rfx_runs_beside_rxe));
        trials.push(in_guest(kernel, "kernel_cm", kernel_host::librdmacm_reaches_both));
    }
    trials.push(in_guest(KERNELS[1], "iser", iser::the_kernel_writes_and_reads_a_disk));
    trials.push(in_guest(KERNELS[1], "vlan_and_bond", networks::rfx_on_a_vlan_and_a_bond));
    trials.push(in_guest(KERNELS[1], "hardware_command", hardware::reports_on_a_peer));

    // With one thread the trials run on this one, in order, and so find the guest still running.
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let conclusion = libtest_mimic::run(&arguments, trials);
    BOOTED.take();
    conclusion.exit_code()
}

/// A kernel, and its guest unless that failed to boot.
type Booted = (&'static str, Option<(Bed, Guest)>);

thread_local! {
    static BOOTED: RefCell<Option<Booted>> = const { RefCell::new(None) };
}

fn in_guest(
    kernel: &'static str,
    name: &str,
    test: impl Fn(&Bed, &Guest) -> Result<(), Failed> + Send + 'static,
) -> Trial {
    on_link("xdp", kernel, name, test)
}

/// `link` is that of rfx, which runs beside the guest.
fn on_link(
    link: &'static str,
    kernel: &'static str,
    name: &str,
    test: impl Fn(&Bed, &Guest) -> Result<(), Failed> + Send + 'static,
) -> Trial {
    let run = move |booted: &mut Option<Booted>| {
        if booted.as_ref().is_none_or(|(running, _)| *running != kernel) {
            let (_, guest) = booted.insert((kernel, None));
            *guest = Some(Bed::rxe_guest(kernel));
        }
        let Some((_, Some((bed, guest)))) = booted else {
            return (Err("the guest did not boot".into()), String::new());
        };
        let console_before = guest.console().len();
        let attempt = AssertUnwindSafe(|| {
            bed.switch_link(guest, link);
            timed(|| test(bed, guest))
        });
        let outcome = catch_unwind(attempt).unwrap_or_else(|_| Err("it panicked".into()));
        let console = guest.console().split_off(console_before);
        if outcome.is_err() {
            eprintln!("{console}");
        }
        // Every later trial would wait for it in vain.
        booted.take_if(|_| console.contains("Kernel panic"));
        (outcome, console)
    };
    Trial::test(format!("guest::{kernel}::{name}"), move || {
        BOOTED.with_borrow_mut(|booted| match run(booted) {
            (Err(_), console) if shows_emulator_fault(&console) => {
                eprintln!("the emulator has crashed the guest, so this runs again in a new one");
                run(booted).0
            }
            (outcome, _) => outcome,
        })
    })
}

/// QEMU 7.2 now and then corrupts the flags register, and Linux then dies of a double fault. No
/// processor sets the bits from 22 up, so neither rfx nor rxe can have caused that.
fn shows_emulator_fault(console: &str) -> bool {
    let flags = console.split("EFLAGS: ").skip(1).filter_map(|rest| rest.get(..8));
    let mut flags = flags.filter_map(|digits| u32::from_str_radix(digits, 16).ok());
    console.contains("double fault") && flags.any(|flags| flags >> 22 != 0)
}

/// Prints how long `test` took, which shows where the suite's time goes.
fn timed<T>(test: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let outcome = test();
    print!("{:5.1} s ", started.elapsed().as_secs_f64());
    outcome
}
