//! Reads and durable writes of a file: on the core's ring, or on blocking threads without one.

use crate::{Buffer, Spans, ring};
use bytes::Bytes;
use io_uring::{opcode, squeue, types::Fd};
use smallvec::SmallVec;
use std::any::Any;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::rc::Rc;
use std::sync::Arc;

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}

pub(crate) async fn read(file: Arc<File>, spans: Spans) -> io::Result<Bytes> {
    let total = spans.iter().map(|span| span.length_bytes).sum();
    if let Some(slot) = ring::slot(total) {
        let (fd, start) = (Fd(file.as_raw_fd()), slot.start());
        let entry = |at, length, offset| {
            opcode::ReadFixed::new(fd, start.wrapping_add(at), length, 0).offset(offset).build()
        };
        // SAFETY: the slot has room for all the spans, and `fill` gives it back only if they were read.
        return Ok(unsafe { fill(slot, file, &spans, entry).await?.freeze() });
    }
    let mut buffer = Buffer::with_capacity(total);
    if !ring::installed() {
        return blocking(move || {
            for span in spans {
                let at = buffer.len();
                buffer.pad_to(at + span.length_bytes);
                file.read_exact_at(&mut buffer[at..], span.offset_bytes)?;
            }
            Ok(buffer.freeze())
        })
        .await;
    }
    let (fd, start) = (Fd(file.as_raw_fd()), buffer.start());
    let entry =
        |at, length, offset| opcode::Read::new(fd, start.wrapping_add(at), length).offset(offset).build();
    // SAFETY: the buffer has room for all the spans.
    let mut buffer = unsafe { fill(buffer, file, &spans, entry) }.await?;
    // SAFETY: `fill` succeeds only when the kernel has filled every span.
    unsafe { buffer.assume_filled(total) };
    Ok(buffer.freeze())
}

/// Lends `memory` to the kernel until every span has been read.
///
/// # Safety
/// `entry` must name nothing but `memory` and `file`.
async unsafe fn fill<M: 'static>(
    memory: M,
    file: Arc<File>,
    spans: &Spans,
    entry: impl Fn(usize, u32, u64) -> squeue::Entry,
) -> io::Result<M> {
    let lent = Rc::new((memory, file));
    // SAFETY: the caller's promise.
    unsafe { run(spans, lent.clone(), entry) }.await?;
    Ok(Rc::into_inner(lent).expect("every operation has completed").0)
}

pub(crate) async fn write(file: Arc<File>, spans: Spans, data: Bytes) -> io::Result<()> {
    assert_eq!(data.len(), spans.iter().map(|span| span.length_bytes).sum::<usize>());
    if !ring::installed() {
        return blocking(move || {
            let mut at = 0;
            for span in spans {
                file.write_all_at(&data[at..at + span.length_bytes], span.offset_bytes)?;
                at += span.length_bytes;
            }
            file.sync_data()
        })
        .await;
    }
    let (fd, start) = (Fd(file.as_raw_fd()), data.as_ptr());
    let entry = |at, length, offset| {
        opcode::Write::new(fd, start.wrapping_add(at), length)
            .offset(offset)
            .rw_flags(libc::RWF_DSYNC)
            .build()
    };
    // SAFETY: the `Rc` holds the file and the data, which is as long as the spans.
    unsafe { run(&spans, Rc::new((data, file)), entry) }.await
}

/// Transfers all the spans at once, and waits for every one of them even if some fail.
///
/// # Safety
/// `lent` must keep alive what `entry(position in the buffer, length, file offset)` names.
async unsafe fn run(
    spans: &Spans,
    lent: Rc<dyn Any>,
    entry: impl Fn(usize, u32, u64) -> squeue::Entry,
) -> io::Result<()> {
    let start = |at: usize, length: usize, offset: u64| {
        let entry = entry(at, u32::try_from(length).expect("transfers are bounded"), offset);
        // SAFETY: the caller's promise.
        unsafe { ring::submit(entry, length, lent.clone()) }
    };
    let mut started = SmallVec::<[_; 2]>::new();
    let mut at = 0;
    for span in spans {
        started.push((at, *span, start(at, span.length_bytes, span.offset_bytes)));
        at += span.length_bytes;
    }
    let mut outcome = Ok(());
    for (at, span, mut completion) in started {
        let mut done = 0;
        loop {
            match completion.await {
                Ok(0) => break outcome = Err(io::Error::other("the drive is shorter than it was")),
                Ok(moved) if done + moved == span.length_bytes => break,
                Ok(moved) => done += moved,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => break outcome = Err(error),
            }
            completion = start(at + done, span.length_bytes - done, span.offset_bytes + done as u64);
        }
    }
    outcome
}
