//! Checks one kind of pool on real drive files, and on a real Ceph pool or bucket if one is named.

use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use varve_cluster::{CephRecord, ColdRecord, DriveClass, PoolRecord, Protection};
use varve_io::{Disk, FileDisk, Result, fail};

const USAGE: &str = "\
usage: varve-conform EMPTY_DIR PROTECTION [hybrid | cold URL CREDENTIALS]
       varve-conform EMPTY_DIR ceph CEPH_CONF POOL";

fn run(words: &[&str]) -> Result<()> {
    let pool = |protection: &str| protection.parse().map(varve_conform::pool);
    let record = match *words {
        [_, "ceph", conf, name] => {
            let ceph = Some(CephRecord { conf: conf.into(), pool: name.into(), ..CephRecord::default() });
            PoolRecord { ceph, ..varve_conform::pool(Protection::copies(1)) }
        }
        [_, protection] | [_, protection, "hybrid"] => pool(protection)?,
        [_, protection, "cold", url, credentials] => {
            let cold =
                Some(ColdRecord { url: url.into(), region: None, credentials: Some(credentials.into()) });
            PoolRecord { cold, ..pool(protection)? }
        }
        _ => fail!(Invalid, "{USAGE}"),
    };
    let flashes = if words.ends_with(&["hybrid"]) { record.copies } else { 0 };
    let mut disks = Vec::<(Arc<dyn Disk>, _)>::new();
    for number in 0..flashes + record.protection().width {
        let path = Path::new(words[0]).join(format!("drive{number}.img"));
        FileDisk::create(&path, 64 << 20)?;
        disks.push((
            Arc::new(FileDisk::open(&path, true)?),
            if number < flashes { DriveClass::Ssd } else { DriveClass::Hdd },
        ));
    }
    let check = || varve_conform::check(disks, Arc::new(varve_outside::Outside), varve_io::entropy(), record);
    match varve_io::start_core("conform".to_owned(), Box::new(|| Box::pin(check()))).map(|core| core.join()) {
        Ok(Ok(())) => Ok(()),
        _ => fail!(Damaged, "the pool does not conform"),
    }
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args().skip(1).collect();
    match run(&words.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
