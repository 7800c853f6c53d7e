//! Man pages and shell completions, made from the same definitions as `--help`.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::{Arguments, Failure, output};

pub fn print_completions(shell: Shell) -> Result<(), Failure> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "rfx", &mut script);
    output::print(|out| out.write_all(&script))
}

/// Writes a page for the command, and one for each subcommand.
pub fn write_pages(directory: &Path) -> Result<(), Failure> {
    let mut rfx = Arguments::command().disable_help_subcommand(true);
    rfx.build();
    let subcommands = rfx.get_subcommands().filter(|command| !command.is_hide_set());
    for command in subcommands.chain([&rfx]) {
        let name = command.get_display_name().unwrap_or("rfx");
        let path = directory.join(format!("{name}.1"));
        std::fs::write(&path, page(command)?)
            .map_err(|error| format!("cannot write {path:?}: {error}; name another directory"))?;
    }
    Ok(())
}

/// What follows the options in `--help` is paragraphs, each a heading over aligned lines.
fn page(command: &Command) -> Result<Vec<u8>, Failure> {
    let notes = command.get_after_long_help().map(ToString::to_string).unwrap_or_default();
    let man = clap_mangen::Man::new(command.clone().after_long_help(None));
    let mut page = Vec::new();
    man.source(concat!("rfx ", env!("CARGO_PKG_VERSION"))).render(&mut page)?;
    for line in notes.lines() {
        let text = line.replace('\\', r"\e").replace('-', r"\-");
        page.extend(
            match text.strip_suffix(':') {
                Some(heading) if !line.starts_with(' ') => {
                    format!(".SH {}\n.nf\n", heading.to_uppercase())
                }
                _ => format!("\\&{}\n", text.strip_prefix("  ").unwrap_or(&text)),
            }
            .bytes(),
        );
    }
    Ok(page)
}
