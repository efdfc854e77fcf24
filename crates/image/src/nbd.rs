//! A client of an NBD server that only reads: the fixed newstyle handshake, and simple replies.

use crate::Reader;
use percent_encoding::percent_decode_str;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::time::Duration;

const DEFAULT_PORT: u16 = 10809;
const PATIENCE: Duration = Duration::from_secs(10);
const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;
const FIXED_NEWSTYLE: u32 = 1;
const OPT_GO: u32 = 7;
const REP_ACK: u32 = 1;
const REP_INFO: u32 = 3;
const REP_ERR_TLS_REQD: u32 = 1 << 31 | 5;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;
const INFO_EXPORT: u16 = 0;
const INFO_BLOCK_SIZE: u16 = 3;
const CMD_READ: u16 = 0;
const CMD_DISC: u16 = 2;
const MOST_OPTION_BYTES: u32 = 64 << 10;
const MOST_OPTION_REPLIES: usize = 64;
/// The protocol's bound on the least size of a request.
const MOST_ALIGNMENT: u64 = 64 << 10;
/// What a server that names no limit has to take.
const DEFAULT_MOST_BYTES: u64 = 32 << 20;

pub fn is_url(source: &str) -> bool {
    source.split_once("://").is_some_and(|(scheme, _)| scheme.to_ascii_lowercase().starts_with("nbd"))
}

#[derive(Debug, PartialEq)]
enum Place {
    Tcp(String, u16),
    Unix(String),
}

/// The server, and the export's name.
fn parse(url: &str) -> Option<(Place, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8().ok().map(String::from);
    let (scheme, rest) = url.split_once("://")?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, export) = rest.split_once('/').unwrap_or((rest, ""));
    let place = match &*scheme.to_ascii_lowercase() {
        "nbd" if query.is_empty() && !authority.is_empty() && !authority.contains('@') => {
            let (host, port) = match authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) {
                Some((host, port)) => (host, port.parse().ok()?),
                None => (authority, DEFAULT_PORT),
            };
            Place::Tcp(host.trim_matches(['[', ']']).to_owned(), port)
        }
        "nbd+unix" if authority.is_empty() => {
            Place::Unix(decode(query.strip_prefix("socket=")?).filter(|path| path.starts_with('/'))?)
        }
        _ => return None,
    };
    Some((place, decode(export)?))
}

trait Socket: Read + Write + Send {}
impl<T: Read + Write + Send> Socket for T {}

fn dial(place: &Place) -> io::Result<Box<dyn Socket>> {
    match place {
        Place::Unix(path) => {
            let socket = UnixStream::connect(path)?;
            socket.set_read_timeout(Some(PATIENCE)).and(socket.set_write_timeout(Some(PATIENCE)))?;
            Ok(Box::new(socket))
        }
        Place::Tcp(host, port) => {
            let mut outcome = Err(io::Error::other("its host has no address"));
            for address in (host.as_str(), *port).to_socket_addrs()? {
                outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, PATIENCE / 2));
            }
            let socket = outcome?;
            socket
                .set_read_timeout(Some(PATIENCE))
                .and(socket.set_write_timeout(Some(PATIENCE)))
                .and(socket.set_nodelay(true))?;
            Ok(Box::new(socket))
        }
    }
}

fn take<const N: usize>(socket: &mut dyn Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    socket.read_exact(&mut bytes).map(|()| bytes)
}

fn strange() -> io::Error {
    io::Error::other("its answer is not that of an NBD server")
}

fn refused(why: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why)
}

pub struct Remote {
    socket: Box<dyn Socket>,
    size_bytes: u64,
    alignment: u64,
    /// Of one request. It is a multiple of the alignment.
    most_bytes: u64,
    cookie: u64,
}

pub fn connect(url: &str) -> io::Result<Remote> {
    let (place, export) = parse(url).ok_or_else(|| {
        refused("write nbd://HOST[:PORT][/EXPORT] or nbd+unix:///[EXPORT]?socket=/PATH; TLS is not spoken")
    })?;
    greet(dial(&place)?, &export)
}

fn greet(mut socket: Box<dyn Socket>, export: &str) -> io::Result<Remote> {
    let greeting = take::<18>(&mut socket)?;
    if greeting[..16] != [*b"NBDMAGIC", *OPTION_MAGIC].concat()
        || u32::from(greeting[17]) & FIXED_NEWSTYLE == 0
    {
        return Err(strange());
    }
    let go = [
        &(export.len() as u32).to_be_bytes(),
        export.as_bytes(),
        &1u16.to_be_bytes(),
        &INFO_BLOCK_SIZE.to_be_bytes(),
    ]
    .concat();
    socket.write_all(
        &[
            &FIXED_NEWSTYLE.to_be_bytes()[..],
            OPTION_MAGIC,
            &OPT_GO.to_be_bytes(),
            &(go.len() as u32).to_be_bytes(),
            &go,
        ]
        .concat(),
    )?;
    let (mut size_bytes, mut alignment, mut most_bytes) = (None, 1, DEFAULT_MOST_BYTES);
    for _ in 0..MOST_OPTION_REPLIES {
        let magic = u64::from_be_bytes(take(&mut socket)?);
        let [option, kind, length] =
            [take(&mut socket)?, take(&mut socket)?, take(&mut socket)?].map(u32::from_be_bytes);
        if magic != OPTION_REPLY_MAGIC || option != OPT_GO || length > MOST_OPTION_BYTES {
            break;
        }
        let mut body = vec![0; length as usize];
        socket.read_exact(&mut body)?;
        let body = &mut &body[..];
        match kind {
            REP_INFO => match u16::from_be_bytes(take(body)?) {
                INFO_EXPORT => {
                    size_bytes = Some(u64::from_be_bytes(take(body)?)).filter(|size| *size <= i64::MAX as u64)
                }
                INFO_BLOCK_SIZE => {
                    [alignment, _, most_bytes] = [take(body)?, take(body)?, take(body)?]
                        .map(|size| u64::from(u32::from_be_bytes(size)))
                }
                _ => {}
            },
            REP_ACK if (1..=MOST_ALIGNMENT.min(most_bytes)).contains(&alignment) => {
                most_bytes -= most_bytes % alignment;
                return Ok(Remote {
                    socket,
                    size_bytes: size_bytes.ok_or_else(strange)?,
                    alignment,
                    most_bytes,
                    cookie: 0,
                });
            }
            REP_ERR_UNKNOWN => return Err(refused("the server has no export of that name")),
            REP_ERR_TLS_REQD => {
                return Err(refused("the server wants TLS; put `qemu-nbd` or a tunnel in between"));
            }
            _ => return Err(io::Error::other(format!("the server refuses the export, with code {kind:#x}"))),
        }
    }
    Err(strange())
}

