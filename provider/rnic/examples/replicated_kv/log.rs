//! A replica's file. Each record is a length, its complement, a CRC-32, a message's identity and that message.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use rfx_rnic::message::MessageId;

const HEADER: usize = 12;

pub type Record = (MessageId, Vec<u8>);

#[derive(Debug)]
pub struct Log {
    file: File,
    unwritten: Vec<u8>,
}

impl Log {
    /// Returns the records too, which are on the disk by then, even if the last process did not get to sync them.
    pub fn open(path: &Path) -> io::Result<(Self, Vec<Record>)> {
        let mut file = File::options().read(true).append(true).create(true).open(path)?;
        file.try_lock()?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let (mut rest, mut records) = (&bytes[..], Vec::new());
        // A record that is cut short, or only zeros, is from a write that was never synced, so
        // nothing in it was committed.
        while let Some((header, behind)) = rest.split_first_chunk::<HEADER>()
            && rest.iter().any(|&byte| byte != 0)
        {
            let damage = || {
                let why =
                    format!("{} is damaged at byte {}", path.display(), bytes.len() - rest.len());
                io::Error::new(ErrorKind::InvalidData, why)
            };
            let [len, check, crc] =
                [0, 1, 2].map(|it| u32::from_be_bytes(header.as_chunks().0[it]));
            if len != !check {
                return Err(damage());
            }
            let Some((body, behind)) = behind.split_at_checked(len as usize) else { break };
            let whole = body.split_first_chunk().filter(|_| crc32fast::hash(body) == crc);
            let (&id, message) = whole.ok_or_else(damage)?;
            records.push((MessageId::from_bytes(id), message.into()));
            rest = behind;
        }
        file.set_len((bytes.len() - rest.len()) as u64)?;
        file.sync_all()?;
        File::open(std::path::absolute(path)?.parent().unwrap_or(path))?.sync_all()?;
        Ok((Self { file, unwritten: Vec::new() }, records))
    }

    pub fn append(&mut self, id: MessageId, message: &[u8]) {
        let body = [&id.to_bytes(), message].concat();
        let len = body.len() as u32;
        self.unwritten.extend([len, !len, crc32fast::hash(&body)].map(u32::to_be_bytes).concat());
        self.unwritten.extend(body);
    }

    /// One write and one fsync, for all that has been appended.
    pub fn sync(&mut self) -> io::Result<()> {
        if self.unwritten.is_empty() {
            return Ok(());
        }
        self.file.write_all(&std::mem::take(&mut self.unwritten))?;
        self.file.sync_data()
    }
}
