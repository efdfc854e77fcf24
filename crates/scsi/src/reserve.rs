//! The commands for reservations, persistent and not.

use crate::cdb::{Cdb, number};
use crate::sense::{Failure, Outcome, Sense, ensure};
use crate::{Disk, Reply};
use bytes::{BufMut, Bytes};
use varve_volume::reservations::{Mode, Request};

/// An iSCSI initiator's port. An NVMe host has no such name, and gets its own in the same form.
fn transport_id(nexus: &str) -> Vec<u8> {
    let length = (nexus.len() + 1).next_multiple_of(4).max(20);
    let mut out = vec![if nexus.contains(",i,0x") { 0x45 } else { 0x05 }, 0];
    out.put_u16(length as u16);
    out.extend(nexus.as_bytes());
    out.resize(4 + length, 0);
    out
}

impl Disk {
    pub(crate) async fn lock(&self, cdb: &Cdb) -> Outcome {
        // Neither extents nor third parties.
        ensure(!cdb.has(1, 0x1f), Sense::BAD_FIELD)?;
        self.unit.refresh().await?;
        self.attend()?;
        self.reserve(if cdb.has(0, 1) { Request::Unlock } else { Request::Lock })
            .await
            .map(|()| Reply::default())
    }

    /// Every registration is for all ports and survives a loss of power, whatever its flags say.
    pub(crate) async fn reserve_out(&self, cdb: &Cdb, data: Bytes) -> Outcome {
        ensure(cdb.number(5..9) == 24 && data.len() >= 24, Sense::LIST_LENGTH)?;
        ensure(data[20] & 0x08 == 0, Sense::BAD_PARAMETER)?;
        let (key, other) = (number(&data[..8]), number(&data[8..16]));
        // A scope other than the whole disk makes no mode.
        let mode = Mode::try_from(i32::from(cdb.0[2])).ok();
        let request = match cdb.action() {
            0 => Request::Register { old: Some(key), new: other },
            1 => Request::Reserve { key, mode: mode.ok_or(Sense::bad_byte(2))? },
            2 => Request::Release { key, mode },
            3 => Request::Clear { key },
            // The victim's writes have landed or failed by the time that either kind is answered.
            4 | 5 => Request::Preempt { key, victim: other, mode },
            _ => Request::Register { old: None, new: other },
        };
        self.look(None).await?;
        self.reserve(request).await.map(|()| Reply::took(24))
    }

    pub(crate) async fn reserve_in(&self, cdb: &Cdb) -> Outcome<Vec<u8>> {
        let profile = self.look(None).await?;
        let (state, mut body) = (&profile.settings.reservations, vec![]);
        if state.lock.is_some() {
            return Err(Failure::ReservationConflict);
        }
        let mode = state.held_mode().map_or(0, |mode| mode as u8);
        match cdb.action() {
            0 => state.registrations.iter().for_each(|registration| body.put_u64(registration.key)),
            1 if mode == 0 => {}
            1 => {
                body.put_u64(state.holder_key());
                body.extend([0, 0, 0, 0, 0, mode, 0, 0]);
            }
            // For all ports, through a loss of power, in all six modes.
            2 => return Ok(vec![0, 8, 0x05, 0x81, 0xea, 0x01, 0, 0]),
            _ => {
                for registration in &state.registrations {
                    let (holds, id) =
                        (state.is_held_by(&registration.nexus), transport_id(&registration.nexus));
                    body.put_u64(registration.key);
                    body.extend([
                        0,
                        0,
                        0,
                        0,
                        0x02 | u8::from(holds),
                        if holds { mode } else { 0 },
                        0,
                        0,
                        0,
                        0,
                        0,
                        0,
                    ]);
                    body.put_u32(id.len() as u32);
                    body.extend(id);
                }
            }
        }
        Ok([&state.generation.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), &body].concat())
    }
}
