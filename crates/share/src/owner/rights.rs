//! Who may do what to a file, as POSIX and Linux have it. No I/O.

use crate::call::{Caller, Credentials, Via};
use crate::fault::{Fault, Outcome};
use crate::file::{Edit, FileKind, MAX_FILE_BYTES, SetTime, Time, may};
use crate::rows::Inode;

pub const SET_USER: u32 = 0o4000;
pub const SET_GROUP: u32 = 0o2000;
const STICKY: u32 = 0o1000;
const GROUP_EXECUTES: u32 = 0o010;
const NOBODY: u32 = 65534;

pub struct Who {
    pub credentials: Credentials,
    /// Root, or a mount, whose kernel has made the checks.
    pub is_trusted: bool,
}

fn permit(may: bool) -> Outcome<()> {
    may.then_some(()).ok_or(Fault::NotPermitted)
}

/// What a change of owner or of contents takes away.
fn without_privileges(mode: u32) -> u32 {
    mode & !SET_USER & !if mode & GROUP_EXECUTES != 0 { SET_GROUP } else { 0 }
}

fn check_regular(inode: &Inode) -> Outcome<()> {
    match inode.kind() {
        FileKind::File => Ok(()),
        FileKind::Directory => Err(Fault::IsDirectory),
        _ => Err(Fault::Invalid),
    }
}

impl Who {
    pub fn new(Caller { via, mut credentials, .. }: Caller, root_squash: bool) -> Self {
        let is_nfs = matches!(via, Via::Nfs(_));
        if is_nfs && root_squash {
            let Credentials { uid, gid, groups } = &mut credentials;
            [uid, gid].into_iter().chain(groups).filter(|id| **id == 0).for_each(|id| *id = NOBODY);
        }
        Self { is_trusted: !is_nfs || credentials.uid == 0, credentials }
    }

    pub fn is_in(&self, gid: u32) -> bool {
        self.is_trusted || self.credentials.gid == gid || self.credentials.groups.contains(&gid)
    }

    fn owns(&self, inode: &Inode) -> bool {
        self.is_trusted || self.credentials.uid == inode.uid
    }

    pub fn rights(&self, inode: &Inode) -> u32 {
        match () {
            () if self.is_trusted => {
                may::READ | may::WRITE | u32::from(inode.is_directory() || inode.mode & 0o111 != 0)
            }
            () if self.owns(inode) => inode.mode >> 6 & 7,
            () if self.is_in(inode.gid) => inode.mode >> 3 & 7,
            () => inode.mode & 7,
        }
    }

    pub fn check(&self, inode: &Inode, wanted: u32) -> Outcome<()> {
        (self.rights(inode) & wanted == wanted).then_some(()).ok_or(Fault::Access)
    }

    pub fn check_directory(&self, inode: &Inode, wanted: u32) -> Outcome<()> {
        if inode.is_directory() { self.check(inode, wanted) } else { Err(Fault::NotDirectory) }
    }

    /// A client may have opened the file before its mode changed, and reads a program to run it.
    pub fn check_data(&self, inode: &Inode, wanted: u32) -> Outcome<()> {
        check_regular(inode)?;
        let runs = wanted == may::READ && self.rights(inode) & may::EXECUTE != 0;
        if self.owns(inode) || runs { Ok(()) } else { self.check(inode, wanted) }
    }

    pub fn check_unlink(&self, directory: &Inode, file: &Inode) -> Outcome<()> {
        permit(directory.mode & STICKY == 0 || self.owns(directory) || self.owns(file))
    }

    /// Only the namespace `user.` is for all.
    pub fn check_xattr(&self, inode: &Inode, name: &[u8], wanted: u32) -> Outcome<()> {
        permit(self.is_trusted || name.starts_with(b"user."))?;
        self.check(inode, wanted)
    }

    pub fn note_write(&self, inode: &mut Inode, now: Time) {
        (inode.modified, inode.verifier) = (now, None);
        if self.credentials.uid != 0 {
            inode.mode = without_privileges(inode.mode);
        }
    }

