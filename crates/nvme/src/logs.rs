//! Log pages, among them discovery and the state of paths.

use crate::command::{Command, NAMESPACE, Outcome, Page, Status};
use crate::controller::{Controller, Event, QUEUE_DEPTH};
use varve_fabric::Unit;

const ENTRY_BYTES: usize = 1024;

impl Controller {
    pub async fn log(&self, command: &Command) -> Outcome {
        let (id, offset, retains) = (command.0[40], command.number(48..56), command.0[41] & 0x80 != 0);
        command.expect_bytes((command.number(42..46) + 1) * 4)?;
        let mut page = match (id, &self.unit) {
            (0x70, None) => self.discovery().await?,
            (0x01, Some(_)) => Page::new(64),
            // All its spare is left.
            (0x02, Some(_)) => Page::new(512).bytes(3, &[100]),
            (0x03, Some(_)) => Page::new(512).bytes(0, &[1]).text(8..16, "1"),
            (0x04, Some(_)) => {
                Page::new(4096).bytes(0, &[self.state.borrow().events.contains_key(&Event::Resized).into()])
            }
            (0x0c, Some(unit)) => self.paths(unit, command.0[41] & 1 == 0),
            (0x80, Some(_)) => {
                let notices = &mut self.state.borrow_mut().reservation_notices;
                notices.pop_front().map_or(Page::new(64), |(number, kind)| {
                    let fields = [
                        (0..8, number),
                        (8..9, kind.into()),
                        (9..10, notices.len() as u64),
                        (12..16, NAMESPACE.into()),
                    ];
                    Page::new(64).fields(&fields)
                })
            }
            _ => return Err(Status::BAD_LOG),
        };
        if !offset.is_multiple_of(4) || offset > page.0.len() as u64 {
            return Err(Status::BAD_FIELD);
        }
        if !retains {
            self.state.borrow_mut().events.retain(|&event, _| event as u8 != id);
        }
        page.0.drain(..offset as usize);
        Ok(page.reply(command))
    }

    fn paths(&self, unit: &Unit, with_namespaces: bool) -> Page {
        let (changes, count) = (self.state.borrow().path_changes + 1, u64::from(with_namespaces));
        let state = if unit.is_best(&unit.portal) { 1 } else { 2 };
        let group = [(16..20, 1), (20..24, count), (24..32, changes), (32..33, state), (48..52, count)];
        Page::new(52).fields(&[(0..8, changes), (8..10, 1)]).fields(&group)
    }

    async fn discovery(&self) -> Outcome<Page> {
        let (mut entries, portals) = (vec![], self.visitor.offered());
        for profile in self.visitor.discover(&self.client).await? {
            for portal in &portals {
                // TCP, the family, a subsystem, its port, any controller, and the size of the admin queue.
                let kinds = [3, if portal.address.is_ipv4() { 1 } else { 2 }, 2];
                let fields = [(4..6, portal.id.into()), (6..8, 0xffff), (8..10, QUEUE_DEPTH.into())];
                let entry = Page::new(ENTRY_BYTES).bytes(0, &kinds).fields(&fields);
                let entry = entry.text(32..64, &portal.address.port().to_string());
                let entry = entry.text(512..768, &portal.address.ip().to_string());
                entries.extend(entry.bytes(256, self.visitor.target_name(&profile.name).as_bytes()).0);
            }
        }
        // A host reads the log in pieces, and starts again if the generation differs at the end.
        let fields =
            [(0..8, varve_io::crc32c(&entries).into()), (8..16, (entries.len() / ENTRY_BYTES) as u64)];
        Ok(Page([Page::new(ENTRY_BYTES).fields(&fields).0, entries].concat()))
    }
}
