//! A replica: it commits each group of requests once that is on its disk.

use std::collections::HashMap;
use std::error::Error;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::{Arc, Mutex};

use rfx_rnic::Device;
use rfx_rnic::message::{Message, MessageId, Receiver, ReceiverOptions, Verdict};

use crate::log::Log;
use crate::request::{MALFORMED, MAX_VALUE, Request, VALUE_TOO_LONG};

const GROUP: usize = 1024;

#[derive(Default)]
struct Table {
    values: HashMap<Vec<u8>, (u64, Vec<u8>)>,
    /// Where each put lies in the log.
    positions: HashMap<MessageId, u64>,
}

impl Table {
    /// Returns the verdict, and whether the message belongs in the log.
    fn apply(&mut self, id: Option<MessageId>, message: &[u8]) -> (Verdict, bool) {
        match (Request::parse(message), id) {
            (Some(Request::Get { key }), _) => {
                let found = self
                    .values
                    .get(key)
                    .map(|(version, value)| [&version.to_be_bytes(), &value[..]].concat());
                (Verdict::Commit(found.unwrap_or_default()), false)
            }
            (Some(Request::Put { value, .. }), _) if value.len() > MAX_VALUE => {
                (Verdict::Reject(VALUE_TOO_LONG), false)
            }
            (Some(Request::Put { key, version, value }), Some(id)) => {
                let held = self.values.entry(key.into()).or_default();
                *held = std::mem::take(held).max((version, value.into()));
                let position = self.positions.len() as u64;
                self.positions.insert(id, position);
                (Verdict::Commit(position.to_be_bytes().into()), true)
            }
            _ => (Verdict::Reject(MALFORMED), false),
        }
    }

    fn recall(&self, id: MessageId) -> Option<Verdict> {
        self.positions.get(&id).map(|position| Verdict::Commit(position.to_be_bytes().into()))
    }
}

/// Prints a line once it listens, and then runs until it is killed or its disk fails.
pub fn serve(devices: &[Device], port: u16, file: &Path) -> Result<(), Box<dyn Error>> {
    let (mut log, records) = Log::open(file)?;
    let mut table = Table::default();
    records.iter().for_each(|(id, message)| _ = table.apply(Some(*id), message));

    // A client that was sending when the last process died asks whether its put is in the log.
    let table = Arc::new(Mutex::new(table));
    let (mut options, shared) = (ReceiverOptions::default(), table.clone());
    options.recall(move |id| shared.lock().unwrap().recall(id));
    let receiver = Receiver::bind_with(devices, (Ipv4Addr::UNSPECIFIED, port), &options)?;
    println!("listening on port {}, with {} records", receiver.local_addr().port(), records.len());

    loop {
        let group = receiver.recv_many_blocking(GROUP)?;
        // It stays locked until the sync, so that nothing is recalled that is not on the disk.
        let mut table = table.lock().unwrap();
        let mut judge = |message: &Message| {
            let (verdict, is_kept) = table.apply(message.id(), message);
            message.id().filter(|_| is_kept).inspect(|&id| log.append(id, message));
            verdict
        };
        let verdicts = Vec::from_iter(group.iter().map(&mut judge));
        if let Err(error) = log.sync() {
            // Nothing more may be answered, not even a recall: only a restart shows what the disk has.
            eprintln!("cannot write {}: {error}", file.display());
            std::process::exit(1);
        }
        // It fails only for a verbs program that has gone away.
        let _ = Message::decide_all(group.into_iter().zip(verdicts));
    }
}
