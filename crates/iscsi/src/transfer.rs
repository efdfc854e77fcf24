//! One SCSI command's data and status.
//!
//! Invariant: a command reaches the volume only with all its data, and never with data that failed a digest.

use crate::pdu::*;
use crate::session::{BAD_DATA_DIGEST, INVALID_FIELD, PROTOCOL_ERROR, Session, TOO_MANY_IMMEDIATE};
use crate::tasks::{Burst, Ticket};
use std::cmp::Ordering;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use varve_fabric::{Charge, Inbox, MAX_TRANSFER_BYTES, Use, in_time, slices};
use varve_io::Payload;
use varve_scsi::{Failure, Reply, Request, Sense};

const READS: u8 = 0x40;
const WRITES: u8 = 0x20;
const OVERFLOW: u8 = 0x04;
const UNDERFLOW: u8 = 0x02;
const HAS_STATUS: u8 = 0x01;
const ORDERED: u8 = 2;
const EXPECTED_BYTES: usize = 20;
const DATA_NUMBER: usize = 36;
const OFFSET: usize = 40;
const RESIDUAL: usize = 44;

/// What is moved of a command that goes in `direction`.
fn length(command: &Header, direction: u8) -> u32 {
    if command.0[1] & (READS | WRITES) == direction {
        command.word(EXPECTED_BYTES).min(MAX_TRANSFER_BYTES)
    } else {
        0
    }
}

/// The flags and the count that say how far a command differs from what its initiator expected.
fn residual(command: &Header, wanted_bytes: u64) -> (u8, u32) {
    let expected = u64::from(command.word(EXPECTED_BYTES));
    let flags = match wanted_bytes.cmp(&expected) {
        Ordering::Less => FINAL | UNDERFLOW,
        Ordering::Equal => FINAL,
        Ordering::Greater => FINAL | OVERFLOW,
    };
    (flags, wanted_bytes.abs_diff(expected) as u32)
}

/// A command on its way to the disk.
struct Job {
    command: Header,
    ticket: Ticket,
    data: Vec<u8>,
    charge: Option<Charge>,
    /// It has failed before it got there.
    failure: Option<Failure>,
}

impl Session {
    pub async fn take_command(self: &Rc<Self>, inbox: &mut Inbox, command: Header) -> io::Result<()> {
        let (brought, whole) = (command.data_bytes(), length(&command, WRITES));
        let most = if self.terms.immediate_data { whole.min(self.terms.first_burst_bytes) } else { 0 };
        if brought > most {
            return Err(self.condemn(
                &command,
                PROTOCOL_ERROR,
                "a command brought more data than was agreed",
            ));
        } else if self.tasks.is_full() {
            self.reject(&command, TOO_MANY_IMMEDIATE);
            return self.terms.skip_data(inbox, &command).await;
        }
        let Some(ticket) = self.tasks.begin(command.word(TAG), command.0[1] & 7 == ORDERED) else {
            return Err(self.condemn(&command, INVALID_FIELD, "two commands have one tag"));
        };
        let mut job = Job { command, ticket, data: vec![], charge: None, failure: None };
        if brought > 0 {
            job.charge = match brought == whole {
                true => Some(self.wire.take_for(inbox, brought).await?),
                false => self.wire.try_take(Use::Partial, brought),
            };
            if job.charge.is_none() {
                job.failure = Some(Failure::TaskSetFull);
                self.terms.skip_data(inbox, &command).await?;
            } else if !self.terms.read_data(inbox, &command, &mut job.data).await? {
                self.reject(&command, BAD_DATA_DIGEST);
                job.failure = Some(Sense::BAD_DIGEST.into());
            }
        }
        if command.has(READS) && command.has(WRITES) {
            job.failure = Some(Sense::BAD_FIELD.into());
        }
        spawn_local(self.clone().run(job));
        Ok(())
    }

    pub async fn take_data(&self, inbox: &mut Inbox, header: &Header) -> io::Result<()> {
        let Some((ticket, mut burst)) = self.tasks.take_burst(header.word(TAG), header.word(TRANSFER_TAG))
        else {
            // It is for a command that has been aborted.
            return self.terms.skip_data(inbox, header).await;
        };
        let end = burst.data.len() + header.data_bytes() as usize;
        let is_next = header.word(OFFSET) as usize == burst.data.len();
        if !is_next || end > burst.end || header.has(FINAL) && end < burst.end {
            return Err(self.condemn(header, PROTOCOL_ERROR, "it sent other data than was asked for"));
        }
        if !self.terms.read_data(inbox, header, &mut burst.data).await? {
            self.reject(header, BAD_DATA_DIGEST);
            burst.is_sound = false;
        }
        // A wrong number counts as a digest that has failed earlier (RFC 7143, 7.9).
        burst.is_sound &= header.word(DATA_NUMBER) == burst.pdus;
        burst.pdus += 1;
        if let Some(done) = burst.done.take_if(|_| end == burst.end) {
            let _ = done.send(*burst);
        } else {
            self.tasks.expect(ticket, burst);
        }
        Ok(())
    }