impl Remote {
    fn request(&mut self, command: u16, offset_bytes: u64, length: u32) -> io::Result<()> {
        self.cookie += 1;
        let head =
            [&REQUEST_MAGIC.to_be_bytes()[..], &[0, 0], &command.to_be_bytes(), &self.cookie.to_be_bytes()]
                .concat();
        self.socket.write_all(&[&head[..], &offset_bytes.to_be_bytes(), &length.to_be_bytes()].concat())
    }
}

impl Reader for Remote {
    fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    fn read(&mut self, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.is_empty() {
            return Ok(());
        }
        let start = offset_bytes - offset_bytes % self.alignment;
        let end = (offset_bytes + buffer.len() as u64).next_multiple_of(self.alignment).min(self.size_bytes);
        let mut all = vec![0; (end - start) as usize];
        for (part, at) in
            all.chunks_mut(self.most_bytes as usize).zip((start..).step_by(self.most_bytes as usize))
        {
            self.request(CMD_READ, at, part.len() as u32)?;
            let [magic, error] = [take(&mut self.socket)?, take(&mut self.socket)?].map(u32::from_be_bytes);
            if (magic, u64::from_be_bytes(take(&mut self.socket)?)) != (REPLY_MAGIC, self.cookie) {
                return Err(strange());
            } else if error != 0 {
                return Err(io::Error::other(format!(
                    "the server answers: {}",
                    io::Error::from_raw_os_error(error as i32)
                )));
            }
            self.socket.read_exact(part)?;
        }
        buffer.copy_from_slice(&all[(offset_bytes - start) as usize..][..buffer.len()]);
        Ok(())
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        let _ = self.request(CMD_DISC, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn urls() {
        let tcp =
            |host: &str, port, export: &str| Some((Place::Tcp(host.to_owned(), port), export.to_owned()));
        assert_eq!(parse("nbd://old"), tcp("old", 10809, ""));
        assert_eq!(parse("NBD://[::1]/a%20b/c"), tcp("::1", 10809, "a b/c"));
        assert_eq!(parse("nbd://[::1]:99/"), tcp("::1", 99, ""));
        assert_eq!(
            parse("nbd+unix:///x?socket=/run/a%3Fb"),
            Some((Place::Unix("/run/a?b".into()), "x".into()))
        );
        for wrong in
            ["nbd://", "nbds://old", "nbd://old:port", "nbd://me@old", "nbd+unix:///?socket=relative"]
        {
            assert_eq!(parse(wrong), None, "{wrong}");
        }
    }

    struct Script(io::Cursor<Vec<u8>>);

    impl Read for Script {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(buffer)
        }
    }

    impl Write for Script {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    /// All that a server of four bytes, in blocks of just two, says when it is asked for the middle two.
    fn conversation() -> Vec<u8> {
        let option = |kind: u32, body: &[u8]| {
            [
                &OPTION_REPLY_MAGIC.to_be_bytes()[..],
                [OPT_GO, kind, body.len() as u32].map(u32::to_be_bytes).as_flattened(),
                body,
            ]
            .concat()
        };
        let size = option(REP_INFO, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0]);
        let alignment = option(REP_INFO, &[0, 3, 0, 0, 0, 2, 0, 0, 0, 2, 0, 0, 0, 2]);
        let reply = |cookie: u64, data: &[u8]| {
            [&REPLY_MAGIC.to_be_bytes()[..], &[0; 4], &cookie.to_be_bytes(), data].concat()
        };
        [
            &b"NBDMAGICIHAVEOPT\0\x01"[..],
            &size,
            &alignment,
            &option(REP_ACK, &[]),
            &reply(1, b"di"),
            &reply(2, b"sk"),
        ]
        .concat()
    }

    fn middle(said: Vec<u8>) -> io::Result<[u8; 2]> {
        let (mut remote, mut buffer) = (greet(Box::new(Script(io::Cursor::new(said))), "")?, [0; 2]);
        if remote.size_bytes() < 3 {
            return Err(strange());
        }
        remote.read(1, &mut buffer).map(|()| buffer)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_server_that_stops_or_garbles_gets_an_error_and_no_panic(at in any::<usize>(), flip in 1..=255u8) {
            let mut said = conversation();
            let at = at % said.len();
            prop_assert_eq!(&middle(said.clone()).unwrap(), b"is");
            prop_assert!(middle(said[..at].to_vec()).is_err());
            said[at] ^= flip;
            let _ = middle(said);
        }
    }
}
