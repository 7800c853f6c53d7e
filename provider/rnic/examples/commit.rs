//! Explicit commit: a store that accepts only the records whose checksum is right.
//!
//! The client uses plain WRITEs, and each completion tells it whether the store accepted the
//! record. The two devices are joined in memory, so this needs no privilege.

use std::thread;

use rfx_rnic::{Access, CommitMode, CompletionQueue, Device, Error, QpOptions, Status, Work};

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum.wrapping_add(*byte))
}

fn store(cq: &CompletionQueue) -> Result<(), Error> {
    while let Some(arrival) = cq.wait_arrival(None) {
        match arrival.to_vec()?.split_last() {
            Some((&sum, record)) if sum == checksum(record) => arrival.commit()?,
            _ => return arrival.reject(0),
        }
    }
    Ok(())
}

/// Writes a sound record, then a damaged one, and returns what the client saw.
fn run() -> Result<Vec<Status>, Error> {
    let (here, there) = Device::pair()?;
    let (client_cq, store_cq) = (here.completion_queue(16)?, there.completion_queue(16)?);
    let client = here.protection_domain().queue_pair(&QpOptions::new(&client_cq, &client_cq))?;

    let domain = there.protection_domain();
    let inbox = domain.allocate(256, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    let server = domain.queue_pair(&QpOptions::new(&store_cq, &store_cq))?;
    server.set_commit_mode(CommitMode::Explicit)?;
    server.connect(&client.endpoint())?;
    client.connect(&server.endpoint())?;
    let store = thread::spawn(move || store(&store_cq));

    let mut statuses = Vec::new();
    for damage in [0, 1] {
        let record = [&b"record"[..], &[checksum(b"record") ^ damage]].concat();
        client.post(Work::write(&record[..], inbox.remote(0)))?;
        statuses.extend(client_cq.wait(None)?.map(|completion| completion.status));
    }
    store.join().expect("the store does not panic")?;
    Ok(statuses)
}

fn main() -> Result<(), Error> {
    for (record, status) in ["sound", "damaged"].into_iter().zip(run()?) {
        println!("the {record} record completed with {status:?}");
    }
    Ok(())
}

#[test]
fn only_the_sound_record_succeeds() {
    assert_eq!(run().unwrap(), [Status::Success, Status::RemoteOperation]);
}
