//! The records in one file's bytes, however a tool or an editor has saved them.

use std::borrow::Cow;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde::Deserialize;

use crate::words::tame;

/// Far more than any record takes. It bounds what one damaged record can cost.
const LONGEST_RECORD: usize = 256 << 10;
const MOST_DAMAGE: usize = 100;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// What triage uses of a record. Its text is fit to print.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    pub id: Option<String>,
    pub time: SystemTime,
    pub cause: String,
    pub explanation: String,
    pub host: String,
    /// With its version.
    pub driver: Option<String>,
    pub connection: Connection,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub struct Connection {
    pub address: Option<IpAddr>,
    pub qpn: Option<u32>,
    pub peer: Option<IpAddr>,
    pub peer_qpn: Option<u32>,
}

/// Format 1. All is optional here, so that what is missing can be told in plain words.
#[derive(Deserialize)]
struct Stored {
    rfx_record: Option<u64>,
    id: Option<String>,
    time: Option<String>,
    cause: Option<String>,
    explanation: Option<String>,
    host: Option<String>,
    driver: Option<String>,
    driver_version: Option<String>,
    connection: Option<Connection>,
}

impl TryFrom<Stored> for Record {
    type Error = String;

    fn try_from(stored: Stored) -> Result<Self, String> {
        match stored.rfx_record {
            Some(1) => {}
            Some(other) => return Err(format!("format {other}, which this rfx does not know")),
            None => return Err("not an rfx record: it has no \"rfx_record\"".into()),
        }
        let needed = |field: Option<String>, name| {
            let text = field.as_deref().map(str::trim).filter(|text| !text.is_empty());
            text.map(tame).ok_or_else(|| format!("the record has no \"{name}\""))
        };
        let time = needed(stored.time, "time")?;
        Ok(Self {
            id: stored.id,
            time: parse_time(&time)
                .ok_or_else(|| format!("the time \"{time}\" is not like 2030-01-31T23:59:00Z"))?,
            cause: needed(stored.cause, "cause")?,
            explanation: tame(&stored.explanation.unwrap_or_default()),
            host: needed(stored.host, "host")?,
            driver: stored.driver.map(|name| match stored.driver_version {
                Some(version) => tame(&format!("{name} {version}")),
                None => tame(&name),
            }),
            connection: stored.connection.unwrap_or_default(),
        })
    }
}

/// RFC 3339. rfx writes UTC, but a log collector may have turned that into local time.
fn parse_time(text: &str) -> Option<SystemTime> {
    let (local, zone) = match text.rfind(['+', '-']).filter(|&at| at > "2030-01-31".len()) {
        Some(at) => (&text[..at], text[at..].replace(':', "")),
        None => (text.strip_suffix('Z')?, "+0000".into()),
    };
    let local = humantime::parse_rfc3339_weak(local).ok()?;
    let digits: u64 = zone[1..].parse().ok().filter(|_| zone.len() == 5)?;
    let offset = Duration::from_mins(digits / 100 * 60 + digits % 100);
    let time = if zone.starts_with('+') { local - offset } else { local + offset };
    // The years from 1970 to 9999, which can be printed.
    (time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs() < 253_402_300_800).then_some(time)
}

/// Hands `each` every record of a file, or what is wrong with it. Records may follow one another,
/// or stand in an array. After a damaged one, it goes on at the next that it can find.
pub fn parse(bytes: &[u8], mut each: impl FnMut(Result<Record, String>)) {
    let text = decode(bytes);
    let text = text.as_bytes();
    let mut rest = skip_separators(text);
    if rest.is_empty() {
        return each(Err("the file is empty".into()));
    }
    if !rest.starts_with(b"{") && next_record(rest).is_empty() {
        return each(Err("not an rfx record: it holds no JSON object".into()));
    }
    let (mut damage, mut line, mut counted) = (0, 1, 0);
    while !rest.is_empty() {
        let start = text.len() - rest.len();
        let (outcome, after) = first_record(rest);
        rest = skip_separators(after);
        each(outcome.map_err(|why| {
            damage += 1;
            line += text[counted..start].iter().filter(|&&byte| byte == b'\n').count();
            counted = start;
            format!("line {line}: {why}")
        }));
        if damage == MOST_DAMAGE && !rest.is_empty() {
            return each(Err(format!("the rest is skipped, after {damage} damaged records")));
        }
    }
}

/// The record that `text` starts with, and what follows it.
fn first_record(text: &[u8]) -> (Result<Record, String>, &[u8]) {
    let window = &text[..text.len().min(LONGEST_RECORD)];
    let mut stream = serde_json::Deserializer::from_slice(window).into_iter::<Stored>();
    let why = match stream.next() {
        Some(Ok(stored)) => return (stored.try_into(), &text[stream.byte_offset()..]),
        Some(Err(error)) if !error.is_eof() => {
            // Its position would be one within the record.
            let message = error.to_string();
            tame(message.rsplit_once(" at line ").map_or(&message, |(what, _)| what))
        }
        _ if window.len() < text.len() => "the record is cut short, or longer than 256 KiB".into(),
        _ => "the record is cut short".into(),
    };
    (Err(why), next_record(&text[1..]))
}

/// From the next brace that starts a line, or a record as rfx writes it.
fn next_record(text: &[u8]) -> &[u8] {
    let starts = |&at: &usize| {
        text[at] == b'{'
            && (text[..at].ends_with(b"\n") || text[at..].starts_with(b"{\"rfx_record"))
    };
    &text[(0..text.len()).find(starts).unwrap_or(text.len())..]
}

fn skip_separators(mut text: &[u8]) -> &[u8] {
    loop {
        text = match text {
            // 0x1a ends a file that DOS has joined, and 0x1e starts a JSON text in a sequence.
            [b' ' | b'\t' | b'\r' | b'\n' | b'[' | b',' | b']' | 0x1a | 0x1e, rest @ ..] => rest,
            _ if text.starts_with(BOM) => &text[BOM.len()..],
            _ => return text,
        }
    }
}

/// UTF-8, or UTF-16 as a Windows shell's redirection leaves it.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let unit: fn([u8; 2]) -> u16 = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => u16::from_be_bytes,
        _ => {
            return str::from_utf8(bytes)
                .map_or_else(|_| String::from_utf8_lossy(bytes), Cow::from);
        }
    };
    let characters = char::decode_utf16(bytes.as_chunks().0.iter().map(|&pair| unit(pair)));
    characters.map(|character| character.unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
}
