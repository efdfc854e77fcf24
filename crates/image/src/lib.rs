//! Reads a disk image from a file, a block device or an NBD server. It never writes one.
//!
//! Each source has one connection, which stays open until it fails or is released: `qemu-nbd` takes only one
//! unless told otherwise, and exits when that ends.

mod file;
mod formats;
mod nbd;
mod slot;

pub use nbd::is_url;

use bytes::Bytes;
use slot::Slot;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};
use varve_io::{ErrorKind, Result, error, fail};

pub const MOST_SOURCE_BYTES: usize = 4096;
pub const MOST_READ_BYTES: u64 = 1 << 20;
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// This much of each end says what an image is, and tells it from others.
const END_BYTES: u64 = 64 << 10;

/// Tells an image from another, and from itself after most changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Likeness {
    pub size_bytes: u64,
    pub digest: u64,
    /// A file's time of change. Other sources have none.
    pub modified: u64,
}

trait Reader: Send {
    fn size_bytes(&self) -> u64;

    fn read(&mut self, offset_bytes: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// The next read of that end is not to come from this machine's cache.
    fn forget(&self, _offset_bytes: u64) {}

    fn modified(&self) -> io::Result<u64> {
        Ok(0)
    }

    fn seek_data(&self, offset_bytes: u64) -> u64 {
        offset_bytes
    }
}

struct Image {
    reader: Box<dyn Reader>,
    likeness: Likeness,
    format: Option<formats::Format>,
    looked: Instant,
}

fn read(reader: &mut dyn Reader, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; (bytes.end - bytes.start) as usize];
    let at = |cause| io::Error::other(format!("{cause}, between bytes {} and {}", bytes.start, bytes.end));
    reader.read(bytes.start, &mut buffer).map(|()| buffer).map_err(at)
}

impl Image {
    fn open(source: &str) -> io::Result<Self> {
        let reader: Box<dyn Reader> =
            if is_url(source) { Box::new(nbd::connect(source)?) } else { Box::new(file::open(source)?) };
        let mut image = Self { reader, likeness: Likeness::default(), format: None, looked: Instant::now() };
        image.look().map(|()| image)
    }

    /// Reads its ends anew.
    fn look(&mut self) -> io::Result<()> {
        let (size_bytes, modified) = (self.reader.size_bytes(), self.reader.modified()?);
        let [head, tail] = [0..size_bytes.min(END_BYTES), size_bytes.saturating_sub(END_BYTES)..size_bytes]
            .map(|end| {
                self.reader.forget(end.start);
                read(&mut *self.reader, end)
            });
        let (head, tail) = (head?, tail?);
        let digest = blake3::Hasher::new().update(&head).update(&tail).finalize();
        let digest = u64::from_le_bytes(*digest.as_bytes().first_chunk().expect("a digest is longer"));
        (self.likeness, self.format) =
            (Likeness { size_bytes, digest, modified }, formats::recognise(&head, &tail));
        self.looked = Instant::now();
        Ok(())
    }

    fn check(&mut self, expected: Likeness) -> io::Result<()> {
        if self.looked.elapsed() >= LOOK_EVERY {
            self.look()?;
        }
        match (Likeness { modified: self.reader.modified()?, ..self.likeness }) == expected {
            true => Ok(()),
            false => Err(io::Error::new(io::ErrorKind::InvalidData, "it has changed since the import began")),
        }
    }
}

/// The sources that one node has open.
#[derive(Default)]
pub struct Images(Mutex<BTreeMap<String, Arc<Slot<Image>>>>);

impl Images {
    async fn with<T: Send + 'static>(
        &self,
        source: &str,
        work: impl FnOnce(&mut Image) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let slot = {
            let mut slots = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            slots.retain(|_, slot| Arc::strong_count(slot) > 1 || slot.is_worth_keeping());
            slots.entry(source.to_owned()).or_insert_with(Slot::new).clone()
        };
        let owned = source.to_owned();
        slot.run(move || Image::open(&owned), work).await.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidInput | io::ErrorKind::NotFound => {
                error!(Invalid, "cannot read {source:?}: {cause}")
            }
            io::ErrorKind::InvalidData => error!(Conflict, "cannot read {source:?}: {cause}"),
            _ => error!(Unavailable, "cannot read {source:?}: {cause}"),
        })
    }

    /// Refuses an image that is in some other format than raw, unless `as_raw`.
    pub async fn examine(&self, source: &str, as_raw: bool) -> Result<Likeness> {
        if source.len() > MOST_SOURCE_BYTES || !(is_url(source) || source.starts_with('/')) {
            fail!(
                Invalid,
                "a volume's source is an absolute path or an NBD URL, of at most {MOST_SOURCE_BYTES} bytes"
            );
        } else if !is_url(source) {
            // The path may lead to another file than when it was last opened.
            self.release(source);
        }
        let look = || self.with(source, |image| image.look().map(|()| (image.likeness, image.format)));
        let (likeness, format) = match look().await {
            // A connection that was left open may be to a server that has gone since.
            Err(error) if is_url(source) && error.kind == ErrorKind::Unavailable => look().await?,
            found => found?,
        };
        let refusal = match format.filter(|_| !as_raw) {
            _ if likeness.size_bytes == 0 => "is empty".to_owned(),
            Some(format) => format.refusal(),
            None => return Ok(likeness),
        };
        self.release(source);
        Err(error!(Invalid, "{source:?} {refusal}"))
    }

    pub async fn read(&self, source: &str, expected: Likeness, bytes: Range<u64>) -> Result<Bytes> {
        if bytes.is_empty() || bytes.end > expected.size_bytes || bytes.end - bytes.start > MOST_READ_BYTES {
            fail!(Invalid, "that is no part of {source:?}");
        }
        self.with(source, move |image| {
            image.check(expected)?;
            let data = read(&mut *image.reader, bytes)?;
            image.check(expected).map(|()| data.into())
        })
        .await
    }

    /// An offset from `offset_bytes` on before which the image holds only zeros. At its end, it is looked at anew.
    pub async fn seek_data(&self, source: &str, expected: Likeness, offset_bytes: u64) -> Result<u64> {
        self.with(source, move |image| {
            if offset_bytes >= expected.size_bytes {
                image.look()?;
            }
            let found = image.reader.seek_data(offset_bytes);
            image.check(expected).map(|()| found)
        })
        .await
    }

    /// A read that is under way closes it when it ends.
    pub fn release(&self, source: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(source);
    }
}
