//! `rfx run --require-traffic`: waits for the program, and seems as much like it as a parent can.

use std::ffi::{OsStr, c_int};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{
    Pid, Resource, Rlimit, getpgid, getpgrp, getpid, getppid, getrlimit,
    set_parent_process_death_signal, setrlimit,
};

use super::cannot_run;
use super::tally::{Tally, Totals};
use super::witness::Witness;
use crate::words::counted;
use crate::{Failure, Status};

/// Ends as the program does, unless that succeeds and nothing has crossed the device.
pub fn run(program: &OsStr, command: &mut Command) -> Result<(), Failure> {
    // From here on a signal is the program's, and cannot end us before we have cleaned up.
    let mut signals = SigSet::all();
    [Signal::SIGTTIN, Signal::SIGTTOU].into_iter().for_each(|signal| signals.remove(signal));
    let mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let signals = SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?;
    let mut tally = Tally::new().map_err(|error| {
        format!(
            "cannot make a socket in /tmp: {error}; set TMPDIR to a directory that can be written"
        )
    })?;
    let (name, value) = tally.variable();
    let mut child =
        start(command.env(name, value), mask).map_err(|error| cannot_run(program, &error))?;
    // Each open device takes two descriptors.
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });

    let status = wait(&mut child, &signals, &mut tally)?;
    let summary = summarize(&tally.finish());
    if status.success() {
        return summary.map(say).map_err(|line| Status::Negative.because(line));
    }
    say(summary.unwrap_or_else(|line| line));
    end_like(status)
}

fn say(line: String) {
    let _ = writeln!(io::stderr(), "rfx: {line}");
}

/// The program gets the signal mask and dispositions that we were given, and dies if we are killed.
fn start(command: &mut Command, mask: SigSet) -> io::Result<Child> {
    // While SIGCHLD is ignored, the kernel keeps no child's status.
    let (parent, on_child) = (getpid(), set_disposition(libc::SIGCHLD, libc::SIG_DFL));
    let prepare = move || {
        set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        if getppid() != Some(parent) {
            return Err(io::ErrorKind::Interrupted.into());
        }
        set_disposition(libc::SIGCHLD, on_child);
        Ok(mask.thread_set_mask()?)
    };
    // SAFETY: the closure only makes system calls, which is safe between fork and exec.
    unsafe { command.pre_exec(prepare) }.spawn()
}

/// Returns the old one.
fn set_disposition(signal: c_int, disposition: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: no handler survives an exec, so this is only ever `SIG_IGN` or `SIG_DFL`.
    unsafe { libc::signal(signal, disposition) }
}

fn wait(child: &mut Child, signals: &SignalFd, tally: &mut Tally) -> io::Result<ExitStatus> {
    // After the program, so that it has seen no signal which the program has missed.
    let (mut witness, program) = (Witness::start(), Pid::from_child(child));
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        tally.serve_until(signals.as_fd());
        let Ok(Some(signal)) = signals.read_signal() else { continue };
        let number = signal.ssi_signo.cast_signed();
        let was_for_group = witness.as_mut().and_then(|witness| witness.has_seen(number));
        witness.take_if(|_| was_for_group.is_none());
        let has_it = was_for_group == Some(true) && getpgid(Some(program)) == Ok(getpgrp());
        // The program's own signals, and the news of our children, are for us.
        let is_ours =
            signal.ssi_pid == child.id() || number == libc::SIGCHLD && signal.ssi_code > 0;
        if !has_it && !is_ours {
            // SAFETY: takes no pointers. The id is the child's until it has been waited for.
            unsafe { libc::kill(child.id().cast_signed(), number) };
        }
        if number == libc::SIGTSTP {
            // The shell waits for us to stop.
            suffer(number);
        }
    }
}

/// Has `signal` act on this process, although it is blocked.
fn suffer(signal: c_int) {
    let mut only = *SigSet::empty().as_ref();
    // SAFETY: the set is valid, and no handler of ours runs.
    unsafe {
        libc::sigaddset(&mut only, signal);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &only, std::ptr::null_mut());
    }
}

fn end_like(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // Our core would overwrite the program's.
        let _ =
            rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        set_disposition(signal, libc::SIG_DFL);
        suffer(signal);
    }
    // The first process of a container outlives its own signal.
    process::exit(status.code().unwrap_or(128 + status.signal().unwrap_or(0)))
}

/// The last line, which is an error if nothing crossed.
///
/// Frames alone prove nothing, since a connection that is refused takes some. Nor do messages alone,
/// since binding a window counts as one.
fn summarize(totals: &Totals) -> Result<String, String> {
    let sum = |suffix| totals.ending_in(suffix) as usize;
    let opened = counted(totals.devices, "time");
    let frames = sum("_tx_frames").saturating_add(sum("_rx_frames"));
    let (completed, taken) = (sum("messages_completed"), sum("messages_taken"));
    if totals.devices == 0 {
        Err("nothing crossed the device, which no process opened; check that the program is set to use RDMA".into())
    } else if frames == 0 || (completed, taken) == (0, 0) {
        Err(format!(
            "nothing crossed the device, which was opened {opened}; check that the program did not \
             fall back to TCP or shared memory"
        ))
    } else {
        Ok(format!(
            "the device was opened {opened}; it completed {} with {}, and took {taken} with {} from peers",
            counted(completed, "request"),
            counted(sum("bytes_completed"), "byte"),
            counted(sum("bytes_taken"), "byte"),
        ))
    }
}
