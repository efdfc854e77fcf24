//! The values that only `varve share` takes.

use super::Parsed;
use std::net::{IpAddr, SocketAddr};

/// `UID:GID`, as numbers: names would differ from machine to machine.
pub fn owner(text: &str) -> Parsed<(u32, u32)> {
    let numbers =
        text.split_once(':').and_then(|(uid, gid)| uid.trim().parse().ok().zip(gid.trim().parse().ok()));
    numbers.ok_or("write UID:GID as numbers, such as 1000:1000".to_owned())
}

pub fn mode(text: &str) -> Parsed<u32> {
    let mode = u32::from_str_radix(text.trim(), 8).ok().filter(|mode| *mode <= 0o7777);
    mode.ok_or("write an octal mode such as 755 or 1777".to_owned())
}

/// `SHARE:/PATH`.
pub fn place(text: &str) -> Parsed<(String, String)> {
    let halves = text.split_once(':').filter(|(_, path)| path.starts_with('/'));
    let (share, path) = halves.ok_or("write SHARE:/PATH, such as home:/archive")?;
    Ok((super::name(share)?, path.to_owned()))
}

pub fn mount_address(text: &str) -> Parsed<SocketAddr> {
    let bare = text.trim().parse::<IpAddr>().map(|ip| SocketAddr::new(ip, crate::settings::MOUNT_PORT));
    bare.or_else(|_| text.trim().parse())
        .map_err(|_| "write an address such as 192.0.2.11 or 192.0.2.11:9404".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_and_modes_are_numbers() {
        assert_eq!((owner("1000: 7"), mode("0750"), mode("1777")), (Ok((1000, 7)), Ok(0o750), Ok(0o1777)));
        assert!(["", "1000", "root:root", "1:", "-1:0", "1:2:3"].iter().all(|text| owner(text).is_err()));
        assert!(["", "rwx", "789", "17777", "-1"].iter().all(|text| mode(text).is_err()));
    }

    #[test]
    fn a_path_may_hold_colons() {
        assert_eq!(place("home:/a:b/c d"), Ok(("home".to_owned(), "/a:b/c d".to_owned())));
        assert!(["home", "home:", "home:a", ":/a"].iter().all(|text| place(text).is_err()));
    }
}
