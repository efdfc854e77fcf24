//! A password or the like, from a file or a pipe, where the list of processes does not show it.

use crate::error::{Error, Result};
use std::io::Read;

const MAX_INPUT_BYTES: u64 = 4096;

/// Without the end of its line, or the byte-order mark that some editors add.
pub fn read(what: &str, source: impl Read) -> Result<String> {
    let mut text = String::new();
    let read = source.take(MAX_INPUT_BYTES).read_to_string(&mut text);
    read.map_err(|error| Error::invalid(format!("cannot read {what}: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned())
}

pub fn read_password(source: impl Read) -> Result<String> {
    let password = read("the password", source)?;
    if password != password.trim() {
        return Err(Error::invalid(
            "the password begins or ends with white space, which nobody sees; remove it",
        ));
    }
    Ok(password)
}
