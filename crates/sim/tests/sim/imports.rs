//! A volume that is imported while clients race its copier, through power cuts and outages of its source.

use crate::references::locate;
use crate::site::{BLOCK, Check, Served, Site, attach, soaks, text};
use bytes::Bytes;
use futures_util::future::try_join_all;
use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;
use varve_dataset::copies::Import;
use varve_io::{ErrorKind, LocalFuture, Result, error};
use varve_node::CopyStep;
use varve_sim::{Dice, clients, ensure};
use varve_store::Moment;
use varve_volume::Volume;
use varve_volume::import::{self, Sources};

const CLIENTS: usize = 4;
/// Each client has a stripe of this many bytes in turn, so neighbours share blocks.
const STRIPE: usize = 3 * BLOCK + 1024;
const SIZE: usize = 16 * CLIENTS * STRIPE;

struct Source {
    bytes: Bytes,
    dice: Dice,
    is_away: Cell<bool>,
}

impl Sources for Source {
    fn read(&self, _: &Import, bytes: Range<u64>) -> LocalFuture<'static, Result<Bytes>> {
        let (data, pause) =
            (self.bytes.slice(bytes.start as usize..bytes.end as usize), self.dice.millis(0..=8));
        let outcome = if self.is_away.get() { Err(error!(Unavailable, "it is away")) } else { Ok(data) };
        Box::pin(async move { (tokio::time::sleep(pause).await, outcome).1 })
    }

    fn seek_data(&self, _: &Import, offset_bytes: u64) -> LocalFuture<'static, Result<u64>> {
        let zeros = self.bytes.iter().skip(offset_bytes as usize).take_while(|byte| **byte == 0).count();
        Box::pin(async move { Ok(offset_bytes + zeros as u64) })
    }

    fn release(&self, _: &Import) -> LocalFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// For each byte, what it has been acknowledged to be, and what it may be instead.
struct Model(RefCell<[Vec<u8>; 2]>);

impl Model {
    fn see(&self, start: usize, found: &[u8]) -> Check {
        let [sure, maybe] = &mut *self.0.borrow_mut();
        for (at, byte) in (start..).zip(found) {
            ensure!([sure[at], maybe[at]].contains(byte), "byte {at} is {byte}, and not {}", sure[at]);
            (sure[at], maybe[at]) = (*byte, *byte);
        }
        Ok(())
    }

    async fn step(&self, volume: &Volume, source: &Source, client: usize) -> Check {
        let (dice, was_away) = (&source.dice, source.is_away.get());
        let length = dice.one_of(&[512, 2 * BLOCK, STRIPE]);
        let start = (dice.below(SIZE / STRIPE / CLIENTS) * CLIENTS + client) * STRIPE
            + dice.below((STRIPE - length) / 512 + 1) * 512;
        let (range, byte) = (start..start + length, dice.one_of(&[0, 0, dice.throw() as u8]));
        let is_in_doubt = self.0.borrow()[0][range.clone()] != self.0.borrow()[1][range.clone()];
        let outcome = if is_in_doubt || dice.percent(40) {
            volume.read(start as u64, length as u32).await.map(|found| self.see(start, &found.concat()))
        } else {
            self.0.borrow_mut()[1][range.clone()].fill(byte);
            let changed = match byte == 0 && dice.percent(70) {
                true => volume.zero(start as u64, length as u64).await,
                false => volume.write(start as u64, vec![byte; length].into()).await,
            };
            changed.inspect(|()| self.0.borrow_mut()[0][range].fill(byte)).map(Ok)
        };
        match outcome {
            Err(error) if error.kind == ErrorKind::Damaged && (was_away || source.is_away.get()) => Ok(()),
            outcome => outcome.map_err(text)?,
        }
    }

    async fn check_all(&self, volume: &Volume) -> Check {
        self.see(0, &volume.read(0, SIZE as u32).await.map_err(text)?.concat())
    }
}

/// The node cannot reach the import's own source, and gets this one instead.
async fn equip(served: &Served, source: &Rc<Source>) -> Check {
    import::resume(&locate(served, "v").await?.0, source.clone());
    Ok(())
}

#[test]
fn an_import_agrees_with_a_model_and_leaves_nothing_behind() {
    soaks(6, |seed| {
        let (site, dice) = (Site::varied(seed), Dice::new(seed, 1));
        let image = Vec::from_iter(
            (0..SIZE / 2048).flat_map(|part| [if part / 40 % 3 == 1 { 0 } else { dice.throw() as u8 }; 2048]),
        );
        let source = Rc::new(Source {
            bytes: image.clone().into(),
            dice: Dice::new(seed, 2),
            is_away: Cell::new(false),
        });
        let model = Model([image.clone(), image].into());
        site.serve(async |served| {
            let (client, store) =
                (clients(&served.node).await.map_err(text)?.remove(0), locate(served, "v").await?.0);
            let import = Import {
                node: 99,
                size_bytes: SIZE as u64,
                bytes_per_second: dice.one_of(&[32 << 10, 128 << 10]),
                ..Import::default()
            };
            import::begin(&client, store.id(), "new", import, 0).await.map_err(text)
        })?;
        for _ in 0..5 {
            site.serve(async |served| {
                source.is_away.set(false);
                equip(served, &source).await?;
                let volume = attach(&served.node, "new").await?;
                model.check_all(&volume).await?;
                tokio::time::sleep(Duration::from_secs(1)).await;
                site.machine.crash_after(dice.within(10..=600) as u64);
                for _ in 0..4 {
                    source.is_away.set(dice.percent(20));
                    let client = async |client| {
                        for _ in 0..8 {
                            model.step(&volume, &source, client).await?;
                            tokio::time::sleep(dice.millis(0..=30)).await;
                        }
                        Ok::<_, String>(())
                    };
                    try_join_all((0..CLIENTS).map(client)).await?;
                }
                Ok(())
            })?;
        }
        site.serve(async |served| {
            source.is_away.set(false);
            equip(served, &source).await?;
            while served.node.alter("new", CopyStep::Look).await.map_err(text)?.import.is_some() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            source.is_away.set(true);
            model.check_all(&attach(&served.node, "new").await?).await?;
            let (store, key, _) = locate(served, "new").await?;
            let marks =
                store.scan(key.dataset(), &[][..]..&[u8::MAX], Moment::NOW, 1000).await.map_err(text)?;
            ensure!(marks.rows.is_empty(), "marks are left");
            Ok(())
        })
    });
}
