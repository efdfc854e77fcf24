//! Reading directories. The kernel asks for a few entries at a time, and the owner gives a page.

use crate::Mount;
use crate::nodes::Node;
use crate::reply::{Answer, ENTRY_BYTES, Errno, Reply};
use crate::request::Transfer;
use std::collections::VecDeque;
use std::time::Instant;
use varve_share::{Entry, Fault, FileKind};

const PAGE_ENTRIES: u32 = 256;
const DOT_COOKIE: u64 = 1;
const DOT_DOT_COOKIE: u64 = 2;

/// What is left of a handle's latest page.
pub struct Page {
    /// The cookie before its first entry.
    after: u64,
    entries: VecDeque<Entry>,
    is_end: bool,
    has_attrs: bool,
    asked: Instant,
}

impl Mount {
    pub async fn open_directory(&self, thread: u32, node: &Node) -> Answer {
        let is_retry = self.end_retry(thread);
        if self.options.caches {
            match self.ask(node).await {
                Err(Fault::Stale) if self.is_removed(node) => {}
                outcome => outcome?,
            }
            self.check_name(thread, is_retry, node)?;
        }
        Ok(Reply::default().opened(self.new_handle(), 0))
    }

    async fn page(&self, directory: &Node, after: u64, has_attrs: bool) -> Answer<Page> {
        let (from, asked) = (if after > DOT_DOT_COOKIE { after } else { 0 }, Instant::now());
        let listing = match self.files.list(&self.caller, directory.id, from, PAGE_ENTRIES, has_attrs).await {
            Err(Fault::Stale) if self.is_removed(directory) => return Err(Errno(libc::ENOENT)),
            listing => listing?,
        };
        directory.learn(listing.directory, asked);
        let dots = [(".", DOT_COOKIE, directory.id), ("..", DOT_DOT_COOKIE, listing.parent)];
        let dots = dots.into_iter().filter(|dot| dot.1 > after);
        let dots = dots.map(|(name, cookie, id)| Entry {
            name: name.into(),
            cookie,
            id,
            kind: FileKind::Directory,
            attr: None,
        });
        Ok(Page {
            after,
            entries: dots.chain(listing.entries).collect(),
            is_end: listing.is_end,
            has_attrs,
            asked,
        })
    }

    pub async fn list(&self, directory: &Node, part: Transfer, with_attrs: bool) -> Answer {
        let kept = self.listings.borrow_mut().remove(&part.handle).filter(|page| {
            let serves = if page.entries.is_empty() { page.is_end } else { page.has_attrs || !with_attrs };
            part.offset != 0 && page.after == part.offset && serves
        });
        let mut page = match kept {
            Some(page) => page,
            None => self.page(directory, part.offset, with_attrs && self.options.caches).await?,
        };
        page.has_attrs |= !self.options.caches;
        // An older page could bring back a name that has gone.
        let is_fresh =
            !self.life(page.asked).is_zero() && self.unlinked.get().iter().all(|at| *at < page.asked);
        let mut reply = Reply::default();
        while let Some(entry) = page.entries.front() {
            let bytes = Reply::listed_bytes(&entry.name) + if with_attrs { ENTRY_BYTES } else { 0 };
            if reply.fields.len() + bytes > part.length as usize {
                break;
            }
            let number = self.nodes.borrow_mut().number(entry.id)?;
            if with_attrs {
                reply = match entry.attr.filter(|_| is_fresh) {
                    Some(attr) => {
                        let node = self.nodes.borrow_mut().enter(attr, page.asked)?;
                        self.name(reply, directory, &entry.name, &node, page.asked)
                    }
                    None => reply.bytes(&[0; ENTRY_BYTES]),
                };
            }
            reply = reply.listed(number, entry.cookie, entry.kind, &entry.name);
            page.after = entry.cookie;
            page.entries.pop_front();
        }
        self.listings.borrow_mut().insert(part.handle, page);
        Ok(reply)
    }
}
