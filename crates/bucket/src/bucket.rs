//! A gateway's handle on one bucket, for one request.

use crate::buckets::Buckets;
use crate::composed::Plan;
use crate::fault::{Fault, Outcome};
use crate::listing::{Listing, Query};
use crate::names::check_object_name;
use crate::object::{Condition, Deleted, Description, MAX_PARTS, Object, Part, Stored, UploadId, VersionId};
use crate::owner::{Sent, Task, content, listing, objects, uploads, whole};
use crate::reader::{Pin, Reader};
use crate::settings::Settings;
use crate::writer::{Content, Writer};
use prost::Message;
use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use varve_client::traffic::Access;
use varve_client::{Attachment, Pacer};
use varve_io::{Payload, Result, error, fail};
use varve_store::Count;

const MAX_DESCRIPTION_BYTES: usize = 128 << 10;
/// Listings carry it.
const MAX_CONTENT_TYPE_BYTES: usize = 1024;
/// How often a change starts again because another came first.
const ATTEMPTS: usize = 64;

/// A core's session with a bucket.
pub(crate) struct Link {
    pub attachment: Attachment,
    pub name: String,
    pub tenant: String,
    pub read_only: bool,
    pub known: RefCell<Rc<Known>>,
}

/// One revision of the settings.
#[derive(Default)]
pub(crate) struct Known {
    revision: Option<u64>,
    created_unix: u64,
    settings: Settings,
    parsed: RefCell<Vec<Rc<dyn Any>>>,
}

#[derive(Clone)]
pub struct Bucket {
    pub(crate) buckets: Buckets,
    pub(crate) link: Rc<Link>,
    known: Rc<Known>,
    count: Count,
}

/// A version whose data stays readable while this or a [`Reader`] of it is held, even if it is deleted.
pub struct Opened {
    pub object: Object,
    /// If it was uploaded in parts, in order.
    pub parts: Vec<Part>,
    pub(crate) source: Source,
}

#[derive(Clone)]
pub(crate) enum Source {
    Here(Payload),
    Pinned(Rc<Pin>),
    Composed(Rc<Plan>),
}

impl Opened {
    /// `range` must lie within the object.
    pub fn read(&self, range: Range<u64>) -> Reader {
        Reader::new(self, range)
    }
}

fn check_description(description: &Description) -> Result<()> {
    if description.content_type.len() > MAX_CONTENT_TYPE_BYTES {
        fail!(Invalid, "a content type may take at most {MAX_CONTENT_TYPE_BYTES} bytes");
    }
    if description.encoded_len() > MAX_DESCRIPTION_BYTES {
        fail!(Invalid, "an object's metadata may take at most {} KiB", MAX_DESCRIPTION_BYTES >> 10);
    }
    Ok(())
}

/// Runs `work` to its end, whatever becomes of the caller.
pub(crate) fn detached<T: 'static>(
    work: impl Future<Output = Outcome<T>> + 'static,
) -> impl Future<Output = Outcome<T>> {
    let task = tokio::task::spawn_local(work);
    async { task.await.unwrap_or_else(|_| Err(error!(Unavailable, "the node is stopping").into())) }
}

impl Bucket {
    pub(crate) async fn open(buckets: Buckets, link: Rc<Link>) -> Outcome<Self> {
        let known = link.known.borrow().clone();
        let mut bucket = Self { buckets, link, known, count: Count::default() };
        let task = whole::Check { name: bucket.link.name.clone(), revision: bucket.known.revision };
        let whole::Checked { count, newer } = bucket.ask(task).await?;
        if let Some((revision, created_unix, settings)) = newer {
            let settings = varve_cluster::decode(&settings)?;
            bucket.known =
                Rc::new(Known { revision: Some(revision), created_unix, settings, ..Known::default() });
            bucket.link.known.replace(bucket.known.clone());
        }
        Ok(Self { count, ..bucket })
    }

    pub(crate) fn pacer(&self) -> &Pacer {
        self.link.attachment.pacer()
    }

    pub(crate) async fn ask<T: Task>(&self, task: T) -> Outcome<T::Reply> {
        let _timing = self.pacer().traffic.begin(Access::Read, 0);
        let (_turn, now_ms) = (self.pacer().turn(0).await, self.buckets.now_ms());
        self.link
            .attachment
            .ask(|session| Sent { session, request: None, now_ms, task: task.clone() })
            .await?
    }

