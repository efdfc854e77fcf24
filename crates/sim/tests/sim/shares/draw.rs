//! Random requests that mostly make sense in a model.

use super::content::BLOCK;
use super::posix::{Inode, LOCK_BYTES, Posix};
use super::{Deed, Request, User};
use varve_share::{Call, Edit, FileId, FileKind, HolderId, IfExists, Lock, New, Rename, XattrMode};
use varve_sim::Dice;

/// With more files than this, fewer are made than removed.
const CROWD: usize = 30;

pub struct Draw<'a> {
    pub dice: &'a Dice,
    pub user: &'a User,
    pub model: &'a Posix,
    /// Any file of its share.
    pub share: FileId,
}

impl Draw<'_> {
    /// Mostly one that is `wanted`.
    fn inode(&self, wanted: impl Fn(&Inode) -> bool) -> u64 {
        let is_stray = self.dice.percent(3);
        let fitting = self.model.inodes.iter().filter(|(_, inode)| is_stray || wanted(inode));
        self.dice.pick(fitting).map_or(self.model.top, |(number, _)| *number)
    }

    fn file(&self) -> u64 {
        self.inode(|inode| inode.kind == FileKind::File)
    }

    /// A directory and a name, which it has with a chance of `taken` percent, or else may have.
    fn entry(&self, taken: usize) -> (u64, Vec<u8>) {
        let is_taken = self.dice.percent(taken);
        let directory = self.inode(|inode| inode.is_directory() && !(is_taken && inode.entries.is_empty()));
        let old = self.dice.pick(self.model.inodes[&directory].entries.keys().filter(|_| is_taken));
        let name = match self.dice.below(50) {
            0 => self.dice.one_of(&[&b""[..], b".", b"..", b"a/b", b"a\0", &[b'n'; 256]]).to_vec(),
            1..4 => vec![b'n'; self.dice.within(254..=255)],
            _ => (0..self.dice.within(1..=2)).map(|_| self.dice.one_of(b"abA \xff")).collect(),
        };
        (directory, old.cloned().unwrap_or(name))
    }

    fn bytes(&self, most_blocks: usize) -> u64 {
        let odd = self.dice.one_of(&[0, 0, 1, BLOCK - 1, self.dice.throw() % BLOCK]);
        (self.dice.scaled(most_blocks) as u64 - 1) * BLOCK + odd
    }

    fn offset(&self, number: u64) -> u64 {
        match self.dice.below(20) {
            0 => (1 << self.dice.one_of(&[32, 58])) - BLOCK + self.bytes(4),
            1..5 => self.model.inodes[&number].content.size.saturating_sub(self.bytes(2)),
            _ => self.bytes(24),
        }
    }

    fn length(&self) -> u64 {
        self.bytes(if self.dice.percent(4) { 48 } else { 6 }).max(1)
    }

    fn holder(&self) -> Option<u64> {
        self.dice.pick(self.model.holders.keys().copied())
    }

    fn create(&self) -> (u64, Call) {
        use FileKind::{Directory, Fifo, File, Symlink};
        let (dice, (directory, name)) = (self.dice, self.entry(5));
        let kind = dice.weighted(&[(10, File), (7, Directory), (2, Symlink), (1, Fifo)]);
        let mode = if kind == Symlink { 0o777 } else { dice.below(0o1000) as u32 };
        let is_free = !self.model.inodes[&directory].entries.contains_key(&name);
        let new = New {
            kind,
            edit: Edit { mode: Some(mode), ..Edit::default() },
            target: if kind == Symlink { vec![b't'; dice.scaled(4095)] } else { vec![] },
            if_exists: if kind == File && dice.percent(30) { IfExists::Keep } else { IfExists::Fail },
            open: self.holder().filter(|_| kind == File && is_free && dice.percent(30)).map(HolderId),
            ..New::default()
        };
        (directory, Call::Create { name, new: new.into() })
    }

    fn on_names(&self) -> (u64, Call) {
        let (dice, is_crowded) = (self.dice, self.model.inodes.len() > CROWD);
        match dice.below(20) + if is_crowded { 5 } else { 0 } {
            0..7 => self.create(),
            7..9 => {
                let (directory, name) = self.entry(10);
                (directory, Call::Link { inode: self.inode(|inode| !inode.is_directory()), name })
            }
            9..15 => {
                let how =
                    dice.one_of(&[Rename::Replace, Rename::Replace, Rename::NoReplace, Rename::Exchange]);
                let ((from, name), (to, to_name)) =
                    (self.entry(95), self.entry(if how == Rename::Exchange { 90 } else { 40 }));
                (from, Call::Rename { name, to, to_name, how })
            }
            15 => match self.entry(70) {
                (directory, name) if name.len() < 3 && name.iter().all(|byte| b"abA \xff".contains(byte)) => {
                    (directory, Call::LookUp { name: if name.is_empty() { b"a".into() } else { name } })
                }
                (directory, _) => (directory, Call::Stat),
            },
            16 | 17 => {
                let cursor = self.model.cursor.as_ref().map(|cursor| (cursor.directory, cursor.after));
                let (directory, after) =
                    cursor.unwrap_or_else(|| (self.inode(|inode| inode.entries.len() > 2), 0));
                (
                    directory,
                    Call::List { after, most: dice.within(1..=3) as u32, with_attrs: dice.percent(50) },
                )
            }
            _ => {
                let (directory, name) = self.entry(90);
                (
                    directory,
                    Call::Remove { name, directory: dice.one_of(&[None, None, Some(false), Some(true)]) },
                )
            }
        }
    }

    fn on_bytes(&self) -> (u64, Deed) {
        let (dice, number) = (self.dice, self.file());
        let (offset, length) = (self.offset(number), self.length());
        let call = match dice.below(20) {
            0..9 => {
                return (number, Deed::Write { offset, length: length as u32, token: dice.throw() as u32 });
            }
            9..13 => return (number, Deed::Read { offset, length: length as u32 }),
            13..15 => Call::Edit(Edit { size_bytes: Some(offset), ..Edit::default() }),
            15..18 => {
                let (zero, grow) = dice.one_of(&[(true, false), (true, false), (true, true), (false, true)]);
                Call::Allocate { offset, length, zero, grow }
            }
            _ => Call::Seek { offset, hole: dice.percent(50) },
        };
        (number, Deed::Call(call))
    }

    fn on_attributes(&self) -> (u64, Call) {
        let dice = self.dice;
        let number = self.inode(|inode| inode.is_directory() || inode.kind == FileKind::File);
        let name = dice.one_of(&["user.a", "user.ab", "user.b"]).into();
        let value = Some(vec![dice.throw() as u8; dice.scaled(3000) - 1]);
        let call = match dice.below(8) {
            _ if !matches!(self.model.inodes[&number].kind, FileKind::File | FileKind::Directory) => {
                Call::Stat
            }
            0 => Call::Edit(Edit { mode: Some(dice.below(0o1000) as u32), ..Edit::default() }),
            1 => Call::GetXattr { name },
            2 | 3 => Call::SetXattr { name, value: None, mode: XattrMode::Any },
            _ => {
                let mode = dice.one_of(&[XattrMode::Any, XattrMode::Create, XattrMode::Replace]);
                Call::SetXattr { name, value, mode }
            }
        };
        (number, call)
    }

    fn on_holdings(&self) -> Option<(u64, Call)> {
        let (dice, holder) = (self.dice, self.holder()?);
        let files = || self.model.inodes.iter().filter(|(_, inode)| inode.kind == FileKind::File);
        let open = dice.pick(files().filter(|(_, inode)| inode.open.contains(&holder)));
        let (is_flock, [one, other]) = (dice.percent(15), [0; 2].map(|_| dice.below(LOCK_BYTES) as u64));
        let (first, last) = if is_flock { (0, u64::MAX) } else { (one.min(other), one.max(other)) };
        let last = if last == LOCK_BYTES as u64 - 1 { u64::MAX } else { last };
        let (owner, mode) = (dice.below(2) as u64, dice.below(3) as i32);
        let lock = Lock { holder, owner, mode, first, last, is_flock, pid: 0 };
        let contested = *dice.pick(files().take(2))?.0;
        Some(match dice.below(10) {
            0 | 1 => (*dice.pick(files())?.0, Call::Open(HolderId(holder))),
            2 | 3 => (*open?.0, Call::Close(HolderId(holder))),
            4 if mode > 0 => (contested, Call::TestLock(lock)),
            _ => (contested, Call::Lock { lock, wait: dice.percent(5) }),
        })
    }

    /// From this model, or from one of a snapshot.
    pub fn copy(&self, (view, origin): (FileId, &Posix)) -> Option<Request> {
        let (from, source) =
            self.dice.pick(origin.inodes.iter().filter(|(_, inode)| inode.content.size > 0))?;
        let (number, length) = (self.file(), self.bytes(32).max(1));
        let from_offset = self.bytes(8);
        let odd = if self.dice.percent(70) { from_offset % BLOCK } else { self.bytes(1) };
        let (from, mut offset) = (view.with_inode(*from), self.offset(number) / BLOCK * BLOCK + odd);
        let file = self.share.with_inode(number);
        if from == file && offset.abs_diff(from_offset) < length {
            offset += 2 * length.next_multiple_of(BLOCK);
        }
        let request = self.user.request(file, Deed::Call(Call::Copy { offset, from, from_offset, length }));
        Some(Request { source: source.content.clone(), ..request })
    }

    pub fn request(&self) -> Request {
        let called = |(number, call)| (number, Deed::Call(call));
        let (number, deed) = match self.dice.below(20) {
            0..8 => called(self.on_names()),
            8..14 => self.on_bytes(),
            14 | 15 => match self.copy((self.share, self.model)) {
                Some(copy) => return copy,
                None => self.on_bytes(),
            },
            16 => called(self.on_attributes()),
            _ => called(self.on_holdings().unwrap_or_else(|| self.on_names())),
        };
        self.user.request(self.share.with_inode(number), deed)
    }
}
