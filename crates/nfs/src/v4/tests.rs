//! Seeded property tests, and leases on a simulated clock, against a share that agrees to anything.

use std::cell::{Cell, RefCell};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::sleep;
use varve_io::{LocalFuture, error};
use varve_share::{
    Answer, Attr, Call, Caller, Changed, Created, Data, Entry, Fault, FileId, FileKind, Files, Listing, Lock,
    LockMode, Outcome, Renamed, Route, ShareId, ShareInfo, Space, Standing,
};

use super::V4;
use super::extras::{COPY, DEALLOCATE, LISTXATTRS, SEEK, SETXATTR};
use super::leases::LEASE;
use super::ranges::Ranges;
use super::request::code::*;
use super::status::Status;
use crate::rpc::{self, Header};
use crate::xdr::{Mark, Reader, Writer};

/// With this seed a stateid is `[version, 1, 0, number]`, and numbers count from one.
const SEED: u64 = 1;
const REPLY_BYTES: u32 = 1000;
const FILE: FileId = FileId { share: ShareId(1), view: FileId::PRESENT, inode: 2 };
const NAME: [u32; 2] = [1, (b'a' as u32) << 24];
const PUT_FILE: &[u32] = &[PUTFH, 28, 1 << 24, 0, 1, 0, 0, 0, 2];
const OPEN_FILE: &[u32] = &[OPEN, 0, 3, 0, 0, 0, 0, 0, 4];
const LOCK_FILE: &[u32] = &[LOCK, 2, 0, 0, 2, 0, 9, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0];
const WRITE_FILE: &[u32] = &[WRITE, 0, 1, 0, 2, 0, 0, 2, 4, 7];
const REMOVE_NAME: &[u32] = &[REMOVE, NAME[0], NAME[1]];
/// Each is well formed until the property test changes a word of it.
const SAMPLES: &[&[u32]] = &[
    PUT_FILE,
    OPEN_FILE,
    LOCK_FILE,
    WRITE_FILE,
    REMOVE_NAME,
    &[ACCESS, 63],
    &[CLOSE, 0, 0, 1, 0, 1],
    &[CLOSE, 0, 1, 0, 0, 0],
    &[COMMIT, 0, 0, 0],
    &[CREATE, 2, NAME[0], NAME[1], 2, 0, 2, 4, 0o755],
    &[GETATTR, 3, !0, !(1 << 16 | 1 << 22), !0],
    &[GETFH],
    &[LINK, NAME[0], NAME[1]],
    &[LOCK, 1, 0, 0, 20, !0, !0, 0, 0, 1, 0, 2, 0],
    &[LOCKT, 2, 0, 0, 0, 1, 0, 0, 0],
    &[LOCKU, 2, 0, 0, 1, 0, 2, 0, 4, 0, 2],
    &[LOOKUP, NAME[0], NAME[1]],
    &[LOOKUPP],
    &[NVERIFY, 1, 2, 4, 1],
    &[OPEN, 0, 2, 1, 0, 0, NAME[0], NAME[1], 1, 0, 1, 16, 8, 0, 0, 0, NAME[0], NAME[1]],
    &[OPEN_DOWNGRADE, 0, 1, 0, 1, 0, 1, 0],
    &[PUTROOTFH],
    &[READ, 0, 0, 0, 0, 0, 0, 500],
    &[READDIR, 0, 0, 0, 0, 0, 300, 1, 2],
    &[READLINK],
    &[RENAME, NAME[0], NAME[1], NAME[0], NAME[1]],
    &[RESTOREFH],
    &[SAVEFH],
    &[SECINFO_NO_NAME, 0],
    &[SETATTR, 0, 1, 0, 1, 2, 16, 1 << 22, 24, 0, 5, 1, 0, 1, 1],
    &[EXCHANGE_ID, 0, 1, 0, 0, 0, 0],
    &[FREE_STATEID, 0, 1, 0, 2],
    &[TEST_STATEID, 1, 0, 1, 0, 1],
    &[RECLAIM_COMPLETE, 0],
    &[DEALLOCATE, 0, 0, 0, 0, 0, 0, 0, 9],
    &[COPY, 0, 0, 0, 0, 0, 1, 0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 0],
    &[SEEK, 0, 0, 0, 0, 0, 0, 1],
    &[SETXATTR, 0, NAME[0], NAME[1], 0],
    &[LISTXATTRS, 0, 0, 24],
];

