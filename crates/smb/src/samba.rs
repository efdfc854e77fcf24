//! The programs of Samba, and what else the machine must have.

use crate::place::Place;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use varve_io::{Result, error, fail};

const HOW_TO_INSTALL: &str = "install it with `apt install samba samba-vfs-modules libnss-wrapper`";
/// The first with `rpc start on demand helpers`. An older one would let users manage the server.
const OLDEST: (u32, u32) = (4, 16);

pub struct Samba {
    pub smbd: PathBuf,
    smbcontrol: PathBuf,
    nss_wrapper: PathBuf,
}

fn missing(what: &str) -> varve_io::Error {
    error!(Conflict, "SMB needs {what}, which this node's machine lacks; {HOW_TO_INSTALL}")
}

fn program(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    // Daemons lie in `sbin`, which many a PATH leaves out.
    let dirs =
        std::env::split_paths(&path).flat_map(|dir| [dir.with_file_name("sbin"), dir].into_iter().rev());
    let found = dirs.map(|dir| dir.join(name)).find(|path| path.is_absolute() && path.is_file());
    found.ok_or_else(|| missing(&format!("Samba's {name}")))
}

fn ask(smbd: &Path, flag: &str) -> Result<String> {
    let output = Command::new(smbd).arg(flag).env_clear().stdin(Stdio::null()).output();
    let output = output.map_err(|cause| error!(Conflict, "cannot run {}: {cause}", smbd.display()))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn parse_version(output: &str) -> Option<(u32, u32)> {
    let mut numbers = output.lines().find_map(|line| line.strip_prefix("Version "))?.split('.');
    numbers.next()?.parse().ok().zip(numbers.next()?.parse().ok())
}

impl Samba {
    /// It blocks.
    pub fn find() -> Result<Samba> {
        let (smbd, smbcontrol) = (program("smbd")?, program("smbcontrol")?);
        if parse_version(&ask(&smbd, "--version")?).is_none_or(|version| version < OLDEST) {
            return Err(missing(&format!("Samba {}.{} or later", OLDEST.0, OLDEST.1)));
        }
        let build = ask(&smbd, "--build-options")?;
        let modules = build.lines().find_map(|line| line.trim().strip_prefix("MODULESDIR: "));
        if modules.is_some_and(|dir| !Path::new(dir).join("vfs/shadow_copy2.so").exists()) {
            return Err(missing("Samba's module shadow_copy2"));
        }
        let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
        let libraries = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
        let nss_wrapper =
            libraries.iter().map(|dir| Path::new(dir).join("libnss_wrapper.so")).find(|path| path.exists());
        let nss_wrapper = nss_wrapper.ok_or_else(|| missing("the library nss_wrapper"))?;
        if !rustix::process::geteuid().is_root() {
            fail!(Conflict, "SMB needs a node that runs as root, since Samba takes on each user's uid");
        }
        if !Path::new("/dev/fuse").exists() {
            fail!(
                Conflict,
                "SMB needs FUSE; run `modprobe fuse`, or give the container the device /dev/fuse"
            );
        }
        Ok(Samba { smbd, smbcontrol, nss_wrapper })
    }

    /// Samba sees only our accounts, and asks neither the machine's winbind nor its DNS.
    fn command(&self, program: &Path, place: &Place) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("LD_PRELOAD", &self.nss_wrapper).env("_NO_WINBINDD", "1").env("TZ", "UTC");
        for (variable, file) in [("PASSWD", "passwd"), ("GROUP", "group"), ("HOSTS", "hosts")] {
            command.env(format!("NSS_WRAPPER_{variable}"), place.path(file));
        }
        command.env("NSS_WRAPPER_HOSTNAME", "varve").arg("--configfile").arg(place.path("smb.conf"));
        command
    }

    pub fn smbd(&self, place: &Place) -> Command {
        let mut command = self.command(&self.smbd, place);
        command
            .args(["--foreground", "--no-process-group", "--debug-stdout", "--log-basename"])
            .arg(place.path("logs"));
        command
    }

    pub fn tell_smbd(&self, place: &Place, message: &[&str]) -> Command {
        let mut command = self.command(&self.smbcontrol, place);
        command.arg("smbd").args(message);
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_read() {
        assert_eq!(parse_version("Version 4.17.12-Debian\n"), Some((4, 17)));
        assert_eq!(["", "Version 4", "Version x.y"].map(parse_version), [None; 3]);
    }
}
