//! What administrators do with shares. The errors are in an operator's words.

use crate::call::Caller;
use crate::fault::Fault;
use crate::file::{Edit, FileId, FileKind, IfExists, New, ROOT, Time};
use crate::files::Files;
use crate::owner::Moves;
use crate::owner::whole::{Configure, plainly};
use crate::rows::{self, Inode};
use crate::settings::{Join, Settings, ShareInfo};
use crate::shares::{Clock, Shares};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use varve_client::Client;
use varve_cluster::{StoreId, encode};
use varve_dataset::moving::Everything;
use varve_dataset::{Attributes, Kind, loopback_only};
use varve_io::{ErrorKind, Progress, Result, error, fail};

const MAX_PATH_BYTES: usize = 4096;
/// How often a change of settings is tried while others come between.
const TRIES: usize = 32;

/// A new share's top directory.
#[derive(Clone, Copy, Debug)]
pub struct Top {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Mounts and NFS 4 clients that have not lapsed.
    pub holders: u64,
    pub is_empty: bool,
}

pub async fn create(
    client: &Client,
    store: StoreId,
    name: &str,
    top: Top,
    settings: Settings,
    now: Time,
) -> Result<()> {
    if top.mode > 0o7777 {
        fail!(Invalid, "a mode is at most 7777, in octal");
    }
    let attributes = Attributes {
        kind: Kind::Share.into(),
        created_unix: now.seconds as u64,
        allow: loopback_only(),
        settings: encode(&settings),
        ..Attributes::default()
    };
    let root = Inode {
        parent: ROOT,
        version: 1,
        ..Inode::new(FileKind::Directory, (top.uid, top.gid), top.mode, now)
    };
    varve_dataset::manage::create_with_rows(
        client,
        store,
        name,
        attributes,
        vec![(rows::inode(ROOT), encode(&root))],
    )
    .await
}

/// For work that sets no file's time. A session lasts, as each new one interrupts those of other nodes.
fn timeless(client: &Client) -> Rc<Shares> {
    client.companion(|| Shares::new(client.clone(), Arc::new(Time::default)))
}

pub async fn settings(client: &Client, name: &str) -> Result<(ShareInfo, Settings)> {
    timeless(client).describe(name).await.map(|(_, found)| (found.info, found.settings))
}

pub async fn usage(client: &Client, name: &str) -> Result<Usage> {
    timeless(client)
        .describe(name)
        .await
        .map(|(_, found)| Usage { holders: found.holders, is_empty: found.is_empty })
}

/// `alter` may be called again, if another change comes between. It must not add a join.
pub async fn configure(
    client: &Client,
    name: &str,
    alter: impl Fn(&mut Settings) -> Result<()>,
) -> Result<Settings> {
    replace(&timeless(client), name, None, &alter).await
}

async fn replace(
    shares: &Shares,
    name: &str,
    junction: Option<FileId>,
    alter: &dyn Fn(&mut Settings) -> Result<()>,
) -> Result<Settings> {
    let mut sent = None;
    for _ in 0..TRIES {
        let (link, found) = shares.describe(name).await?;
        // The owner has taken it, and then refused a repeat.
        if sent.as_ref() == Some(&found.settings) {
            return Ok(found.settings);
        }
        let (mut settings, revision) = (found.settings.clone(), found.revision);
        alter(&mut settings)?;
        if settings == found.settings {
            return Ok(settings);
        }
        let request =
            shares.request(&Caller::administrator(), junction.unwrap_or(FileId::root(found.info.id)));
        let (kept, joins) = (sent.insert(settings).clone(), junction.is_some());
        let configure = move |session| Configure {
            session,
            request: request.clone(),
            revision,
            settings: kept.clone(),
            joins,
        };
        let commit = async move { Ok(link.attachment.ask(configure).await?) };
        if Shares::to_the_end(commit).await.map_err(plainly)? {
            return Ok(sent.unwrap_or_default());
        }
    }
    fail!(Conflict, "the settings of {name} keep changing; try again")
}

