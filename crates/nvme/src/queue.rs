//! One queue's connection: capsules and data in, data and completions out.
//!
//! Invariant: a command reaches the volume only with all its data, and never with data that failed a digest.

use crate::command::{Command, Outcome, Reply, Status, number};
use crate::connect::Connect;
use crate::controller::{Controller, QUEUE_DEPTH};
use crate::pdu::{COMMAND, Fatal, Framing, LAST, Pdu};
use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::rc::Rc;
use tokio::sync::oneshot;
use tokio::task::spawn_local;
use varve_fabric::{Charge, Inbox, Link, Use, Wire, in_time};

/// A command's data, with its place in the budget.
#[derive(Default)]
struct Data {
    bytes: Vec<u8>,
    is_damaged: bool,
    charge: Option<Charge>,
}

/// Data that has been asked for, and its length.
type Awaited = (Data, usize, oneshot::Sender<Data>);

pub struct Queue {
    pub id: u16,
    pub wire: Rc<Wire>,
    controller: Rc<Controller>,
    framing: Framing,
    entries: u16,
    head: Cell<u16>,
    outstanding: Cell<u16>,
    awaited: RefCell<HashMap<u16, Awaited>>,
}

pub async fn serve(link: Link, controller: &Rc<Controller>, connect: &Connect) -> io::Result<()> {
    let read = async |inbox: &mut Inbox, wire| {
        let queue = Rc::new(Queue {
            id: connect.queue(),
            controller: controller.clone(),
            framing: connect.framing,
            entries: connect.entries(),
            head: 1.into(),
            outstanding: 1.into(),
            awaited: RefCell::default(),
            wire,
        });
        controller.add_queue(&queue);
        queue.complete(connect.command.id(), Ok(Reply::of(controller.id)));
        queue.read(inbox).await
    };
    link.converse(read, || controller.lose_queue(connect.queue())).await
}

impl Queue {
    fn terminate(&self, fatal: Fatal, header: &[u8]) -> io::Error {
        let (words, error) = fatal.words(header);
        self.wire.outbox.head(words.into());
        error
    }

    async fn read(self: &Rc<Self>, inbox: &mut Inbox) -> io::Result<()> {
        loop {
            self.wire.outbox.room().await;
            let pdu = self
                .framing
                .read_header(inbox)
                .await?
                .map_err(|(fatal, header)| self.terminate(fatal, &header))?;
            self.controller.has_heard.set(true);
            if pdu.kind() != COMMAND {
                self.take_data(inbox, &pdu).await?;
                continue;
            } else if self.outstanding.get() == QUEUE_DEPTH {
                return Err(self.terminate(Fatal::OUT_OF_SEQUENCE, pdu.header()));
            }
            let mut data = Data::default();
            if pdu.data_bytes > 0 {
                data.charge = Some(self.wire.take_for(inbox, pdu.data_bytes as u32).await?);
                data.is_damaged = !self.framing.read_data(inbox, &pdu, &mut data.bytes).await?;
            }
            self.outstanding.update(|count| count + 1);
            self.head.update(|head| (head + 1) % self.entries);
            spawn_local(self.clone().run(pdu.command(), data));
        }
    }

    async fn take_data(&self, inbox: &mut Inbox, pdu: &Pdu) -> io::Result<()> {
        let (header, refuse) = (pdu.header(), |fatal| Err(self.terminate(fatal, pdu.header())));
        let id = number(&header[8..10]) as u16;
        let Some((mut data, length, done)) = self.awaited.borrow_mut().remove(&id) else {
            return refuse(Fatal::field(8));
        };
        let end = data.bytes.len() + pdu.data_bytes;
        if header[10..12] != header[8..10] {
            return refuse(Fatal::field(10));
        } else if number(&header[16..20]) != pdu.data_bytes as u64 || pdu.data_bytes == 0 {
            return refuse(Fatal::field(16));
        } else if number(&header[12..16]) != data.bytes.len() as u64 || end > length {
            return refuse(Fatal::OUT_OF_RANGE);
        } else if header[1] & LAST != 0 && end < length {
            return refuse(Fatal::field(1));
        }
        data.is_damaged |= !self.framing.read_data(inbox, pdu, &mut data.bytes).await?;
        if end == length {
            let _ = done.send(data);
        } else {
            self.awaited.borrow_mut().insert(id, (data, length, done));
        }
        Ok(())
    }

    /// `None` if the connection ends first.
    async fn solicit(&self, command: &Command) -> Option<Data> {
        let (length, (done, arrived)) = (command.data_bytes(), oneshot::channel());
        let charge = Some(self.wire.take(Use::Solicited, length).await?);
        let data = Data { bytes: Vec::with_capacity(length as usize), is_damaged: false, charge };
        self.awaited.borrow_mut().insert(command.id(), (data, length as usize, done));
        self.wire.outbox.head(self.framing.ready(command.id(), length));
        let arrival = async { arrived.await.map_err(|_| varve_fabric::breach("two commands have one id")) };
        tokio::select! {
            biased;
            () = self.wire.ended() => None,
            data = in_time(arrival) => data.map_err(|error| self.wire.hang_up(Some(error))).ok(),
        }
    }

    /// `None` if there is no completion, or none yet.
    async fn execute(&self, command: &Command, data: &mut Data) -> Option<Outcome> {
        if let Err(status) = command.check_data(data.bytes.len()) {
            return Some(Err(status));
        } else if command.data_bytes() > 0 && !command.sends_data() {
            data.charge = Some(self.wire.take(Use::Whole, command.data_bytes()).await?);
        } else if command.data_bytes() as usize > data.bytes.len() {
            *data = Box::pin(self.solicit(command)).await?;
        }
        match &self.controller.unit {
            _ if self.wire.is_over() => None,
            _ if data.is_damaged => Some(Err(Status::BAD_DIGEST)),
            Some(unit) if self.id > 0 => {
                let outcome =
                    self.controller.run_io(unit, command, std::mem::take(&mut data.bytes).into()).await;
                Some(outcome.map_err(|status| if unit.is_lost() { Status::LOST } else { status }))
            }
            _ => Box::pin(self.controller.run_admin(command)).await.transpose(),
        }
    }

    async fn run(self: Rc<Self>, command: Command, mut data: Data) {
        if let Some(outcome) = self.execute(&command, &mut data).await {
            self.complete(command.id(), outcome);
        }
        if let Some(charge) = data.charge.filter(|_| !command.sends_data()) {
            self.wire.outbox.release_after(charge);
        }
    }

    pub fn complete(&self, command: u16, outcome: Outcome) {
        let (Reply { result, data }, status) = match outcome {
            Ok(reply) => (reply, Status(0)),
            Err(Status::LOST) => return self.controller.end(io::Error::other("its session has ended")),
            Err(status) => (Reply::default(), status),
        };
        let outbox = &self.wire.outbox;
        if data.iter().any(|part| !part.is_empty()) {
            let (head, digest) = self.framing.around(command, &data);
            outbox.head(head);
            outbox.data(data);
            digest.into_iter().for_each(|digest| outbox.head(digest));
        }
        self.outstanding.update(|count| count - 1);
        outbox.head(self.framing.completion(command, (self.head.get(), self.id), result, status));
    }
}
