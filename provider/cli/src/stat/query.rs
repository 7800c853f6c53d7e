//! What the devices of this network namespace say of themselves, made safe to print.

use std::time::Duration;
use std::{io, mem};

use rfx_rnic::stat::{Answer, Answers, Snapshot, ask_all};
use serde::Serialize;
use serde_json::Value;

use crate::exit::Failure;
use crate::words::tame;

#[derive(Debug, Default, Serialize)]
pub struct Survey {
    version: u32,
    pub devices: Vec<Device>,
    pub unanswered: Vec<Unanswered>,
    /// How many devices belong to other users.
    pub hidden: usize,
}

/// The process and the user are the kernel's word, and the rest is the device's.
#[derive(Debug, Serialize)]
pub struct Device {
    pub pid: i32,
    pub uid: u32,
    #[serde(flatten)]
    pub snapshot: Snapshot,
}

#[derive(Debug, Serialize)]
pub struct Unanswered {
    pub pid: Option<i32>,
    pub problem: String,
}

impl Survey {
    /// Measures the devices of `pids`, or all if there are none, for `length`.
    pub fn take(pids: &[i32], length: Duration) -> Result<Self, Failure> {
        let Answers { answers, hidden } = ask_all(pids, length)?;
        let mut survey = Self { version: 1, hidden, ..Self::default() };
        for Answer { process, line } in answers {
            match (process, line.and_then(|line| parse(&line))) {
                (Some((pid, uid)), Ok(snapshot)) => {
                    survey.devices.push(Device { pid, uid, snapshot })
                }
                (_, answer) => survey.unanswered.extend(answer.err().map(|error| Unanswered {
                    pid: process.map(|(pid, _)| pid),
                    problem: tame(&error.to_string()),
                })),
            }
        }
        survey.devices.sort_by_key(|device| (device.pid, device.snapshot.slot));
        Ok(survey)
    }
}

fn parse(line: &[u8]) -> io::Result<Snapshot> {
    let mut answer = serde_json::from_slice(line)?;
    tame_all(&mut answer);
    let mut snapshot: Snapshot = serde_json::from_value(answer)?;
    let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    snapshot.counters.retain(|name, _| !name.is_empty() && name.bytes().all(is_plain));
    Ok(snapshot)
}

fn tame_all(value: &mut Value) {
    match value {
        Value::String(text) => *text = tame(&mem::take(text)),
        Value::Array(items) => items.iter_mut().for_each(tame_all),
        Value::Object(members) => members.values_mut().for_each(tame_all),
        _ => {}
    }
}
