//! Reservations, which are the same ones that SCSI initiators see.

use crate::command::{Command, Outcome, Page, Status, number};
use crate::controller::Controller;
use varve_fabric::Unit;
use varve_volume::reservations::{Loss, Mode, Refusal, Request, Reservations};

/// In the order of NVMe's types, from 1.
const MODES: [Mode; 6] = [
    Mode::WriteExclusive,
    Mode::ExclusiveAccess,
    Mode::WriteExclusiveRegistrantsOnly,
    Mode::ExclusiveAccessRegistrantsOnly,
    Mode::WriteExclusiveAllRegistrants,
    Mode::ExclusiveAccessAllRegistrants,
];

/// The type of notification for what others have done to `nexus`.
pub fn notice(old: &Reservations, new: &Reservations, nexus: &str) -> Option<u8> {
    Some(match new.loss_since(old, nexus)? {
        Loss::Registration => 1,
        Loss::Released => 2,
        Loss::Cleared => 3,
    })
}

impl Controller {
    pub async fn reserve(&self, unit: &Unit, command: &Command, data: &[u8]) -> Outcome<()> {
        command.expect_bytes(if command.opcode() == 0x15 { 8 } else { 16 })?;
        let (key, other, ignores_key) = (number(&data[..8]), number(&data[8..]), command.0[40] & 8 != 0);
        let mode = MODES.get(usize::from(command.0[41]).wrapping_sub(1)).copied();
        let held = unit.reservations().await?.key_of(&unit.nexus);
        self.notice(false);
        let old = if ignores_key { held } else { Some(key) };
        let request = match (command.opcode(), command.0[40] & 7) {
            (0x0d, 0) if other == 0 => return Err(Status::BAD_FIELD),
            (0x0d, 0) => {
                Request::Register { old: Some(held.filter(|&held| held == other).unwrap_or(0)), new: other }
            }
            (0x0d, 1) if held.is_none() => return Err(Status::RESERVATION_CONFLICT),
            (0x0d, 1) => Request::Register { old, new: 0 },
            (0x0d, 2) => Request::Register { old, new: other },
            _ if ignores_key => return Err(Status::BAD_FIELD),
            (0x11, 0) => Request::Reserve { key, mode: mode.ok_or(Status::BAD_FIELD)? },
            (0x11, 1 | 2) => Request::Preempt { key, victim: other, mode },
            (0x15, 0) => Request::Release { key, mode },
            (0x15, 1) => Request::Clear { key },
            _ => return Err(Status::BAD_FIELD),
        };
        match unit.reserve(request).await? {
            None => {
                // The change stands, whether or not this works.
                let _ = unit.refresh().await;
                self.notice(true);
                Ok(())
            }
            Some(Refusal::Conflict) => Err(Status::RESERVATION_CONFLICT),
            Some(Refusal::WrongMode | Refusal::NoVictim) => Err(Status::BAD_FIELD),
            Some(Refusal::Full) => Err(Status::INTERNAL),
        }
    }

    pub async fn report(&self, unit: &Unit, command: &Command) -> Outcome {
        command.expect_bytes((u64::from(command.word(10)) + 1) * 4)?;
        if command.word(11) & 1 == 0 {
            return Err(Status::HOST_ID_FORMAT);
        }
        let state = unit.reservations().await?;
        let kind =
            MODES.iter().position(|&mode| Some(mode) == state.held_mode()).map_or(0, |at| at as u64 + 1);
        let fields = [
            (0..4, state.generation.into()),
            (4..5, kind),
            (5..7, state.registrations.len() as u64),
            (9..10, 1),
        ];
        let mut page = Page::new(64).fields(&fields);
        for registration in &state.registrations {
            let nexus = &registration.nexus;
            let id =
                nexus.rsplit_once(",h,").and_then(|(_, id)| u128::from_str_radix(id, 16).ok()).unwrap_or(0);
            let controller = if *nexus == unit.nexus { self.id } else { u16::MAX };
            let fields = [
                (0..2, controller.into()),
                (2..3, state.is_held_by(nexus).into()),
                (8..16, registration.key),
            ];
            page.0.extend(Page::new(64).fields(&fields).bytes(16, &id.to_be_bytes()).0);
        }
        Ok(page.reply(command))
    }
}
