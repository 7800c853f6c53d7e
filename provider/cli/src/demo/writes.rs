//! The demo's second part: the same WRITE, acknowledged in three ways.

use std::io::Write;
use std::thread;
use std::time::Duration;

use anstyle::Style;
use rfx_rnic::{CommitMode, Config, Device, LinkKind, QpType, Records, Remote, Status, Work};

use super::host::Host;
use super::rig::End;
use super::timeline::Side::{Receiver, Sender};
use super::timeline::Timeline;
use super::{BAD, BOLD, DIM, GOOD, PATIENCE, timed_out};
use crate::Failure;

const AMOUNT: u64 = 70;
/// How long the receiver is busy elsewhere, and how long it then takes to check the request.
const BUSY: Duration = Duration::from_millis(200);
const CHECKING: Duration = Duration::from_millis(100);
const PLAIN: Style = Style::new();

struct Scene {
    title: &'static str,
    mode: CommitMode,
    balance: u64,
    /// The status that the moral depends on.
    outcome: Status,
    moral: &'static str,
}

const SCENES: [Scene; 3] = [
    Scene {
        title: "a. Plain RoCE",
        mode: CommitMode::Off,
        balance: 30,
        outcome: Status::Success,
        moral: "Success meant only that the bytes were placed.",
    },
    Scene {
        title: "b. The ACK waits for the commit",
        mode: CommitMode::Explicit,
        balance: 100,
        outcome: Status::Success,
        moral: "Success means that the receiving program accepted it.",
    },
    Scene {
        title: "c. The receiver can say no",
        mode: CommitMode::Explicit,
        balance: 30,
        outcome: Status::RemoteOperation,
        moral: "The refusal comes back in the completion itself.",
    },
];

pub fn show(out: &mut impl Write, sender: &Host, receiver: &Host) -> Result<(), Failure> {
    writeln!(out, "\n{BOLD}2. One RDMA WRITE, three ways{BOLD:#}\n")?;
    writeln!(out, "   The sender asks to withdraw {AMOUNT}. The receiver is busy for {BUSY:?},")?;
    writeln!(out, "   then takes {CHECKING:?} to check the balance. All times are measured.")?;

    let mut config = Config::default();
    config.records = Records::Off;
    config.interface = Some(sender.interface.into());
    let open = |host: &Host| host.enter(|| Ok(Device::open(&config)?));
    let devices = [open(sender)?, open(receiver)?];
    let link = devices[0].link();
    let name = if link.kind == LinkKind::Xdp { "AF_XDP" } else { "a UDP socket" };
    writeln!(out, "   {DIM}The link is {name}: {}.{DIM:#}", link.reason)?;
    for scene in SCENES {
        let end = |device| End::new(device, QpType::Rc, size_of::<u64>());
        let (from, to) = (end(&devices[0])?, end(&devices[1])?);
        to.qp.set_commit_mode(scene.mode)?;
        receiver.enter(|| Ok(to.qp.connect(&from.qp.endpoint())?))?;
        sender.enter(|| Ok(from.qp.connect(&to.qp.endpoint())?))?;

        writeln!(out, "\n   {BOLD}{}{BOLD:#}", scene.title)?;
        let timeline = Timeline::default();
        let status = play(&scene, &from, &to, &timeline)?;
        timeline.print(out)?;
        if status != scene.outcome {
            return Err(format!("the WRITE ended with {status:?}; please report this bug").into());
        }
        writeln!(out, "      {}", scene.moral)?;
    }
    Ok(())
}

fn play(scene: &Scene, from: &End, to: &End, timeline: &Timeline) -> Result<Status, Failure> {
    let send = || send(from, to.memory.remote(0), timeline);
    if scene.mode == CommitMode::Off {
        // The sender finishes although the receiving program has not even started.
        let status = send()?;
        return receive(scene, to, timeline).map(|()| status);
    }
    thread::scope(|scope| {
        let receiver = scope.spawn(|| receive(scene, to, timeline));
        let status = send();
        receiver.join().expect("the receiver does not panic").and(status)
    })
}

fn send(end: &End, inbox: Remote, timeline: &Timeline) -> Result<Status, Failure> {
    timeline.note(Sender, PLAIN, format!("posts WRITE \"withdraw {AMOUNT}\""));
    end.qp.post(Work::write(&AMOUNT.to_be_bytes(), inbox))?;
    let status = end.completion()?.status;
    match status {
        Status::Success => timeline.note(Sender, GOOD, "gets IBV_WC_SUCCESS"),
        Status::RemoteOperation => timeline.note(Sender, BAD, "gets IBV_WC_REM_OP_ERR"),
        other => timeline.note(Sender, BAD, format!("gets {other:?}")),
    }
    Ok(status)
}

fn receive(scene: &Scene, end: &End, timeline: &Timeline) -> Result<(), Failure> {
    const OVERDRAWN: u32 = 1;

    thread::sleep(BUSY);
    let arrival = (scene.mode == CommitMode::Explicit)
        .then(|| end.cq.wait_arrival(Some(PATIENCE)).ok_or_else(|| timed_out("the WRITE")))
        .transpose()?;
    let mut request = [0; size_of::<u64>()];
    end.memory.read(0, &mut request)?;
    let (amount, balance) = (u64::from_be_bytes(request), scene.balance);
    timeline.note(Receiver, PLAIN, format!("looks: withdraw {amount} of {balance}"));

    thread::sleep(CHECKING);
    match arrival {
        None => timeline.note(Receiver, BAD, "overdrawn, but too late"),
        Some(arrival) if amount <= balance => {
            timeline.note(Receiver, GOOD, "commits");
            arrival.commit()?;
        }
        Some(arrival) => {
            timeline.note(Receiver, BAD, "overdrawn: rejects");
            arrival.reject(OVERDRAWN)?;
        }
    }
    Ok(())
}