#[derive(Default)]
struct Agreeable {
    /// One bit for each coming call: whether it fails.
    failures: Cell<u64>,
    /// So many calls succeed first.
    spared: Cell<u32>,
    term: Cell<u64>,
    renewals: Cell<u32>,
    has_left: Cell<bool>,
    locks: RefCell<Vec<(FileId, Lock)>>,
    /// The term that the last write relied on.
    written_under: Cell<Option<u64>>,
    removal_keys: RefCell<Vec<u128>>,
}

impl Agreeable {
    async fn attr(&self, id: FileId) -> Outcome<Attr> {
        tokio::task::yield_now().await;
        if self.spared.replace(self.spared.get().saturating_sub(1)) > 0 {
            return Ok(Attr { id, ..Attr::default() });
        }
        match self.failures.replace(self.failures.get() >> 1) & 7 {
            1 => Err(error!(Unavailable, "the owner is away").into()),
            3 => Err(Fault::Stale),
            5 => Err(Fault::NoHolder),
            7 => Err(Fault::Refused),
            _ => Ok(Attr { id, ..Attr::default() }),
        }
    }

    async fn answer(&self, caller: &Caller, file: FileId, call: Call) -> Outcome<Answer> {
        if let Call::Remove { .. } = call {
            self.removal_keys.borrow_mut().push(caller.once.unwrap().key);
        }
        let attr = self.attr(file).await?;
        let changed = Changed { before: Some(attr), after: attr };
        Ok(match call {
            Call::Stat | Call::Open(_) => Answer::Attr(attr),
            Call::Access => Answer::Access(attr, 7),
            Call::List { .. } => {
                let entry =
                    Entry { name: vec![b'a'; 99], cookie: 3, id: FILE, kind: FileKind::File, attr: None };
                Answer::Listing(Box::new(Listing {
                    directory: attr,
                    parent: file,
                    entries: vec![entry; 4],
                    is_end: true,
                }))
            }
            Call::ReadLink => Answer::Bytes(vec![b'a'; 900]),
            Call::Space => Answer::Space(Space::default()),
            Call::TestLock(lock) => Answer::Conflict(Some(lock)),
            Call::Close(_) => Answer::Done,
            Call::Renew(_) if caller.under.is_some_and(|(_, term)| term != self.term.get()) => {
                return Err(Fault::NoHolder);
            }
            Call::Renew(renewal) => {
                let is_new = self.renewals.replace(self.renewals.get() + 1) == 0;
                Answer::Standing(Standing {
                    term: self.term.get(),
                    is_new,
                    wants_open: is_new && renewal.open.is_none(),
                })
            }
            Call::Leave(_) => {
                self.has_left.set(true);
                Answer::Done
            }
            Call::Lock { lock, .. } => {
                self.locks
                    .replace((lock.mode() != LockMode::Unlock).then_some((file, lock)).into_iter().collect());
                Answer::Conflict(None)
            }
            Call::Locks(_) => Answer::Locks(self.locks.borrow().clone()),
            Call::Edit(_) | Call::Remove { .. } => Answer::Changed(changed.into()),
            Call::Create { .. } | Call::Link { .. } => {
                Answer::Created(Box::new(Created { file: attr, is_new: false, directory: changed }))
            }
            Call::Rename { .. } => Answer::Renamed(Box::new(Renamed { from: changed, to: changed })),
            _ => return Err(Fault::NotDirectory),
        })
    }
}

impl Route for Agreeable {
    fn share<'a>(&'a self, name: &'a str) -> LocalFuture<'a, Outcome<ShareInfo>> {
        Box::pin(async move { Ok(ShareInfo { name: name.into(), id: FILE.share, ..ShareInfo::default() }) })
    }

    fn shares(&self) -> LocalFuture<'_, Outcome<Vec<ShareInfo>>> {
        Box::pin(async move { Ok(vec![self.share("a").await?]) })
    }

    fn call<'a>(&'a self, caller: &'a Caller, file: FileId, call: Call) -> LocalFuture<'a, Outcome<Answer>> {
        Box::pin(self.answer(caller, file, call))
    }

    fn read<'a>(
        &'a self,
        _: &'a Caller,
        file: FileId,
        _: u64,
        length: u32,
    ) -> LocalFuture<'a, Outcome<Data>> {
        let bytes = [Bytes::from(vec![0; length as usize])].into();
        Box::pin(async move { Ok(Data { file: self.attr(file).await?, bytes }) })
    }

    fn write<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        _: u64,
        _: Bytes,
    ) -> LocalFuture<'a, Outcome<Changed>> {
        self.written_under.set(caller.under.map(|(_, term)| term));
        Box::pin(async move { Ok(Changed { before: None, after: self.attr(file).await? }) })
    }
}