    /// Changes all but the file's blocks.
    pub fn edit(&self, inode: &mut Inode, edit: &Edit, now: Time) -> Outcome<()> {
        let before = inode.clone();
        if edit.if_changed_at.is_some_and(|at| at != before.changed) {
            return Err(Fault::NotSame);
        }
        if let Some(size_bytes) = edit.size_bytes {
            self.check_data(&before, may::WRITE)?;
            if size_bytes > MAX_FILE_BYTES {
                return Err(Fault::TooLarge);
            }
            if std::mem::replace(&mut inode.size_bytes, size_bytes) != size_bytes {
                self.note_write(inode, now);
            }
        }
        if edit.uid.is_some() || edit.gid.is_some() {
            (inode.uid, inode.gid) = (edit.uid.unwrap_or(before.uid), edit.gid.unwrap_or(before.gid));
            let keeps_user = self.is_trusted || inode.uid == before.uid;
            permit(self.owns(&before) && keeps_user && (inode.gid == before.gid || self.is_in(inode.gid)))?;
            if !before.is_directory() {
                inode.mode = without_privileges(inode.mode);
            }
        }
        if let Some(mode) = edit.mode {
            permit(self.owns(&before))?;
            inode.mode = mode & 0o7777 & !if self.is_in(inode.gid) { 0 } else { SET_GROUP };
        }
        for (time, set) in [(&mut inode.accessed, edit.accessed), (&mut inode.modified, edit.modified)] {
            *time = match set {
                None => *time,
                Some(SetTime::Now) if self.owns(&before) => now,
                Some(SetTime::Now) => self.check(&before, may::WRITE).map(|()| now)?,
                Some(SetTime::To(to)) if to.nanos >= 1_000_000_000 => return Err(Fault::Invalid),
                Some(SetTime::To(to)) => permit(self.owns(&before)).map(|()| to)?,
            };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(uid: u32, root_squash: bool) -> Who {
        let credentials = Credentials { uid, gid: uid, groups: vec![50] };
        Who::new(
            Caller { via: Via::Nfs([127, 0, 0, 1].into()), credentials, once: None, under: None },
            root_squash,
        )
    }

    fn edited(uid: u32, mode: u32, edit: Edit) -> Outcome<(u32, u32, u32)> {
        let mut inode = Inode::new(FileKind::File, (7, 60), mode, Time::default());
        user(uid, false).edit(&mut inode, &edit, Time::default()).map(|()| (inode.uid, inode.gid, inode.mode))
    }

    #[test]
    fn the_first_class_that_fits_decides() {
        let inode = Inode::new(FileKind::File, (7, 50), 0o046, Time::default());
        let rights =
            [user(7, false), user(8, false), user(0, false), user(0, true)].map(|who| who.rights(&inode));
        assert_eq!(rights, [0, 4, 6, 4]);
        assert_eq!(user(7, false).check_data(&inode, may::WRITE), Ok(()));
        assert_eq!(user(8, false).check_data(&inode, may::WRITE), Err(Fault::Access));
    }

    #[test]
    fn only_root_gives_files_away_and_privileges_do_not_follow() {
        let (none, refused) = (Edit::default(), Err(Fault::NotPermitted));
        assert_eq!(edited(7, 0o644, Edit { uid: Some(8), ..none }), refused);
        assert_eq!(edited(7, 0o644, Edit { gid: Some(51), ..none }), refused);
        assert_eq!(edited(8, 0o666, Edit { mode: Some(0o600), ..none }), refused);
        assert_eq!(edited(7, 0o6755, Edit { gid: Some(50), ..none }), Ok((7, 50, 0o755)));
        assert_eq!(edited(0, 0o6745, Edit { uid: Some(8), ..none }), Ok((8, 60, 0o2745)));
        assert_eq!(edited(7, 0o644, Edit { mode: Some(0o2755), ..none }), Ok((7, 60, 0o755)));
        assert_eq!(edited(8, 0o4777, Edit { size_bytes: Some(1), ..none }), Ok((7, 60, 0o777)));
    }
}
