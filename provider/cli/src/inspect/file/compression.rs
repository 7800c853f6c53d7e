//! Decompresses a capture as it is read. Its first bytes say how, whatever its name.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::input::damaged;
use crate::words::tame;

/// The most history that a file may ask for. `xz -9` and `zstd --long` stay within it.
const MAX_WINDOW: u32 = 128 << 20;
const LONGEST_MAGIC: u64 = 6;

/// Returns what `source` holds, which is `source` itself if that is not compressed.
pub fn open<'a>(mut source: impl BufRead + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    (&mut source).take(LONGEST_MAGIC).read_to_end(&mut magic)?;
    let source = Cursor::new(magic.clone()).chain(source);
    let (name, decoder): (_, Box<dyn Read>) = match magic[..] {
        [0x1f, 0x8b, ..] => ("gzip", Box::new(flate2::bufread::MultiGzDecoder::new(source))),
        [b'B', b'Z', b'h', ..] => ("bzip2", Box::new(bzip2::bufread::MultiBzDecoder::new(source))),
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            ("xz", Box::new(lzma_rust2::XzReader::new_mem_limit(source, true, MAX_WINDOW >> 10)))
        }
        [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => {
            ("lz4", Box::new(Lz4(lz4_flex::frame::FrameDecoder::new(source))))
        }
        // The second is a skippable frame, with which pzstd starts.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            ("zstd", Box::new(Zstd::new(source)))
        }
        _ => return Ok(Box::new(source)),
    };
    Ok(Box::new(BufReader::new(Named { name, decoder })))
}

/// Names the compression in a decoder's errors. None of them may pass for the file's clean end.
struct Named<R> {
    name: &'static str,
    decoder: R,
}

impl<R: Read> Read for Named<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let name = self.name;
        self.decoder.read(into).map_err(|error| match error.kind() {
            ErrorKind::Interrupted => error,
            ErrorKind::UnexpectedEof => damaged(&format!("its {name} stream is cut short")),
            ErrorKind::OutOfMemory => {
                damaged(&format!("its {name} stream needs more than {} MiB", MAX_WINDOW >> 20))
            }
            _ => damaged(&format!("its {name} stream is damaged ({})", tame(&error.to_string()))),
        })
    }
}

/// Goes on after the end of each lz4 frame, where the decoder stops.
struct Lz4<R: Read>(lz4_flex::frame::FrameDecoder<R>);

impl<R: BufRead> Read for Lz4<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        loop {
            let len = self.0.read(into)?;
            if len > 0 || into.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(len);
            }
        }
    }
}

/// Reads any number of zstd frames, and checks their sums.
struct Zstd<R> {
    source: R,
    decoder: FrameDecoder,
    in_frame: bool,
    /// It is returned once all that came before it has been read.
    failure: Option<io::Error>,
}

impl<R: BufRead> Zstd<R> {
    fn new(source: R) -> Self {
        let mut decoder = FrameDecoder::new();
        decoder.set_max_window_size(MAX_WINDOW.into());
        Self { source, decoder, in_frame: false, failure: None }
    }

    fn start_frame(&mut self) -> io::Result<()> {
        match self.decoder.reset(&mut self.source) {
            Ok(()) => self.in_frame = true,
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => drop(io::copy(&mut (&mut self.source).take(length.into()), &mut io::sink())?),
            Err(error) => return Err(self.explain(error)),
        }
        Ok(())
    }

    fn decode_block(&mut self) {
        /// An empty block that is marked as the last, and room for a checksum.
        const ENDING: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];
        let one = || BlockDecodingStrategy::UptoBlocks(1);
        if let Err(error) = self.decoder.decode_blocks(&mut self.source, one()) {
            self.failure = Some(self.explain(error));
            // The decoder holds a whole window back until its frame ends, so this ends the frame.
            let _ = self.decoder.decode_blocks(&ENDING[..], one());
        }
    }

    fn explain(&mut self, error: FrameDecoderError) -> io::Error {
        match error {
            FrameDecoderError::WindowSizeTooBig { .. } => ErrorKind::OutOfMemory.into(),
            _ if self.source.fill_buf().is_ok_and(<[u8]>::is_empty) => {
                ErrorKind::UnexpectedEof.into()
            }
            _ => io::Error::other(error),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while !self.in_frame || self.decoder.can_collect() == 0 {
            if let Some(failure) = self.failure.take() {
                return Err(failure);
            } else if !self.in_frame {
                if self.source.fill_buf()?.is_empty() {
                    return Ok(0);
                }
                self.start_frame()?;
            } else if self.decoder.is_finished() {
                self.in_frame = false;
                let stated = self.decoder.get_checksum_from_data();
                if stated.is_some() && stated != self.decoder.get_calculated_checksum() {
                    return Err(damaged("wrong checksum"));
                }
            } else {
                self.decode_block();
            }
        }
        self.decoder.read(into)
    }
}
