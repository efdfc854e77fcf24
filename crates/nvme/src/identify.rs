//! What a controller says of itself and of its namespace.

use crate::admin::VERSION;
use crate::command::{ALL_NAMESPACES, Command, NAMESPACE, Outcome, Page, Status};
use crate::controller::{Controller, MOST_EVENT_REQUESTS, QUEUE_DEPTH};
use crate::pdu::CAPSULE_BYTES;
use varve_fabric::names::{self, NVME_DISCOVERY};
use varve_fabric::{MAX_TRANSFER_BYTES, Unit};

const PAGE_BYTES: usize = 4096;

fn guid(unit: &Unit) -> [u8; 16] {
    names::guid(unit.visitor.fabric.site.cluster(), unit.profile().identity).to_be_bytes()
}

fn namespace(unit: &Unit) -> Page {
    let (sectors, block) = (unit.sectors(), PAGE_BYTES as u64 / unit.sector_bytes() - 1);
    let fields = [
        (0..8, sectors),
        (8..16, sectors),
        (16..24, sectors),
        // The preferred sizes below count.
        (24..25, 0x10),
        // Shared, with every kind of reservation, and what is deallocated reads as zeros.
        (30..31, 1),
        (31..32, 0xff),
        (33..34, 0x09),
        (64..66, block),
        (66..68, block),
        (68..70, block),
        (70..72, block),
        (72..74, block),
        // Its ANA group.
        (92..96, 1),
        (130..131, unit.sector_bytes().ilog2().into()),
    ];
    Page::new(PAGE_BYTES).fields(&fields).bytes(104, &guid(unit))
}

impl Controller {
    pub async fn identify(&self, command: &Command) -> Outcome {
        command.expect_bytes(PAGE_BYTES as u64)?;
        let page = match (command.0[40], &self.unit, command.namespace()) {
            (1, ..) => self.describe(),
            (0, Some(unit), NAMESPACE | ALL_NAMESPACES) => unit.refresh().await.map(|_| namespace(unit))?,
            (2, Some(_), after) => Page(vec![(after < NAMESPACE).into()]),
            (3, Some(unit), NAMESPACE) => Page([&[2, 16, 0, 0], &guid(unit)[..]].concat()),
            (0 | 3, Some(_), _) => return Err(Status::BAD_NAMESPACE),
            _ => return Err(Status::BAD_FIELD),
        };
        Ok(page.reply(command))
    }

    fn describe(&self) -> Page {
        let fields = [
            (77..78, (MAX_TRANSFER_BYTES / PAGE_BYTES as u32).ilog2().into()),
            (78..80, self.id.into()),
            (80..84, VERSION),
            // Host identifiers of 128 bits, and any command counts as a keep-alive.
            (96..100, 0x41),
            (258..259, 3),
            (259..260, MOST_EVENT_REQUESTS as u64 - 1),
            // One firmware slot, which is read-only; and logs can be read from an offset.
            (260..261, 3),
            (261..262, 4),
            // The keep-alive timer's grain, in tenths of a second.
            (320..322, 10),
            (512..514, 0x4466),
            (514..516, QUEUE_DEPTH.into()),
            // SGLs, with offsets into the capsule and the transport's own descriptors.
            (536..540, 1 | 3 << 20),
        ];
        let page = Page::new(PAGE_BYTES).fields(&fields).text(24..64, "Varve").text(64..72, "1");
        let Some(unit) = &self.unit else {
            let serial = format!("{:016x}", self.visitor.fabric.site.cluster());
            return page.text(4..24, &serial).fields(&[(111..112, 2)]).bytes(768, NVME_DISCOVERY.as_bytes());
        };
        let fields = [
            // Several ports and controllers, with ANA; notices of a resize and of a change of paths.
            (76..77, 0x0b),
            (92..96, 1 << 8 | 1 << 11),
            (111..112, 1),
            // ANA's transition time, its two states, and one group that never changes.
            (342..343, 10),
            (343..344, 0x43),
            (344..348, 1),
            (348..352, 1),
            (516..520, NAMESPACE.into()),
            // Dataset Management, Write Zeroes and reservations.
            (520..522, 0x2c),
            (540..544, NAMESPACE.into()),
            // The sizes of capsules, in units of 16 bytes, and one SGL descriptor.
            (1792..1796, (64 + CAPSULE_BYTES as u64) / 16),
            (1796..1800, 1),
            (1803..1804, 1),
        ];
        let (serial, name) =
            (format!("{:016x}", unit.world_wide_name()), self.visitor.target_name(&unit.profile().name));
        page.fields(&fields).text(4..24, &serial).bytes(768, name.as_bytes())
    }
}
