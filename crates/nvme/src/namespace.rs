//! The commands that read and change a namespace.

use crate::command::{ALL_NAMESPACES, Command, NAMESPACE, Outcome, Reply, Status, number};
use crate::controller::Controller;
use bytes::Bytes;
use varve_fabric::Unit;

async fn range(unit: &Unit, first: u64, count: u64) -> Outcome<(u64, u64)> {
    unit.range(first, count).await?.ok_or(Status::OUT_OF_RANGE)
}

async fn span(unit: &Unit, command: &Command) -> Outcome<(u64, u64)> {
    range(unit, command.number(40..48), command.number(48..50) + 1).await
}

/// Nothing is deallocated unless every range is in order.
async fn manage(unit: &Unit, command: &Command, data: &[u8]) -> Outcome<()> {
    let listed = data.get(..(usize::from(command.0[40]) + 1) * 16).ok_or(Status::BAD_SGL_LENGTH)?;
    let mut ranges = vec![];
    for entry in listed.chunks(16) {
        ranges.push(range(unit, number(&entry[8..]), number(&entry[4..8])).await?);
    }
    // Its other attributes are hints.
    for (offset, length) in ranges.into_iter().filter(|(_, length)| *length > 0 && command.word(11) & 4 != 0)
    {
        unit.volume.zero(offset, length).await?;
    }
    Ok(())
}

impl Controller {
    pub async fn run_io(&self, unit: &Unit, command: &Command, data: Bytes) -> Outcome {
        match (command.opcode(), command.namespace()) {
            // Every write is durable when it is answered.
            (0x00, NAMESPACE | ALL_NAMESPACES) => {}
            (0x01 | 0x02, NAMESPACE) => {
                let (offset, length) = span(unit, command).await?;
                command.expect_bytes(length)?;
                if !command.sends_data() {
                    return Ok(Reply { result: 0, data: unit.volume.read(offset, length as u32).await? });
                }
                unit.volume.write(offset, data).await?;
            }
            (0x08, NAMESPACE) => {
                let (offset, length) = span(unit, command).await?;
                unit.volume.zero(offset, length).await?;
            }
            (0x09, NAMESPACE) => Box::pin(manage(unit, command, &data)).await?,
            (0x0d | 0x11 | 0x15, NAMESPACE) => Box::pin(self.reserve(unit, command, &data)).await?,
            (0x0e, NAMESPACE) => return Box::pin(self.report(unit, command)).await,
            (0x00..=0x02 | 0x08 | 0x09 | 0x0d | 0x0e | 0x11 | 0x15, _) => return Err(Status::BAD_NAMESPACE),
            _ => return Err(Status::BAD_OPCODE),
        }
        Ok(Reply::default())
    }
}
