//! `rfx run --require-traffic`: waits for the program, and seems as much like it as a parent can.

use std::ffi::{OsStr, c_int};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Child, Command, ExitStatus};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{
    Resource, Rlimit, getpid, getppid, getrlimit, set_parent_process_death_signal, setrlimit,
};

use super::cannot_run;
use super::tally::{Tally, Totals};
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

    let failed = |error| format!("cannot count the traffic: {error}; check `ulimit -n`");
    let status = wait(&mut child, &signals, &mut tally).map_err(failed)?;
    let summary = summarize(&tally.finish().map_err(failed)?);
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
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        tally.serve_until(signals.as_fd())?;
        let Some(signal) = signals.read_signal()? else { continue };
        let number = signal.ssi_signo.cast_signed();
        // The terminal's signals reach the program by themselves, but for a hangup that comes to us
        // as the session's leader. Nor does the program get back what it has sent to its own group.
        let is_from_another = signal.ssi_code <= 0 && signal.ssi_pid != child.id();
        let is_leader = || rustix::process::getsid(None) == Ok(getpid());
        if is_from_another || number == libc::SIGHUP && signal.ssi_code > 0 && is_leader() {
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
fn summarize(totals: &Totals) -> Result<String, String> {
    let (sent, received) = (totals.ending_in("_tx_frames"), totals.ending_in("_rx_frames"));
    let opened = counted(totals.devices, "time");
    match (totals.devices, sent, received) {
        (0, ..) => {
            Err("nothing crossed the device, which no process opened; check that the program \
                        is set to use RDMA"
                .into())
        }
        (_, 0, 0) => Err(format!(
            "nothing crossed the device, which was opened {opened}; check that the program did not \
             fall back to TCP or shared memory"
        )),
        _ => Ok(format!(
            "the device was opened {opened}, sent {} and received {received}",
            counted(sent as usize, "frame")
        )),
    }
}