    /// Asks for the rest of a write's data. `None` if the command has been aborted.
    async fn solicit(&self, job: &mut Job) -> Option<()> {
        let (whole, mut number) = (length(&job.command, WRITES) as usize, 0);
        job.charge = Some(self.wire.take(Use::Solicited, whole as u32).await?);
        job.data.reserve_exact(whole - job.data.len());
        while job.data.len() < whole && job.failure.is_none() {
            let (offset, (done, arrived)) = (job.data.len(), oneshot::channel());
            let (end, transfer_tag) = (
                whole.min(offset + self.terms.burst_bytes as usize),
                (job.ticket.arrival % u64::from(NO_TAG)) as u32,
            );
            let (data, charge) = (std::mem::take(&mut job.data), job.charge.take());
            let burst = Burst { transfer_tag, data, end, pdus: 0, is_sound: true, charge, done: Some(done) };
            self.tasks.expect(job.ticket, Box::new(burst))?;
            let ready = Header::new(READY_TO_TRANSFER, FINAL, job.ticket.tag).with_lun_of(&job.command);
            let ready =
                ready.with(TRANSFER_TAG, transfer_tag).with(DATA_NUMBER, number).with(OFFSET, offset as u32);
            self.send(ready.with(RESIDUAL, (end - offset) as u32), Payload::new(), false);
            let burst = in_time(async { Ok(arrived.await.ok()) }).await;
            let burst = burst.unwrap_or_else(|late| {
                self.wire.hang_up(Some(late));
                None
            })?;
            (job.data, job.charge, number) = (burst.data, burst.charge, number + 1);
            job.failure = (!burst.is_sound).then_some(Sense::BAD_DIGEST.into());
        }
        Some(())
    }

    /// Waits for its data, its turn and its memory. `None` if it is aborted first.
    async fn prepare(&self, job: &mut Job) -> Option<()> {
        let (ticket, room_bytes) = (job.ticket, length(&job.command, READS));
        let prepare = async {
            if job.charge.is_some() && job.data.len() == length(&job.command, WRITES) as usize {
                // Its turn may wait for a write that lacks data, so it must not keep the reader waiting.
                job.charge = self.wire.try_take(Use::Partial, job.data.len() as u32);
                if job.charge.is_none() {
                    job.failure = Some(Failure::TaskSetFull);
                    return Some(());
                }
            }
            self.tasks.turn(ticket).await;
            if room_bytes > 0 {
                job.charge = Some(self.wire.take(Use::Whole, room_bytes).await?);
            } else if job.data.len() < length(&job.command, WRITES) as usize {
                self.solicit(job).await?;
            }
            Some(())
        };
        tokio::select! {
            biased;
            () = self.wire.ended() => None,
            () = self.tasks.aborted(ticket) => None,
            prepared = prepare => prepared,
        }
    }

    async fn execute(&self, job: &mut Job) -> Option<Result<Reply, Failure>> {
        let room_bytes = length(&job.command, READS);
        if room_bytes > 0 && !self.tasks.has_order() {
            job.charge = self.wire.try_take(Use::Whole, room_bytes);
        }
        let lacks =
            room_bytes > 0 && job.charge.is_none() || job.data.len() < length(&job.command, WRITES) as usize;
        if job.failure.is_none() && (lacks || self.tasks.has_order()) {
            Box::pin(self.prepare(job)).await?;
        }
        self.tasks.run(job.ticket).filter(|()| !self.wire.is_over())?;
        if let Some(failure) = job.failure {
            return Some(Err(failure));
        }
        let (cdb, data) =
            (std::array::from_fn(|at| job.command.0[32 + at]), std::mem::take(&mut job.data).into());
        Some(self.disk.as_ref()?.execute(Request { lun: job.command.lun(), cdb, data, room_bytes }).await)
    }

    async fn run(self: Rc<Self>, mut job: Job) {
        let outcome = self.execute(&mut job).await;
        self.tasks.finish(job.ticket);
        let command = &job.command;
        match outcome {
            None => {}
            Some(Ok(reply)) => self.succeed(command, reply),
            Some(Err(Failure::Lost)) => self.wire.hang_up(Some(io::Error::other("its session has ended"))),
            Some(Err(failure)) => {
                let wanted_bytes =
                    if let Failure::Short { wanted_bytes } = failure { wanted_bytes } else { 0 };
                let (flags, residual) = residual(command, wanted_bytes);
                let sense = failure.sense().map_or(vec![], |sense| [&[0, 18], &sense.bytes()[..]].concat());
                self.respond(
                    command.response(flags).with_byte(3, failure.status()).with(RESIDUAL, residual),
                    &sense,
                );
            }
        }
        if let Some(charge) = job.charge.filter(|_| command.has(READS)) {
            self.wire.outbox.release_after(charge);
        }
    }

    fn succeed(&self, command: &Header, Reply { data, wanted_bytes }: Reply) {
        let ((flags, residual), terms) = (residual(command, wanted_bytes), &self.terms);
        let whole = data.iter().map(|part| part.len() as u32).sum();
        let header = |flags| Header::new(DATA_IN, flags, command.word(TAG)).with(TRANSFER_TAG, NO_TAG);
        if whole == 0 {
            return self.send(command.response(flags).with(RESIDUAL, residual), Payload::new(), true);
        } else if whole <= terms.segment_bytes.min(terms.burst_bytes) {
            return self.send(header(flags | HAS_STATUS).with(RESIDUAL, residual), data, true);
        }
        let (mut data, mut offset, mut number) = (VecDeque::from_iter(data), 0, 0);
        while offset < whole {
            let end = (offset + terms.segment_bytes)
                .min((offset + 1).next_multiple_of(terms.burst_bytes))
                .min(whole);
            let header = match end == whole {
                true => header(flags | HAS_STATUS).with(RESIDUAL, residual),
                false => header(if end.is_multiple_of(terms.burst_bytes) { FINAL } else { 0 }),
            };
            let part = slices(&mut data, (end - offset) as usize);
            self.send(header.with(DATA_NUMBER, number).with(OFFSET, offset), part, end == whole);
            (offset, number) = (end, number + 1);
        }
    }
}
