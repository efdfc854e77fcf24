//! A client that repeats each request until it is answered, as a mount does.

use super::gateway;
use bytes::Bytes;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use varve_cluster::NodeId;
use varve_io::LocalFuture;
use varve_node::Node;
use varve_share::{Answer, Call, Caller, Changed, Data, Fault, FileId, Outcome, Route, ShareInfo, Shares};
use varve_sim::{Cluster, Dice};

type Errand<T> = Rc<dyn Fn(Rc<Shares>, Caller) -> LocalFuture<'static, Outcome<T>>>;

pub enum Insisting {
    /// From within a single machine's process.
    Local(Rc<Shares>),
    Roaming(Roaming),
}

/// Sends each request through any node, and through another if no answer comes. What it has given up
/// on stays with its gateway, and may arrive at any later time.
pub struct Roaming {
    pub cluster: Rc<Cluster>,
    pub dice: Dice,
    pub gateways: Rc<RefCell<BTreeMap<NodeId, Weak<Shares>>>>,
}

impl Roaming {
    /// `None` if it gives up, or loses the answer.
    async fn attempt<T: 'static>(&self, errand: Errand<T>, caller: Caller) -> Option<Outcome<T>> {
        let (host, gateways) = (self.dice.one_of(&self.cluster.hosts()), self.gateways.clone());
        let (id, machine) = (host.id, host.machine.clone());
        let attempt = async move |node: Node| {
            if gateways.borrow().get(&id).and_then(Weak::upgrade).is_none() {
                let made = gateway(&node, machine).await?;
                gateways.borrow_mut().insert(id, made);
            }
            let shares = gateways.borrow()[&id].upgrade().expect("it lasts as long as the process");
            Ok(errand(shares, caller).await)
        };
        let patience = Duration::from_millis(self.dice.one_of(&[3, 500, 2000, 2000, 12_000]));
        timeout(patience, host.call(attempt)).await.ok()?.ok().filter(|_| self.dice.percent(93))
    }
}

impl Insisting {
    fn ask<T: 'static>(&self, caller: &Caller, errand: Errand<T>) -> LocalFuture<'_, Outcome<T>> {
        let mut caller = caller.clone();
        Box::pin(async move {
            loop {
                let outcome = match self {
                    Self::Local(shares) => Some(errand(shares.clone(), caller.clone()).await),
                    Self::Roaming(roaming) => {
                        let outcome = roaming.attempt(errand.clone(), caller.clone()).await;
                        caller.once.iter_mut().for_each(|once| once.attempt += 1);
                        outcome
                    }
                };
                match outcome {
                    Some(outcome) if !outcome.as_ref().is_err_and(Fault::may_pass) => return outcome,
                    _ => sleep(Duration::from_millis(10)).await,
                }
            }
        })
    }
}

macro_rules! errand {
    ($($owned:ident),*; |$shares:ident, $caller:pat_param| $call:expr) => {{
        $(let $owned = $owned.to_owned();)*
        Rc::new(move |$shares: Rc<Shares>, $caller: Caller| -> LocalFuture<'static, _> {
            $(let $owned = $owned.clone();)*
            Box::pin(async move { $call.await })
        })
    }};
}

impl Route for Insisting {
    fn share<'a>(&'a self, name: &'a str) -> LocalFuture<'a, Outcome<ShareInfo>> {
        self.ask(&Caller::administrator(), errand!(name; |shares, _| shares.share(&name)))
    }

    fn shares(&self) -> LocalFuture<'_, Outcome<Vec<ShareInfo>>> {
        self.ask(&Caller::administrator(), errand!(; |shares, _| shares.shares()))
    }

    fn call<'a>(&'a self, caller: &'a Caller, file: FileId, call: Call) -> LocalFuture<'a, Outcome<Answer>> {
        self.ask(caller, errand!(call; |shares, caller| shares.call(&caller, file, call)))
    }

    fn read<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        length: u32,
    ) -> LocalFuture<'a, Outcome<Data>> {
        self.ask(caller, errand!(; |shares, caller| shares.read(&caller, file, offset, length)))
    }

    fn write<'a>(
        &'a self,
        caller: &'a Caller,
        file: FileId,
        offset: u64,
        data: Bytes,
    ) -> LocalFuture<'a, Outcome<Changed>> {
        self.ask(caller, errand!(data; |shares, caller| shares.write(&caller, file, offset, data)))
    }
}
