//! The full feature phase: numbering, and the way from a PDU to what handles it.

use crate::discovery::Exchange;
use crate::pdu::*;
use crate::tasks::Tasks;
use crate::terms::{MOST_SEGMENT_BYTES, Terms};
use bytes::Bytes;
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use tokio::task::spawn_local;
use varve_client::Client;
use varve_fabric::{Inbox, Link, Visitor, Wire, breach};
use varve_io::Payload;
use varve_scsi::Disk;

pub const QUEUE_DEPTH: u32 = 128;

/// The reasons for a Reject.
pub const BAD_DATA_DIGEST: u8 = 0x02;
pub const PROTOCOL_ERROR: u8 = 0x04;
const NOT_SUPPORTED: u8 = 0x05;
pub const TOO_MANY_IMMEDIATE: u8 = 0x06;
pub const INVALID_FIELD: u8 = 0x09;

pub struct Start {
    pub client: Client,
    pub visitor: Visitor,
    /// `None` in a session for discovery.
    pub disk: Option<Disk>,
    pub terms: Terms,
    pub status_number: u32,
    pub command_number: u32,
}

pub struct Session {
    pub client: Client,
    pub visitor: Visitor,
    pub disk: Option<Disk>,
    pub terms: Terms,
    pub wire: Rc<Wire>,
    pub tasks: Tasks,
    status_number: Cell<u32>,
    /// The next that is expected, and the last that is allowed.
    command_number: Cell<u32>,
    last_command_number: Cell<u32>,
}

pub async fn serve(link: Link, start: Start) -> io::Result<()> {
    let Start { client, visitor, disk, terms, status_number, command_number } = start;
    let unit = disk.as_ref().map(|disk| disk.unit.clone());
    let read = async |inbox: &mut Inbox, wire| {
        let session = Rc::new(Session {
            status_number: status_number.into(),
            command_number: command_number.into(),
            last_command_number: command_number.wrapping_add(QUEUE_DEPTH - 1).into(),
            tasks: Tasks::default(),
            client,
            visitor,
            disk,
            terms,
            wire,
        });
        spawn_local(session.clone().watch());
        session.read(inbox).await
    };
    link.converse(read, || unit.iter().for_each(|unit| unit.fence())).await
}

impl Session {
    async fn watch(self: Rc<Self>) {
        if let Some(disk) = &self.disk
            && let Some(error) = disk.unit.watch(self.wire.ended(), || ()).await
        {
            self.wire.hang_up(Some(io::Error::other(error.message)));
        }
    }

    /// `has_status` says whether it takes a status number.
    pub fn send(&self, header: Header, data: Payload, has_status: bool) {
        let (status, next) = (self.status_number.get(), self.command_number.get());
        self.status_number.set(status.wrapping_add(has_status.into()));
        let last = next.wrapping_add(QUEUE_DEPTH.saturating_sub(self.tasks.count())).wrapping_sub(1);
        // The window never shrinks.
        self.last_command_number.update(|old| if (last.wrapping_sub(old) as i32) > 0 { last } else { old });
        let header = header.with(SEQUENCE, status).with(28, next).with(32, self.last_command_number.get());
        self.terms.send(&self.wire.outbox, header, data);
    }

    pub fn respond(&self, header: Header, data: &[u8]) {
        self.send(header, Payload::from_iter([Bytes::copy_from_slice(data)]), true);
    }

    pub fn reject(&self, header: &Header, reason: u8) {
        self.respond(Header::new(REJECT, FINAL, NO_TAG).with_byte(2, reason), &header.0);
    }

    /// Rejects it, and gives the error that ends the connection.
    pub fn condemn(&self, header: &Header, reason: u8, why: &str) -> io::Error {
        self.reject(header, reason);
        breach(why)
    }

    /// A command outside the window is ignored.
    fn is_due(&self, header: &Header) -> bool {
        if header.is_immediate() || ![NOP_OUT, COMMAND, MANAGE, TEXT, LOGOUT].contains(&header.opcode()) {
            return true;
        }
        let next = self.command_number.get();
        let ahead = header.word(SEQUENCE).wrapping_sub(next);
        if ahead >= self.last_command_number.get().wrapping_add(1).wrapping_sub(next) {
            return false;
        }
        // On one connection a gap can never be filled: its commands were aborted before they were sent.
        self.command_number.set(header.word(SEQUENCE).wrapping_add(1));
        true
    }

    async fn read(self: &Rc<Self>, inbox: &mut Inbox) -> io::Result<()> {
        let mut exchange = Exchange::default();
        loop {
            self.wire.outbox.room().await;
            let header = self.terms.read_header(inbox).await?;
            if header.data_bytes() > MOST_SEGMENT_BYTES {
                return Err(self.condemn(&header, PROTOCOL_ERROR, "a PDU is longer than was agreed"));
            }
            match header.opcode() {
                _ if !self.is_due(&header) => self.terms.skip_data(inbox, &header).await?,
                COMMAND if self.disk.is_some() => self.take_command(inbox, header).await?,
                DATA_OUT if self.disk.is_some() => self.take_data(inbox, &header).await?,
                _ => Box::pin(self.take_other(inbox, &header, &mut exchange)).await?,
            }
        }
    }

    async fn take_other(
        self: &Rc<Self>,
        inbox: &mut Inbox,
        header: &Header,
        exchange: &mut Exchange,
    ) -> io::Result<()> {
        let (charge, mut data) = (self.wire.take_for(inbox, header.data_bytes()).await?, vec![]);
        if !self.terms.read_data(inbox, header, &mut data).await? {
            return Err(self.condemn(header, BAD_DATA_DIGEST, "data failed its digest"));
        }
        match header.opcode() {
            NOP_OUT if header.word(TAG) == NO_TAG => {}
            NOP_OUT => {
                let echo = &data[..data.len().min(self.terms.segment_bytes as usize)];
                self.respond(header.response(FINAL).with_lun_of(header).with(TRANSFER_TAG, NO_TAG), echo);
            }
            TEXT => exchange.take(self, header, &data).await?,
            MANAGE if self.disk.is_some() => self.manage(*header),
            // It cannot recover a connection.
            LOGOUT if header.0[1] & 0x7f > 1 => self.respond(header.response(FINAL).with_byte(2, 2), &[]),
            LOGOUT => {
                self.tasks.abort(None).await;
                if let Some(disk) = &self.disk {
                    disk.log_out().await;
                }
                self.respond(header.response(FINAL), &[]);
                self.wire.hang_up(None);
                std::future::pending().await
            }
            COMMAND | DATA_OUT | MANAGE | LOGIN => {
                return Err(self.condemn(
                    header,
                    PROTOCOL_ERROR,
                    "it sent a PDU that its session does not allow",
                ));
            }
            _ => self.reject(header, NOT_SUPPORTED),
        }
        self.wire.outbox.release_after(charge);
        Ok(())
    }
}
