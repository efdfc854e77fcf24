//! Puts and gets over S3, with a connection for each operation in flight. Only headers are signed.

use super::target::{Moved, Perform, Target};
use crate::noise::{Random, check_read};
use crate::workload::Operation;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, header::HOST};
use hyper_util::rt::TokioIo;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};
use std::cell::RefCell;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;
use varve_io::{Result, entropy, error};

const SIGNED_FOR: Duration = Duration::from_secs(900);
/// Enough of a body for the code of an error.
const KEPT_BYTES: usize = 256;

type Connection = SendRequest<Full<Bytes>>;

struct Objects {
    address: SocketAddr,
    bucket: Bucket,
    keys: Credentials,
    object_bytes: u32,
    random: RefCell<Random>,
    idle: RefCell<Vec<Connection>>,
}

pub async fn connect(
    (address, region): (SocketAddr, String),
    name: String,
    keys: Credentials,
    (object_bytes, depth): (u32, u32),
) -> Result<Box<dyn Target>> {
    let open = async {
        let bucket = Bucket::new(format!("http://{address}").parse()?, UrlStyle::Path, name, region)?;
        let mut idle = Vec::new();
        for _ in 0..depth {
            idle.push(dial(address).await?);
        }
        let random = Random::new(entropy()).into();
        Ok(Objects { address, bucket, keys, object_bytes, random, idle: idle.into() }.into_target())
    };
    open.await.map_err(|cause: Box<dyn Error>| error!(Unavailable, "cannot reach S3 at {address}: {cause}"))
}

async fn dial(address: SocketAddr) -> Result<Connection, Box<dyn Error>> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::task::spawn_local(connection);
    Ok(sender)
}

impl Objects {
    fn request(&self, Operation { verb, item, .. }: Operation) -> hyper::http::Result<Request<Full<Bytes>>> {
        let (key, keys, mut data) = (format!("{}/{item}", self.object_bytes), Some(&self.keys), Vec::new());
        let (request, url) = if verb.is_write() {
            data = vec![0; self.object_bytes as usize];
            self.random.borrow_mut().fill(&mut data);
            (Request::builder().method("PUT"), self.bucket.put_object(keys, &key).sign(SIGNED_FOR))
        } else {
            (Request::builder(), self.bucket.get_object(keys, &key).sign(SIGNED_FOR))
        };
        let target = format!("{}?{}", url.path(), url.query().unwrap_or_default());
        request.uri(target).header(HOST, url.authority()).body(data.into())
    }

    async fn exchange(&self, operation: Operation) -> Result<(), Box<dyn Error>> {
        // At a low rate the gateway closes the connections that stay idle.
        self.idle.borrow_mut().retain(|connection| !connection.is_closed());
        let idle = self.idle.borrow_mut().pop();
        let mut connection = match idle {
            Some(connection) => connection,
            None => dial(self.address).await?,
        };
        connection.ready().await?;
        let (head, mut body) = connection.send_request(self.request(operation)?).await?.into_parts();
        let (mut start, mut length) = (Vec::new(), 0);
        while let Some(frame) = body.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            start.extend_from_slice(&data[..data.len().min(KEPT_BYTES - start.len())]);
            length += data.len();
        }
        if !head.status.is_success() {
            let text = String::from_utf8_lossy(&start);
            let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
            return Err(format!("the gateway answers {} {}", head.status.as_u16(), code.unwrap_or("")).into());
        }
        self.idle.borrow_mut().push(connection);
        match operation.verb.is_write() {
            true => Ok(()),
            false if length == self.object_bytes as usize => Ok(check_read(&start)?),
            false => Err(format!("an object of {} bytes has come with {length}", self.object_bytes).into()),
        }
    }
}

impl Perform for Objects {
    async fn perform(&self, operation: Operation) -> Moved {
        self.exchange(operation).await.map(|()| self.object_bytes.into()).map_err(|cause| cause.to_string())
    }
}
