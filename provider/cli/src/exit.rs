//! How every command ends: its exit status, and the line that says why.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Every status but 0, and the 2 that clap gives for a wrong command line.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// The report is complete, and the answer is no: a check failed, or nothing matched.
    Negative = 1,
    /// The input is damaged, and the report covers what could be read.
    Partial = 3,
    /// rfx could not do what was asked. This and the next two are those of `env` and `timeout`.
    Failed = 125,
    CannotRun = 126,
    NotFound = 127,
}

/// Why the command stops, in the words and with the status that the user gets.
#[derive(Debug)]
pub struct Failure {
    message: String,
    status: Status,
}

impl Status {
    /// `message` is one line, "cause; remedy", with outside text escaped.
    pub fn because(self, message: impl Display) -> Failure {
        Failure { message: message.to_string(), status: self }
    }
}

impl Failure {
    pub fn message(&self) -> &str {
        &self.message
    }
}

impl<T: Display> From<T> for Failure {
    fn from(cause: T) -> Self {
        Status::Failed.because(cause)
    }
}

pub fn conclude(outcome: Result<(), Failure>) -> ExitCode {
    let Err(Failure { message, status }) = outcome else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "rfx: {message}");
    ExitCode::from(status as u8)
}