    /// The task is sent at once. `held` is dropped when it has ended.
    pub(crate) fn send<T: Task, H: 'static>(
        &self,
        task: T,
        held: H,
    ) -> impl Future<Output = Outcome<(T::Reply, H)>> + use<T, H> {
        let (link, now_ms) = (self.link.clone(), self.buckets.now_ms());
        detached(async move {
            let _timing = link.attachment.pacer().traffic.begin(Access::Write, 0);
            let _turn = link.attachment.pacer().turn(0).await;
            let sent = |session, id| Sent { session, request: Some(id), now_ms, task: task.clone() };
            Ok((link.attachment.change(sent).await??, held))
        })
    }

    pub(crate) async fn change<T: Task>(&self, task: T) -> Outcome<T::Reply> {
        self.check_writable()?;
        Ok(self.send(task, ()).await?.0)
    }

    fn check_writable(&self) -> Result<()> {
        if self.link.read_only {
            fail!(ReadOnly, "a snapshot is read-only; `varve clone` makes a bucket from it");
        }
        Ok(())
    }

    /// Without a snapshot's name.
    pub fn name(&self) -> &str {
        &self.link.name
    }

    pub fn tenant(&self) -> &str {
        &self.link.tenant
    }

    pub fn created_unix(&self) -> u64 {
        self.known.created_unix
    }

    /// How many names have a current version, and the bytes of those versions.
    pub fn usage(&self) -> (u64, u64) {
        (self.count.items as u64, self.count.bytes as u64)
    }

    pub fn settings(&self) -> &Settings {
        &self.known.settings
    }

    /// What a gateway makes of the settings. It is kept, by its type, until they change.
    pub fn parsed<T: 'static>(&self, parse: impl FnOnce(&Settings) -> T) -> Rc<T> {
        let kept = self.known.parsed.borrow().iter().find_map(|parsed| parsed.clone().downcast().ok());
        kept.unwrap_or_else(|| {
            let parsed = Rc::new(parse(self.settings()));
            self.known.parsed.borrow_mut().push(parsed.clone());
            parsed
        })
    }

    /// Changes the settings. `edit` runs again, on newer ones, if someone else comes first.
    pub async fn configure<E: From<Fault>>(
        &self,
        mut edit: impl FnMut(&mut Settings) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut known = self.known.clone();
        for _ in 0..ATTEMPTS {
            let mut settings = known.settings.clone();
            edit(&mut settings)?;
            let task =
                whole::Configure { revision: known.revision, settings: varve_cluster::encode(&settings) };
            match self.change(task).await {
                Err(Fault::Changed) => {
                    known = Self::open(self.buckets.clone(), self.link.clone()).await?.known
                }
                outcome => return Ok(outcome?),
            }
        }
        Err(Fault::Changed.into())
    }

    /// Deletes the bucket, if it has no version and no snapshot. Its uploads go with it.
    pub async fn remove(&self) -> Outcome<()> {
        self.check_writable()?;
        let (client, name) = (self.buckets.0.client.clone(), self.link.name.clone());
        let task = whole::Removal { name, tenant: Some(self.link.tenant.clone()) };
        detached(async move { task.send(&client).await }).await
    }

    /// A version, or else the current one, without its data.
    pub async fn head(&self, name: &str, version: Option<VersionId>) -> Outcome<Object> {
        check_object_name(name)?;
        self.pacer().pay(1, 0).await;
        self.ask(objects::Head { name: name.to_owned(), version }).await
    }

    /// The same with its parts, and a way to its data.
    pub async fn get(&self, name: &str, version: Option<VersionId>) -> Outcome<Opened> {
        check_object_name(name)?;
        self.pacer().pay(1, 0).await;
        let reader = self.stamp();
        let content::Got { object, parts, data } =
            self.ask(content::Get { name: name.to_owned(), version, reader }).await?;
        let read_bytes = if data.is_some() { object.size_bytes } else { 0 };
        self.pacer().charge(Access::Read, read_bytes);
        self.pacer().probe.read(object.blob, 0, read_bytes);
        let pin = || {
            Source::Pinned(Rc::new(Pin {
                bucket: self.clone(),
                reading: content::Reading { blob: object.blob, reader },
            }))
        };
        Ok(Opened { source: data.map_or_else(pin, |data| Source::Here(data.0)), object, parts })
    }

    /// Takes the data for [`Self::put`], or for [`Self::put_part`] if there is an `upload` of a name.
    /// `most_bytes` is its length if that is known, and at most [`crate::MAX_PUT_BYTES`].
    pub fn writer(&self, upload: Option<(&str, UploadId)>, most_bytes: u64) -> Outcome<Writer> {
        self.check_writable()?;
        Writer::new(
            self.clone(),
            upload.map(|(name, id)| uploads::Upload::new(name, id)).transpose()?,
            most_bytes,
        )
    }

    pub async fn put(
        &self,
        name: &str,
        content: Content,
        description: Description,
        condition: Condition,
    ) -> Outcome<Stored> {
        check_object_name(name).and(check_description(&description))?;
        self.pay_if_empty(&content).await;
        assert!(content.upload.is_none(), "the content is not that of a part");
        let object = Object {
            size_bytes: content.size_bytes(),
            description,
            stamp: self.stamp(),
            ..Object::default()
        };
        let task = objects::Put { name: name.to_owned(), object, data: content.data.clone(), condition };
        let (stored, content) = self.send(task, content).await?;
        content.keep();
        Ok(stored)
    }

    /// Changes a version's description. `edit` runs again if someone else comes first. With `touch`
    /// the version counts as modified. Returns it as it is then.
    pub async fn update<E: From<Fault>>(
        &self,
        (name, version): (&str, Option<VersionId>),
        touch: bool,
        mut edit: impl FnMut(&mut Description) -> Result<(), E>,
    ) -> Result<Object, E> {
        for _ in 0..ATTEMPTS {
            let mut object = self.head(name, version).await?;
            edit(&mut object.description)?;
            check_description(&object.description).map_err(Fault::from)?;
            object.modified_ms = if touch { self.buckets.now_ms() } else { object.modified_ms };
            match self
                .change(objects::Update { name: name.to_owned(), version, object: object.clone() })
                .await
            {
                Err(Fault::Changed) => {}
                outcome => return Ok(outcome.map(|()| object)?),
            }
        }
        Err(Fault::Changed.into())
    }

    /// Deletes a version for good, or else the name, which with versioning adds a marker of `owner`'s.
    pub async fn delete(
        &self,
        name: &str,
        version: Option<VersionId>,
        owner: &str,
        condition: Condition,
    ) -> Outcome<Deleted> {
        check_object_name(name)?;
        self.pacer().pay(1, 0).await;
        let (name, owner) = (name.to_owned(), owner.to_owned());
        self.change(objects::Delete { name, version, owner, condition, stamp: self.stamp(), state: None })
            .await
    }

    pub async fn list(&self, query: Query) -> Outcome<Listing> {
        self.pacer().pay(1, 0).await;
        let (mut entries, mut from) = (Vec::new(), None);
        loop {
            let query = Query { limit: query.limit.saturating_add(1) - entries.len(), ..query.clone() };
            let (limit, page) = (query.limit, self.ask(listing::List { query, from }).await?);
            let is_truncated = page.entries.len() == limit;
            entries.extend(page.entries.into_iter().take(limit - 1));
            from = page.next;
            if is_truncated || from.is_none() {
                return Ok(Listing { entries, is_truncated });
            }
        }
    }

    /// The description waits with the upload, for [`Self::upload`] to give back.
    pub async fn begin_upload(&self, name: &str, description: Description) -> Outcome<UploadId> {
        check_object_name(name).and(check_description(&description))?;
        self.pacer().pay(1, 0).await;
        let upload = Object { description, stamp: self.stamp(), ..Object::default() };
        self.change(uploads::Begin { name: name.to_owned(), upload }).await
    }

    /// An upload, and up to `limit` of its parts whose numbers are above `after`.
    pub async fn upload(
        &self,
        name: &str,
        id: UploadId,
        after: u32,
        limit: usize,
    ) -> Outcome<(Object, Vec<Part>)> {
        self.pacer().pay(1, 0).await;
        self.ask(uploads::Show { upload: uploads::Upload::new(name, id)?, after, limit }).await
    }

    /// Adds or replaces a part. Its size and time are filled in.
    pub async fn put_part(&self, content: Content, part: Part) -> Outcome<()> {
        if !(1..=MAX_PARTS).contains(&part.number) {
            return Err(error!(Invalid, "a part's number is from 1 to {MAX_PARTS}").into());
        }
        self.pay_if_empty(&content).await;
        let upload = content.upload.clone().expect("the content is that of a part");
        let part = Part { size_bytes: content.size_bytes(), ..part };
        let task = uploads::PutPart { upload, part, data: content.data.clone() };
        self.send(task, content).await.map(|((), content)| content.keep())
    }

    /// Makes an object of some of the parts that [`Self::upload`] gave, and frees the others.
    pub async fn complete(
        &self,
        (name, id): (&str, UploadId),
        parts: &[Part],
        description: Description,
        condition: Condition,
    ) -> Outcome<Stored> {
        check_description(&description)?;
        self.pacer().pay(1, 0).await;
        let parts = parts.iter().map(|part| (part.number, part.first_block)).collect();
        self.change(uploads::Complete {
            upload: uploads::Upload::new(name, id)?,
            parts,
            description,
            condition,
        })
        .await
    }

    pub async fn abort(&self, name: &str, id: UploadId) -> Outcome<()> {
        self.pacer().pay(1, 0).await;
        self.change(uploads::Abort(uploads::Upload::new(name, id)?)).await
    }

    /// A [`Writer`] pays with its first byte.
    async fn pay_if_empty(&self, content: &Content) {
        if content.size_bytes() == 0 {
            self.pacer().pay(1, 0).await;
        }
    }

    fn stamp(&self) -> u64 {
        self.buckets.0.client.cores().random()
    }
}
