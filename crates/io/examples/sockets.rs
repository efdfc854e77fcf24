//! Prints the CPU that three ways of using a socket take: `cargo run --release -p varve-io --example sockets`.
//!
//! A server answers requests of a fixed size over loopback TCP, and does nothing else. Its client keeps a
//! number of them under way, and sends each by itself, as fio does.

use io_uring::types::{BufRingEntry, Fd};
use io_uring::{IoUring, cqueue, opcode, squeue};
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use varve_io::Buffer;

const RUN_TIME: Duration = Duration::from_millis(500);
const ROUNDS: usize = 5;
const BUFFERS: u16 = 16;
const BUFFER_BYTES: usize = 256 << 10;
/// Every reply is cut from this.
static REPLIES: [u8; 4 << 20] = [7; 4 << 20];

#[derive(Clone, Copy)]
struct Work {
    request_bytes: usize,
    reply_bytes: usize,
    depth: usize,
}

/// Counts the bytes of replies that the requests so far call for.
struct Debt {
    work: Work,
    partial_bytes: usize,
    bytes: usize,
}

impl Debt {
    fn receive(&mut self, bytes: usize) {
        self.bytes += (self.partial_bytes + bytes) / self.work.request_bytes * self.work.reply_bytes;
        self.partial_bytes = (self.partial_bytes + bytes) % self.work.request_bytes;
    }
}

/// As the gateways do it.
fn serve_by_readiness(socket: TcpStream, mut debt: Debt) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let (mut socket, mut buffer) = (tokio::net::TcpStream::from_std(socket)?, vec![0; BUFFER_BYTES]);
        loop {
            match socket.read(&mut buffer).await? {
                0 => return Ok(()),
                bytes => debt.receive(bytes),
            }
            socket.write_all(&REPLIES[..std::mem::take(&mut debt.bytes)]).await?;
        }
    })
}

/// Buffers from which the kernel takes one for each receive. They are never freed, as it may still hold some.
struct Offers {
    entries: *mut BufRingEntry,
    memory: *mut u8,
    tail: u16,
}

impl Offers {
    fn register(ring: &IoUring) -> io::Result<Self> {
        let entries = Box::leak(Box::new(Buffer::padded(&[0]))).as_mut_ptr().cast::<BufRingEntry>();
        let memory = vec![0; usize::from(BUFFERS) * BUFFER_BYTES].leak().as_mut_ptr();
        // SAFETY: the entries fill part of a page that lives for ever.
        unsafe { ring.submitter().register_buf_ring_with_flags(entries as u64, BUFFERS, 0, 0) }?;
        let mut offers = Self { entries, memory, tail: 0 };
        (0..BUFFERS).for_each(|id| offers.offer(id));
        Ok(offers)
    }

