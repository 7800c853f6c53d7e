//! Plain `rfx demo`: a stock program over rfx, then what a held ACK changes.

use std::io::Write;

use clap::ValueEnum;

use super::host::Host;
use super::{BOLD, Demo, pingpong, writes};
use crate::Failure;

pub fn show() -> Result<(), Failure> {
    // Styles are dropped unless this is a terminal that wants them.
    let out = &mut anstream::stdout();
    let [sender, receiver] = &Host::pair()?;
    writeln!(out, "{BOLD}rfx{BOLD:#} is an RDMA NIC in software: RoCEv2 over AF_XDP or UDP.")?;
    let (near, far) = (sender.address, receiver.address);
    if near == far {
        writeln!(out, "This demo may make no hosts of its own here, so both ends are on {near}.")?;
    } else {
        writeln!(
            out,
            "This demo made two hosts of its own, {near} and {far}, joined by a veth pair."
        )?;
    }
    pingpong::show(out, sender, receiver)?;
    writes::show(out, sender, receiver)?;
    writeln!(
        out,
        "\nThe sender did the same each time, and any RoCEv2 device could play its part."
    )?;
    writeln!(out, "To give your own program the device:  {BOLD}rfx run -- PROGRAM{BOLD:#}")?;

    writeln!(out, "\nMore experiments:")?;
    for demo in Demo::value_variants().iter().filter(|&&demo| demo != Demo::Tour) {
        writeln!(out, "   {BOLD}rfx demo {:9}{BOLD:#} {}", demo.name(), demo.title())?;
    }
    Ok(())
}
