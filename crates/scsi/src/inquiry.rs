//! What a disk says of itself and of the paths to it.

use crate::Disk;
use crate::cdb::Cdb;
use crate::provisioning::{MOST_SAME_SECTORS, MOST_UNMAP_RANGES};
use crate::sense::{Outcome, Sense, ensure};
use bytes::BufMut;
use varve_fabric::MAX_TRANSFER_BYTES;
use varve_volume::MAX_SWAP_BYTES;

const PAGES: [u8; 7] = [0x00, 0x80, 0x83, 0x86, 0xb0, 0xb1, 0xb2];
/// SAM-5, iSCSI, SPC-4 and SBC-3.
const STANDARDS: [u16; 4] = [0x00a0, 0x0960, 0x0460, 0x04c0];
const BLOCK_BYTES: u64 = 4096;
const BEST_TRANSFER_BYTES: u64 = 1 << 20;

fn standard(lun: u64) -> Vec<u8> {
    // Implicit ALUA, third-party copy, several ports, and a command queue.
    let mut out = vec![if lun == 0 { 0 } else { 0x7f }, 0, 6, 0x12, 91, 0x18, 0x10, 0x02];
    out.extend(b"VARVE   Volume          0001");
    out.resize(58, 0);
    STANDARDS.into_iter().for_each(|standard| out.put_u16(standard));
    out.resize(96, 0);
    out
}

impl Disk {
    pub(crate) fn inquiry(&self, lun: u64, cdb: &Cdb) -> Outcome<Vec<u8>> {
        let page = cdb.0[2];
        if !cdb.has(1, 1) {
            return ensure(page == 0, Sense::bad_byte(2)).map(|()| standard(lun));
        }
        ensure(lun == 0, Sense::NO_SUCH_UNIT)?;
        let padded = |start: &[u8]| [start, &vec![0; 60 - start.len()]].concat();
        let body = match page {
            0x00 => PAGES.to_vec(),
            0x80 => format!("{:016x}", self.unit.world_wide_name()).into_bytes(),
            0x83 => self.designators(),
            // Head-of-queue, ordered and simple tasks; no volatile cache.
            0x86 => padded(&[0, 0x07]),
            0xb0 => padded(&self.limits()),
            // It does not rotate.
            0xb1 => padded(&[0, 1]),
            // UNMAP and WRITE SAME(16) unmap, to zeros; thin.
            0xb2 => vec![0, 0xc4, 0x02, 0],
            _ => return Err(Sense::bad_byte(2).into()),
        };
        Ok([&[0, page][..], &(body.len() as u16).to_be_bytes(), &body].concat())
    }

    fn designators(&self) -> Vec<u8> {
        let mut out = vec![0x01, 0x03, 0, 8];
        out.put_u64(self.unit.world_wide_name());
        // The relative port and its group.
        for kind in [0x94, 0x95] {
            out.extend([0x51, kind, 0, 4]);
            out.put_u32(self.unit.portal.id.into());
        }
        let mut name = self.unit.visitor.target_name(&self.unit.profile().name).into_bytes();
        name.resize((name.len() + 1).next_multiple_of(4), 0);
        out.extend([0x53, 0xa8, 0, name.len() as u8]);
        out.extend(name);
        out
    }

    fn limits(&self) -> Vec<u8> {
        let sectors = |bytes: u64| (bytes / self.unit.sector_bytes()) as u32;
        let mut out = vec![0, sectors(MAX_SWAP_BYTES) as u8];
        out.put_u16(sectors(BLOCK_BYTES) as u16);
        let (most, best) = (sectors(MAX_TRANSFER_BYTES.into()), sectors(BEST_TRANSFER_BYTES));
        // Then prefetch, and for UNMAP its sectors, ranges, grain, and an alignment of zero.
        for field in [most, best, 0, u32::MAX, MOST_UNMAP_RANGES as u32, sectors(BLOCK_BYTES), 1 << 31] {
            out.put_u32(field);
        }
        out.put_u64(MOST_SAME_SECTORS);
        out
    }

    /// Each portal is a group of one. All are active, and those on the volume's owner are optimised.
    pub(crate) async fn port_groups(&self, cdb: &Cdb) -> Outcome<Vec<u8>> {
        ensure(cdb.0[1] >> 5 <= 1, Sense::BAD_FIELD)?;
        self.unit.refresh().await?;
        let mut out = if cdb.has(1, 0x20) { vec![0, 0, 0, 0, 0x10, 0, 0, 0] } else { vec![0; 4] };
        let (own, visitor) = (self.unit.portal, &self.unit.visitor);
        let others =
            visitor.fabric.site.portals(visitor.protocol).into_iter().filter(|other| other.id != own.id);
        for portal in others.chain([own]) {
            out.extend([if self.unit.is_best(&portal) { 0x80 } else { 0x01 }, 0x03]);
            out.put_u16(portal.id);
            out.extend([0, 0x02, 0, 1]);
            out.put_u32(portal.id.into());
        }
        let length = out.len() as u32 - 4;
        out[..4].copy_from_slice(&length.to_be_bytes());
        Ok(out)
    }
}
