//! `/dev/fuse`, and the mount that it serves.

use crate::Options;
use crate::reply::{Answer, Errno, Reply};
use bytes::Bytes;
use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags, statfs, statx};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use varve_share::MAX_IO_BYTES;

/// The kernel hands over no request unless the longest would fit.
const MESSAGE_BYTES: usize = MAX_IO_BYTES as usize + 4096;
const MOST_SPARES: usize = 16;
/// Of one `writev`.
const MOST_SLICES: usize = 1000;
const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_STORE: i32 = 4;
const FUSE_MAGIC: rustix::fs::FsWord = 0x6573_5546;
const HELPER: &str = "fusermount3";

type Spares = Arc<Mutex<Vec<Vec<u8>>>>;

/// Its memory is used again, which saves the page faults of fresh memory.
struct Message(Vec<u8>, Spares);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let mut spares = self.1.lock().expect("no holder panics");
        if spares.len() < MOST_SPARES {
            self.0.clear();
            spares.push(std::mem::take(&mut self.0));
        }
    }
}

pub struct Device {
    file: AsyncFd<Arc<File>>,
    spares: Spares,
}

fn send(mut file: &File, unique: u64, status: i32, reply: &Reply) {
    let length = 16 + reply.fields.len() + reply.data.iter().map(Bytes::len).sum::<usize>();
    let mut header = [0; 16];
    header[..4].copy_from_slice(&(length as u32).to_ne_bytes());
    header[4..8].copy_from_slice(&status.to_ne_bytes());
    header[8..].copy_from_slice(&unique.to_ne_bytes());
    let (apart, together) = reply.data.split_at(reply.data.len().min(MOST_SLICES));
    let together = together.concat();
    let mut slices = vec![IoSlice::new(&header), IoSlice::new(&reply.fields)];
    slices.extend(apart.iter().map(|part| IoSlice::new(part)));
    slices.push(IoSlice::new(&together));
    match file.write_vectored(&slices) {
        // The request, the inode or the whole mount has gone.
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => {}
        Err(error) => tracing::error!("the kernel has refused a reply: {error}"),
        Ok(_) => {}
    }
}

impl Device {
    /// [`io::ErrorKind::WouldBlock`] if no request waits, and `ENODEV` once it is unmounted.
    pub fn receive(&self) -> io::Result<Bytes> {
        let spare = self.spares.lock().expect("no holder panics").pop();
        let room = spare.unwrap_or_else(|| Vec::with_capacity(MESSAGE_BYTES));
        let mut message = Message(room, self.spares.clone());
        rustix::io::read(self.file.get_ref(), rustix::buffer::spare_capacity(&mut message.0))?;
        Ok(Bytes::from_owner(message))
    }

    pub async fn next(&self) -> io::Result<Bytes> {
        self.file.async_io(Interest::READABLE | Interest::ERROR, |_| self.receive()).await
    }

    pub fn reply(&self, unique: u64, answer: Answer) {
        match answer {
            Ok(reply) => send(self.file.get_ref(), unique, 0, &reply),
            Err(Errno(number)) => send(self.file.get_ref(), unique, -number, &Reply::default()),
        }
    }

    /// The kernel then also ignores the attributes in replies that it has not yet acted on.
    pub fn drop_attrs(&self, node: u64) {
        send(self.file.get_ref(), 0, NOTIFY_INVAL_INODE, &Reply::default().u64s(&[node, u64::MAX, 0]));
    }

    /// Drops the attributes too. A length of zero reaches to the end.
    pub async fn drop_pages(&self, node: u64, offset: u64, length: u64) {
        self.notify(NOTIFY_INVAL_INODE, Reply::default().u64s(&[node, offset, length])).await
    }

    /// Puts bytes in the page cache, and raises the kernel's size of the file to their end.
    pub async fn store(&self, node: u64, offset: u64, bytes: &[u8]) {
        let message = Reply::default().u64s(&[node, offset]).u32s(&[bytes.len() as u32, 0]).bytes(bytes);
        self.notify(NOTIFY_STORE, message).await
    }

    /// It takes another thread, because the kernel waits for pages that are being read, and writes
    /// back those that are dirty.
    async fn notify(&self, code: i32, message: Reply) {
        let file = self.file.get_ref().clone();
        tokio::task::spawn_blocking(move || send(&file, 0, code, &message)).await.expect("it does not panic");
    }
}

/// Unmounts when it is dropped.
pub struct MountPoint {
    path: Option<PathBuf>,
    /// Tells it from another mount at that path.
    device: (u32, u32),
    by_helper: bool,
}

fn c_string(bytes: &[u8]) -> io::Result<CString> {
    CString::new(bytes).map_err(|_| io::ErrorKind::InvalidInput.into())
}

fn checked(status: i32) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// It sends no request to a FUSE file system.
fn look_at(path: &Path) -> io::Result<Statx> {
    Ok(statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?)
}

