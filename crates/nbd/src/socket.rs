//! A client's connection, plain or under TLS, which can move from core to core.
//!
//! Invariant: between [`Stream::leave_core`] and [`Stream::join_core`] the socket is registered with
//! no event loop and does no I/O. Buffered TLS state travels with it.

use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// Alone, rustls asks the kernel for 4 KiB at a time.
const TLS_READ_BYTES: usize = 32 << 10;

pub(crate) enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
    MovingTcp(std::net::TcpStream),
    MovingUnix(std::os::unix::net::UnixStream),
    /// A move failed.
    Lost,
}

pub(crate) enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<BufReader<Socket>>>),
}

impl Stream {
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    /// Runs the TLS handshake. On failure the connection is closed.
    pub async fn start_tls(&mut self, acceptor: &TlsAcceptor) -> io::Result<()> {
        let socket = mem::replace(self.socket(), Socket::Lost);
        let secured = acceptor.accept(BufReader::with_capacity(TLS_READ_BYTES, socket)).await?;
        *self = Self::Tls(Box::new(secured));
        Ok(())
    }

    pub fn leave_core(&mut self) -> io::Result<()> {
        let socket = self.socket();
        *socket = match mem::replace(socket, Socket::Lost) {
            Socket::Tcp(tcp) => Socket::MovingTcp(tcp.into_std()?),
            Socket::Unix(unix) => Socket::MovingUnix(unix.into_std()?),
            other => other,
        };
        Ok(())
    }

    pub fn join_core(&mut self) -> io::Result<()> {
        let socket = self.socket();
        *socket = match mem::replace(socket, Socket::Lost) {
            Socket::MovingTcp(tcp) => Socket::Tcp(TcpStream::from_std(tcp)?),
            Socket::MovingUnix(unix) => Socket::Unix(UnixStream::from_std(unix)?),
            other => other,
        };
        Ok(())
    }

    /// `None` unless the socket is on a core.
    pub fn descriptor(&mut self) -> Option<BorrowedFd<'_>> {
        match &*self.socket() {
            Socket::Tcp(tcp) => Some(tcp.as_fd()),
            Socket::Unix(unix) => Some(unix.as_fd()),
            _ => None,
        }
    }

    fn socket(&mut self) -> &mut Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => tls.get_mut().0.get_mut(),
        }
    }
}

/// Implements reading and writing for an enum by passing each call to the variant in use.
macro_rules! delegate_io {
    ($type:ty: $($variant:ident),+ $(; else $otherwise:expr)?) => {
        macro_rules! call {
            ($this:ident.$method:ident $arguments:tt) => {
                match $this.get_mut() {
                    $(Self::$variant(inner) => Pin::new(inner).$method $arguments,)+
                    $(_ => $otherwise,)?
                }
            };
        }

        impl AsyncRead for $type {
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
                call!(self.poll_read(cx, into))
            }
        }

        impl AsyncWrite for $type {
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
                call!(self.poll_write(cx, bytes))
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context,
                slices: &[IoSlice],
            ) -> Poll<io::Result<usize>> {
                call!(self.poll_write_vectored(cx, slices))
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
                call!(self.poll_flush(cx))
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
                call!(self.poll_shutdown(cx))
            }
        }
    };
}

delegate_io!(Socket: Tcp, Unix; else Poll::Ready(Err(io::ErrorKind::NotConnected.into())));
delegate_io!(Stream: Plain, Tls);
