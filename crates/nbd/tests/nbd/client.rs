//! A blocking NBD client that sends whatever it is told to.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;

use bytes::{Buf, BufMut};

use crate::memory::{Gateway, PATIENCE};

pub const EXPORT_NAME: u32 = 1;
pub const ABORT: u32 = 2;
pub const LIST: u32 = 3;
pub const STARTTLS: u32 = 5;
pub const INFO: u32 = 6;
pub const GO: u32 = 7;
pub const STRUCTURED_REPLY: u32 = 8;
pub const LIST_META_CONTEXT: u32 = 9;
pub const SET_META_CONTEXT: u32 = 10;

pub const ACK: u32 = 1;
pub const ERR_UNSUP: u32 = 0x8000_0001;
pub const ERR_POLICY: u32 = 0x8000_0002;
pub const ERR_INVALID: u32 = 0x8000_0003;
pub const ERR_TLS_REQD: u32 = 0x8000_0005;
pub const ERR_UNKNOWN: u32 = 0x8000_0006;
pub const ERR_TOO_BIG: u32 = 0x8000_0009;

pub const READ: u16 = 0;
pub const WRITE: u16 = 1;
pub const DISC: u16 = 2;
pub const FLUSH: u16 = 3;
pub const TRIM: u16 = 4;
pub const WRITE_ZEROES: u16 = 6;
pub const BLOCK_STATUS: u16 = 7;

pub const MIB: u32 = 1 << 20;

