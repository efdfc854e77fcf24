//! What an administrator asks of a mirror, through any node.

use crate::line::Far;
use crate::round::{Round, mirror_of};
use std::time::Duration;
use varve_dataset::copies::{Mirror, News, Role, Standing, Step, Turn};
use varve_io::{ErrorKind, Result, error, fail};
use varve_node::{Kind, Node, check_name};

const POLL: Duration = Duration::from_millis(100);
/// A switch does not begin later than this after it was asked for.
const CATCH_UP_TIME: Duration = Duration::from_secs(60);

pub struct NewMirror {
    pub dataset: String,
    pub peer: String,
    pub every_seconds: u64,
    /// These three are the replica's. The name and the tenant are by default the primary's.
    pub name: Option<String>,
    pub pool: Option<String>,
    pub tenant: Option<String>,
}

/// Returns once the peer has agreed. The first copy then runs behind.
pub async fn create(node: &Node, new: NewMirror) -> Result<Standing> {
    let here = node.alter(&new.dataset, Step::Look).await?;
    let mirror = Mirror {
        link: u64::from_le_bytes(crate::random()?),
        peer: new.peer,
        far_name: new.name.unwrap_or(here.name.clone()),
        far_pool: new.pool,
        far_tenant: new.tenant.unwrap_or(here.tenant.clone()),
        every_seconds: new.every_seconds,
        ..Mirror::default()
    };
    check_name(here.kind.word(), &mirror.far_name)?;
    if here.kind == Kind::Bucket {
        varve_node::check_s3_name(&mirror.far_name)?;
    }
    if here.mirror.is_none() {
        Round::open(node, here, mirror.clone()).await?.look().await?;
    }
    node.alter(&new.dataset, Step::Mirror(Turn::Start(mirror))).await
}

/// Returns when a round that began after this call has ended.
pub async fn sync(node: &Node, name: &str) -> Result<Standing> {
    let (mut found, mut wanted) = (node.alter(name, Step::Look).await?, None);
    loop {
        match (mirror_of(&found)?.role(), wanted, &found.news) {
            (Role::Replica, None, _) => fail!(Conflict, "{name} is the replica here; run that on the peer"),
            (Role::Replica, ..) => return Ok(found),
            // A new owner has not heard of it.
            (_, Some(wanted), News { asked, answered, trouble, .. }) if *asked >= wanted => match trouble {
                _ if *answered < wanted => {}
                Some(trouble) => fail!(Unavailable, "the mirror of {name} fails: {trouble}"),
                None => return Ok(found),
            },
            _ => wanted = Some(node.alter(name, Step::Poke).await?.news.asked),
        }
        tokio::time::sleep(POLL).await;
        found = node.alter(name, Step::Look).await?;
    }
}

/// Makes the replica the primary, and this end its replica. Nothing is lost.
pub async fn switch(node: &Node, name: &str, force: bool) -> Result<Standing> {
    if mirror_of(&node.alter(name, Step::Look).await?)?.role() != Role::Yielding {
        // So the pause is short, and does not begin while the peer is away.
        let behind = |_| {
            error!(
                Conflict,
                "the replica of {name} is too far behind to switch now; run `varve mirror sync {name}` first"
            )
        };
        tokio::time::timeout(CATCH_UP_TIME, sync(node, name)).await.map_err(behind)??;
        node.alter(name, Step::Mirror(Turn::Yield { force })).await?;
    }
    let stuck = format!(
        "{name} takes no writes until the switch is done, or `varve mirror promote {name}` calls it off"
    );
    loop {
        let found = node.alter(name, Step::Look).await?;
        match mirror_of(&found)?.role() {
            Role::Replica => return Ok(found),
            Role::Primary => fail!(Conflict, "the switch of {name} has been called off"),
            Role::Yielding => match sync(node, name).await {
                Err(error) if mirror_of(&node.alter(name, Step::Look).await?)?.role() == Role::Yielding => {
                    return Err(error.about(stuck));
                }
                _ => {}
            },
        }
    }
}

/// Makes this end the primary with its last whole snapshot. Unless `force`, it refuses while the other end is
/// there to be switched over.
pub async fn promote(node: &Node, name: &str, force: bool) -> Result<Standing> {
    let here = node.alter(name, Step::Look).await?;
    let mirror = mirror_of(&here)?;
    let peer = mirror.peer.clone();
    if !force
        && mirror.role() != Role::Primary
        && let Ok(mut round) = Round::open(node, here, mirror).await
    {
        match round.look().await {
            Ok(Some(Far { role: Role::Primary | Role::Yielding, .. })) => {
                fail!(
                    Conflict,
                    "the peer {peer} is up, and has the primary; run `varve mirror switch` there, which loses nothing, or add --force"
                )
            }
            Err(error) if error.kind == ErrorKind::Unavailable => {
                fail!(
                    Conflict,
                    "the peer {peer} is up, and its primary may come back ({error}); wait, or add --force"
                )
            }
            _ => {}
        }
    }
    node.alter(name, Step::Mirror(Turn::Promote)).await
}

/// Makes this end, which is a primary, the replica of the other one.
pub async fn rejoin(node: &Node, name: &str, force: bool) -> Result<Standing> {
    let here = node.alter(name, Step::Look).await?;
    let mirror = mirror_of(&here)?;
    let not_primary = error!(Conflict, "the peer {} has no primary for {name} to follow", mirror.peer);
    let far = Round::open(node, here, mirror).await?.look().await?;
    let Some(Far { role: Role::Primary, stamps: theirs, .. }) = far else { return Err(not_primary) };
    node.alter(name, Step::Mirror(Turn::Rejoin { theirs, force })).await?;
    node.alter(name, Step::Note(News::default())).await
}