/// A client with a session.
struct Rig {
    share: Rc<Agreeable>,
    server: Rc<V4>,
    session: [u32; 4],
    numbers: [Cell<u32>; 2],
}

impl Rig {
    fn run(test: impl AsyncFnOnce(Self)) {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build_local(Default::default()).unwrap().block_on(async {
            let share = Rc::new(Agreeable::default());
            let server = V4::new(Files(share.clone()), SEED, SocketAddr::from((Ipv4Addr::LOCALHOST, 2049)));
            let mut rig = Self { share, server, session: [0; 4], numbers: Default::default() };
            let client = rig.send(&[&[EXCHANGE_ID, 0, 0, 0, 0, 0, 0]]).await;
            let channel = [0, 1000, REPLY_BYTES, 500, 16, 2, 0];
            let create =
                [&[CREATE_SESSION, client[5], client[6], 1, 0][..], &channel, &channel, &[0, 0]].concat();
            let session = rig.send(&[&create]).await;
            rig.session.copy_from_slice(&session[5..9]);
            assert_eq!(rig.status(&[&[RECLAIM_COMPLETE, 0]]).await, 0);
            test(rig).await
        });
    }

    /// The reply, from its status on. It is empty if the call was garbage.
    async fn send(&self, operations: &[&[u32]]) -> Vec<u32> {
        let mut record = rpc::ask(1, 100_003, 4, 1);
        for word in [&[0, 2, operations.len() as u32], &operations.concat()[..]].concat() {
            record.u32(word);
        }
        let mut args = Reader::new(record.copy_since(Mark::default()).split_off(4).into());
        let Ok(Header::Call(call)) = rpc::read_header(&mut args, Ipv4Addr::LOCALHOST.into()) else {
            panic!()
        };
        let mut out = Writer::default();
        _ = self.server.compound(&call, args, &mut out).await;
        out.copy_since(Mark::default()).as_chunks().0.iter().map(|word| u32::from_be_bytes(*word)).collect()
    }

    async fn send_on(&self, slot: usize, operations: &[&[u32]]) -> Vec<u32> {
        let number = self.numbers[slot].get() + 1;
        let sequence = [&[SEQUENCE][..], &self.session, &[number, slot as u32, 1, 0]].concat();
        let reply = self.send(&[&[&sequence[..]], operations].concat()).await;
        if reply.get(4) == Some(&0) {
            self.numbers[slot].set(number);
        }
        reply
    }

    async fn status(&self, operations: &[&[u32]]) -> u32 {
        self.send_on(0, operations).await[0]
    }

    async fn flags(&self) -> u32 {
        self.send_on(0, &[]).await[13]
    }

    async fn lock(&self) {
        assert_eq!(self.status(&[PUT_FILE, OPEN_FILE, LOCK_FILE, WRITE_FILE]).await, 0);
        assert_eq!(self.share.written_under.get(), Some(self.share.term.get()));
    }
}

