//! One initiator's view of the disk, which is LUN 0, and the way from a command to what runs it.

use crate::cdb::Cdb;
use crate::sense::{Failure, Outcome, Sense, ensure};
use crate::{attention, copy, mode, opcodes};
use bytes::Bytes;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use tokio::sync::Mutex;
use varve_fabric::Unit;
use varve_io::Payload;
use varve_volume::reservations::Request as Reserve;
use varve_volume::{Credential, Profile};

pub struct Request {
    pub lun: u64,
    pub cdb: [u8; 16],
    /// What the initiator has sent.
    pub data: Bytes,
    /// How much it takes back at most.
    pub room_bytes: u32,
}

#[derive(Default)]
pub struct Reply {
    /// No more than there was room for.
    pub data: Payload,
    /// What the command would have moved, in either direction, given all the data or room it asked for.
    pub wanted_bytes: u64,
}

impl Reply {
    pub(crate) fn took(wanted_bytes: u64) -> Self {
        Self { data: Payload::new(), wanted_bytes }
    }
}

pub struct Disk {
    pub unit: Rc<Unit>,
    /// What the initiator proved at its login.
    pub(crate) credential: Option<Credential>,
    /// As of the last look for unit attentions.
    seen: RefCell<Rc<Profile>>,
    attentions: RefCell<VecDeque<Sense>>,
    /// Held by a command that makes data of its own, which bounds the memory for that.
    pub(crate) workbench: Mutex<()>,
    pub(crate) last_copy: Cell<Option<copy::Done>>,
    holds_lock: Cell<bool>,
}

impl Disk {
    pub fn new(unit: Rc<Unit>, credential: Option<Credential>) -> Self {
        Self {
            seen: unit.profile().into(),
            unit,
            credential,
            // An earlier session's RESERVE has ended with it.
            attentions: VecDeque::from([Sense::NEW_SESSION]).into(),
            workbench: Mutex::new(()),
            last_copy: None.into(),
            holds_lock: false.into(),
        }
    }

    /// Its future must not be dropped.
    pub async fn execute(&self, request: Request) -> Result<Reply, Failure> {
        let outcome = self.run(request).await;
        if outcome.is_err() && self.unit.is_lost() { Err(Failure::Lost) } else { outcome }
    }

    async fn run(&self, Request { lun, cdb, data, room_bytes }: Request) -> Outcome {
        let cdb = Cdb(cdb);
        let is_exempt = matches!(cdb.opcode(), 0x03 | 0x12 | 0xa0);
        if !is_exempt {
            ensure(lun == 0, Sense::NO_SUCH_UNIT)?;
            self.attend()?;
        }
        opcodes::check(&cdb)?;
        match cdb.opcode() {
            0x08 | 0x28 | 0xa8 | 0x88 => self.read(&cdb, room_bytes).await,
            0x0a | 0x2a | 0xaa | 0x8a | 0x2e | 0xae | 0x8e => self.write(&cdb, data).await,
            _ => Box::pin(self.run_rare(lun, &cdb, data, room_bytes)).await,
        }
    }

