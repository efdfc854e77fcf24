//! Samba's directory, as the supervising thread and its children see it.
//!
//! Samba walks to a share as its user, whom the node's directory shuts out, and the paths of its
//! sockets must be short. So in the thread's own mount namespace the directory is also at a plain path
//! such as `/mnt`, and no text of the node's path reaches smb.conf.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use varve_io::{Result, error};

const ALIASES: [&str; 3] = ["/mnt", "/media", "/srv"];
const DIRS: [(&str, u32); 10] = [
    ("private", 0o700),
    ("logs", 0o700),
    ("lock", 0o755),
    ("state", 0o755),
    ("cache", 0o755),
    ("run", 0o755),
    ("sockets", 0o755),
    ("empty", 0o555),
    ("mounts", 0o711),
    ("users", 0o711),
];

/// Only the thread that entered it may use it.
pub struct Place {
    pub root: &'static str,
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn checked(returned: libc::c_int) -> io::Result<()> {
    if returned == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn mount(source: &CStr, target: &Path, flags: libc::c_ulong) -> io::Result<()> {
    let target = c_path(target)?;
    // SAFETY: the strings end in a zero and outlive the call. The type counts only for a new mount.
    checked(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), c"tmpfs".as_ptr(), flags, std::ptr::null())
    })
}

fn detach(target: &Path) -> io::Result<()> {
    let target = c_path(target)?;
    // SAFETY: the string ends in a zero and outlives the call.
    checked(unsafe { libc::umount2(target.as_ptr(), libc::MNT_DETACH | libc::UMOUNT_NOFOLLOW) })
}

/// The mounts of shares in this thread's namespace. A path with a space in it stays escaped.
fn share_mounts() -> Vec<PathBuf> {
    let table = fs::read("/proc/thread-self/mounts").unwrap_or_default();
    let path = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, path, "fuse.varve", ..] => Some(PathBuf::from(path)),
        _ => None,
    };
    String::from_utf8_lossy(&table).lines().filter_map(path).collect()
}

impl Place {
    /// Moves the calling thread to a mount namespace of its own, for good.
    pub fn enter(dir: &Path, smbd: &Path) -> Result<Place> {
        let is_free =
            |alias: &&str| Path::new(alias).is_dir() && !smbd.starts_with(alias) && !dir.starts_with(alias);
        let root = ALIASES.into_iter().find(is_free);
        let root =
            root.ok_or_else(|| error!(Conflict, "SMB needs the directory /mnt, /media or /srv; make one"))?;
        // SAFETY: it takes no pointer, and the table of descriptors stays shared.
        let unshared = checked(unsafe { libc::unshare(libc::CLONE_FS | libc::CLONE_NEWNS) });
        // From here on nothing that this thread mounts or unmounts shows outside.
        unshared.and_then(|()| mount(c"none", Path::new("/"), libc::MS_REC | libc::MS_SLAVE)).map_err(
            |cause| {
                error!(
                    Conflict,
                    "SMB needs a mount namespace ({cause}); run the node as root with CAP_SYS_ADMIN"
                )
            },
        )?;
        // Copies of others' mounts would keep those alive after they are unmounted.
        share_mounts().iter().filter(|path| !dir.starts_with(path)).for_each(|path| drop(detach(path)));
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
        let furnish = || {
            DirBuilder::new().recursive(true).mode(0o711).create(dir)?;
            for left_over in
                ["mounts", "users"].map(|name| dir.join(name)).iter().filter(|path| path.exists())
            {
                fs::remove_dir_all(left_over)?;
            }
            for (name, mode) in DIRS {
                DirBuilder::new().recursive(true).mode(mode).create(dir.join(name))?;
            }
            mount(&c_path(dir)?, Path::new(root), libc::MS_BIND)
        };
        furnish().map_err(|cause| error!(Unavailable, "cannot set up {}: {cause}", dir.display()))?;
        Ok(Place { root })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        Path::new(self.root).join(name)
    }

    pub fn mount_point(&self, share: &str) -> PathBuf {
        self.path("mounts").join(share)
    }

    /// Puts an empty read-only file system there, so that no write lands on the node's own disk while
    /// the share is not mounted.
    pub fn prepare_mount_point(&self, share: &str) -> io::Result<()> {
        self.remove_mount_point(share);
        fs::create_dir_all(self.mount_point(share))?;
        mount(c"none", &self.mount_point(share), libc::MS_RDONLY)
    }

    pub fn remove_mount_point(&self, share: &str) {
        while detach(&self.mount_point(share)).is_ok() {}
        let _ = fs::remove_dir(self.mount_point(share));
    }

    pub fn is_mounted(&self, share: &str) -> bool {
        share_mounts().contains(&self.mount_point(share))
    }

    /// Samba may read it at any moment, so it is replaced whole.
    pub fn write(&self, name: &str, text: &str) -> io::Result<()> {
        let (path, mode) = (self.path(name), if name.starts_with("private/") { 0o600 } else { 0o644 });
        let draft = path.with_added_extension("new");
        File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode)
            .open(&draft)?
            .write_all(text.as_bytes())?;
        fs::rename(draft, path)
    }

    /// Leaves exactly these links `users/ACCOUNT/SHARE`, which are an account's only way to a share.
    pub fn link(&self, wanted: &BTreeSet<(String, String)>) -> io::Result<()> {
        let mut missing = wanted.clone();
        for account in fs::read_dir(self.path("users"))? {
            let account = account?;
            for link in fs::read_dir(account.path())? {
                let link = link?;
                let pair = [&account, &link].map(|entry| entry.file_name().to_string_lossy().into_owned());
                if !missing.remove(&pair.into()) {
                    fs::remove_file(link.path())?;
                }
            }
            // It goes only if it is empty.
            let _ = fs::remove_dir(account.path());
        }
        for (account, share) in missing {
            let dir = self.path("users").join(account);
            fs::create_dir_all(&dir)?;
            symlink(self.mount_point(&share), dir.join(share))?;
        }
        Ok(())
    }
}
