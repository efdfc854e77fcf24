//! The bytes of the handshake: options in, replies out. No I/O.
//!
//! Invariant: no length that a client claims is trusted beyond the bytes that it sent.

use bytes::{Buf, BufMut};

/// `NBDMAGIC`, `IHAVEOPT`, and the flags for fixed newstyle and no zeroes.
pub(crate) const GREETING: &[u8] = b"NBDMAGICIHAVEOPT\x00\x03";
pub(crate) const CLIENT_FIXED_NEWSTYLE: u32 = 1;
pub(crate) const CLIENT_NO_ZEROES: u32 = 2;
pub(crate) const OPTION_MAGIC: u64 = u64::from_be_bytes(*b"IHAVEOPT");
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;

pub(crate) const MAX_OPTION_BYTES: u32 = 16 << 10;
/// The protocol's limit on names and messages.
const MAX_STRING_BYTES: usize = 4096;

pub(crate) const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_STARTTLS: u32 = 5;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;
const OPT_STRUCTURED_REPLY: u32 = 8;
const OPT_LIST_META_CONTEXT: u32 = 9;
pub(crate) const OPT_SET_META_CONTEXT: u32 = 10;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

pub(crate) const ALLOCATION_CONTEXT: &[u8] = b"base:allocation";
pub(crate) const ALLOCATION_CONTEXT_ID: u32 = 1;

const PREFERRED_BLOCK_BYTES: u32 = 4096;

/// An option, understood.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Wish<'a> {
    ExportName(&'a str),
    Abort,
    List,
    StartTls,
    Info {
        name: &'a str,
        go: bool,
        wants_name: bool,
    },
    StructuredReply,
    /// `allocation` says whether the queries match `base:allocation`.
    MetaContext {
        name: &'a str,
        set: bool,
        allocation: bool,
    },
    Unknown,
}

/// Parses one option, or says what is wrong with it.
pub(crate) fn parse(option: u32, mut data: &[u8]) -> Result<Wish<'_>, &'static str> {
    const SHORT: &str = "the option ends before its fields do";
    let wish = match option {
        OPT_EXPORT_NAME => return name(data).map(Wish::ExportName),
        OPT_ABORT => return Ok(Wish::Abort),
        OPT_LIST => Wish::List,
        OPT_STARTTLS => Wish::StartTls,
        OPT_STRUCTURED_REPLY => Wish::StructuredReply,
        OPT_INFO | OPT_GO => {
            let name = name(counted(&mut data).ok_or(SHORT)?)?;
            let mut wants_name = false;
            for _ in 0..data.try_get_u16().or(Err(SHORT))? {
                wants_name |= data.try_get_u16().or(Err(SHORT))? == INFO_NAME;
            }
            Wish::Info { name, go: option == OPT_GO, wants_name }
        }
        OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => {
            let name = name(counted(&mut data).ok_or(SHORT)?)?;
            let set = option == OPT_SET_META_CONTEXT;
            let queries = data.try_get_u32().or(Err(SHORT))?;
            // Wildcards, and asking for nothing in particular, list everything but select nothing.
            let mut allocation = queries == 0 && !set;
            for _ in 0..queries {
                let query = counted(&mut data).ok_or(SHORT)?;
                allocation |= query == ALLOCATION_CONTEXT || (query == b"base:" && !set);
            }
            Wish::MetaContext { name, set, allocation }
        }
        _ => return Ok(Wish::Unknown),
    };
    if data.is_empty() { Ok(wish) } else { Err("the option has bytes after its last field") }
}

/// Takes a 32-bit length and that many bytes.
fn counted<'a>(data: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = data.try_get_u32().ok()?;
    data.split_off(..length as usize)
}

fn name(bytes: &[u8]) -> Result<&str, &'static str> {
    match str::from_utf8(bytes) {
        Ok(name) if name.len() <= MAX_STRING_BYTES && !name.contains('\0') => Ok(name),
        _ => Err("an export name is at most 4096 bytes of UTF-8, without NUL"),
    }
}

/// As much of `message` as the protocol allows.
pub(crate) fn clip(message: &str) -> &[u8] {
    &message.as_bytes()[..message.floor_char_boundary(MAX_STRING_BYTES)]
}

/// The error replies to an option.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Refusal {
    Unsupported = 1,
    Policy = 2,
    Invalid = 3,
    TlsRequired = 5,
    Unknown = 6,
    TooBig = 9,
}

/// The replies to one option, gathered to be sent at once.
pub(crate) struct Answer {
    option: u32,
    bytes: Vec<u8>,
}

impl Answer {
    pub fn to(option: u32) -> Self {
        Self { option, bytes: Vec::new() }
    }

    pub fn server(&mut self, name: &str) {
        self.put(2, &[&(name.len() as u32).to_be_bytes(), name.as_bytes()]);
    }

    /// Block sizes go to every client: they are the protocol's defaults, and bind none that did not ask.
    pub fn export(&mut self, size_bytes: u64, flags: u16, name: Option<&str>) {
        self.put(3, &[&INFO_EXPORT.to_be_bytes(), &size_bytes.to_be_bytes(), &flags.to_be_bytes()]);
        let sizes = [1, PREFERRED_BLOCK_BYTES, crate::request::MAX_PAYLOAD_BYTES].map(u32::to_be_bytes);
        self.put(3, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
        if let Some(name) = name {
            self.put(3, &[&INFO_NAME.to_be_bytes(), name.as_bytes()]);
        }
    }

    pub fn allocation_context(&mut self, id: u32) {
        self.put(4, &[&id.to_be_bytes(), ALLOCATION_CONTEXT]);
    }

    pub fn ack(mut self) -> Vec<u8> {
        self.put(1, &[]);
        self.bytes
    }

    pub fn refuse(mut self, refusal: Refusal, message: &str) -> Vec<u8> {
        self.put(1 << 31 | refusal as u32, &[clip(message)]);
        self.bytes
    }

    fn put(&mut self, kind: u32, fields: &[&[u8]]) {
        self.bytes.put_u64(REPLY_MAGIC);
        self.bytes.put_u32(self.option);
        self.bytes.put_u32(kind);
        self.bytes.put_u32(fields.iter().map(|field| field.len() as u32).sum());
        self.bytes.extend(fields.iter().copied().flatten());
    }
}
