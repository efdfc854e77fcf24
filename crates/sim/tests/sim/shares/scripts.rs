//! What random requests do not reach: lapsed holders, a full pool, and a node that sleeps for long.

use super::{User, check_totals, create_share, gateway, walk, why};
use crate::fleet::{Fleet, seconds};
use crate::site::{Check, Site, text};

use varve_node::{ErrorKind, Kind, Node};
use varve_share::{Caller, Edit, Fault, FileId, FileKind, Files, HolderId, Lock, LockMode, Renewal};
use varve_sim::{Machine, ensure};

/// A way to the share `tree`, and its top.
async fn reach(node: &Node, machine: Machine) -> Check<(Files, FileId)> {
    let files = Files(gateway(node, machine).await.map_err(text)?.upgrade().ok_or("no gateway")?);
    let top = FileId::root(files.share("tree").await.map_err(why)?.id);
    Ok((files, top))
}

fn on_a_machine(script: impl AsyncFnOnce(&Files, FileId, &User) -> Check) {
    let site = Site::new(0, 3, 2);
    let outcome = site.serve(async |served| {
        create_share(&served.node, "tree").await.map_err(text)?;
        let (files, top) = reach(&served.node, site.machine.clone()).await?;
        script(&files, top, &User::new(1)).await
    });
    assert_eq!(outcome, Ok(()));
}

#[test]
fn a_holder_that_lapses_loses_its_locks_and_its_unlinked_files() {
    on_a_machine(async |files, top, user| {
        let renew = async |holder, lease_seconds| {
            let renewal = Renewal { holder: HolderId(holder), life: 0, lease_seconds, open: Some(vec![]) };
            files.renew(&user.caller(), top.share, renewal).await.map_err(why)
        };
        let lock = async |holder| {
            let lock = Lock { holder, mode: LockMode::Write.into(), ..Lock::default() };
            files.lock(&user.caller(), top, lock, false).await.map(|other| other.is_none()).map_err(why)
        };
        let (first, _) = (renew(1, 30).await?, renew(2, 300).await?);
        let file = user.make(files, top, "file", FileKind::File).await?.id;
        files.open(&user.caller(), file, HolderId(1)).await.map_err(why)?;
        files.remove(&user.caller(), top, b"file", None).await.map_err(why)?;
        ensure!(lock(1).await?, "the lock is not free");
        for (wait_seconds, has_lapsed) in [(29, false), (15, true)] {
            seconds(wait_seconds).await;
            let is_gone = files.stat(&user.caller(), file).await == Err(Fault::Stale);
            ensure!([is_gone, lock(2).await?] == [has_lapsed; 2], "wrong after {wait_seconds} s more");
        }
        ensure!(renew(1, 30).await?.term != first.term, "the holder does not hear of its loss");
        check_totals(files, top, &walk(files, top).await?).await
    });
}

#[test]
fn a_share_in_a_full_pool_is_read_and_emptied() {
    on_a_machine(async |files, top, user| {
        let fill = async |name: &str| {
            let (file, mut bytes) = (user.make(files, top, name, FileKind::File).await?.id, 0);
            loop {
                match files.write(&user.caller(), file, bytes, vec![7; 32 << 10].into()).await {
                    Ok(_) => bytes += 32 << 10,
                    Err(Fault::Storage(error)) if error.kind == ErrorKind::NoSpace => break,
                    Err(fault) => return Err(why(fault)),
                }
            }
            let read = files.read(&user.caller(), file, 0, 10).await.map_err(why)?;
            ensure!(bytes > 4 << 20 && read.bytes.concat() == [7; 10], "{name} has taken {bytes} bytes");
            check_totals(files, top, &walk(files, top).await?).await.map(|()| file)
        };
        let cut = Edit { size_bytes: Some(5), ..Edit::default() };
        files.edit(&user.caller(), fill("truncated").await?, cut).await.map_err(why)?;
        fill("removed").await?;
        files.remove(&user.caller(), top, b"removed", None).await.map_err(why)?;
        fill("last").await.map(drop)
    });
}

#[test]
fn a_node_that_wakes_after_receipts_have_gone_does_not_write_again() {
    let outcome = Fleet::run(0, 3, 2, async |fleet| {
        let (user, sleeper) = (User::new(1), fleet.node(2));
        let (first, second) = (user.caller(), user.caller());
        let (machine, again) = (sleeper.machine.clone(), first.clone());
        fleet.ask(1, async |node| create_share(&node, "tree").await).await?;
        fleet.ask(1, async |node| node.move_to_node(Kind::Share, "tree", "1").await).await?;
        let stalled = async move |node: Node| {
            let (files, top) = reach(&node, machine).await.unwrap();
            let file = user.make(&files, top, "file", FileKind::File).await.unwrap().id;
            seconds(2).await;
            Ok(files.write(&first, file, 0, "old".into()).await)
        };
        let on_file = async |work: Vec<(Caller, &'static str)>| {
            let machine = fleet.node(1).machine.clone();
            let write = async move |node: Node| {
                let ((files, top), root) = (reach(&node, machine).await?, User::new(2).caller());
                let file = files.look_up(&root, top, b"file").await.map_err(why)?.file.ok_or("no file")?.id;
                for (caller, data) in work {
                    files.write(&caller, file, 0, data.into()).await.map_err(why)?;
                }
                Check::Ok(files.read(&root, file, 0, 3).await.map_err(why)?.bytes.concat())
            };
            fleet.ask(1, async move |node| Ok(write(node).await)).await?
        };
        let elsewhere = async {
            seconds(1).await;
            fleet.isolate(sleeper.id);
            seconds(2).await;
            sleeper.pause(true);
            fleet.mend();
            seconds(20).await;
            let written = on_file(vec![(again, "old"), (second, "new")]).await;
            seconds(900).await;
            sleeper.pause(false);
            written
        };
        let (late, written) = tokio::join!(biased; sleeper.call(stalled), elsewhere);
        let found = on_file(vec![]).await?;
        ensure!(written? == b"new" && found == b"new", "the late write gives {late:?}");
        Ok(())
    });
    assert_eq!(outcome, Ok(()));
}
