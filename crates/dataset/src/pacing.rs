//! Gives a gateway the meters of a dataset, and keeps the dataset's own rate up to date there.

use crate::attributes::Attributes;
use crate::directory::Target;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;
use varve_client::{Client, Operation, Pacer};
use varve_cluster::Rate;
use varve_io::{Result, error};
use varve_store::{DatasetId, Store};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub struct AskRate(DatasetId);

impl Operation for AskRate {
    const METHOD: u16 = 410;
    const PATIENCE: Duration = Duration::ZERO;
    type Reply = (Rate, Vec<String>);

    async fn run(self, store: &Store) -> Result<Self::Reply> {
        let dataset = store.catalog().get(self.0).cloned().ok_or_else(|| error!(NotFound, "it has gone"))?;
        Attributes::read(&dataset.attributes).map(|found| (found.rate, found.allow))
    }
}

/// `present` follows the dataset when it moves.
pub fn pacer(client: &Client, present: Rc<RefCell<Target>>) -> Rc<Pacer> {
    let (target, map) = (present.borrow().clone(), client.reach().shelf.inventory().map.clone());
    // The copy that a move makes is the cluster's work, and nobody's request.
    let Some((tenant, identity)) = &target.payer else {
        return Rc::new(Pacer::new(&Default::default(), "", 0));
    };
    let pacer = Rc::new(Pacer::new(client.cores().meters(), tenant, *identity));
    pacer.tenant.set_rate(map.tenant(tenant).map(|tenant| tenant.rate).unwrap_or_default());
    pacer.dataset.set_rate(target.rate);
    pacer.allow.replace(target.allow);
    let (client, kept) = (client.clone(), Rc::downgrade(&pacer));
    tokio::task::spawn_local(async move {
        loop {
            tokio::time::sleep(REFRESH).await;
            let Some(pacer) = kept.upgrade() else { return };
            let Target { store, dataset, .. } = *present.borrow();
            // One request may wait for long, and should learn of a higher limit.
            if (pacer.was_used.take() || pacer.dataset.is_in_debt())
                && let Ok((rate, allow)) = client.call(store, AskRate(dataset)).await
            {
                pacer.dataset.set_rate(rate);
                pacer.allow.replace(allow);
            }
        }
    });
    pacer
}