    fn offer(&mut self, id: u16) {
        // SAFETY: the entry lies in the page, and the kernel reads it only once the tail has passed it.
        unsafe {
            let entry = &mut *self.entries.add(usize::from(self.tail % BUFFERS));
            entry.set_addr(self.memory.add(usize::from(id) * BUFFER_BYTES) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            AtomicU16::from_ptr(BufRingEntry::tail(self.entries).cast_mut())
                .store(self.tail, Ordering::Release);
        }
    }
}

/// One multishot receive, and one system call for each turn.
fn serve_by_ring(socket: TcpStream, mut debt: Debt, is_zero_copy: bool) -> io::Result<()> {
    const RECEIVE: u64 = 0;
    const SEND: u64 = 1;
    let mut ring: IoUring =
        IoUring::builder().setup_single_issuer().setup_defer_taskrun().setup_cqsize(1024).build(8)?;
    let (fd, mut offers) = (Fd(socket.as_raw_fd()), Offers::register(&ring)?);
    let (mut is_receiving, mut is_sending) = (false, false);
    loop {
        let mut push = |entry: squeue::Entry, key| {
            // SAFETY: the socket outlives the ring, and all the memory lives for ever.
            unsafe { ring.submission().push(&entry.user_data(key)) }.map_err(io::Error::other)
        };
        if !std::mem::replace(&mut is_receiving, true) {
            push(opcode::RecvMulti::new(fd, 0).build(), RECEIVE)?;
        }
        if debt.bytes > 0 && !std::mem::replace(&mut is_sending, true) {
            let (start, length) = (REPLIES.as_ptr(), debt.bytes.min(REPLIES.len()) as u32);
            match is_zero_copy {
                true => push(opcode::SendZc::new(fd, start, length).build(), SEND)?,
                false => push(opcode::Send::new(fd, start, length).build(), SEND)?,
            }
        }
        ring.submit_and_wait(1)?;
        for done in ring.completion().filter(|done| !cqueue::notif(done.flags())) {
            match (done.user_data(), done.result()) {
                (RECEIVE, 0) => return Ok(()),
                (RECEIVE, error) if error == -libc::ENOBUFS => is_receiving = false,
                (_, error @ ..0) => return Err(io::Error::from_raw_os_error(-error)),
                (RECEIVE, bytes) => {
                    debt.receive(bytes as usize);
                    offers.offer(cqueue::buffer_select(done.flags()).expect("it has taken a buffer"));
                    is_receiving = cqueue::more(done.flags());
                }
                (_, bytes) => (debt.bytes, is_sending) = (debt.bytes - bytes as usize, false),
            }
        }
    }
}

/// Returns how many requests were answered.
fn ask(mut socket: TcpStream, work: Work) -> io::Result<usize> {
    let (request, mut reply) = (vec![1; work.request_bytes], vec![0; work.reply_bytes]);
    let (began, mut sent, mut answered) = (Instant::now(), 0, 0);
    loop {
        while sent - answered < work.depth && began.elapsed() < RUN_TIME {
            socket.write_all(&request)?;
            sent += 1;
        }
        if answered == sent {
            return Ok(answered);
        }
        socket.read_exact(&mut reply)?;
        answered += 1;
    }
}

fn cpu() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

type Serve = fn(TcpStream, Debt) -> io::Result<()>;

/// Microseconds of CPU for each request. Both ends count, as loopback runs a receiver's work in its sender.
fn measure(serve: Serve, work: Work) -> io::Result<f64> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (client, server) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let before = cpu();
    let serving = std::thread::spawn(move || serve(server, Debt { work, partial_bytes: 0, bytes: 0 }));
    let requests = ask(client, work);
    serving.join().expect("the server does not panic")?;
    Ok((cpu() - before).as_secs_f64() * 1e6 / requests? as f64)
}

fn main() -> io::Result<()> {
    let ways: [Serve; 3] = [
        serve_by_readiness,
        |socket, debt| serve_by_ring(socket, debt, false),
        |socket, debt| serve_by_ring(socket, debt, true),
    ];
    println!("{:24}{:>12}{:>12}{:>12}", "CPU, us for each", "epoll", "multishot", "+ zero-copy");
    for (title, request_bytes, reply_bytes, depth) in [
        ("4 KiB read, depth 1", 28, 4112, 1),
        ("4 KiB read, depth 32", 28, 4112, 32),
        ("4 KiB write, depth 32", 4124, 16, 32),
        ("1 MiB read, depth 4", 28, 1 << 20, 4),
        ("1 MiB write, depth 4", 1 << 20, 16, 4),
    ] {
        let mut found = ways.map(|_| Vec::new());
        for turn in 0..ROUNDS * ways.len() {
            let way = turn % ways.len();
            found[way].push(measure(ways[way], Work { request_bytes, reply_bytes, depth })?);
        }
        let [epoll, multishot, zero_copy] = found.map(|mut rounds| {
            rounds.sort_by(f64::total_cmp);
            rounds[ROUNDS / 2]
        });
        println!("{title:24}{epoll:12.1}{multishot:12.1}{zero_copy:12.1}");
    }
    Ok(())
}
