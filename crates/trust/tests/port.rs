//! Real sockets between nodes on loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{LocalSet, spawn_local};
use varve_cluster::NodeId;
use varve_rpc::{Incoming, Network};
use varve_trust::{Authority, Caller, Founding, Identity, Line, Port, Token, call_as_guest};

const FOUNDING: Founding = Founding { number: 1, stamp: 7 };
const MESSAGE: &[u8] = b"a block of some user's data";

fn ip(node: u32) -> IpAddr {
    Ipv4Addr::new(127, 0, 0, node as u8).into()
}

fn port(authority: &Authority, node: u32, founding: Founding, encrypts: bool) -> Arc<Port> {
    Port::new(Arc::new(Identity::new(authority, NodeId(node), founding, ip(node)).unwrap()), encrypts)
}

/// Answers data with the caller, the core and an echo, and a line with the caller.
async fn serve(port: Arc<Port>) -> SocketAddr {
    let listener = TcpListener::bind((ip(1), 0)).await.unwrap();
    let address = listener.local_addr().unwrap();
    let echo = async |core: u32, incoming: Incoming| {
        let (from, mut stream) = incoming().await?;
        let mut message = [0; MESSAGE.len()];
        stream.read_exact(&mut message).await?;
        stream.write_all(&[&[from.0 as u8, core as u8], &message[..]].concat()).await?;
        stream.shutdown().await
    };
    port.listen(Some(Arc::new(move |core, incoming| drop(spawn_local(echo(core, incoming))))));
    spawn_local(port.serve(listener, async |caller, mut line: Line| {
        line.write_u8(if let Caller::Node(node) = caller { node.0 as u8 } else { 0 }).await?;
        line.flush().await
    }));
    address
}

async fn exchange(from: &Port, node: u32, address: SocketAddr) -> io::Result<Vec<u8>> {
    let mut stream = from.connect(NodeId(node), &address.to_string(), 5).await?;
    assert!(stream.is_write_vectored());
    stream.write_all(MESSAGE).await?;
    stream.flush().await?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).await?;
    Ok(answer)
}

/// Passes one connection on, and keeps where it came from and what it sent.
async fn tap(to: SocketAddr) -> (SocketAddr, Arc<Mutex<(Option<IpAddr>, Vec<u8>)>>) {
    let listener = TcpListener::bind((ip(1), 0)).await.unwrap();
    let (address, seen) = (listener.local_addr().unwrap(), Arc::new(Mutex::new((None, Vec::new()))));
    let notes = seen.clone();
    spawn_local(async move {
        let (near, from) = listener.accept().await?;
        notes.lock().unwrap().0 = Some(from.ip());
        let (mut from_near, mut to_near) = near.into_split();
        let (mut from_far, mut to_far) = TcpStream::connect(to).await?.into_split();
        spawn_local(async move { tokio::io::copy(&mut from_far, &mut to_near).await });
        let mut bytes = [0; 4096];
        while let count @ 1.. = from_near.read(&mut bytes).await? {
            notes.lock().unwrap().1.extend(&bytes[..count]);
            to_far.write_all(&bytes[..count]).await?;
        }
        io::Result::Ok(())
    });
    (address, seen)
}

#[tokio::test]
async fn data_reaches_its_core_and_is_readable_on_the_wire_only_if_asked() {
    let test = async {
        let authority = Authority::generate().unwrap();
        for encrypts in [true, false] {
            let (address, seen) = tap(serve(port(&authority, 1, FOUNDING, encrypts)).await).await;
            let answer = exchange(&port(&authority, 2, FOUNDING, encrypts), 1, address).await.unwrap();
            assert_eq!(answer, [&[2, 5], MESSAGE].concat());
            let (source, sent) = &*seen.lock().unwrap();
            assert_eq!(*source, Some(ip(2)));
            assert_eq!(sent.windows(MESSAGE.len()).any(|bytes| bytes == MESSAGE), !encrypts);
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn only_the_expected_node_of_the_same_cluster_and_state_is_connected() {
    let test = async {
        let (authority, other) = (Authority::generate().unwrap(), Authority::generate().unwrap());
        let recovered = Founding { number: 2, ..FOUNDING };
        for encrypts in [true, false] {
            let server = port(&authority, 1, FOUNDING, encrypts);
            let (address, good) = (serve(server.clone()).await, port(&authority, 2, FOUNDING, encrypts));
            assert!(exchange(&good, 3, address).await.is_err());
            assert!(exchange(&port(&other, 2, FOUNDING, encrypts), 1, address).await.is_err());
            assert!(exchange(&port(&authority, 2, recovered, encrypts), 1, address).await.is_err());
            assert!(exchange(&port(&authority, 2, FOUNDING, !encrypts), 1, address).await.is_err());

            let mut posing = Identity::new(&authority, NodeId(2), FOUNDING, ip(2)).unwrap();
            posing.node = NodeId(3);
            assert!(exchange(&Port::new(Arc::new(posing), encrypts), 1, address).await.is_err());

            assert!(exchange(&good, 1, address).await.is_ok());
            server.listen(None);
            assert!(exchange(&good, 1, address).await.is_err());
        }
    };
    LocalSet::new().run_until(test).await;
}

#[tokio::test]
async fn a_line_says_who_calls_and_a_token_goes_only_to_its_own_cluster() {
    let test = async {
        let (authority, other) = (Authority::generate().unwrap(), Authority::generate().unwrap());
        let address = serve(port(&authority, 1, FOUNDING, false)).await;
        let mut silent = TcpStream::connect(address).await.unwrap();

        let recovered = port(&authority, 2, Founding { number: 2, ..FOUNDING }, false);
        assert_eq!(recovered.call(None, address).await.unwrap().read_u8().await.unwrap(), 2);
        assert!(recovered.call(Some(NodeId(3)), address).await.is_err());
        assert!(port(&other, 2, FOUNDING, false).call(None, address).await.is_err());

        let [ours, theirs] = [authority, other].map(|of| Token::new(&of, &[address], 0).unwrap());
        assert_eq!(call_as_guest(ip(2), address, &ours).await.unwrap().read_u8().await.unwrap(), 0);
        assert!(call_as_guest(ip(2), address, &theirs).await.is_err());

        assert_eq!(silent.read(&mut [0]).await.unwrap(), 0, "a silent connection is closed");
    };
    LocalSet::new().run_until(test).await;
}
