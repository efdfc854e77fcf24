//! The `aws-chunked` framing of a body, signed or not, with its trailer.
//!
//! A chunk's bytes are passed on before its signature is checked, so that memory does not depend on
//! the size that a client chooses. Whoever takes them must keep nothing until `finish` succeeds.

use crate::auth::v4::Chain;
use crate::error::{Code, Error, Result};
use bytes::{Buf, Bytes};
use ring::digest::{Context, SHA256};

const MAX_LINE_BYTES: usize = 256;

#[derive(PartialEq)]
enum State {
    Size,
    Data { left: u64 },
    EndOfData,
    Trailer,
}

pub struct Decoder {
    state: State,
    line: Vec<u8>,
    chain: Option<Chain>,
    /// The running hash and the claimed signature of a signed chunk.
    chunk: Option<(Context, String)>,
    trailer: Option<(String, String)>,
    trailer_signed: bool,
}

fn broken() -> Error {
    Code::IncompleteBody.because("The body is cut short, or its chunks are malformed.")
}

pub fn bad_trailer() -> Error {
    Code::MalformedTrailerError
        .because("The trailer is malformed, or is not the one that x-amz-trailer announced.")
}

impl Decoder {
    pub fn new(chain: Option<Chain>) -> Self {
        Self {
            state: State::Size,
            line: Vec::new(),
            chain,
            chunk: None,
            trailer: None,
            trailer_signed: false,
        }
    }

    /// Takes the next run of data from `input`, or all of `input` if there is none in it.
    pub fn decode(&mut self, input: &mut Bytes) -> Result<Option<Bytes>> {
        while !input.is_empty() {
            if let State::Data { left } = self.state {
                let data = input.split_to(left.min(input.len() as u64) as usize);
                let left = left - data.len() as u64;
                self.state = if left == 0 { State::EndOfData } else { State::Data { left } };
                if let Some((hash, _)) = &mut self.chunk {
                    hash.update(&data);
                }
                return Ok(Some(data));
            }
            let end = memchr::memchr(b'\n', input);
            let length = end.map_or(input.len(), |at| at + 1);
            if self.line.len() + length > MAX_LINE_BYTES {
                return Err(broken());
            }
            self.line.extend_from_slice(&input[..length]);
            input.advance(length);
            if end.is_some() {
                self.take_line()?;
            }
        }
        Ok(None)
    }

    fn take_line(&mut self) -> Result<()> {
        let whole = String::from_utf8(std::mem::take(&mut self.line)).map_err(|_| broken())?;
        match self.state {
            State::Size => self.start_chunk(whole.strip_suffix("\r\n").ok_or_else(broken)?),
            State::EndOfData if whole == "\r\n" => self.end_chunk(State::Size),
            // Clients differ in how they end these lines, and in the blank ones between them.
            State::Trailer if whole.trim_ascii().is_empty() => Ok(()),
            State::Trailer => self.take_trailer(&whole),
            _ => Err(broken()),
        }
    }

    fn start_chunk(&mut self, line: &str) -> Result<()> {
        let (size, extension) = line.split_once(';').unwrap_or((line, ""));
        let left = u64::from_str_radix(size, 16).map_err(|_| broken())?;
        if self.chain.is_some() {
            let signature = extension.strip_prefix("chunk-signature=").ok_or_else(broken)?;
            self.chunk = Some((Context::new(&SHA256), signature.into()));
        }
        self.state = State::Data { left };
        if left == 0 { self.end_chunk(State::Trailer) } else { Ok(()) }
    }

    fn end_chunk(&mut self, next: State) -> Result<()> {
        if let (Some(chain), Some((hash, signature))) = (&mut self.chain, self.chunk.take()) {
            chain.chunk(hash.finish().as_ref(), &signature)?;
        }
        self.state = next;
        Ok(())
    }

    fn take_trailer(&mut self, line: &str) -> Result<()> {
        let (name, value) = line.split_once(':').ok_or_else(bad_trailer)?;
        let (name, value) = (name.to_ascii_lowercase(), value.trim_ascii());
        match (&mut self.chain, &self.trailer) {
            _ if self.trailer_signed => return Err(bad_trailer()),
            (Some(chain), trailer) if name == "x-amz-trailer-signature" => {
                let lines = trailer.as_ref().map(|(name, value)| format!("{name}:{value}\n"));
                chain.trailer(&lines.unwrap_or_default(), value)?;
                self.trailer_signed = true;
            }
            (_, None) => self.trailer = Some((name, value.into())),
            _ => return Err(bad_trailer()),
        }
        Ok(())
    }

    /// The trailer's name and value, once the input has ended.
    pub fn finish(&mut self) -> Result<Option<(String, String)>> {
        if self.state != State::Trailer {
            return Err(broken());
        }
        self.take_line()?;
        if self.chain.is_some() && self.trailer.is_some() && !self.trailer_signed {
            return Err(bad_trailer());
        }
        Ok(self.trailer.take())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    type Decoded = (Vec<u8>, Option<(String, String)>);

    fn decode(wire: &[u8], step: usize) -> Result<Decoded> {
        let (mut decoder, mut data) = (Decoder::new(None), Vec::new());
        for piece in wire.chunks(step) {
            let mut input = Bytes::copy_from_slice(piece);
            while let Some(run) = decoder.decode(&mut input)? {
                data.extend(run);
            }
        }
        Ok((data, decoder.finish()?))
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_cutting_gives_the_same_bytes(chunks in vec(vec(any::<u8>(), 1..40), 0..5), step in 1..60usize, cut: usize) {
            let mut wire = Vec::new();
            for chunk in &chunks {
                wire.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
            }
            wire.extend(b"0\r\n");
            assert!(decode(&wire[..cut % wire.len()], step).is_err());
            wire.extend(b"Name: value\r\n\r\n");
            assert_eq!(decode(&wire, step).unwrap(), (chunks.concat(), Some(("name".into(), "value".into()))));
        }

        #[test]
        fn no_framing_panics(wire in "(0|1|ffffffffffffffff|;|:|\r\n|\n|é){0,12}", step in 1..9usize) {
            let _ = decode(wire.as_bytes(), step);
        }
    }
}
