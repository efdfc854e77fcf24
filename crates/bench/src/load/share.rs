//! A file server's requests, over the protocol that `varve mount` speaks, and with no cache in between.
//!
//! Invariant: the files of the fill stay, and a client renames and removes only what it has created
//! and has no other request under way for. So every failure is the server's.

use super::target::{Moved, Perform, Target};
use crate::job::Job;
use crate::noise::{Random, check_read};
use crate::workload::{Operation, Verb, Workload};
use futures_util::future::try_join_all;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use varve_io::{Result, entropy, error};
use varve_link::Token;
use varve_share::{Caller, Edit, Fault, FileId, FileKind, Files, IfExists, New, Outcome, Rename};

const DIRECTORIES: u64 = 32;
/// Requests about a file go to one of the last so many that were looked up.
const MOST_HANDLES: usize = 1024;
const FIRST_HANDLES: usize = 16;
const LISTED_ENTRIES: u32 = 64;

struct Tree {
    files: Files,
    caller: Caller,
    directories: Vec<FileId>,
    file_bytes: u32,
    random: RefCell<Random>,
    handles: RefCell<VecDeque<FileId>>,
    /// Each with its directory, oldest first.
    created: RefCell<VecDeque<(FileId, String)>>,
    last_name: Cell<u64>,
}

pub async fn connect(token: Token, job: &Job) -> Result<Box<dyn Target>> {
    let connected = varve_link::connect(token).await?;
    let (files, caller, top) = (connected.files, Caller::administrator(), FileId::root(connected.share.id));
    let directory = async |number: u64| {
        let new = New { kind: FileKind::Directory, if_exists: IfExists::Keep, ..New::default() };
        Ok::<_, Fault>(files.create(&caller, top, format!("d{number}").as_bytes(), new).await?.file.id)
    };
    let failed = |fault| error!(Unavailable, "share {}: {fault}", connected.share.name);
    let directories = try_join_all((0..DIRECTORIES).map(directory)).await.map_err(failed)?;
    let tree = Tree {
        files,
        caller,
        directories,
        file_bytes: job.item_bytes,
        random: Random::new(entropy()).into(),
        handles: RefCell::default(),
        created: RefCell::default(),
        last_name: entropy().into(),
    };
    if job.workload != Workload::Fill {
        try_join_all((0..FIRST_HANDLES).map(|_| tree.look_up(entropy() % job.items)))
            .await
            .map_err(failed)?;
    }
    Ok(tree.into_target())
}

impl Tree {
    fn directory(&self, item: u64) -> FileId {
        self.directories[(item % DIRECTORIES) as usize]
    }

    fn handle(&self) -> FileId {
        let handles = self.handles.borrow();
        handles[self.random.borrow_mut().below(handles.len() as u64) as usize]
    }

    fn new_name(&self) -> String {
        self.last_name.update(|last| last.wrapping_add(1));
        format!("t{:016x}", self.last_name.get())
    }

    async fn look_up(&self, item: u64) -> Outcome<()> {
        let found =
            self.files.look_up(&self.caller, self.directory(item), format!("f{item}").as_bytes()).await?;
        let mut handles = self.handles.borrow_mut();
        handles.push_front(found.file.ok_or(Fault::NoEntry)?.id);
        handles.truncate(MOST_HANDLES);
        Ok(())
    }

    async fn write(&self, file: FileId) -> Outcome<()> {
        let mut data = vec![0; self.file_bytes as usize];
        self.random.borrow_mut().fill(&mut data);
        self.files.write(&self.caller, file, 0, data.into()).await.map(drop)
    }

    async fn read(&self, file: FileId) -> Outcome<()> {
        let data = self.files.read(&self.caller, file, 0, self.file_bytes).await?;
        let start: Vec<_> = data.bytes.iter().flatten().take(16).copied().collect();
        check_read(&start).map_err(|why| error!(Damaged, "{why}").into())
    }

    /// With nothing to rename or remove, it creates.
    async fn change_names(&self, verb: Verb, directory: FileId) -> Outcome<()> {
        let (Self { files, caller, .. }, name) = (self, self.new_name());
        let oldest = if verb == Verb::Create { None } else { self.created.borrow_mut().pop_front() };
        match oldest {
            Some((from, old)) if verb == Verb::Remove => {
                return files.remove(caller, from, old.as_bytes(), Some(false)).await.map(drop);
            }
            Some((from, old)) => {
                files
                    .rename(caller, (from, old.as_bytes()), (directory, name.as_bytes()), Rename::NoReplace)
                    .await?;
            }
            None => drop(files.create(caller, directory, name.as_bytes(), New::default()).await?),
        }
        self.created.borrow_mut().push_back((directory, name));
        Ok(())
    }

    async fn ask(&self, Operation { verb, item, .. }: Operation) -> Outcome<()> {
        let (Self { files, caller, .. }, directory) = (self, self.directory(item));
        match verb {
            Verb::Make => {
                let made =
                    files.create(caller, directory, format!("f{item}").as_bytes(), New::default()).await?;
                self.write(made.file.id).await
            }
            Verb::Read => self.read(self.handle()).await,
            Verb::Write => self.write(self.handle()).await,
            Verb::LookUp => self.look_up(item).await,
            Verb::Stat => files.stat(caller, self.handle()).await.map(drop),
            Verb::List => files.list(caller, directory, 0, LISTED_ENTRIES, true).await.map(drop),
            Verb::SetMode => {
                let edit = Edit { mode: Some(0o600 | (item as u32 & 0o66)), ..Edit::default() };
                files.edit(caller, self.handle(), edit).await.map(drop)
            }
            Verb::Create | Verb::Rename | Verb::Remove => self.change_names(verb, directory).await,
        }
    }
}

impl Perform for Tree {
    async fn perform(&self, operation: Operation) -> Moved {
        self.ask(operation).await.map_err(|fault| fault.to_string())?;
        let has_data = matches!(operation.verb, Verb::Make | Verb::Read | Verb::Write);
        Ok(if has_data { self.file_bytes.into() } else { 0 })
    }
}
