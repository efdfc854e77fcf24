//! What an owner keeps of its buckets in memory. None of it is needed for safety. No I/O.

use super::content::Reading;
use crate::rows::Draft;
use crate::settings::Settings;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::Mutex;
use tokio::time::Instant;
use varve_dataset::Attributes;
use varve_io::Result;
use varve_store::{Catalog, Dataset, DatasetId};

/// A pin lapses when its blob has not been read for this long.
const PIN_TIME: Duration = Duration::from_secs(300);

/// A bucket's entry in the catalog, decoded.
pub struct Stated {
    pub dataset: Rc<Dataset>,
    pub revision: u64,
    incarnation: u64,
    pub settings: Settings,
}

/// Of one bucket, since its contents were last replaced by a rollback or a stream.
#[derive(Default)]
pub struct Live {
    stated: RefCell<Option<Rc<Stated>>>,
    /// On record as given out, and not yet used.
    pub ids: Mutex<Range<u64>>,
    /// When each was last used.
    pins: RefCell<BTreeMap<Reading, Instant>>,
    /// When each was last written, or first noticed.
    pub drafts: RefCell<BTreeMap<Draft, Instant>>,
    pub last_lifecycle: Cell<Option<Instant>>,
}

impl Live {
    pub fn stated(&self, dataset: &Rc<Dataset>) -> Result<Rc<Stated>> {
        let mut kept = self.stated.borrow_mut();
        if let Some(stated) = kept.as_ref().filter(|stated| Rc::ptr_eq(&stated.dataset, dataset)) {
            return Ok(stated.clone());
        }
        let attributes = Attributes::read(&dataset.attributes)?;
        let (revision, incarnation) = (attributes.revision, attributes.incarnation());
        let settings = varve_cluster::decode(&Settings::bytes_of(attributes))?;
        Ok(kept.insert(Rc::new(Stated { dataset: dataset.clone(), revision, incarnation, settings })).clone())
    }

    /// A reader that began under another owner is known only by its reads, so each of them pins too.
    pub fn pin(&self, reading: Reading) {
        self.pins.borrow_mut().insert(reading, Instant::now());
    }

    pub fn unpin(&self, reading: Reading) {
        self.pins.borrow_mut().remove(&reading);
    }

    pub fn is_pinned(&self, blob: u64) -> bool {
        self.pins
            .borrow()
            .range(Reading { blob, reader: 0 }..=Reading { blob, reader: u64::MAX })
            .next()
            .is_some()
    }

    pub fn drop_lapsed_pins(&self) {
        self.pins.borrow_mut().retain(|_, read| read.elapsed() < PIN_TIME);
    }
}

#[derive(Default)]
pub struct Lives(RefCell<BTreeMap<DatasetId, Rc<Live>>>);

impl Lives {
    pub fn of(&self, dataset: &Rc<Dataset>) -> Result<Rc<Live>> {
        let mut lives = self.0.borrow_mut();
        let live = lives.entry(dataset.id()).or_default();
        let was = live.stated.borrow().as_ref().map(|stated| stated.incarnation);
        let stated = live.stated(dataset)?;
        if was.is_some_and(|was| was != stated.incarnation) {
            *live = Rc::new(Live { stated: Some(stated).into(), ..Live::default() });
        }
        Ok(live.clone())
    }

    pub fn forget_deleted(&self, catalog: &Catalog) {
        self.0.borrow_mut().retain(|id, _| catalog.get(*id).is_some());
    }
}
