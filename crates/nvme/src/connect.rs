//! From a new connection to a queue of a controller.
//!
//! Invariant: an I/O queue joins only a controller that the same host has made, from the same address.

use crate::command::{Command, FABRICS, Status, number};
use crate::controller::{Controller, MOST_IO_QUEUES, QUEUE_DEPTH};
use crate::pdu::{COMMAND, Fatal, Framing};
use crate::queue;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use varve_client::Client;
use varve_fabric::names::NVME_DISCOVERY;
use varve_fabric::{Link, Parked, Unit, Visitor, breach, in_time};
use varve_io::{Error, ErrorKind};
use varve_volume::{Identity, MOST_NAME_BYTES, Profile, Target};

/// A subsystem's controllers differ in id across nodes, so each node has a range of this many for it.
const CONTROLLERS_PER_NODE: u16 = 64;
const DATA_BYTES: usize = 1024;

/// The way to each controller of this node, by subsystem and id.
#[derive(Default)]
pub struct Registry(Mutex<BTreeMap<(String, u16), Door>>);

type Door = mpsc::Sender<(Parked, Connect)>;

pub struct Connect {
    pub framing: Framing,
    pub command: Command,
    host_id: [u8; 16],
    controller: u16,
    subsystem: String,
    visitor: Visitor,
}

/// A status, a result that says which parameter is wrong, and what the log says.
struct Refusal(Status, u32, String);

impl Refusal {
    fn in_command(offset: u32, why: &str) -> Self {
        Self(Status::BAD_CONNECT, offset, why.to_owned())
    }

    fn in_data(offset: u32, why: &str) -> Self {
        Self::in_command(1 << 16 | offset, why)
    }

    fn busy(why: &str) -> Self {
        Self(Status::BUSY, 0, why.to_owned())
    }

    async fn send(self, link: &mut Link, framing: &Framing, command: &Command) -> io::Error {
        link.send_last(&framing.completion(command.id(), (0, 0), self.1.into(), self.0)).await;
        breach(self.2)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::NotFound | ErrorKind::Invalid => Self::in_data(256, &error.message),
            ErrorKind::ReadOnly => Self(Status::BAD_HOST, 0, error.message),
            _ => Self::busy(&error.message),
        }
    }
}

async fn terminate<T>(link: &mut Link, fatal: Fatal, header: &[u8]) -> io::Result<T> {
    let (words, error) = fatal.words(header);
    link.send_last(&words).await;
    Err(error)
}

async fn listen(link: &mut Link) -> io::Result<Connect> {
    let common = link.inbox.start().await?;
    let greeting = match Framing::expect_greeting(&common) {
        Ok(()) => Framing::greet(&link.inbox.array().await?),
        Err(fatal) => Err(fatal),
    };
    let (framing, response) = match greeting {
        Ok(greeting) => greeting,
        Err(fatal) => return terminate(link, fatal, &common).await,
    };
    link.send(&response).await?;
    let pdu = match framing.read_header(&mut link.inbox).await? {
        Ok(pdu) if pdu.kind() == COMMAND => pdu,
        Ok(pdu) => return terminate(link, Fatal::OUT_OF_SEQUENCE, pdu.header()).await,
        Err((fatal, header)) => return terminate(link, fatal, &header).await,
    };
    let (command, mut data) = (pdu.command(), vec![]);
    let connect = match framing.read_data(&mut link.inbox, &pdu, &mut data).await? {
        true => Connect::read(link, framing, command, &data),
        false => Err(Refusal(Status::BAD_DIGEST, 0, "its Connect failed its digest".to_owned())),
    };
    match connect {
        Ok(connect) => Ok(connect),
        Err(refusal) => Err(refusal.send(link, &framing, &command).await),
    }
}

pub async fn welcome(registry: Arc<Registry>, client: Client, mut link: Link) -> io::Result<()> {
    let connect = in_time(listen(&mut link)).await?;
    let refusal = if connect.queue() > 0 {
        let door =
            registry.0.lock().expect("no panic is survived").get(&connect.key(connect.controller)).cloned();
        if let Some(Ok(place)) = door.map(mpsc::Sender::try_reserve_owned) {
            place.send((link.park()?, connect));
            return Ok(());
        }
        Refusal::in_data(16, "it named a controller that is not there")
    } else {
        let volume = match connect.subsystem == NVME_DISCOVERY {
            true => Ok(None),
            false => connect.visitor.find(&client, &connect.subsystem).await.map(Some),
        };
        match volume {
            Err(error) => error.into(),
            Ok(volume) => {
                let core = volume.as_ref().map_or(0, |(_, target)| target.core);
                let (fabric, report, parked) = (link.fabric().clone(), link.reporter(), link.park()?);
                let control =
                    async move |client| connect.control(&registry, client, parked.resume()?, volume).await;
                fabric.cores.spawn(core, async move |client| report(control(client).await));
                return Ok(());
            }
        }
    };
    Err(refusal.send(&mut link, &connect.framing, &connect.command).await)
}

