//! Shares against a model of POSIX: on one machine, and in a cluster.

mod content;
mod draw;
mod machine;
mod posix;
mod route;
mod scripts;
mod storm;

use crate::buckets::body;
use crate::site::Check;
use content::{BLOCK, Content};
use posix::Posix;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use varve_node::{Error, Node};
use varve_share::manage::Top;
use varve_share::{
    Attr, Call, Caller, Edit, Fault, FileId, FileKind, Files, HolderId, New, Once, Outcome, Shares, Time,
};
use varve_sim::{Machine, ensure};

fn why(fault: Fault) -> String {
    fault.to_string()
}

async fn create_share(node: &Node, name: &str) -> Result<(), Error> {
    node.create_share(name, (Some("own"), None), Top { uid: 0, gid: 0, mode: 0o755 }, None).await
}

/// A gateway on the node's first core. It ends with the node's process.
async fn gateway(node: &Node, machine: Machine) -> Result<Weak<Shares>, Error> {
    thread_local!(static HANDED: RefCell<Vec<Weak<Shares>>> = const { RefCell::new(Vec::new()) });
    let clock = move || Time { seconds: machine.now().as_secs() as i64, nanos: machine.now().subsec_nanos() };
    let begin = move |client| async move {
        let shares = Shares::new(client, Arc::new(clock));
        HANDED.with_borrow_mut(|handed| handed.push(Rc::downgrade(&shares)));
        tokio::task::spawn_local(async move {
            std::future::pending::<()>().await;
            drop(shares)
        });
        Ok(HANDED.with_borrow(|handed| handed.len() - 1))
    };
    let at = node.cores().run(0, begin).await?;
    Ok(HANDED.with_borrow_mut(|handed| std::mem::take(&mut handed[at])))
}

#[derive(Clone, Debug)]
enum Deed {
    Call(Call),
    Read { offset: u64, length: u32 },
    Write { offset: u64, length: u32, token: u32 },
}

/// It may be sent any number of times.
#[derive(Clone)]
struct Request {
    file: FileId,
    deed: Deed,
    /// What a copy reads.
    source: Content,
    caller: Caller,
}

/// Someone who compares each answer with a model. Nobody else changes those files.
struct User {
    /// The upper half of its keys.
    number: u64,
    requests: Cell<u64>,
}

impl User {
    fn new(number: u64) -> Self {
        Self { number, requests: Cell::new(0) }
    }

    fn caller(&self) -> Caller {
        self.requests.update(|count| count + 1);
        let key = u128::from(self.number) << 64 | u128::from(self.requests.get());
        Caller { once: Some(Once::new(key)), ..Caller::administrator() }
    }

    fn request(&self, file: FileId, deed: Deed) -> Request {
        Request { file, deed, source: Content::default(), caller: self.caller() }
    }

    async fn make(&self, files: &Files, directory: FileId, name: &str, kind: FileKind) -> Check<Attr> {
        let new = New { kind, edit: Edit { mode: Some(0o700), ..Edit::default() }, ..New::default() };
        Ok(files.create(&self.caller(), directory, name.as_bytes(), new).await.map_err(why)?.file)
    }

    async fn call(&self, files: &Files, model: &RefCell<Posix>, file: FileId, call: Call) -> Check {
        self.request(file, Deed::Call(call)).send(files, model, false).await
    }

    /// Reads all that the model has.
    async fn compare(&self, files: &Files, model: &RefCell<Posix>, top: FileId) -> Check {
        let Posix { inodes, holders, cursor, .. } = model.borrow().clone();
        for (number, inode) in inodes {
            let mut calls = vec![Call::Stat, Call::ListXattrs];
            calls.extend(inode.xattrs.keys().map(|name| Call::GetXattr { name: name.clone() }));
            calls.extend(inode.is_directory().then_some(Call::List {
                after: 0,
                most: 1000,
                with_attrs: true,
            }));
            calls.extend((inode.kind == FileKind::Symlink).then_some(Call::ReadLink));
            let read = |bytes: std::ops::Range<u64>| Deed::Read {
                offset: bytes.start.saturating_sub(100),
                length: (bytes.end - bytes.start + 200) as u32,
            };
            for deed in calls.into_iter().map(Deed::Call).chain(inode.content.extents().into_iter().map(read))
            {
                self.request(top.with_inode(number), deed).send(files, model, false).await?;
            }
        }
        for holder in holders.into_keys() {
            self.call(files, model, FileId::root(top.share), Call::Locks(HolderId(holder))).await?;
        }
        model.borrow_mut().cursor = cursor;
        Ok(())
    }
}