    async fn run_rare(&self, lun: u64, cdb: &Cdb, data: Bytes, room_bytes: u32) -> Outcome {
        let mut asked_bytes = cdb.data_bytes();
        let mut answer = match (cdb.opcode(), cdb.action()) {
            (0x2f | 0xaf | 0x8f, _) => return self.verify(cdb, data).await,
            (0x89, _) => return self.compare_and_write(cdb, data).await,
            (0x8b, _) => return self.or_write(cdb, data).await,
            (0x41 | 0x93, _) => return self.write_same(cdb, data).await,
            (0x42, _) => return self.unmap(cdb, data).await,
            (0x83, _) => return self.extended_copy(cdb, data).await,
            (0x5f, _) => return self.reserve_out(cdb, data).await,
            (0x16 | 0x56 | 0x17 | 0x57, _) => return self.lock(cdb).await,
            // Every write is durable when it is answered, so there is nothing to synchronise.
            (0x34 | 0x90 | 0x35 | 0x91, _) => return self.range(cdb.span()).await.map(|_| Reply::default()),
            (0x00, _) => return self.look(None).await.map(|_| Reply::default()),
            (0x1b | 0x1e, _) => return self.look(Some(true)).await.map(|_| Reply::default()),
            (0x15 | 0x55, _) => return mode::select(cdb, &data, &*self.look(Some(true)).await?),
            (0x1a | 0x5a, _) => mode::sense(cdb, &*self.look(Some(false)).await?)?,
            (0x03, _) => {
                let sense = if lun == 0 { self.next_attention() } else { Some(Sense::NO_SUCH_UNIT) };
                let sense = sense.unwrap_or(Sense::NONE);
                if cdb.has(1, 1) { sense.descriptor_bytes().to_vec() } else { sense.bytes().to_vec() }
            }
            (0x12, _) => {
                asked_bytes = cdb.number(3..5);
                self.inquiry(lun, cdb)?
            }
            (0x25, _) | (0x9e, 0x10) => {
                asked_bytes = if cdb.length() == 10 { 8 } else { asked_bytes };
                self.capacity(cdb).await?
            }
            (0x37, _) => vec![0, cdb.0[2] & 0x1f, 0, 0],
            (0xb7, _) => vec![0, cdb.0[1] & 0x1f, 0, 0, 0, 0, 0, 0],
            (0x5e, _) => self.reserve_in(cdb).await?,
            (0x84, _) => self.copy_results(cdb)?,
            (0x9e, _) => self.lba_status(cdb).await?,
            (0xa0, _) => {
                ensure(cdb.0[2] <= 2, Sense::bad_byte(2))?;
                let length = if cdb.0[2] == 1 { 0 } else { 8 };
                [&[0, 0, 0, length][..], &vec![0; 4 + usize::from(length)]].concat()
            }
            (0xa3, 0x0a) => self.port_groups(cdb).await?,
            (0xa3, _) => opcodes::report(cdb)?,
            _ => return Err(Sense::UNKNOWN_COMMAND.into()),
        };
        let wanted_bytes = asked_bytes.min(answer.len() as u64);
        answer.truncate(wanted_bytes.min(room_bytes.into()) as usize);
        Ok(Reply { data: Payload::from_iter([answer.into()]), wanted_bytes })
    }

    /// The volume as it is now, if reservations allow a command that `writes`, reads, or does neither.
    pub(crate) async fn look(&self, writes: Option<bool>) -> Outcome<Rc<Profile>> {
        let profile = self.unit.refresh().await?;
        self.attend()?;
        let reservations = &profile.settings.reservations;
        let (may_read, may_write) = reservations.rights(&self.unit.nexus);
        let is_allowed = match writes {
            None => !reservations.is_locked_against(&self.unit.nexus),
            Some(writes) => may_write || may_read && !writes,
        };
        if is_allowed { Ok(profile) } else { Err(Failure::ReservationConflict) }
    }

    /// An initiator is not told of the changes to reservations that are its `own`.
    fn notice(&self, is_own: bool) {
        let new = self.unit.profile();
        if !Rc::ptr_eq(&new, &self.seen.borrow()) {
            let (old, mut attentions) = (self.seen.replace(new.clone()), self.attentions.borrow_mut());
            let theirs = attention::of_reservations(
                &old.settings.reservations,
                &new.settings.reservations,
                &self.unit.nexus,
            );
            for sense in attention::of_volume(&old, &new).chain(theirs.filter(|_| !is_own)) {
                if !attentions.contains(&sense) {
                    attentions.push_back(sense);
                }
            }
        }
    }

    fn next_attention(&self) -> Option<Sense> {
        self.notice(false);
        self.attentions.borrow_mut().pop_front()
    }

    pub(crate) fn attend(&self) -> Outcome<()> {
        self.next_attention().map_or(Ok(()), |sense| Err(sense.into()))
    }

    pub(crate) async fn reserve(&self, request: Reserve) -> Outcome<()> {
        use varve_volume::reservations::Refusal;
        match self.unit.reserve(request).await? {
            None => {
                self.holds_lock.update(|held| held || matches!(request, Reserve::Lock));
                // The change stands, whether or not this works.
                let _ = self.unit.refresh().await;
                self.notice(true);
                Ok(())
            }
            Some(Refusal::Conflict) => Err(Failure::ReservationConflict),
            Some(Refusal::WrongMode) if matches!(request, Reserve::Release { .. }) => {
                Err(Sense::BAD_RELEASE.into())
            }
            Some(Refusal::WrongMode) => Err(Sense::bad_byte(2).into()),
            Some(Refusal::NoVictim) => Err(Sense::BAD_PARAMETER.into()),
            Some(Refusal::Full) => Err(Sense::TOO_MANY_REGISTRATIONS.into()),
        }
    }

    /// Ends any RESERVE, and tells all initiators, through whichever node they come.
    pub async fn reset(&self) -> Result<(), Failure> {
        self.reserve(Reserve::Reset).await
    }

    /// Ends its RESERVE. Without this, that ends once the owner has missed the session.
    pub async fn log_out(&self) {
        if self.holds_lock.take() {
            let _ = self.unit.reserve(Reserve::Unlock).await;
        }
    }
}
