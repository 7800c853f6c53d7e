//! Recorded traffic: where it is, and the frames in it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use pcap_file::pcap::{PcapPacket, PcapReader, PcapWriter};

/// The folder of the rxe captures that ship with the source.
pub fn rxe_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("captures/rxe")
}

/// The folders that `RFX_TEST_CAPTURES` names.
pub fn extra_folders() -> Vec<PathBuf> {
    let folders = env::var_os("RFX_TEST_CAPTURES").filter(|folders| !folders.is_empty());
    let folders = folders.expect("set RFX_TEST_CAPTURES: see interop-tests/captures/README.md");
    env::split_paths(&folders).map(|folder| crate::workspace_dir().join(folder)).collect()
}

/// The `.pcap` files in `folder`, by name. There must be some.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<io::Result<Vec<_>>>);
    let entries = entries.unwrap_or_else(|error| panic!("{}: {error}", folder.display()));
    let mut files: Vec<_> = entries.iter().map(fs::DirEntry::path).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "pcap"));
    assert!(!files.is_empty(), "{} holds no .pcap file", folder.display());
    files.sort();
    files
}

/// Every frame in a capture.
pub fn read(path: &Path) -> Vec<Vec<u8>> {
    let name = path.display();
    let file = File::open(path).unwrap_or_else(|error| panic!("{name}: {error}"));
    let reader = PcapReader::new(file).unwrap_or_else(|error| panic!("{name}: {error}"));
    let frames = reader.into_iter().map(|frame| {
        let frame = frame.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert_eq!(frame.len(), frame.orig_len(), "{name} was recorded with a snap length");
        frame.into_data().into_owned()
    });
    frames.collect()
}

/// Makes a capture of Ethernet frames.
pub fn write(path: &Path, frames: &[Vec<u8>]) {
    let file = File::create(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    let mut writer = PcapWriter::new(file).expect("cannot write a capture");
    for frame in frames {
        let frame = PcapPacket::new(Duration::ZERO, frame.len() as u32, frame.as_slice());
        writer.write_packet(&frame.expect("a frame is too long")).expect("cannot write a capture");
    }
}