pub fn counted(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

pub fn info_data(name: &str) -> Vec<u8> {
    [counted(name), vec![0, 0]].concat()
}

pub fn context_data(name: &str, queries: &[&str]) -> Vec<u8> {
    let mut data = counted(name);
    data.put_u32(queries.len() as u32);
    data.extend(queries.iter().flat_map(|query| counted(query)));
    data
}

pub fn option_header(option: u32, length: u32) -> Vec<u8> {
    [&b"IHAVEOPT"[..], &option.to_be_bytes(), &length.to_be_bytes()].concat()
}

pub fn request(command: u16, flags: u16, cookie: u64, offset: u64, length: u32) -> Vec<u8> {
    let mut bytes = vec![0x25, 0x60, 0x95, 0x13];
    bytes.put_u16(flags);
    bytes.put_u16(command);
    bytes.put_u64(cookie);
    bytes.put_u64(offset);
    bytes.put_u32(length);
    bytes
}

pub fn write_request(cookie: u64, offset: u64, data: &[u8]) -> Vec<u8> {
    [&request(WRITE, 0, cookie, offset, data.len() as u32), data].concat()
}

#[derive(Debug, Default)]
pub struct Reply {
    pub cookie: u64,
    pub errno: u32,
    /// Read data, block status descriptors, or an error message.
    pub data: Vec<u8>,
}

pub struct Client<S> {
    pub stream: S,
}

impl Client<TcpStream> {
    /// Connected, with nothing said or heard.
    pub fn silent(gateway: &Gateway) -> Self {
        let stream = TcpStream::connect(gateway.address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self { stream }
    }

    pub fn tcp(gateway: &Gateway) -> Self {
        Self::silent(gateway).greet(3)
    }

    /// Ready for requests to `disk`, with structured replies and block status.
    pub fn attached(gateway: &Gateway) -> Self {
        Self::tcp(gateway).structured("disk").go("disk")
    }
}

impl Client<UnixStream> {
    pub fn unix(gateway: &Gateway) -> Self {
        let stream = UnixStream::connect(&gateway.socket).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { stream }.greet(3)
    }
}

impl<S: Read + Write> Client<S> {
    pub fn send(&mut self, bytes: &[u8]) {
        self.stream.write_all(bytes).unwrap();
        self.stream.flush().unwrap();
    }

    pub fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn number(&mut self, bytes: usize) -> u64 {
        self.take(bytes).as_slice().get_uint(bytes)
    }

    /// Waits for the gateway to hang up, and returns how many bytes came first.
    pub fn await_close(mut self) -> usize {
        let mut rest = Vec::new();
        if let Err(error) = self.stream.read_to_end(&mut rest) {
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        }
        rest.len()
    }

    pub fn greet(mut self, flags: u32) -> Self {
        assert_eq!(self.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        self.send(&flags.to_be_bytes());
        self
    }

    pub fn send_option(&mut self, option: u32, data: &[u8]) {
        self.send(&[&option_header(option, data.len() as u32), data].concat());
    }

    /// The type and data of each reply to an option, up to the final one.
    pub fn answers(&mut self, option: u32) -> Vec<(u32, Vec<u8>)> {
        let mut answers = Vec::new();
        loop {
            assert_eq!((self.number(8), self.number(4)), (0x3e889045565a9, option.into()));
            let (kind, length) = (self.number(4) as u32, self.number(4));
            answers.push((kind, self.take(length as usize)));
            if kind == ACK || kind >> 31 == 1 {
                return answers;
            }
        }
    }

    pub fn option(&mut self, option: u32, data: &[u8]) -> Vec<(u32, Vec<u8>)> {
        self.send_option(option, data);
        self.answers(option)
    }

    /// The type of the final reply to an option.
    pub fn verdict(&mut self, option: u32, data: &[u8]) -> u32 {
        self.option(option, data).pop().unwrap().0
    }

    pub fn structured(mut self, name: &str) -> Self {
        assert_eq!(self.verdict(STRUCTURED_REPLY, &[]), ACK);
        assert_eq!(self.option(SET_META_CONTEXT, &context_data(name, &["base:allocation"])).len(), 2);
        self
    }

    pub fn go(mut self, name: &str) -> Self {
        assert_eq!(self.verdict(GO, &info_data(name)), ACK);
        self
    }

    /// The next reply. A simple one that succeeds is followed by `simple_bytes` of data.
    pub fn reply(&mut self, simple_bytes: u32) -> Reply {
        let magic = self.number(4);
        if magic == 0x67446698 {
            let (errno, cookie) = (self.number(4) as u32, self.number(8));
            return Reply {
                cookie,
                errno,
                data: self.take(if errno == 0 { simple_bytes as usize } else { 0 }),
            };
        }
        assert_eq!((magic, self.number(2)), (0x668e33ef, 1));
        let (kind, cookie, length) = (self.number(2), self.number(8), self.number(4) as usize);
        let mut data = self.take(length);
        let (errno, fields) = match kind {
            0 => (0, 0),
            1 => (0, 8),
            5 => (0, 4),
            0x8001 => {
                assert_eq!((&data[4..]).get_u16() as usize, length - 6);
                (data.as_slice().get_u32(), 6)
            }
            _ => panic!("a chunk of type {kind}"),
        };
        Reply { cookie, errno, data: data.split_off(fields) }
    }

    /// One request, with a payload of `0xab` if it is a write.
    pub fn call(&mut self, command: u16, flags: u16, offset: u64, length: u32) -> Reply {
        self.send(&request(command, flags, u64::MAX, offset, length));
        if command == WRITE {
            self.send(&vec![0xab; length as usize]);
        }
        let reply = self.reply(if command == READ { length } else { 0 });
        assert_eq!(reply.cookie, u64::MAX);
        reply
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) {
        self.send(&write_request(7, offset, data));
        assert_eq!(self.reply(0).errno, 0);
    }

    pub fn read(&mut self, offset: u64, length: u32) -> Vec<u8> {
        let reply = self.call(READ, 0, offset, length);
        assert_eq!(reply.errno, 0);
        reply.data
    }
}

/// Bytes that differ by seed and by position.
pub fn pattern(seed: u64, length: u32) -> Vec<u8> {
    (0..u64::from(length))
        .map(|at| ((at + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
        .collect()
}