fn parts_of(path: &str) -> Result<Vec<&str>> {
    let parts: Vec<_> = path.split('/').filter(|part| !part.is_empty()).collect();
    if parts.is_empty()
        || path.len() > MAX_PATH_BYTES
        || parts.iter().any(|part| matches!(*part, "." | ".."))
        || path.contains(char::is_control)
    {
        fail!(
            Invalid,
            "name a directory beneath the share's top, such as /projects/web, without `.` or `..`"
        );
    }
    Ok(parts)
}

/// Whether `wanted` is the share `top`, or is joined somewhere beneath it.
async fn reaches(shares: &Shares, top: &str, wanted: &str) -> Result<bool> {
    let (mut seen, mut next) = (BTreeSet::new(), vec![top.to_owned()]);
    while let Some(name) = next.pop() {
        if seen.insert(name.clone()) {
            match shares.describe(&name).await {
                Ok((_, found)) => next.extend(found.settings.joins.into_iter().map(|join| join.share)),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
    }
    Ok(seen.contains(wanted))
}

/// Shows `child` at a directory of `parent`, which is made if it is missing.
pub async fn join(client: &Client, clock: Clock, parent: &str, path: &str, child: &str) -> Result<()> {
    let (parts, shares) = (parts_of(path)?, Shares::new(client.clone(), clock));
    let tenant =
        async |name| varve_dataset::describe(client, Some(Kind::Share), name).await.map(|found| found.tenant);
    if tenant(parent).await? != tenant(child).await? {
        fail!(Invalid, "{parent} and {child} belong to different tenants, and cannot be joined");
    }
    if reaches(&shares, child, parent).await? {
        fail!(Invalid, "joining {child} in {parent} would make a loop");
    }
    let (top, identity) =
        (shares.describe(parent).await?.1.info.id, shares.describe(child).await?.1.info.identity);
    let (files, caller, path) =
        (Files(shares.clone()), Caller::administrator(), format!("/{}", parts.join("/")));
    let about = |fault: Fault| plainly(fault).about(format!("cannot join {child} at {parent}:{path}"));
    let mut directory = files.stat(&caller, FileId::root(top)).await.map_err(about)?;
    for part in parts {
        let edit =
            Edit { mode: Some(0o755), uid: Some(directory.uid), gid: Some(directory.gid), ..Edit::default() };
        let new = New { kind: FileKind::Directory, edit, if_exists: IfExists::Keep, ..New::default() };
        directory = files.create(&caller, directory.id, part.as_bytes(), new).await.map_err(about)?.file;
    }
    let join = Join { inode: directory.id.inode, path: path.clone(), share: child.to_owned(), identity };
    let add = |settings: &mut Settings| {
        if let Some(other) =
            settings.joins.iter().find(|other| other.inode == join.inode || other.path == path)
        {
            fail!(Conflict, "{} is joined there, as {}; unjoin it first", other.share, other.path);
        }
        if settings.joins.iter().any(|other| other.identity == identity) {
            fail!(Conflict, "it is joined in {parent} already");
        }
        settings.joins.push(join.clone());
        Ok(())
    };
    replace(&shares, parent, Some(directory.id), &add).await.map(drop).map_err(|error| about(error.into()))
}

/// The empty directory stays. `path` is the one that the join is listed with.
pub async fn unjoin(client: &Client, _: Clock, parent: &str, path: &str) -> Result<()> {
    let path = format!("/{}", parts_of(path)?.join("/"));
    let remove = |settings: &mut Settings| {
        let at = settings.joins.iter().position(|join| join.path == path);
        let at = at.ok_or_else(|| {
            error!(NotFound, "nothing is joined at {parent}:{path}; see `varve share show {parent}`")
        })?;
        settings.joins.remove(at);
        Ok(())
    };
    configure(client, parent, remove).await.map(drop)
}

/// Returns when the share is served from `to`. The move goes on if the future is dropped.
pub async fn move_to_store(client: &Client, name: &str, to: StoreId, progress: &Progress) -> Result<()> {
    varve_dataset::moving::move_to_store::<Everything<Moves>>(client, name, to, progress).await
}
