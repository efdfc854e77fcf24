//! The commands of the admin queue: properties, features and requests for events.

use crate::command::{Command, FABRICS, Outcome, Page, Reply, Status};
use crate::controller::{Controller, MOST_EVENT_REQUESTS, MOST_IO_QUEUES, QUEUE_DEPTH};
use std::time::Duration;

pub const VERSION: u64 = 0x0001_0400;
/// The size of queues, that they are contiguous, 15 s to get ready, and the NVM command set.
const CAPABILITIES: u64 = (QUEUE_DEPTH as u64 - 1) | 1 << 16 | 30 << 24 | 1 << 37;

impl Controller {
    /// `None` for a request for an event, which is answered when there is one.
    pub async fn run_admin(&self, command: &Command) -> Outcome<Option<Reply>> {
        Ok(Some(match command.opcode() {
            FABRICS => self.property(command)?,
            _ if !self.is_enabled() => return Err(Status::OUT_OF_SEQUENCE),
            0x02 => self.log(command).await?,
            0x06 => self.identify(command).await?,
            // The command was not aborted.
            0x08 => Reply::of(1u32),
            0x09 => self.set_feature(command)?,
            0x0a => self.feature(command)?,
            0x0c if self.state.borrow().event_requests.len() == MOST_EVENT_REQUESTS => {
                return Err(Status::TOO_MANY_EVENT_REQUESTS);
            }
            0x0c => {
                self.state.borrow_mut().event_requests.push(command.id());
                self.announce();
                return Ok(None);
            }
            0x18 => Reply::default(),
            _ => return Err(Status::BAD_OPCODE),
        }))
    }

    fn property(&self, command: &Command) -> Outcome {
        let configuration = self.state.borrow().configuration;
        match (command.0[4], command.word(11)) {
            (4, 0x00) => Ok(Reply::of(CAPABILITIES)),
            (4, 0x08) => Ok(Reply::of(VERSION)),
            (4, 0x14) => Ok(Reply::of(configuration)),
            // Ready when enabled, and shut down when asked: nothing is held back that must be written.
            (4, 0x1c) => Ok(Reply::of(configuration & 1 | if configuration >> 14 & 3 != 0 { 8 } else { 0 })),
            (0, 0x14) => {
                self.state.borrow_mut().configuration = command.word(12);
                if !self.is_enabled() && self.has_io_queues() {
                    self.lose_queue(1);
                }
                Ok(Reply::default())
            }
            (0 | 4, _) => Err(Status::BAD_FIELD),
            (1, _) => Err(Status::OUT_OF_SEQUENCE),
            _ => Err(Status::BAD_OPCODE),
        }
    }

    fn feature(&self, command: &Command) -> Outcome {
        let id = command.0[40];
        let reply = match id {
            0x06 => Reply::default(),
            0x07 => Reply::of((u32::from(MOST_IO_QUEUES) - 1) * 0x1_0001),
            0x0f => Reply::of(self.patience.get().as_millis() as u32),
            0x81 => Page(self.host_id.to_vec()).reply(command),
            // Reservations always survive a loss of power.
            0x83 => Reply::of(1u32),
            0x01 | 0x02 | 0x04 | 0x05 | 0x0a | 0x0b | 0x82 => {
                Reply::of(self.state.borrow().features.get(&id).copied().unwrap_or(0))
            }
            _ => return Err(Status::BAD_FIELD),
        };
        Ok(reply)
    }

    fn set_feature(&self, command: &Command) -> Outcome {
        let (id, value) = (command.0[40], command.word(11));
        match id {
            _ if command.word(10) >> 31 != 0 => return Err(Status::CANNOT_SAVE),
            0x07 => return self.feature(command),
            0x0f => self.patience.set(Duration::from_millis(value.into())),
            0x81 => return Err(Status::OUT_OF_SEQUENCE),
            0x83 if value & 1 != 0 => {}
            0x01 | 0x02 | 0x04 | 0x05 | 0x0a | 0x0b | 0x82 => {
                self.state.borrow_mut().features.insert(id, value);
                self.announce();
            }
            _ => return Err(Status::BAD_FIELD),
        }
        Ok(Reply::default())
    }
}
