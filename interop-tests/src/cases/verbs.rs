//! The libibverbs constants that cross the peer program's command line.

/// `enum ibv_wr_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    Write = 0,
    WriteImm = 1,
    Send = 2,
    SendImm = 3,
    Read = 4,
    CompareSwap = 5,
    FetchAdd = 6,
}

impl Op {
    /// The operations that carry bytes to the responder, which can hold them.
    pub(super) const MESSAGES: [Self; 4] = [Self::Send, Self::Write, Self::SendImm, Self::WriteImm];
    pub(super) const ATOMICS: [Self; 2] = [Self::CompareSwap, Self::FetchAdd];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Write => "write",
            Self::WriteImm => "write_imm",
            Self::Send => "send",
            Self::SendImm => "send_imm",
            Self::Read => "read",
            Self::CompareSwap => "compare_swap",
            Self::FetchAdd => "fetch_add",
        }
    }

    pub(super) fn is_write(self) -> bool {
        matches!(self, Self::Write | Self::WriteImm)
    }

    pub(super) fn has_immediate(self) -> bool {
        matches!(self, Self::SendImm | Self::WriteImm)
    }

    /// The `enum ibv_wc_opcode` of the requester's completion.
    pub(super) fn completes_as(self) -> u64 {
        match self {
            Self::Send | Self::SendImm => 0,
            Self::Write | Self::WriteImm => 1,
            Self::Read => 2,
            Self::CompareSwap => 3,
            Self::FetchAdd => 4,
        }
    }

    /// The `enum ibv_wc_opcode` of the responder's completion, if there is one.
    pub(super) fn is_received_as(self) -> Option<u64> {
        match self {
            Self::Send | Self::SendImm => Some(128),
            Self::WriteImm => Some(129),
            _ => None,
        }
    }
}

/// `enum ibv_wc_status`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    Success,
    Flushed,
    RemoteInvalidRequest,
    RemoteAccess,
    RemoteOperation,
    RetriesExceeded,
    RnrRetriesExceeded,
    Other(u64),
}

impl From<u64> for Status {
    fn from(code: u64) -> Self {
        match code {
            0 => Self::Success,
            5 => Self::Flushed,
            9 => Self::RemoteInvalidRequest,
            10 => Self::RemoteAccess,
            11 => Self::RemoteOperation,
            12 => Self::RetriesExceeded,
            13 => Self::RnrRetriesExceeded,
            _ => Self::Other(code),
        }
    }
}

/// `enum ibv_access_flags`.
pub(super) mod access {
    pub const WRITE: u32 = 2;
    pub const READ: u32 = 4;
    pub const ATOMIC: u32 = 8;
    pub const ALL: u32 = WRITE | READ | ATOMIC;
}

/// `IBV_QPS_RTS`.
pub(super) const QP_READY_TO_SEND: u64 = 3;
/// `IBV_QPS_SQD`.
pub(super) const QP_DRAINED: u64 = 4;
/// `IBV_QPS_ERR`.
pub(super) const QP_IN_ERROR: u64 = 6;

/// `enum rfxdv_commit_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    Polled = 1,
    Explicit = 2,
}
