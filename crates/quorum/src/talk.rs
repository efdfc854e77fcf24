//! The messages on a line between two nodes: one each way, each a length and then JSON.
//! Their version is in the connection's preamble.

use serde::Serialize;
use serde::de::DeserializeOwned;
use std::io;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Room for a view with the certificates of an external etcd.
const MAX_MESSAGE_BYTES: usize = 256 << 10;

fn too_long() -> io::Error {
    io::Error::other(format!("a message is longer than {} KiB", MAX_MESSAGE_BYTES >> 10))
}

pub async fn send(line: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(message)?;
    if text.len() > MAX_MESSAGE_BYTES {
        return Err(too_long());
    }
    line.write_all(&[&(text.len() as u32).to_le_bytes()[..], &text].concat()).await?;
    line.flush().await
}

pub async fn receive<T: DeserializeOwned>(line: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let length = line.read_u32_le().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(too_long());
    }
    let mut text = vec![0; length];
    line.read_exact(&mut text).await?;
    serde_json::from_slice(&text).map_err(|_| io::Error::other("a message is malformed"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn read(mut bytes: &[u8]) -> io::Result<Vec<String>> {
        receive(&mut bytes).now_or_never().unwrap()
    }

    #[test]
    fn the_length_is_checked_before_anything_is_read() {
        assert!(read(&u32::MAX.to_le_bytes()).unwrap_err().to_string().contains("longer than"));
        assert!(send(&mut Vec::new(), &"x".repeat(MAX_MESSAGE_BYTES)).now_or_never().unwrap().is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn only_a_whole_message_is_read(message: Vec<String>, cut: prop::sample::Index) {
            let mut bytes = Vec::new();
            send(&mut bytes, &message).now_or_never().unwrap().unwrap();
            prop_assert_eq!(read(&bytes).unwrap(), message);
            prop_assert!(read(&bytes[..cut.index(bytes.len())]).is_err());
        }
    }
}
