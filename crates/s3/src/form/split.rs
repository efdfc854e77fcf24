//! Splits `multipart/form-data` as it arrives, holding back no more than a part's headers.

use crate::error::{Code, Error, Result};
use bytes::{Buf, Bytes, BytesMut};
use memchr::memmem;

const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_BOUNDARY_BYTES: usize = 200;

pub fn malformed() -> Error {
    Code::MalformedPOSTRequest.because("The body is not well-formed multipart/form-data.")
}

#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A field begins. Its name is in lower case.
    Start {
        name: String,
        filename: String,
    },
    Data(Bytes),
    /// The field is whole.
    End,
    /// No field follows.
    Last,
}

pub struct Splitter {
    delimiter: Vec<u8>,
    held: BytesMut,
    in_data: bool,
}

/// The value of `name` in a header such as `form-data; name="a;b"`.
fn parameter(header: &str, name: &str) -> Option<String> {
    let mut rest = header.split_once(';')?.1;
    loop {
        let (found, after) = rest.split_once('=')?;
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(';').unwrap_or((after.trim_end(), "")),
        };
        if found.trim_matches([';', ' ', '\t']).eq_ignore_ascii_case(name) {
            return Some(value.into());
        }
        rest = after;
    }
}

impl Splitter {
    /// What comes before the first field is given as the data of a field with no `Start`.
    pub fn new(content_type: &str) -> Result<Self> {
        if !content_type.to_ascii_lowercase().starts_with("multipart/form-data") {
            return Code::PreconditionFailed.fail("A POST to a bucket must be multipart/form-data.");
        }
        let boundary =
            parameter(content_type, "boundary").filter(|text| (1..=MAX_BOUNDARY_BYTES).contains(&text.len()));
        let delimiter = format!("\r\n--{}", boundary.ok_or_else(malformed)?).into_bytes();
        Ok(Self { delimiter, held: BytesMut::from(&b"\r\n"[..]), in_data: true })
    }

    pub fn push(&mut self, input: &[u8]) {
        self.held.extend_from_slice(input);
    }

    /// None asks for more input.
    pub fn pull(&mut self) -> Result<Option<Piece>> {
        if self.in_data {
            let found = memmem::find(&self.held, &self.delimiter);
            if found == Some(0) {
                self.held.advance(self.delimiter.len());
                self.in_data = false;
                return Ok(Some(Piece::End));
            }
            let sure = found.unwrap_or(self.held.len().saturating_sub(self.delimiter.len()));
            return Ok((sure > 0).then(|| Piece::Data(self.held.split_to(sure).freeze())));
        }
        if self.held.starts_with(b"--") {
            return Ok(Some(Piece::Last));
        }
        let Some(end) = memmem::find(&self.held[..self.held.len().min(MAX_HEAD_BYTES)], b"\r\n\r\n") else {
            return if self.held.len() < MAX_HEAD_BYTES { Ok(None) } else { Err(malformed()) };
        };
        let head = self.held.split_to(end + 4);
        let mut lines = str::from_utf8(&head).map_err(|_| malformed())?.split("\r\n");
        let padded = lines.next().is_some_and(|rest| rest.trim().is_empty());
        let disposition =
            lines.find(|line| padded && line.to_ascii_lowercase().starts_with("content-disposition:"));
        let disposition = disposition.ok_or_else(malformed)?;
        let name = parameter(disposition, "name").ok_or_else(malformed)?.to_ascii_lowercase();
        self.in_data = true;
        Ok(Some(Piece::Start { name, filename: parameter(disposition, "filename").unwrap_or_default() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn split(wire: &[u8], step: usize) -> Result<Vec<(String, Vec<u8>)>> {
        let mut splitter = Splitter::new("multipart/form-data; charset=x; boundary=\"edge\"")?;
        let mut fields = vec![(String::new(), Vec::new())];
        for input in wire.chunks(step) {
            splitter.push(input);
            while let Some(piece) = splitter.pull()? {
                match piece {
                    Piece::Start { name, .. } => fields.push((name, Vec::new())),
                    Piece::Data(data) => fields.last_mut().unwrap().1.extend(data),
                    Piece::End => {}
                    Piece::Last => return Ok(fields.split_off(1)),
                }
            }
        }
        Err(malformed())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_cutting_gives_the_same_fields(fields in vec(("[a-z;=]{1,4}", "(\r\n|-|--edg|é){0,8}"), 0..4), step in 1..40usize) {
            let part = |(name, value): &(String, String)| {
                format!("--edge\r\nContent-Disposition: form-data; filename=\"name=x\"; name=\"{name}\"\r\n\r\n{value}\r\n")
            };
            let wire = fields.iter().map(part).collect::<String>() + "--edge--\r\n";
            let expected: Vec<_> = fields.into_iter().map(|(name, value)| (name, value.into_bytes())).collect();
            assert_eq!(split(wire.as_bytes(), step).unwrap(), expected);
        }

        #[test]
        fn no_body_panics(wire in "(\r\n|--|edge|content-disposition:|;|name=|\"|é){0,16}", step in 1..9usize) {
            let _ = split(wire.as_bytes(), step);
        }
    }
}
