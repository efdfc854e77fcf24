//! The hidden directories that lead to snapshots.
//!
//! A view of a snapshot is its tag, then whether it was entered by its time, then the 40 bits of the
//! directory at which it was entered.

use super::live::Stated;
use super::place::Place;
use crate::fault::{Fault, Outcome};
use crate::file::{Attr, Entry, FileId, FileKind, Time};
use crate::rows::{FIRST_COOKIE, Inode};
use varve_dataset::Attributes;
use varve_io::Result;
use varve_store::{Moment, Snapshot};

const INODE_BITS: u32 = 40;
const TAGS: u64 = (1 << 23) - 1;

pub struct Snap {
    name: String,
    /// Counts the share's snapshots.
    number: u64,
    created_unix: u64,
    moment: Moment,
}

impl Snap {
    pub fn of(snapshot: &Snapshot) -> Result<Self> {
        let Attributes { identity: number, created_unix, .. } = Attributes::read(&snapshot.attributes)?;
        Ok(Self { name: snapshot.name.clone(), number, created_unix, moment: Moment(snapshot.generation) })
    }

    fn tag(&self) -> u64 {
        self.number % TAGS + 1
    }

    fn time_name(&self) -> String {
        let time = jiff::Timestamp::from_second(self.created_unix as i64).unwrap_or_default();
        time.strftime("@GMT-%Y.%m.%d-%H.%M.%S").to_string()
    }

    /// What it shows for the directory that `list` belongs to.
    fn top(&self, list: FileId, by_time: bool) -> FileId {
        FileId { view: (self.tag() << 1 | u64::from(by_time)) << INODE_BITS | list.inode, ..list }
    }
}

impl FileId {
    pub(crate) fn is_list(self) -> bool {
        matches!(self.view, Self::SNAPSHOT_LIST | Self::TIME_LIST)
    }

    pub(crate) fn parent(self, directory: &Inode) -> Self {
        match self.view {
            Self::SNAPSHOT_LIST | Self::TIME_LIST => Self { view: Self::PRESENT, ..self },
            view if view % (1 << INODE_BITS) == self.inode => {
                Self { view: Self::SNAPSHOT_LIST + (view >> INODE_BITS & 1), ..self }
            }
            _ => self.with_inode(directory.parent),
        }
    }
}

impl Stated {
    pub fn moment_of(&self, file: FileId) -> Outcome<Moment> {
        if file.view <= FileId::TIME_LIST {
            return Ok(Moment::NOW);
        }
        let found = self.snapshots.iter().rfind(|snap| snap.tag() == file.view >> (INODE_BITS + 1));
        found.map(|snap| snap.moment).ok_or(Fault::Stale)
    }

    /// The `.snapshot` of a directory. Its times and version change with the list, for clients' caches.
    pub fn list_inode(&self, of: &Inode) -> Inode {
        let version = 2 * self.attributes.snapshots_taken - self.snapshots.len() as u64;
        let seconds = self.snapshots.last().map_or(self.attributes.created_unix, |last| last.created_unix);
        let time = Time { seconds: seconds as i64, nanos: (version % 1_000_000_000) as u32 };
        // A link count of one tells `find` that subdirectories are not counted.
        Inode {
            version,
            links: 1,
            ..Inode::new(FileKind::Directory, (of.uid, of.gid), of.mode & 0o555, time)
        }
    }
}

impl Place<'_> {
    async fn top_of(&self, snap: &Snap, by_time: bool) -> Outcome<Option<Attr>> {
        let top = snap.top(self.file, by_time);
        // After a rollback, a later snapshot may have another directory under the same inode.
        let born = self.inode(FileId { view: FileId::PRESENT, ..self.file }).await?.born;
        match self.find(top).await {
            Err(Fault::Stale) => Ok(None),
            found => Ok(found?
                .filter(|then| then.is_directory() && then.born == born)
                .map(|inode| inode.attr(top))),
        }
    }

    pub async fn look_up_snapshot(&self, name: &[u8]) -> Outcome<Option<Attr>> {
        let by_time = self.file.view == FileId::TIME_LIST || name.starts_with(b"@");
        let is_it = |snap: &&Snap| {
            if by_time { snap.time_name().as_bytes() == name } else { snap.name.as_bytes() == name }
        };
        match self.stated.snapshots.iter().rfind(is_it) {
            Some(snap) => self.top_of(snap, by_time).await,
            None => Ok(None),
        }
    }

    /// Those in which the directory exists, and whether that is all. Of those taken within one second,
    /// the list by times has the last.
    pub async fn list_snapshots(&self, after: u64, most: usize) -> Outcome<(Vec<Entry>, bool)> {
        let (all, by_time, mut entries) =
            (&self.stated.snapshots, self.file.view == FileId::TIME_LIST, Vec::new());
        for (at, snap) in all.iter().enumerate().filter(|(_, snap)| snap.number + FIRST_COOKIE > after) {
            if entries.len() >= most {
                return Ok((entries, false));
            }
            let is_shadowed =
                by_time && all.get(at + 1).is_some_and(|next| next.created_unix == snap.created_unix);
            if !is_shadowed && let Some(attr) = self.top_of(snap, by_time).await? {
                let (name, cookie) =
                    (if by_time { snap.time_name() } else { snap.name.clone() }, snap.number + FIRST_COOKIE);
                entries.push(Entry {
                    name: name.into(),
                    cookie,
                    id: attr.id,
                    kind: attr.kind,
                    attr: Some(attr),
                });
            }
        }
        Ok((entries, true))
    }
}
