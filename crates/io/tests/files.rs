//! Real files, through a core's io_uring and through the threads that stand in for it.

use futures_util::future::join_all;
use smallvec::smallvec;
use std::path::Path;
use varve_io::{Buffer, Disk, ErrorKind, FileDisk, Progress, SECTOR_BYTES, Span};

const SECTORS: usize = 2048;

fn sector(n: usize) -> Span {
    Span { offset_bytes: (n * SECTOR_BYTES) as u64, length_bytes: SECTOR_BYTES }
}

fn new_disk(path: &Path) -> FileDisk {
    FileDisk::create(path, (SECTORS * SECTOR_BYTES) as u64).unwrap();
    let (disk, progress) = (FileDisk::open(path, false).unwrap(), Progress::default());
    disk.zero_ahead(path, &progress).unwrap();
    assert_eq!(progress.get(), (disk.size_bytes(), disk.size_bytes()));
    disk
}

async fn transfers() {
    let dir = tempfile::tempdir().unwrap();
    let disk = new_disk(&dir.path().join("drive"));
    let data = Buffer::padded(&[[1; SECTOR_BYTES], [2; SECTOR_BYTES]].concat()).freeze();
    disk.write(smallvec![sector(9), sector(3)], data).await.unwrap();
    let read = disk.read(smallvec![sector(3), sector(4), sector(9)]).await.unwrap();
    assert_eq!(read, [[2; SECTOR_BYTES], [0; SECTOR_BYTES], [1; SECTOR_BYTES]].concat());

    // An abandoned read, then more at once than the submission queue holds.
    assert!(
        futures_util::FutureExt::now_or_never(disk.read(smallvec![sector(0)]))
            .is_none_or(|read| read.is_ok())
    );
    let all = join_all((0..SECTORS).map(|n| disk.read(smallvec![sector(n)]))).await;
    let pair = disk.read(smallvec![sector(9), sector(3)]).await.unwrap();
    assert_eq!(all.into_iter().map(|read| usize::from(read.unwrap()[0])).sum::<usize>(), 3);
    // The memory of those reads is free again, and that of reads which are held is not.
    let swapped = disk.read(smallvec![sector(3), sector(9)]).await.unwrap();
    assert_eq!(disk.read(smallvec![sector(4)]).await.unwrap(), [0; SECTOR_BYTES][..]);
    assert_eq!(pair, [[1; SECTOR_BYTES], [2; SECTOR_BYTES]].concat());
    assert_eq!(swapped, [[2; SECTOR_BYTES], [1; SECTOR_BYTES]].concat());

    assert!(disk.read(smallvec![sector(SECTORS)]).await.is_err());
    disk.check_attached().await.unwrap();
    std::fs::remove_file(dir.path().join("drive")).unwrap();
    assert!(disk.check_attached().await.is_err());
}

#[test]
fn transfers_on_a_core() {
    varve_io::start_core("test".to_owned(), Box::new(|| Box::pin(transfers()))).unwrap().join().unwrap();
}

#[tokio::test]
async fn transfers_without_a_ring() {
    transfers().await;
}

#[test]
fn a_disk_has_one_user_and_is_never_made_over_a_file() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("drive");
    let _first = new_disk(&path);
    assert_eq!(FileDisk::open(&path, false).err().unwrap().kind, ErrorKind::Conflict);
    assert!(FileDisk::create(&path, 4096).is_err());
    assert_eq!(FileDisk::open(dir.path(), false).err().unwrap().kind, ErrorKind::Invalid);
}
