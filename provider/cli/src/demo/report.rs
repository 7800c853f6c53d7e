//! How every experiment reads: what is tried, the fault without the feature, and the cure with it.

use std::fmt::Display;
use std::io::Write;

use anstyle::Style;

use super::{BAD, BOLD, GOOD};
use crate::Failure;

/// Styles are dropped unless stdout is a terminal that wants them.
pub struct Report(anstream::Stdout);

impl Report {
    pub fn new(title: &str) -> Result<Self, Failure> {
        let mut out = anstream::stdout();
        writeln!(out, "{BOLD}{title}{BOLD:#}\n")?;
        Ok(Self(out))
    }

    /// Prints indented lines: the set-up, or something that was measured.
    pub fn say(&mut self, text: impl Display) -> Result<(), Failure> {
        self.styled(Style::new(), text)
    }

    /// Begins the control, as in "Without staging".
    pub fn without(&mut self, feature: &str) -> Result<(), Failure> {
        Ok(writeln!(self.0, "\n{BOLD}Without {feature}{BOLD:#}")?)
    }

    /// Begins the same experiment with the feature on.
    pub fn with(&mut self, feature: &str) -> Result<(), Failure> {
        Ok(writeln!(self.0, "\n{BOLD}With {feature}{BOLD:#}")?)
    }

    /// States the control's fault. The demo fails unless it was `seen`.
    pub fn fault(&mut self, seen: bool, text: impl Display) -> Result<(), Failure> {
        self.conclude(seen, BAD, text)
    }

    /// States what the feature achieved. The demo fails unless it was `seen`.
    pub fn cure(&mut self, seen: bool, text: impl Display) -> Result<(), Failure> {
        self.conclude(seen, GOOD, text)
    }

    fn conclude(&mut self, seen: bool, style: Style, text: impl Display) -> Result<(), Failure> {
        if !seen {
            return Err(format!("this run did not show \"{text}\"; please report this bug").into());
        }
        self.styled(style, text)
    }

    fn styled(&mut self, style: Style, text: impl Display) -> Result<(), Failure> {
        for line in text.to_string().lines() {
            writeln!(self.0, "   {style}{line}{style:#}")?;
        }
        Ok(())
    }
}