impl Request {
    /// With `is_tight` it may also fail for the share's limit.
    async fn send(&self, files: &Files, model: &RefCell<Posix>, is_tight: bool) -> Check {
        let (Self { file, deed, caller, .. }, number) = (self, self.file.inode);
        tracing::debug!("{:?} on inode {number}: {deed:?}", caller.once);
        let faults = match deed {
            Deed::Call(Call::Renew(_) | Call::Leave(_) | Call::Locks(_)) => vec![],
            Deed::Call(call) => model.borrow().faults(number, call),
            _ => model.borrow().inodes[&number].data_faults(),
        };
        let outcome: Outcome<Check> = match *deed {
            Deed::Call(ref call) => files.0.call(caller, *file, call.clone()).await.map(|answer| {
                ensure!(faults.is_empty(), "it succeeds");
                let verdict = model.borrow_mut().apply(*file, call, &self.source, &answer);
                verdict.map_err(|wrong| format!("{wrong}, in {answer:?}"))
            }),
            Deed::Read { offset, length } => files.read(caller, *file, offset, length).await.map(|data| {
                let expected = model.borrow().inodes[&number].content.read(offset, length.into());
                ensure!(faults.is_empty() && data.bytes.concat() == expected, "the bytes are wrong");
                model.borrow_mut().check(*file, &data.file)
            }),
            Deed::Write { offset, length, token } => {
                let data = body(token, length as usize);
                let outcome = files.write(caller, *file, offset, data.clone().into()).await;
                if outcome == Err(Fault::OverLimit) {
                    let found = files.read(caller, *file, offset, length).await.map_err(why)?;
                    model.borrow_mut().inode(number).write_some(offset, &data, &found.bytes.concat());
                }
                outcome.map(|changed| {
                    ensure!(faults.is_empty(), "it succeeds");
                    let mut model = model.borrow_mut();
                    model.inode(number).content.write(offset, &data);
                    model.inode(number).touch();
                    model.check(*file, &changed.after)
                })
            }
        };
        let verdict = outcome.unwrap_or_else(|fault| {
            ensure!(faults.contains(&fault) || (is_tight && fault == Fault::OverLimit), "{fault:?}");
            Ok(())
        });
        verdict.map_err(|wrong| {
            format!("{:.400} on {file:?}, which may fail with {faults:?}: {wrong:.1000}", format!("{deed:?}"))
        })
    }
}

/// Walks a tree that does not change, and checks it against itself. Returns its files by inode.
async fn walk(files: &Files, top: FileId) -> Check<BTreeMap<u64, Attr>> {
    let root = Caller::administrator();
    let (mut found, mut names, mut directories) = (BTreeMap::new(), BTreeMap::new(), vec![(top, top)]);
    while let Some((directory, parent)) = directories.pop() {
        let listing = files.list(&root, directory, 0, 1000, true).await.map_err(why)?;
        let below = listing.entries.iter().filter(|entry| entry.kind == FileKind::Directory);
        ensure!(
            listing.is_end
                && (directory == top || listing.parent == parent)
                && listing.directory.links as usize == 2 + below.count(),
            "a directory under {parent:?} is {listing:?}"
        );
        ensure!(found.insert(directory.inode, listing.directory).is_none(), "{directory:?} has two names");
        for entry in listing.entries {
            if entry.kind == FileKind::Directory {
                directories.push((entry.id, directory));
            } else {
                found.insert(entry.id.inode, entry.attr.ok_or("an entry names no file")?);
                *names.entry(entry.id.inode).or_insert(0) += 1;
            }
        }
    }
    for (number, names) in names {
        let (attr, mut at, mut blocks) = (found[&number], 0, 0);
        while attr.kind == FileKind::File
            && let Some(start) = files.seek(&root, attr.id, at, false).await.map_err(why)?
        {
            at = files.seek(&root, attr.id, start, true).await.map_err(why)?.ok_or("data has no end")?;
            ensure!(at > start, "{attr:?} has both data and a hole at {at}");
            blocks += at.div_ceil(BLOCK) - start / BLOCK;
        }
        ensure!(
            (attr.links, attr.used_bytes) == (names, blocks * BLOCK),
            "{attr:?}: {names} names, {blocks} blocks"
        );
    }
    Ok(found)
}

/// The share must count these files and no others.
async fn check_totals(files: &Files, top: FileId, all: &BTreeMap<u64, Attr>) -> Check {
    let space = files.space(&Caller::administrator(), top).await.map_err(why)?;
    let expected = (all.len() as u64, all.values().map(|attr| attr.used_bytes).sum());
    ensure!((space.files, space.used_bytes) == expected, "the share counts {space:?}, not {expected:?}");
    Ok(())
}
