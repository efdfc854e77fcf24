//! Serving, at floating addresses, a program that listens only at the node's own.

use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use varve_listen::Acceptor;

const MAX_CONNECTIONS: usize = 1024;
const BUFFER_BYTES: usize = 64 << 10;

pub async fn forward(mut acceptor: Acceptor, to: SocketAddr) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut client, _)) = acceptor.accept().await else {
            tokio::time::sleep(Duration::from_millis(250)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            connections.spawn(async move {
                let mut server = TcpStream::connect(to).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_BYTES, BUFFER_BYTES)
                    .await
            });
        }
    }
}