impl Connect {
    fn read(link: &Link, framing: Framing, command: Command, data: &[u8]) -> Result<Self, Refusal> {
        let refused = |status, why: &str| Refusal(status, 0, why.to_owned());
        if command.opcode() != FABRICS || command.0[4] != 1 {
            return Err(refused(Status::OUT_OF_SEQUENCE, "its first command is not Connect"));
        } else if data.len() != DATA_BYTES || command.check_data(DATA_BYTES).is_err() {
            return Err(refused(Status::BAD_SGL_LENGTH, "its Connect lacks its data"));
        } else if command.number(40..42) != 0 {
            return Err(refused(Status::BAD_FORMAT, "its Connect has a later format"));
        } else if !(1..QUEUE_DEPTH.into()).contains(&command.number(44..46)) {
            return Err(Refusal::in_command(44, "it asked for a queue of a size that there is not"));
        }
        let name = |at: usize| {
            let name =
                data[at..at + 256].split(|&byte| byte == 0).next().and_then(|name| str::from_utf8(name).ok());
            let is_fit =
                |name: &&str| (1..=MOST_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control);
            name.filter(is_fit)
                .map(str::to_owned)
                .ok_or_else(|| Refusal::in_data(at as u32, "it gave an improper name"))
        };
        let (host_id, controller) = (std::array::from_fn(|at| data[at]), number(&data[16..18]) as u16);
        let (subsystem, visitor) = (name(256)?, Visitor::new(link, name(512)?));
        let connect = Self { framing, command, host_id, controller, subsystem, visitor };
        if connect.queue() == 0 && controller != u16::MAX {
            return Err(Refusal::in_data(16, "it asked for a static controller"));
        }
        Ok(connect)
    }

    pub fn queue(&self) -> u16 {
        self.command.number(42..44) as u16
    }

    pub fn entries(&self) -> u16 {
        self.command.number(44..46) as u16 + 1
    }

    fn key(&self, controller: u16) -> (String, u16) {
        (self.subsystem.to_ascii_lowercase(), controller)
    }

    /// A host without an identifier is known by its name.
    fn identity(&self) -> Identity {
        let Visitor { initiator, peer, local, .. } = &self.visitor;
        let name = match u128::from_be_bytes(self.host_id) {
            0 => initiator.clone(),
            id => format!("{initiator},h,{id:032x}"),
        };
        Identity { name, path: format!("{peer} {local}") }
    }

    /// Makes a controller, and serves its admin queue.
    async fn control(
        self,
        registry: &Registry,
        client: Client,
        mut link: Link,
        volume: Option<(Profile, Target)>,
    ) -> io::Result<()> {
        let ((door, mut arrivals), mut id) = (mpsc::channel(MOST_IO_QUEUES.into()), None);
        let controllers = || registry.0.lock().expect("no panic is survived");
        let make = async {
            if !link.admit(volume.as_ref().map(|(profile, _)| profile.identity)) {
                return Err(Refusal::busy("this node has its limit of connections"));
            }
            let Some(volume) = volume else { return Ok(None) };
            let first = (self.visitor.fabric.site.node() % 1023) as u16 * CONTROLLERS_PER_NODE;
            {
                let mut controllers = controllers();
                id = (first.max(1)..first + CONTROLLERS_PER_NODE)
                    .find(|&id| !controllers.contains_key(&self.key(id)));
                controllers.insert(
                    self.key(id.ok_or_else(|| Refusal::busy("its volume has too many hosts on this node"))?),
                    door,
                );
            }
            Ok(Some(Unit::attach(&client, self.visitor.clone(), volume, self.identity()).await?))
        };
        let outcome = match make.await {
            Err(refusal) => Err(refusal.send(&mut link, &self.framing, &self.command).await),
            Ok(unit) => {
                let patience = Duration::from_millis(self.command.word(12).into());
                let (client, visitor) = (client.clone(), self.visitor.clone());
                let controller =
                    Rc::new(Controller::new(id.unwrap_or(1), client, visitor, unit, self.host_id, patience));
                spawn_local(controller.clone().watch());
                let take_queues = async {
                    while let Some((parked, connect)) = arrivals.recv().await {
                        spawn_local(connect.join(parked, controller.clone()));
                    }
                    std::future::pending().await
                };
                tokio::select! { outcome = queue::serve(link, &controller, &self) => outcome, never = take_queues => never }
            }
        };
        id.map(|id| controllers().remove(&self.key(id)));
        outcome
    }

    async fn join(self, parked: Parked, controller: Rc<Controller>) {
        let Ok(mut link) = parked.resume() else { return };
        let (report, maker) = (link.reporter(), &controller.visitor);
        let refusal = if (&maker.initiator, maker.peer, controller.host_id)
            != (&self.visitor.initiator, self.visitor.peer, self.host_id)
        {
            Refusal(Status::BAD_HOST, 0, "it named another host's controller".to_owned())
        } else if !controller.may_add_queue(self.queue()) {
            Refusal::in_command(42, "it asked for a queue that its controller cannot have")
        } else if !link.admit(controller.unit.as_ref().map(|unit| unit.profile().identity)) {
            Refusal::busy("this node has its limit of connections")
        } else {
            return report(queue::serve(link, &controller, &self).await);
        };
        report(Err(refusal.send(&mut link, &self.framing, &self.command).await));
    }
}
