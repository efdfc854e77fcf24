//! The far end of a network benchmark. It acknowledges NBD's write requests, and drops their data.
//!
//! A connection opens with the name of the run, and gets nothing without it.

use super::nbd::{Pipeline, REPLY_BYTES, REPLY_MAGIC, REQUEST_BYTES};
use super::target::Target;
use crate::job::{MOST_CLIENTS, Run};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use varve_io::{Result, error};

/// Those of the step before may not have ended yet. Further ones are closed.
const MOST_CONNECTIONS: usize = 2 * MOST_CLIENTS as usize;
const CONNECT_TIME: Duration = Duration::from_secs(10);
const RECEIVE_BYTES: usize = 256 << 10;

/// Serves until the process ends. Returns the address that it has got.
pub fn listen(address: SocketAddr, run: Run) -> Result<SocketAddr> {
    let start = || {
        let listener = TcpListener::bind(address)?;
        let (bound, name) = (listener.local_addr()?, Arc::new(run.to_string()));
        std::thread::Builder::new().spawn(move || {
            for stream in listener.incoming().map_while(io::Result::ok) {
                let name = name.clone();
                if Arc::strong_count(&name) <= MOST_CONNECTIONS + 2 {
                    // The sender reports a connection that fails.
                    let _ = std::thread::Builder::new().spawn(move || absorb(stream, &name));
                }
            }
        })?;
        Ok(bound)
    };
    start().map_err(|cause: io::Error| error!(Unavailable, "cannot listen on {address}: {cause}"))
}

fn absorb(mut stream: TcpStream, name: &str) -> io::Result<()> {
    let mut data = vec![0; RECEIVE_BYTES];
    stream.set_read_timeout(Some(CONNECT_TIME))?;
    stream.read_exact(&mut data[..name.len()])?;
    if !data.starts_with(name.as_bytes()) {
        return Ok(());
    }
    stream.set_read_timeout(None)?;
    stream.set_nodelay(true)?;
    stream.write_all(&[0])?;
    let (mut request, mut reply) = ([0; REQUEST_BYTES], [0; REPLY_BYTES]);
    reply[..4].copy_from_slice(&REPLY_MAGIC.to_be_bytes());
    loop {
        stream.read_exact(&mut request)?;
        let length = u32::from_be_bytes(*request.last_chunk().expect("it is long enough")) as usize;
        for done in (0..length).step_by(RECEIVE_BYTES) {
            stream.read_exact(&mut data[..RECEIVE_BYTES.min(length - done)])?;
        }
        reply[8..].copy_from_slice(&request[8..16]);
        stream.write_all(&reply)?;
    }
}

pub async fn connect(address: SocketAddr, run: Run, item_bytes: u32) -> Result<Box<dyn Target>> {
    let open = async {
        let mut stream = tokio::net::TcpStream::connect(address).await?;
        stream.write_all(run.to_string().as_bytes()).await?;
        stream.read_u8().await?;
        Pipeline::over(stream, item_bytes)
    };
    tokio::time::timeout(CONNECT_TIME, open).await.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
        error!(Unavailable, "cannot reach {address}: {cause}; give a --port that the firewalls let through")
    })
}
