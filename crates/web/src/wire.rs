//! A connection's socket, plain or TLS, as hyper sees it.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::watch::Watch;

pub(crate) trait Socket: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Socket for S {}

pub(crate) struct Wire<'a> {
    pub socket: &'a mut dyn Socket,
    pub watch: &'a Watch,
    /// Sent at the next flush. hyper flushes only when it has nothing left to write, so these
    /// bytes cannot land inside a response.
    pub interim: &'a Cell<&'static [u8]>,
}

impl Wire<'_> {
    fn note<T>(&self, progress: Poll<T>) -> Poll<T> {
        match progress {
            Poll::Ready(_) => self.watch.sent(),
            Poll::Pending => self.watch.blocked(),
        }
        progress
    }
}

impl AsyncRead for Wire<'_> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, out: &mut ReadBuf) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut *self.socket).poll_read(context, out))?;
        self.watch.received();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Wire<'_> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let progress = Pin::new(&mut *self.socket).poll_write_vectored(context, slices);
        self.note(progress)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        while let interim @ [_, ..] = self.interim.get() {
            match ready!(self.as_mut().poll_write(context, interim))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.interim.set(&interim[sent..]),
            }
            // The request waits for this in the same task.
            context.waker().wake_by_ref();
        }
        let progress = Pin::new(&mut *self.socket).poll_flush(context);
        if progress.is_pending() {
            self.watch.blocked();
        } else {
            self.watch.flushed();
        }
        progress
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let progress = Pin::new(&mut *self.socket).poll_shutdown(context);
        self.note(progress)
    }
}