fn operation() -> impl Strategy<Value = Vec<u32>> {
    let word = prop_oneof![4 => 0..6u32, 1 => 0..80u32, 1 => Just(u32::MAX), 1 => any::<u32>()];
    (prop::sample::select(SAMPLES), 0..40usize, word).prop_map(|(sample, at, word)| {
        sample.iter().enumerate().map(|(index, old)| if index == at { word } else { *old }).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_compounds_get_bounded_replies_and_leave_nothing_behind(
        rounds in vec((vec(vec(operation(), 1..5), 2), any::<[u64; 4]>(), 0..20u64), 1..24),
    ) {
        Rig::run(async |rig| {
            rig.lock().await;
            let client = rig.server.clients.borrow().all().next().cloned().unwrap();
            for (compounds, bits, seconds) in rounds {
                rig.share.failures.set(bits.into_iter().fold(!0, |all, some| all & some));
                rig.share.term.update(|term| term + u64::from(bits[0] % 8 == 0));
                let sent = compounds.iter().enumerate().map(async |(slot, operations)| {
                    let operations: Vec<_> = [PUT_FILE].into_iter().chain(operations.iter().map(Vec::as_slice)).collect();
                    rig.send_on(slot, &operations).await
                });
                for reply in join_all(sent).await {
                    assert!(4 * reply.len() <= REPLY_BYTES as usize + 64);
                }
                sleep(Duration::from_secs(seconds)).await;
            }
            sleep(2 * LEASE).await;
            assert_eq!(rig.server.clients.borrow().all().len(), 0);
            assert_eq!((client.items.get(), client.revoked.get(), Rc::strong_count(&client)), (0, 0, 1));
        });
    }

    #[test]
    fn ranges_agree_with_an_array(steps in vec((any::<bool>(), 0..16u64, 0..16u64), 0..30), is_high: bool) {
        let (mut ranges, mut model) = (Ranges::default(), [false; 16]);
        let base = if is_high { u64::MAX - 15 } else { 0 };
        for (is_held, one, other) in steps {
            let (first, last) = (one.min(other), one.max(other));
            model[first as usize..=last as usize].fill(is_held);
            if is_held { ranges.add(base + first, base + last) } else { ranges.remove(base + first, base + last) }
            let held: Vec<_> = (0..16).filter(|&at| model[at as usize]).map(|at| base + at).collect();
            let runs: Vec<_> = held.chunk_by(|a, b| b - a == 1).map(|run| (run[0], run[run.len() - 1])).collect();
            prop_assert_eq!(ranges.runs(), runs);
        }
    }
}

#[test]
fn a_live_client_is_renewed_and_a_silent_one_loses_its_locks() {
    Rig::run(async |rig| {
        rig.lock().await;
        for _ in 0..5 {
            let before = rig.share.renewals.get();
            sleep(LEASE).await;
            assert!(
                rig.flags().await == 0 && rig.share.renewals.get() >= before + 3 && !rig.share.has_left.get()
            );
        }
        sleep(LEASE + Duration::from_secs(7)).await;
        assert!(rig.share.has_left.get());
        assert_eq!(rig.status(&[]).await, Status::BADSESSION.0);
    });
}

#[test]
fn locks_that_were_reclaimed_through_another_node_outlive_the_lease_here() {
    Rig::run(async |rig| {
        rig.lock().await;
        rig.share.locks.borrow_mut()[0].1.pid += 1;
        sleep(2 * LEASE).await;
        assert_eq!((rig.status(&[]).await, rig.share.has_left.get()), (Status::BADSESSION.0, false));
    });
}

#[test]
fn a_lost_term_is_reported_until_the_client_has_freed_its_stateids() {
    Rig::run(async |rig| {
        rig.lock().await;
        rig.share.term.set(1);
        let renewals = rig.share.renewals.get();
        sleep(LEASE / 2).await;
        assert_eq!(rig.share.renewals.get(), renewals, "a silent client must not begin a term");
        assert_eq!((rig.flags().await, rig.status(&[PUT_FILE, WRITE_FILE]).await), (0x10, Status::EXPIRED.0));
        assert_eq!(rig.status(&[&[FREE_STATEID, 0, 1, 0, 1]]).await, 0);
        assert_eq!(
            (rig.flags().await, rig.status(&[PUT_FILE, WRITE_FILE]).await),
            (0, Status::BAD_STATEID.0)
        );
    });
}

#[test]
fn a_lock_is_not_honoured_while_its_share_cannot_confirm_it() {
    Rig::run(async |rig| {
        rig.lock().await;
        for second in 0..2 * LEASE.as_secs() {
            rig.share.failures.set(1);
            sleep(Duration::from_millis(1000 + u64::from(second == 0))).await;
            assert_eq!(rig.flags().await, 0);
        }
        rig.share.failures.set(0);
        rig.share.term.set(1);
        assert_eq!(rig.status(&[PUT_FILE, WRITE_FILE]).await, Status::EXPIRED.0);
    });
}

#[test]
fn a_delayed_change_is_repeated_under_its_first_key() {
    Rig::run(async |rig| {
        rig.share.failures.set(1);
        for expected in [Status::DELAY.0, 0, 0] {
            assert_eq!(rig.status(&[PUT_FILE, REMOVE_NAME]).await, expected);
        }
        let keys = rig.share.removal_keys.borrow();
        assert!(keys[0] == keys[1] && keys[1] != keys[2]);
    });
}

#[test]
fn a_node_that_was_itself_away_leaves_a_silent_client_its_locks() {
    Rig::run(async |rig| {
        rig.lock().await;
        tokio::time::advance(2 * LEASE).await;
        sleep(Duration::from_secs(2)).await;
        assert_eq!((rig.status(&[]).await, rig.share.has_left.get()), (Status::BADSESSION.0, false));
    });
}

#[test]
fn a_file_that_is_replaced_while_it_is_opened_is_looked_for_again() {
    Rig::run(async |rig| {
        let by_name = [OPEN, 0, 3, 0, 0, 0, 0, 1, 0, 0, 0, 0, NAME[0], NAME[1]];
        rig.share.failures.set(3);
        rig.share.spared.set(1);
        assert_eq!(rig.status(&[PUT_FILE, &by_name]).await, Status::DELAY.0);
    });
}