fn device_at(path: &Path) -> io::Result<(u32, u32)> {
    look_at(path).map(|found| (found.stx_dev_major, found.stx_dev_minor))
}

fn run_helper(arguments: &[&str], path: &Path, input: Stdio) -> io::Result<()> {
    let mut command = Command::new(HELPER);
    let output = command.args(arguments).arg("--").arg(path).env("_FUSE_COMMFD", "0").stdin(input).output();
    match output {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(io::Error::other(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
        Err(error) => Err(io::Error::other(format!("{HELPER}: {error}; install fuse3, or mount as root"))),
    }
}

fn mount_directly(name: &str, path: &Path, options: &Options) -> io::Result<File> {
    let file = File::options().read(true).write(true).open("/dev/fuse");
    let file = file.map_err(|error| io::Error::new(error.kind(), format!("/dev/fuse: {error}")))?;
    let (fd, gid) = (file.as_raw_fd(), rustix::process::getegid().as_raw());
    let data = format!("fd={fd},rootmode=40000,user_id=0,group_id={gid},default_permissions,allow_other");
    let flags = [
        (options.read_only, libc::MS_RDONLY),
        (!options.suid, libc::MS_NOSUID),
        (!options.devices, libc::MS_NODEV),
    ];
    let flags = flags.iter().filter(|flag| flag.0).fold(libc::MS_NOATIME, |all, flag| all | flag.1);
    let (name, path) = (c_string(name.as_bytes())?, c_string(path.as_os_str().as_bytes())?);
    let data = c_string(data.as_bytes())?;
    // SAFETY: the strings end in a zero, and outlive the call.
    checked(unsafe {
        libc::mount(name.as_ptr(), path.as_ptr(), c"fuse.varve".as_ptr(), flags, data.as_ptr().cast())
    })?;
    Ok(file)
}

/// The helper mounts, and passes the device back through a socket.
fn mount_by_helper(name: &str, path: &Path, options: &Options) -> io::Result<File> {
    let mut list = format!("fsname={name},subtype=varve,default_permissions,noatime");
    let Options { read_only, allow_other, suid, devices, .. } = *options;
    let extras = [(read_only, ",ro"), (allow_other, ",allow_other"), (suid, ",suid"), (devices, ",dev")];
    list.extend(extras.iter().filter(|extra| extra.0).map(|extra| extra.1));
    let (ours, theirs) = UnixStream::pair()?;
    run_helper(&["-o", &list], path, OwnedFd::from(theirs).into())?;
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let device = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    device.map(File::from).ok_or_else(|| io::Error::other(format!("{HELPER} has passed no device")))
}

pub fn mount(share: &str, path: &Path, options: &Options) -> io::Result<(Device, MountPoint)> {
    let path = path.canonicalize()?;
    if !std::fs::metadata(&path)?.is_dir() {
        return Err(io::Error::from_raw_os_error(libc::ENOTDIR));
    }
    if statfs(&path)?.f_type == FUSE_MAGIC
        && look_at(&path)?.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
    {
        return Err(io::Error::other("something is mounted there already; unmount it first"));
    }
    let name = share.replace(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c), "_");
    let by_helper = !rustix::process::geteuid().is_root();
    let file = if by_helper { mount_by_helper } else { mount_directly }(&name, &path, options)?;
    let point = MountPoint { device: device_at(&path)?, path: Some(path), by_helper };
    rustix::io::ioctl_fionbio(&file, true)?;
    // Without an interest in errors, an unmount would go unseen.
    let interest = Interest::READABLE | Interest::ERROR;
    // SAFETY: the file stays open for as long as its `Arc`, which the registration owns.
    let file = unsafe { AsyncFd::register_with_interest(Arc::new(file), interest) }?;
    Ok((Device { file, spares: Spares::default() }, point))
}

impl MountPoint {
    /// Someone else has unmounted it, and its device number may by now be another mount's.
    pub fn disown(&mut self) {
        self.path = None;
    }

    /// Files that are open stay so. It may wait for requests to be served.
    pub fn unmount(&mut self) -> io::Result<()> {
        let Some(path) = self.path.take() else { return Ok(()) };
        if !device_at(&path).is_ok_and(|device| device == self.device) {
            tracing::warn!("{} no longer leads to this mount, and is left as it is", path.display());
            return Ok(());
        }
        if self.by_helper {
            return run_helper(&["-u", "-z"], &path, Stdio::null());
        }
        let path = c_string(path.as_os_str().as_bytes())?;
        // SAFETY: the string ends in a zero, and outlives the call.
        checked(unsafe { libc::umount2(path.as_ptr(), libc::MNT_DETACH | libc::UMOUNT_NOFOLLOW) })
    }
}

impl Drop for MountPoint {
    fn drop(&mut self) {
        if let Err(error) = self.unmount() {
            tracing::warn!("cannot unmount: {error}");
        }
    }
}
