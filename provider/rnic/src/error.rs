//! What can go wrong, each in one line.

use std::io;
use std::sync::Arc;

use rfx_transport::{PostError, SettingsError, VerdictError};
use rfx_usermem::HookError;
use rfx_wire::cm::reason;

type Source = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. It prints as one line that names the cause.
///
/// ```
/// # use rfx_rnic::*;
/// use std::{error::Error as _, io};
///
/// let (device, _peer) = Device::pair()?;
/// let _first = device.listen(([0, 0, 0, 0], 7471), 16)?;
/// let error = device.listen(([0, 0, 0, 0], 7471), 16).unwrap_err();
/// let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
/// assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::AddrInUse));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or setting is wrong, or the object is in the wrong state.
    #[error("{0}")]
    Invalid(String),
    /// The send or receive queue has no room until some work completes.
    #[error("the queue is full")]
    QueueFull,
    /// One of the [`limits`](crate::limits) is reached, or memory ran out.
    #[error("{0}")]
    Exhausted(&'static str),
    /// The object cannot be changed while it is in this use.
    #[error("{0}")]
    Busy(String),
    /// The memory to register is not mapped, or not with the rights asked for.
    #[error("the memory is not mapped, or is read-only and was to be written")]
    BadAddress,
    /// rfx could not see this process unmap memory, so it registers none that could be replaced.
    #[error("memory can be registered only on demand, because rfx cannot see it unmapped: {0}")]
    Unhooked(#[source] &'static HookError),
    /// A [`ReadGuard`](crate::ReadGuard) can no longer show its bytes. Take a new one.
    #[error("too much of the region has changed since the guard was taken; take a new one")]
    Stale,
    /// A completion was lost. The queue is of no further use.
    #[error("the completion queue overran; make it larger, or poll it sooner")]
    Overrun,
    /// The object came through a `fork`. A child can only drop it, and open a device of its own.
    #[error("this belongs to the parent process; open the device again after a fork")]
    Inherited,
    /// A commit or reject was refused.
    #[error(transparent)]
    Verdict(#[from] VerdictError),
    /// A connection was turned down.
    #[error("the connection was refused: {}", refusal(*reason))]
    #[non_exhaustive]
    Refused {
        /// The CM's code: 28 from the peer's program, 8 if none listens.
        reason: u16,
        /// What the peer sent along, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The peer did not answer in time.
    #[error("the peer did not answer in time")]
    TimedOut,
    /// A [message](crate::message)'s deadline passed before it could be sent, so the receiver will never get it.
    #[error("the message was not sent before its deadline: {}", obstacle(cause.as_deref()))]
    #[non_exhaustive]
    NotSent {
        /// Why there was no connection. With none, the receiver's window was full.
        #[source]
        cause: Option<Arc<Error>>,
    },
    /// The interface, the network or the operating system refused. Its source is an [`io::Error`], or the
    /// link's own error where no system call failed.
    #[error("{message}")]
    #[non_exhaustive]
    System {
        /// The cause and, if there is one, the remedy.
        message: String,
        /// The closest `errno`.
        errno: i32,
        /// For [`source`](std::error::Error::source). The second box keeps every `Result` small.
        #[doc(hidden)]
        source: Box<Source>,
    },
}

impl Error {
    /// The `errno` that libibverbs would give.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Verdict(VerdictError::Void) => libc::ECANCELED,
            Self::Invalid(_) | Self::Verdict(_) => libc::EINVAL,
            Self::QueueFull | Self::Exhausted(_) => libc::ENOMEM,
            Self::Busy(_) => libc::EBUSY,
            Self::BadAddress => libc::EFAULT,
            Self::Unhooked(_) => libc::EPERM,
            Self::Stale => libc::ESTALE,
            Self::Inherited => libc::EBADF,
            Self::Overrun => libc::EOVERFLOW,
            Self::Refused { .. } => libc::ECONNREFUSED,
            Self::TimedOut | Self::NotSent { .. } => libc::ETIMEDOUT,
            Self::System { errno, .. } => *errno,
        }
    }

    #[cold]
    pub(crate) fn invalid(why: impl Into<String>) -> Self {
        Self::Invalid(why.into())
    }

    /// For `map_err`: `action` completes "cannot".
    pub(crate) fn system(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::System {
            message: format!("cannot {action}: {cause}"),
            errno: cause.raw_os_error().unwrap_or(libc::EIO),
            source: Box::new(cause.into()),
        }
    }

    /// For what the device refuses where a kernel would, with the kernel's `errno`.
    pub(crate) fn os(errno: i32, message: String) -> Self {
        Self::System {
            message,
            errno,
            source: Box::new(io::Error::from_raw_os_error(errno).into()),
        }
    }

    // These are not `From`, which would make the other crates' errors part of this API.

    pub(crate) fn link(error: rfx_link::Error) -> Self {
        let (message, errno) = (error.to_string(), error.errno());
        let source = Box::new(match error {
            rfx_link::Error::System { cause, .. } | rfx_link::Error::Capture { cause, .. } => {
                cause.into()
            }
            other => other.into(),
        });
        Self::System { message, errno, source }
    }

    #[cold]
    pub(crate) fn post(error: PostError) -> Self {
        match error {
            PostError::Full => Self::QueueFull,
            PostError::Invalid(why) => Self::invalid(why),
        }
    }

    pub(crate) fn settings(error: SettingsError) -> Self {
        match error {
            SettingsError::Undecided => Self::Busy(error.to_string()),
            SettingsError::OutOfRange(why) => Self::invalid(why),
        }
    }
}

fn obstacle(cause: Option<&Error>) -> String {
    cause.map_or("the receiver has not decided the messages before it".into(), Error::to_string)
}

fn refusal(code: u16) -> String {
    match code {
        reason::CONSUMER => "the peer's program rejected it".into(),
        reason::INVALID_SERVICE_ID => "nothing listens there".into(),
        reason::INVALID_MTU => "the peer takes no path MTU, not even 256".into(),
        reason::STALE_CONNECTION => "the queue pair was still connected; try again".into(),
        reason::TIMEOUT => "the peer gave up waiting".into(),
        _ => format!("reason {code}"),
    }
}

/// Refuses a `value` above `limit`, by name.
pub(crate) fn at_most<T: PartialOrd + std::fmt::Display>(
    what: &str,
    value: T,
    limit: T,
) -> Result<(), Error> {
    if value > limit {
        return Err(Error::invalid(format!("{what} is {value}, but can be at most {limit}")));
    }
    Ok(())
}
