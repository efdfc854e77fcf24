//! Learning that a client has gone, and whether it said goodbye, while its requests wait unread.
//!
//! Invariant: nothing here takes bytes from the socket, or touches the readiness that reads rely on.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::task::{Context, Poll};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::request::{HEADER_BYTES, Request};

/// The most that is searched for a goodbye. Linux lets a socket hold 6 MiB unless it is tuned.
const MAX_PEEK_BYTES: u64 = 32 << 20;

/// A second descriptor for the socket, made when first needed. The first is always readable while
/// requests wait in it, so it cannot wait for anything else.
#[derive(Default)]
pub(crate) struct Lookout(Option<AsyncFd<OwnedFd>>);

impl Lookout {
    /// Whether the client has closed or reset its end. If not, the task is woken when it does.
    pub fn sees_close(&mut self, cx: &mut Context, socket: BorrowedFd) -> bool {
        if self.0.is_none() {
            // Without a descriptor to spare, the close still shows before the next request starts.
            self.0 = socket.try_clone_to_owned().ok().and_then(|second| {
                // SAFETY: an `OwnedFd` keeps its number, and stays open until the `AsyncFd` drops it.
                unsafe { AsyncFd::register_with_interest(second, Interest::READABLE) }.ok()
            });
        }
        if let Some(second) = &self.0 {
            while let Poll::Ready(Ok(mut event)) = second.poll_read_ready(cx) {
                if event.ready().is_read_closed() {
                    return true;
                }
                event.clear_ready();
            }
        }
        // A close that is stuck behind unsent data shows only as the reset that our last reply drew,
        // which the event loop has not seen yet.
        let mut asked = [PollFd::from_borrowed_fd(socket, PollFlags::RDHUP)];
        poll(&mut asked, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

/// A copy of what waits in the socket, or of its start.
pub(crate) fn peek(socket: BorrowedFd) -> Vec<u8> {
    let waiting = rustix::io::ioctl_fionread(socket).unwrap_or(0);
    let mut bytes = vec![0; waiting.min(MAX_PEEK_BYTES) as usize];
    let count =
        recv(socket, &mut bytes[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).map_or(0, |(count, _)| count);
    bytes.truncate(count);
    bytes
}

/// Whether `unread`, which follows the header of `request`, leads to `NBD_CMD_DISC`.
pub(crate) fn leads_to_disconnect(mut request: Request, mut unread: &[u8]) -> bool {
    while !request.is_disconnect() {
        let after_payload = unread.get(request.payload_bytes() as usize..);
        let Some((header, rest)) = after_payload.and_then(<[u8]>::split_first_chunk::<HEADER_BYTES>) else {
            return false;
        };
        let Some(next) = Request::parse(header) else { return false };
        (request, unread) = (next, rest);
    }
    true
}
