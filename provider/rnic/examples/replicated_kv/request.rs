//! What a client asks of a replica.

use rfx_rnic::limits::MAX_REPLY;

/// A value comes back in a commit's reply, behind its version.
pub const MAX_VALUE: usize = MAX_REPLY - size_of::<u64>();

/// The reasons with which a replica rejects.
pub const MALFORMED: u32 = 1;
pub const VALUE_TOO_LONG: u32 = 2;

#[derive(Debug, Clone, Copy)]
pub enum Request<'a> {
    /// Of a key's values, the one with the highest version counts, in whatever order they come.
    /// The reply is its position in the replica's log.
    Put { key: &'a [u8], version: u64, value: &'a [u8] },
    /// The reply is the version and the value, or nothing.
    Get { key: &'a [u8] },
}

impl<'a> Request<'a> {
    pub fn encode(self) -> Vec<u8> {
        match self {
            Self::Put { key, version, value } => {
                [b"P", &version.to_be_bytes()[..], &(key.len() as u64).to_be_bytes(), key, value]
                    .concat()
            }
            Self::Get { key } => [b"G", key].concat(),
        }
    }

    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        match bytes.split_first()? {
            (b'P', rest) => {
                let (&version, rest) = rest.split_first_chunk()?;
                let (&key_len, rest) = rest.split_first_chunk()?;
                let (key, value) = rest.split_at_checked(u64::from_be_bytes(key_len) as usize)?;
                Some(Self::Put { key, version: u64::from_be_bytes(version), value })
            }
            (b'G', key) => Some(Self::Get { key }),
            _ => None,
        }
    }
}
